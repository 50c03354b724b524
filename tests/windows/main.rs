//! The Windows binary under Wine. `tests/windows/run` sets that up.
#![cfg(target_os = "linux")]

#[expect(dead_code, reason = "the tests of the command line use the rest")]
#[path = "../cli/server.rs"]
mod server;
mod under_wine;
#[path = "../cli/vast.rs"]
mod vast;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use qconv_test_hub::TestHub;
use serde_json::Value;
use tempfile::TempDir;

fn in_tests(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(path)
}

fn setting(name: &str) -> PathBuf {
    std::env::var_os(name).unwrap_or_else(|| panic!("set {name}, or use tests/windows/run")).into()
}

/// Gives standard output and standard error.
#[track_caller]
fn finish(command: &mut Command, code: i32) -> [String; 2] {
    let output = command.output().unwrap();
    let [printed, logged] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{command:?}\n{printed}\n{logged}");
    assert!(!printed.contains(r"\\?\") && !logged.contains(r"\\?\"), "{printed}\n{logged}");
    [printed, logged]
}

/// As Wine spells it.
fn on_drive(path: &Path) -> String {
    format!("Z:{}", path.to_str().unwrap().replace('/', r"\"))
}

/// The program, the working folder, the home and the cache, all under a name that no code page can spell.
struct User {
    folder: TempDir,
    hub: TestHub,
    /// Within the folder.
    home: String,
    is_offline: bool,
}

impl User {
    /// The hub has the tiny model as `test/tiny`, and the folder an artifact as `made`.
    fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("Zoë's 模型 and модели ").tempdir().unwrap();
        let user = Self { folder, hub: TestHub::start(), home: "my home".into(), is_offline: false };
        let fixtures = in_tests("fixtures");
        user.hub.add_folder("test/tiny", fixtures.join("tiny-dense"));
        fs::copy(setting("QCONV_EXE"), user.path("qconv.exe")).unwrap();
        for (fixture, name) in [("format-1", "made"), ("tiny-dense", "tiny")] {
            finish(Command::new("cp").arg("-r").arg(fixtures.join(fixture)).arg(user.path(name)), 0);
        }
        user
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(name)
    }

    /// Arguments are separated by spaces.
    fn qconv(&self, arguments: &str) -> Command {
        let mut command = Command::new("wine");
        command.arg(self.path("qconv.exe")).args(arguments.split_whitespace()).current_dir(&self.folder).env_clear();
        let is_passed = |name: &str| name.starts_with("WINE") || ["PATH", "HOME", "LC_ALL"].contains(&name);
        command.envs(std::env::vars().filter(|(name, _)| is_passed(name)));
        let home = self.path(&self.home);
        command.env("QCONV_HOME", on_drive(&home)).env("HF_HOME", on_drive(&home.join("cache")));
        command.env("HF_ENDPOINT", self.hub.url()).env("HF_HUB_OFFLINE", u8::from(self.is_offline).to_string());
        // As without Developer Mode, whatever this Wine can do.
        command.env("HF_HUB_DISABLE_SYMLINKS", "1");
        command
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
        let [_, logged] = finish(&mut self.qconv(arguments), code);
        assert!(logged.contains(cause) && logged.contains("\nhint: "), "{arguments}:\n{logged}");
    }

    /// The files and folders of unfinished work, anywhere.
    fn leftovers(&self) -> String {
        let names = ["-name", "*.qconv-work", "-o", "-name", "*.qconv-partial", "-o", "-name", "*.incomplete"];
        let [found, _] = finish(Command::new("find").arg(self.path("")).args(names), 0);
        found
    }
}
