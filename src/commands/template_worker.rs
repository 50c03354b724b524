//! The hidden command by which `run` and `serve` keep a model's chat template in a process of its own.

use std::process::Command;

use crate::output::warn;

pub(super) fn isolate_templates() {
    if qconv_model::isolate_templates(launcher).is_err() {
        warn("qconv cannot start a copy of itself, so a faulty chat template could crash it");
    }
}

fn launcher() -> Command {
    // That link still leads to the running program after an upgrade has replaced its file.
    let is_linux = cfg!(target_os = "linux");
    let program = if is_linux { "/proc/self/exe".into() } else { std::env::current_exe().unwrap_or_default() };
    let mut command = Command::new(program);
    #[cfg(unix)]
    std::os::unix::process::CommandExt::arg0(&mut command, "qconv");
    command.arg("template-worker");
    command
}
