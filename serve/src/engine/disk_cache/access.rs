//! Keeps the folder from other users, since keys and values give away the text that they came from.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// For writing a file that only its owner can open.
pub(super) fn private_file() -> OpenOptions {
    let mut options = File::options();
    #[cfg(unix)]
    options.mode(0o600);
    options.write(true);
    options
}

/// Makes sure that there is a folder which only its owner can enter, and in which files can be made.
pub(super) fn claim(folder: &Path, is_own_file: fn(&str) -> bool) -> io::Result<()> {
    if folder.exists() && !folder.is_dir() {
        return Err(io::Error::other("it is not a folder"));
    }
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    builder.mode(0o700);
    builder.recursive(true).create(folder)?;
    close_to_others(folder, is_own_file)?;
    tempfile::tempfile_in(folder).map(drop)
}

/// A folder that has another use, such as `/tmp`, is refused and left as it is.
#[cfg(unix)]
fn close_to_others(folder: &Path, is_own_file: fn(&str) -> bool) -> io::Result<()> {
    let is_closed = || folder.metadata().map(|metadata| metadata.mode() & 0o077 == 0);
    if is_closed()? {
        return Ok(());
    }
    let owner = folder.metadata()?.uid();
    for entry in folder.read_dir()? {
        let entry = entry?;
        let is_foreign = entry.metadata().is_ok_and(|metadata| !metadata.is_file() || metadata.uid() != owner);
        if is_foreign || !entry.file_name().to_str().is_some_and(is_own_file) {
            return Err(io::Error::other("other users can enter it, and it holds other files"));
        }
    }
    std::fs::set_permissions(folder, PermissionsExt::from_mode(0o700))?;
    is_closed()?.then_some(()).ok_or_else(|| io::Error::other("its file system cannot keep other users out"))
}

/// The folder inherits its parent's access list.
#[cfg(not(unix))]
fn close_to_others(_: &Path, _: fn(&str) -> bool) -> io::Result<()> {
    Ok(())
}
