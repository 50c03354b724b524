//! The binary, as users run it.

mod as_typed;
mod bad_input;
mod bench;
mod calibration;
mod chat;
mod crashes;
mod datasets;
mod defaults;
mod disk;
mod doctor;
mod embeddings;
mod examples;
mod exports;
mod fine_tunes;
mod frozen;
mod gguf;
mod gguf_hub;
mod gguf_peers;
mod gpu_jobs;
#[cfg(unix)]
mod gpu_run;
#[cfg(unix)]
mod gpu_setup;
mod gpus;
mod images;
mod ladders;
mod main_job;
mod messages;
mod overwrites;
mod peers;
#[cfg(unix)]
mod prompt_cache_dir;
mod pruned;
mod publish;
mod publish_gguf;
mod publish_ladder;
mod publish_peers;
mod publish_xet;
mod recipes;
mod report;
#[cfg(target_os = "linux")]
mod room;
mod serve_table;
mod server;
mod serving;
mod several_models;
mod signatures;
mod templates;
mod trellis;
#[cfg(target_os = "linux")]
mod vast;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// Makes `quantize` take a second.
const QUICKLY: &str = "--effort fast --calibration-tokens 256 --eval-chunks 1";

fn in_tests(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(path)
}

fn setting(name: &str) -> PathBuf {
    std::env::var_os(name).unwrap_or_else(|| panic!("set {name}, or use tests/run-all")).into()
}

/// Gives standard output and standard error.
#[track_caller]
fn finish(command: &mut Command, code: i32) -> [String; 2] {
    let output = command.output().unwrap();
    let [printed, logged] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert_eq!(output.status.code(), Some(code), "{command:?}\n{printed}\n{logged}");
    [printed, logged]
}

/// An empty working folder, home and cache, with no hub unless a test names one.
struct User {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
    /// Without these, the machine's own GPUs are hidden.
    gpus: Option<qconv_test_gpus::Gpus>,
}

impl User {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), variables: vec![("HF_HUB_OFFLINE", "1".into())], gpus: None }
    }

    /// With a copy of the fixture in `tiny`.
    fn with_checkpoint() -> Self {
        let user = Self::new();
        user.copy(&in_tests("fixtures/tiny-dense"), "tiny");
        user
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn copy(&self, folder: &Path, name: &str) {
        fs::create_dir(self.path(name)).unwrap();
        for file in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
            fs::write(self.path(name).join(file.file_name().unwrap()), fs::read(file).unwrap()).unwrap();
        }
    }

    fn edit(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(self.path(name)).unwrap();
        change(&mut bytes);
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Any program, in the working folder. Arguments are separated by spaces.
    fn program(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(&self.folder);
        command
    }

    fn qconv(&self, arguments: &str) -> Command {
        let binary = env!("CARGO_BIN_EXE_qconv");
        let mut command = self.gpus.as_ref().map_or_else(|| Command::new(binary), |gpus| gpus.command(binary));
        command.args(arguments.split_whitespace()).current_dir(&self.folder);
        if self.gpus.is_none() {
            command.env("CUDA_VISIBLE_DEVICES", "");
        }
        let secrets = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "QCONV_API_KEY"];
        let places = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"];
        for name in secrets.into_iter().chain(places) {
            command.env_remove(name);
        }
        command.env("QCONV_HOME", self.path("home")).env("HF_HOME", self.path("cache")).envs(self.variables.clone());
        command
    }

    /// A script in qconv's environment, in which `$0` is qconv.
    fn shell(&self, script: &str) -> Command {
        let mut shell = self.program("sh", "-c");
        let qconv = self.qconv("");
        shell.arg(script).arg(qconv.get_program());
        for (name, value) in qconv.get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        shell
    }

    #[track_caller]
    fn run(&self, arguments: &str) -> [String; 2] {
        finish(&mut self.qconv(arguments), 0)
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json"))[0]).unwrap()
    }

    #[track_caller]
    fn refused(&self, arguments: &str, code: i32, cause: &str) {
        let [printed, logged] = finish(&mut self.qconv(arguments), code);
        let guides = logged.contains("\nhint: ") || logged.contains("try '--help'");
        assert!(printed.is_empty() && logged.contains(cause) && guides, "{arguments}:\n{printed}\n{logged}");
    }
}
