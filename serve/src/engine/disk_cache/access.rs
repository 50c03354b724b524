//! Keeps the folder from other users, since keys and values give away the text that they came from.

use std::fs::DirEntry;
use std::io;
use std::path::Path;

use qconv_format::private::{close_folder, create_folder, is_closed};

/// Makes sure that there is a folder which only its owner can enter, and in which files can be made.
pub(super) fn claim(folder: &Path, is_own_file: fn(&str) -> bool) -> io::Result<()> {
    if folder.exists() && !folder.is_dir() {
        return Err(io::Error::other("it is not a folder"));
    }
    create_folder(folder)?;
    close_to_others(folder, is_own_file)?;
    tempfile::tempfile_in(folder).map(drop)
}

/// A folder that has another use, such as `/tmp`, is refused and left as it is.
fn close_to_others(folder: &Path, is_own_file: fn(&str) -> bool) -> io::Result<()> {
    if is_closed(folder)? {
        return Ok(());
    }
    for entry in folder.read_dir()? {
        let entry = entry?;
        let is_foreign =
            entry.file_type().is_ok_and(|kind| !kind.is_file()) || is_anothers(&entry, folder).unwrap_or(false);
        if is_foreign || !entry.file_name().to_str().is_some_and(is_own_file) {
            return Err(io::Error::other("other users can enter it, and it holds other files"));
        }
    }
    close_folder(folder)?;
    is_closed(folder)?.then_some(()).ok_or_else(|| io::Error::other("its file system cannot keep other users out"))
}

#[cfg(unix)]
fn is_anothers(file: &DirEntry, folder: &Path) -> io::Result<bool> {
    use std::os::unix::fs::MetadataExt;
    Ok(file.metadata()?.uid() != folder.metadata()?.uid())
}

/// Closing a folder does not close the files in it, and one that may not even be asked about is not ours.
#[cfg(windows)]
fn is_anothers(file: &DirEntry, _: &Path) -> io::Result<bool> {
    Ok(!is_closed(&file.path()).unwrap_or(false))
}
