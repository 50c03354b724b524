//! Files and folders that only their owner can open: by their mode on Unix, and by their access list on Windows.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub use system::{close_folder, create_folder, is_closed, open_file};
use tempfile::NamedTempFile;

use crate::busy::patiently;

/// Writes a secret, whole or not at all. Fails with [`io::ErrorKind::AlreadyExists`] rather than replace a file.
pub fn write_new(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (file, path) = stage(path, bytes)?;
    file.as_file().sync_all()?;
    let mut staged = Some(file.into_temp_path());
    patiently(|| {
        let outcome = staged.take().expect("a failure gives it back").persist_noclobber(&path);
        outcome.map_err(|failure| {
            staged = Some(failure.path);
            failure.error
        })
    })
}

/// Writes or replaces a file, whole or not at all.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (file, path) = stage(path, bytes)?;
    crate::busy::rename(file.into_temp_path(), path)
}

/// The bytes under another name in the same folder, and the path to give them.
fn stage(path: &Path, bytes: &[u8]) -> io::Result<(NamedTempFile, PathBuf)> {
    let path = std::path::absolute(path)?;
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidFilename)?;
    fs::create_dir_all(folder)?;
    // `tempfile` hands paths to Windows as they are, and a long one needs the prefix that this adds.
    let folder = crate::paths::resolve(folder)?;
    let mut file = tempfile::Builder::new().make_in(&folder, create_secret)?;
    file.write_all(bytes)?;
    Ok((file, folder.join(name)))
}

fn create_secret(path: &Path) -> io::Result<File> {
    #[cfg(unix)]
    return open_file().create_new(true).open(path);
    #[cfg(windows)]
    return system::create_closed_file(path);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_closed_to_others_and_is_replaced_only_on_request() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keys/secret");
        write_new(&path, b"first").unwrap();
        assert_eq!(write_new(&path, b"second").unwrap_err().kind(), io::ErrorKind::AlreadyExists);
        assert!(is_closed(&path).unwrap() && fs::read(&path).unwrap() == b"first");
        replace(&path, b"third").unwrap();
        assert!(is_closed(&path).unwrap() && fs::read(&path).unwrap() == b"third");
        assert_eq!(folder.path().join("keys").read_dir().unwrap().count(), 1);
    }
}
