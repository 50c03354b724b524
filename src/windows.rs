//! Makes a process on Windows behave as it does elsewhere.

use std::os::windows::process::CommandExt;
use std::process::{Command, ExitCode};
use std::{panic, thread};

use windows_sys::Win32::System::Diagnostics::Debug::{SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX, SetErrorMode};
use windows_sys::Win32::System::Threading::DETACHED_PROCESS;

/// As on Linux and macOS. Windows gives the main thread as little as 1 MiB.
const STACK_BYTES: usize = 8 << 20;

pub fn start(run: fn() -> ExitCode) -> ExitCode {
    // A worker that crashes must end, and not wait for someone to close a dialog.
    // SAFETY: it only sets flags of this process.
    unsafe { SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX) };
    match thread::Builder::new().name("main".into()).stack_size(STACK_BYTES).spawn(run) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)),
        Err(_) => run(),
    }
}

/// Ctrl-C ends every process of a console, and this one should outlast it while the last replies are finished.
pub fn without_console(mut command: Command) -> Command {
    command.creation_flags(DETACHED_PROCESS);
    command
}
