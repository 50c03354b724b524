//! Runs tests on emulated CUDA cards. `docs/emulator.md` has the settings.
//!
//! The driver is chosen when a process starts, so a case runs in a process of its own: the same test again, which
//! skips the cases before that one and exits after it.

use std::cell::Cell;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::{env, fs, thread};

use qconv_cuda::{Compiler, Cuda};
use serde_json::Value;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../with-emulated-gpus");
const CASE: &str = "QCONV_TEST_CASE";
/// If set, the cases that any card can run take the machine's own.
const REAL: &str = "QCONV_REAL_GPUS";
const PASSED: &str = "the case has passed";

/// The script builds the library once, and is told where it is from then on.
static LIBRARY: LazyLock<String> = LazyLock::new(|| {
    let output = Command::new(SCRIPT).args(["86:1", "printenv", "LD_LIBRARY_PATH"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    format!("{}/libcuda.so", String::from_utf8(output.stdout).unwrap().trim().split(':').next().unwrap())
});

thread_local!(static CASES: Cell<usize> = const { Cell::new(0) });

#[derive(Clone)]
pub struct Cards {
    sizes: String,
    variables: Vec<(String, String)>,
}

/// Such as `70:512,86:1024`: compute capability and MiB.
pub fn emulated(sizes: &str) -> Cards {
    Cards { sizes: sizes.into(), variables: Vec::new() }
}

impl Cards {
    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(SCRIPT);
        command.arg(&self.sizes).arg(program).env("QCONV_EMULATOR", &*LIBRARY).env("QCONV_KERNELS", kernels());
        command.envs(self.variables.clone());
        command
    }

    /// Runs a case that needs nothing but as many cards.
    pub fn or_real(&self, case: impl FnOnce(Vec<Cuda>)) {
        if env::var_os(REAL).is_none() || env::var_os(CASE).is_some() {
            return self.run(case);
        }
        // One card can stand in for several.
        let count = qconv_cuda::cards().unwrap().len();
        case(open((0..count).cycle().take(self.sizes.split(',').count())));
    }

    pub fn run(&self, case: impl FnOnce(Vec<Cuda>)) {
        let number = CASES.replace(CASES.get() + 1).to_string();
        match env::var(CASE) {
            Ok(wanted) if wanted == number => {
                case(open(0..self.sizes.split(',').count()));
                println!("{PASSED}");
                std::process::exit(0)
            }
            Ok(_) => {}
            Err(_) => self.spawn(&number),
        }
    }

    /// [`run`](Self::run), such that the case can ask for its [`events`].
    pub fn traced(&self, case: impl FnOnce(Vec<Cuda>)) {
        let trace = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        if env::var_os(CASE).is_some() {
            drop(trace);
            return self.run(case);
        }
        self.clone().with("EMULATED_TRACE", trace.to_str().unwrap()).run(case);
    }

    fn spawn(&self, number: &str) {
        let output = (self.command(env::current_exe().unwrap()).env(CASE, number))
            .args(["--include-ignored", "--nocapture", "--exact", thread::current().name().unwrap()])
            .output()
            .unwrap();
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        print!("{stdout}");
        assert!(stdout.contains(PASSED), "case {number} on {} {:?}:\n{stderr}", self.sizes, self.variables);
    }
}

/// Everything that the driver has done so far in a [`traced`](Cards::traced) case.
pub fn events() -> Vec<Value> {
    let trace = fs::read_to_string(env::var("EMULATED_TRACE").unwrap()).unwrap();
    trace.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The compiled kernels that all tests share, beside the test programs.
fn kernels() -> PathBuf {
    env::var_os("QCONV_KERNELS").map_or_else(|| home().join("kernels"), PathBuf::from)
}

fn home() -> PathBuf {
    env::current_exe().unwrap().parent().and_then(Path::parent).unwrap().to_owned()
}

pub fn compiler() -> Arc<Compiler> {
    Arc::new(Compiler::new(&home()))
}

fn open(indices: impl Iterator<Item = usize>) -> Vec<Cuda> {
    let compiler = compiler();
    indices.map(|index| Cuda::open(index, compiler.clone()).unwrap()).collect()
}
