//! Locks on files, which the system frees when their holder dies.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use same_file::Handle;

use crate::busy::patiently;

/// How often a lock that nobody holds for work is tried again.
const LOOKS: usize = 200;

/// Opens a file as it is, or creates it and its folder. Windows cannot lock one that is opened for appending.
pub fn open_for_update(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    patiently(|| File::options().read(true).write(true).create(true).truncate(false).open(path))
}

/// Locks `file`, which was opened at `path`, until the result is dropped. `None` while another process has it.
pub fn try_lock(file: File, path: &Path) -> io::Result<Option<File>> {
    let mut outcome = file.try_lock();
    // Only `is_locked` shares the lock, and it lets go at once.
    for _ in 0..LOOKS {
        if !matches!(outcome, Err(TryLockError::WouldBlock)) || is_locked(path) {
            break;
        }
        thread::sleep(Duration::from_millis(10));
        outcome = file.try_lock();
    }
    match outcome {
        // A holder may move or delete the file as it lets go, and a lock on that file excludes nobody.
        Ok(()) => Ok(is_named(&file, path).then_some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        // Some network file systems have no locks.
        Err(TryLockError::Error(error)) if error.kind() == io::ErrorKind::Unsupported => Ok(Some(file)),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Removes a folder that holds nothing but the file `lock`, which is `held`.
///
/// The file goes while it is locked, so that nobody else takes it first. It is closed before the folder goes, because
/// Windows may keep a deleted file's name until then.
pub fn remove_locked_folder(folder: &Path, held: impl Sized) -> io::Result<()> {
    let removed = fs::remove_file(folder.join("lock"));
    drop(held);
    removed.and_then(|()| fs::remove_dir(folder))
}

/// Whether a process has it from [`try_lock`].
pub fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Whether `path` itself, and not what it links to, is still that file.
pub(crate) fn is_named(file: &File, path: &Path) -> bool {
    let handles = (file.try_clone().and_then(Handle::from_file), Handle::from_path(path));
    !path.is_symlink() && matches!(handles, (Ok(held), Ok(named)) if held == named)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_excludes_others_but_one_who_looks_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lock");
        let take = || try_lock(open_for_update(&path).unwrap(), &path).unwrap();
        let looking = open_for_update(&path).unwrap();
        looking.lock_shared().unwrap();
        let held = thread::scope(|scope| {
            let taking = scope.spawn(take);
            thread::sleep(Duration::from_millis(20));
            drop(looking);
            taking.join().unwrap()
        });
        assert!(held.is_some() && is_locked(&path) && take().is_none());
    }
}
