//! Renaming and deleting where Windows refuses it for whatever is open.
//!
//! A virus scanner or an indexer opens each new file for a moment. Meanwhile the file may be neither renamed nor
//! deleted, and no folder above it can be renamed. Other systems do not mind, and get a single try.

use std::path::Path;
use std::time::Duration;
use std::{fs, io, thread};

/// These add up to five seconds.
const WAITS_MS: [u64; 9] = [10, 20, 40, 80, 150, 300, 700, 1200, 2500];
/// `ERROR_ACCESS_DENIED`, `ERROR_SHARING_VIOLATION`, `ERROR_LOCK_VIOLATION` and `ERROR_DIR_NOT_EMPTY`.
const WINDOWS_CODES: [i32; 4] = [5, 32, 33, 145];

fn may_be_busy(error: &io::Error) -> bool {
    cfg!(windows) && error.raw_os_error().is_some_and(|code| WINDOWS_CODES.contains(&code))
}

/// The next move after `error`, which is the `usual` one unless a file may be open elsewhere.
pub fn hint<'a>(error: &io::Error, usual: &'a str) -> &'a str {
    let close = "close any program that has it or a file in it open, check its permissions, and repeat the command";
    if may_be_busy(error) { close } else { usual }
}

/// Repeats `attempt` for some seconds while it fails as it would for a file that is open elsewhere.
pub fn patiently<T>(attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    repeat_while(may_be_busy, &WAITS_MS, attempt)
}

fn repeat_while<T>(
    is_passing: fn(&io::Error) -> bool,
    waits_ms: &[u64],
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    for &wait in waits_ms {
        match attempt() {
            Err(error) if is_passing(&error) => thread::sleep(Duration::from_millis(wait)),
            outcome => return outcome,
        }
    }
    attempt()
}

/// As on Unix, a file replaces a file, and a folder an empty folder.
pub fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    if cfg!(windows) && from.as_ref().is_dir() {
        // The rename reports whatever stays in its way.
        let _ = fs::remove_dir(&to);
    }
    patiently(|| fs::rename(&from, &to))
}

pub fn remove_file(path: impl AsRef<Path>) -> io::Result<()> {
    patiently(|| fs::remove_file(&path))
}

pub fn remove_dir_all(path: impl AsRef<Path>) -> io::Result<()> {
    patiently(|| fs::remove_dir_all(&path))
}

#[cfg(test)]
mod tests {
    use io::ErrorKind::{NotFound, ResourceBusy};

    use super::*;

    #[test]
    fn only_a_passing_failure_is_tried_again_and_not_for_ever() {
        let outcome = |failures: &[io::ErrorKind]| {
            let mut failures = failures.iter();
            let attempt = || failures.next().map_or(Ok(()), |&kind| Err(kind.into()));
            repeat_while(|error| error.kind() == ResourceBusy, &[0, 0], attempt).map_err(|error| error.kind())
        };
        assert_eq!(outcome(&[ResourceBusy; 2]), Ok(()));
        assert_eq!(outcome(&[ResourceBusy; 3]), Err(ResourceBusy));
        assert_eq!(outcome(&[ResourceBusy, NotFound]), Err(NotFound));
    }
}
