//! A file that is read for hours, and must stay what it was when it was opened.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use qconv_error::{Result, ensure};
use safetensors::SafeTensorError;
use sha2::{Digest, Sha256};

use crate::files::cannot_read;

const HASHED_AT_ONCE: usize = 1 << 20;
/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Every read gives the bytes that the file had when it was opened, or fails. So nothing that is computed from them,
/// and kept under the file's hash, can come from other contents. A map could promise neither that nor an error.
#[derive(Debug)]
pub struct InputFile {
    path: PathBuf,
    file: File,
    opened: Metadata,
    hashed: Mutex<Option<Hashed>>,
}

#[derive(Debug)]
struct Hashed {
    sha256: String,
    changed_at: (i64, i64),
}

/// The tensors of a safetensors file.
pub struct SafetensorsHeader {
    /// Where their offsets count from.
    pub data_start: usize,
    pub tensors: safetensors::tensor::Metadata,
}

impl InputFile {
    /// Follows links. Anything but an ordinary file is [`io::ErrorKind::InvalidInput`].
    pub fn open(path: &Path) -> io::Result<Self> {
        // Opening a pipe could wait for ever.
        if !path.metadata()?.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not an ordinary file"));
        }
        let file = open_steady(path)?;
        Ok(Self { path: path.to_owned(), opened: file.metadata()?, file, hashed: Mutex::default() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> usize {
        self.opened.len() as usize
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        let outcome = read_exact_at(&self.file, &mut bytes, range.start as u64);
        // The system stamps a file before it changes the contents, so a look afterwards misses nothing.
        self.check_unchanged()?;
        outcome.map(|()| bytes).map_err(|error| self.unreadable(error))
    }

    /// The first bytes, or all of a shorter file.
    pub fn head(&self, length: usize) -> Result<Vec<u8>> {
        self.read(0..length.min(self.size()))
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        self.read(0..self.size())
    }

    /// Tells `advance` each piece's length.
    pub fn sha256(&self, advance: impl Fn(u64)) -> Result<String> {
        let changed_at = changed_at(&self.metadata()?);
        let sha256 = self.hash_now(advance);
        self.check_unchanged()?;
        let sha256 = sha256?;
        let mut hashed = self.hashed.lock().unwrap_or_else(PoisonError::into_inner);
        hashed.get_or_insert(Hashed { sha256: sha256.clone(), changed_at });
        Ok(sha256)
    }

    fn hash_now(&self, advance: impl Fn(u64)) -> Result<String> {
        let mut hasher = Sha256::new();
        let mut buffer = vec![0; HASHED_AT_ONCE.min(self.size())];
        for start in (0..self.size()).step_by(HASHED_AT_ONCE) {
            let piece = &mut buffer[..HASHED_AT_ONCE.min(self.size() - start)];
            read_exact_at(&self.file, piece, start as u64).map_err(|error| self.unreadable(error))?;
            hasher.update(&piece);
            advance(piece.len() as u64);
        }
        Ok(hex::encode(hasher.finalize()))
    }

    /// Maps the file while `parse` runs, for a header that does not say how long it is. Keep that short.
    pub fn peek<T>(&self, parse: impl FnOnce(&[u8]) -> T) -> Result<T> {
        // SAFETY: the map is only read and ends with this call, and what came from a changed file is dropped.
        let map = unsafe { memmap2::Mmap::map(&self.file) }.map_err(|error| self.unreadable(error))?;
        let parsed = parse(&map);
        self.check_unchanged().map(|()| parsed)
    }

    /// Checks as the safetensors crate does, which wants the whole file. The inner error is about the contents.
    pub fn safetensors_header(&self) -> Result<Result<SafetensorsHeader, SafeTensorError>> {
        let start = size_of::<u64>();
        let data_start = match self.head(start)?.try_into().map(u64::from_le_bytes) {
            Err(_) => return Ok(Err(SafeTensorError::HeaderTooSmall)),
            Ok(length) if length > MAX_HEADER_BYTES => return Ok(Err(SafeTensorError::HeaderTooLarge)),
            Ok(length) => start + length as usize,
        };
        let Some(data_bytes) = self.size().checked_sub(data_start) else {
            return Ok(Err(SafeTensorError::InvalidHeaderLength));
        };
        Ok(match serde_json::from_slice::<safetensors::tensor::Metadata>(&self.read(start..data_start)?) {
            Ok(tensors) if tensors.data_len() == data_bytes => Ok(SafetensorsHeader { data_start, tensors }),
            Ok(_) => Err(SafeTensorError::MetadataIncompleteBuffer),
            Err(error) => Err(SafeTensorError::InvalidHeaderDeserialization(error)),
        })
    }

    fn check_unchanged(&self) -> Result<()> {
        let mut hashed = self.hashed.lock().unwrap_or_else(PoisonError::into_inner);
        let now = self.metadata()?;
        let mut is_same = now.len() == self.opened.len() && now.modified().ok() == self.opened.modified().ok();
        // A writer can put the time of modification back, but not that of the last change. Renaming, linking and new
        // permissions move the latter too, so only the contents tell.
        if let Some(hashed) = hashed.as_mut().filter(|hashed| is_same && hashed.changed_at != changed_at(&now)) {
            is_same = self.hash_now(|_| {})? == hashed.sha256;
            if is_same {
                hashed.changed_at = changed_at(&now);
            }
        }
        ensure!(
            is_same,
            "`{}` changed while qconv was reading it",
            self.path.display(),
            hint = "let whatever writes to it finish, and repeat the command"
        );
        Ok(())
    }

    fn metadata(&self) -> Result<Metadata> {
        self.file.metadata().map_err(|error| self.unreadable(error))
    }

    fn unreadable(&self, error: io::Error) -> anyhow::Error {
        cannot_read(&self.path, "check that disk, and repeat the command")(error)
    }
}

#[cfg(unix)]
fn open_steady(path: &Path) -> io::Result<File> {
    File::open(path)
}

/// Windows may not stamp a file until its writer closes it, but it can keep writers out.
#[cfg(windows)]
fn open_steady(path: &Path) -> io::Result<File> {
    use std::os::windows::fs::OpenOptionsExt;

    use windows_sys::Win32::Storage::FileSystem::{FILE_SHARE_DELETE, FILE_SHARE_READ};
    File::options().read(true).share_mode(FILE_SHARE_READ | FILE_SHARE_DELETE).open(path)
}

#[cfg(unix)]
fn changed_at(file: &Metadata) -> (i64, i64) {
    use std::os::unix::fs::MetadataExt;
    (file.ctime(), file.ctime_nsec())
}

/// Nobody can write to a file that [`open_steady`] holds.
#[cfg(windows)]
fn changed_at(_: &Metadata) -> (i64, i64) {
    (0, 0)
}

#[cfg(unix)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut bytes[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => done += length,
        }
    }
    Ok(())
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn an_edit_is_found_even_if_backdated_and_a_replacement_or_a_link_changes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("weights");
        fs::write(&path, "first").unwrap();
        let replaced = InputFile::open(&path).unwrap();
        fs::remove_file(&path).unwrap();
        fs::write(&path, "other").unwrap();
        assert_eq!(replaced.read_all().unwrap(), b"first");

        let edited = InputFile::open(&path).unwrap();
        let writer = File::options().write(true).open(&path).unwrap();
        edited.sha256(|_| {}).unwrap();
        // The file system's clock is coarse.
        let until_stamped = |change: &dyn Fn()| {
            let before = changed_at(&writer.metadata().unwrap());
            while changed_at(&writer.metadata().unwrap()) == before {
                change();
            }
        };
        until_stamped(&|| {
            fs::hard_link(&path, folder.path().join("link")).unwrap();
            fs::remove_file(folder.path().join("link")).unwrap();
        });
        assert_eq!(edited.read_all().unwrap(), b"other");
        until_stamped(&|| {
            writer.write_all_at(b"O", 0).unwrap();
            writer.set_modified(edited.opened.modified().unwrap()).unwrap();
        });
        assert!(edited.read(3..5).unwrap_err().to_string().contains("weights` changed while"));
    }
}
