//! Starting a copy of qconv, for work whose crash must not end the command.

use std::process::Command;

pub fn command(subcommand: &str) -> Command {
    // That link still leads to the running program after an upgrade has replaced its file.
    let is_linux = cfg!(target_os = "linux");
    let program = if is_linux { "/proc/self/exe".into() } else { std::env::current_exe().unwrap_or_default() };
    let mut command = Command::new(program);
    #[cfg(unix)]
    std::os::unix::process::CommandExt::arg0(&mut command, "qconv");
    command.arg(subcommand);
    command
}
