//! Starts copies of qconv, for work whose crash must not end the command.

use std::process::Command;

use crate::output::warn;

pub fn command(subcommand: &str) -> Command {
    // A tool that follows child processes, such as a sanitizer, is best given the real path. Once an upgrade has
    // replaced the file, Linux gives a path that does not exist, and only its link leads to the running program.
    let path = std::env::current_exe().unwrap_or_default();
    let program = if cfg!(target_os = "linux") && !path.exists() { "/proc/self/exe".into() } else { path };
    let mut command = Command::new(program);
    #[cfg(unix)]
    std::os::unix::process::CommandExt::arg0(&mut command, "qconv");
    command.arg(subcommand);
    command
}

fn template_worker() -> Command {
    let worker = command("template-worker");
    #[cfg(windows)]
    let worker = crate::windows::without_console(worker);
    worker
}

/// From now on, each model's chat template runs in a process of its own.
pub fn isolate_templates() {
    if qconv_model::isolate_templates(template_worker).is_err() {
        warn("qconv cannot start a copy of itself, so a faulty chat template could crash it");
    }
}
