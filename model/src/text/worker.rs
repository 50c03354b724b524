//! The process in which an isolated template runs.
//!
//! It reads lines of JSON: a [`Program`], and then the variables of each render. It gives an [`Answer`] to each line,
//! or ends with an exit code that names the limit which the template broke.

use std::io::{Write, stdin, stdout};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{process, thread};

use qconv_error::{Error, Result, error};

use super::deadline::{PATIENCE, STACK_BYTES};
use super::jinja::{self, Program, Variables};

/// Above all that the fuel pays for.
pub(super) const MAX_MEMORY_MIB: u64 = 1024;
pub(super) const OUT_OF_MEMORY: i32 = 10;
pub(super) const OUT_OF_TIME: i32 = 11;
/// A thread fills some tens of megabytes in this time.
const POLL: Duration = Duration::from_millis(10);

/// A render's text, or the message and the hint of its error.
pub(super) type Answer = Result<String, (String, Option<String>)>;

/// All that the program given to [`isolate_templates`](crate::isolate_templates) has to do. It takes over standard
/// input and output, returns when the input ends, and may end the process.
pub fn run_template_worker() -> Result<()> {
    // Where memory runs out before the limit, Linux then kills this process and not the far larger server.
    #[cfg(target_os = "linux")]
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    let mut lines = stdin().lines();
    let Some(first) = lines.next() else { return Ok(()) };
    let program: Program = serde_json::from_str(&first?)?;
    let environment = match watch(|| program.compile()) {
        Ok(environment) => environment,
        Err(error) => return answer(Err(error)),
    };
    answer(Ok(String::new()))?;
    for line in lines {
        answer(match serde_json::from_str::<Variables>(&line?) {
            Ok(variables) => watch(|| jinja::render(&environment, variables)),
            Err(_) => {
                Err(error!("the conversation nests too deeply", hint = "flatten its tools and their arguments").into())
            }
        })?;
    }
    Ok(())
}

fn answer(result: Result<String>) -> Result<()> {
    let answer: Answer = result.map_err(Error::from).map_err(|error| (error.message, error.hint));
    let mut output = stdout().lock();
    output.write_all(serde_json::to_string(&answer)?.as_bytes())?;
    output.write_all(b"\n")?;
    Ok(output.flush()?)
}

/// A thread cannot be stopped, so one that breaks a limit takes the process with it.
fn watch<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let start = Instant::now();
    thread::scope(|scope| {
        thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || drop(sender.send(work())))?;
        loop {
            let done = receiver.recv_timeout(POLL);
            // Also after a short render, since values that hold themselves are never freed.
            if memory_kib().is_some_and(|used| used > MAX_MEMORY_MIB << 10) {
                process::exit(OUT_OF_MEMORY);
            }
            match done {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) if start.elapsed() < PATIENCE => {}
                Err(RecvTimeoutError::Timeout) => process::exit(OUT_OF_TIME),
                Err(RecvTimeoutError::Disconnected) => process::exit(1),
            }
        }
    })
}

/// What this process has committed, whether in memory or in the page file.
#[cfg(windows)]
fn memory_kib() -> Option<u64> {
    use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
    use windows_sys::Win32::System::Threading::GetCurrentProcess;
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    let size = size_of_val(&counters) as u32;
    // SAFETY: the call is given the size of what it fills.
    let is_filled = unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size) } != 0;
    is_filled.then_some(counters.PagefileUsage as u64 >> 10)
}

/// `None` except on Linux.
#[cfg(unix)]
fn memory_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let figure = |label| status.split_once(label)?.1.split_whitespace().next()?.parse::<u64>().ok();
    Some(figure("VmRSS:")? + figure("VmSwap:").unwrap_or(0))
}
