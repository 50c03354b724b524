//! The command line: arguments, progress and messages. The work is done by the workspace's crates.

mod allocator;
mod arguments;
mod commands;
mod comparison;
mod output;
mod own_program;
mod progress;
mod prompt;
mod recipe;
mod report;
mod settings;
mod units;
#[cfg(windows)]
mod windows;

use std::process::ExitCode;

use qconv_error::Error;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;

/// Only qconv's own lines. Xet's would bury them, and its failures come back as errors.
fn start_log() {
    let lines = tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).with_target(false);
    let own = Targets::new().with_target("qconv", LevelFilter::INFO);
    let _ = tracing::subscriber::set_global_default(lines.log_internal_errors(false).finish().with(own));
}

fn main() -> ExitCode {
    #[cfg(windows)]
    return windows::start(run);
    #[cfg(not(windows))]
    run()
}

fn run() -> ExitCode {
    start_log();
    match recipe::arguments().and_then(commands::run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let error = Error::from(error);
            output::note(format_args!("error: {error}"));
            ExitCode::from(error.kind.exit_status())
        }
    }
}
