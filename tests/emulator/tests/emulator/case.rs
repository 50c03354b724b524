//! Runs a closure in a process of its own, because the driver reads its settings once and its errors are sticky.
//!
//! The process is this test again. It skips the cases before the one that it was started for, and exits after that.

use std::{cell::Cell, env, fs, process::Command, sync::LazyLock, thread};

use cudarc::driver::sys::CUresult;
use serde_json::Value;

use crate::gpu::Result;

pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../with-emulated-gpus");
const CASE: &str = "EMULATOR_TEST_CASE";

/// The script builds the library once, and is told where it is from then on.
static LIBRARY: LazyLock<String> = LazyLock::new(|| {
    let output = Command::new(SCRIPT).args(["86:1", "printenv", "LD_LIBRARY_PATH"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    format!("{}/libcuda.so", String::from_utf8(output.stdout).unwrap().trim().split(':').next().unwrap())
});

thread_local!(static CASES: Cell<usize> = const { Cell::new(0) });

pub struct Case {
    cards: String,
    variables: Vec<(&'static str, &'static str)>,
}

struct Outcome {
    result: String,
    stderr: String,
    trace: Vec<Value>,
}

pub fn on(cards: &str) -> Case {
    Case { cards: cards.into(), variables: Vec::new() }
}

impl Case {
    pub fn with(mut self, name: &'static str, value: &'static str) -> Self {
        self.variables.push((name, value));
        self
    }

    pub fn passes(&self, body: impl FnOnce() -> Result) {
        self.traces(body, |_| {});
    }

    pub fn traces(&self, body: impl FnOnce() -> Result, check: impl FnOnce(&[Value])) {
        let Some(outcome) = self.run(body) else { return };
        assert_eq!(outcome.result, "CUDA_SUCCESS", "{}", outcome.stderr);
        check(&outcome.trace);
    }

    /// The body must fail with `code`, and the emulator must say each of `phrases`.
    pub fn fails(&self, code: CUresult, phrases: &[&str], body: impl FnOnce() -> Result) {
        let Some(Outcome { result, stderr, trace }) = self.run(body) else { return };
        assert_eq!(result, format!("{code:?}"), "{phrases:?}: {stderr}");
        assert!(phrases.iter().all(|phrase| stderr.contains(phrase)), "{phrases:?}: {stderr}");
        let faults = trace.iter().filter(|event| event["event"] == "fault").count();
        assert_eq!(faults, (700..800).contains(&(code as u32)) as usize, "{stderr}");
    }

    fn run(&self, body: impl FnOnce() -> Result) -> Option<Outcome> {
        let number = CASES.replace(CASES.get() + 1).to_string();
        match env::var(CASE) {
            Ok(wanted) if wanted == number => {
                println!("\nresult: {:?}", body().map_or_else(|error| error.0, |()| CUresult::CUDA_SUCCESS));
                std::process::exit(0)
            }
            Ok(_) => None,
            Err(_) => Some(self.spawn(&number)),
        }
    }

    fn spawn(&self, number: &str) -> Outcome {
        let trace = tempfile::NamedTempFile::new().unwrap();
        let output = Command::new(SCRIPT)
            .arg(&self.cards)
            .arg(env::current_exe().unwrap())
            .args(["--include-ignored", "--nocapture", "--exact", thread::current().name().unwrap()])
            .env("LD_LIBRARY_PATH", env::var("QCONV_NVRTC").expect("QCONV_NVRTC names NVRTC's folder"))
            .env("QCONV_EMULATOR", &*LIBRARY)
            .env("EMULATED_TRACE", trace.path())
            .env(CASE, number)
            .envs(self.variables.iter().copied())
            .output()
            .unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let result = stdout.lines().find_map(|line| line.strip_prefix("result: "));
        let result =
            result.unwrap_or_else(|| panic!("case {number} on {}: {}\n{stderr}", self.cards, output.status)).into();
        let trace =
            fs::read_to_string(trace).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        Outcome { result, stderr, trace }
    }
}
