//! What qconv leaves under its home for later runs: where its work lies, even after a kill, and the server's key.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use qconv_error::{Result, ensure, error};
use qconv_format::lock::{open_for_update, remove_locked_folder, try_lock};
use qconv_format::{busy, canonical, hash_bytes, private};
use serde::Serialize;

use super::{entries, home};

/// A file for each output, so that commands which run at once need no lock.
const OUTPUTS_FOLDER: &str = "outputs";
pub(super) const SCRATCH_FOLDER: &str = "publishing";

fn short_hash(bytes: &[u8]) -> String {
    hash_bytes(bytes)[..16].to_owned()
}

/// Lets `qconv list` find an output outside the home, and the unfinished work beside it.
pub fn record_output(path: &Path) {
    let write = || -> Result<()> {
        let path = std::path::absolute(path)?;
        let folder = home()?.join(OUTPUTS_FOLDER);
        let path = path.as_os_str().as_encoded_bytes();
        fs::create_dir_all(&folder)?;
        Ok(fs::write(folder.join(short_hash(path)), path)?)
    };
    // The command does not depend on it, and warns elsewhere of a home that cannot be written.
    let _ = write();
}

fn decode_path(bytes: Vec<u8>) -> Option<PathBuf> {
    #[cfg(unix)]
    return Some(<std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(bytes).into());
    #[cfg(not(unix))]
    return String::from_utf8(bytes).ok().map(PathBuf::from);
}

/// With links and `..` resolved, as the writers resolve them.
pub(super) fn outputs() -> Vec<PathBuf> {
    let read = |record: PathBuf| {
        let path = decode_path(fs::read(record).ok()?)?;
        canonical(&path).ok().or_else(|| Some(canonical(path.parent()?).ok()?.join(path.file_name()?)))
    };
    home().map(|home| entries(&home.join(OUTPUTS_FOLDER)).filter_map(read).collect()).unwrap_or_default()
}

/// Replaces a JSON file under the home, whole or not at all.
pub fn save(name: &str, value: &impl Serialize) -> Result<()> {
    Ok(private::replace(&home()?.join(name), &serde_json::to_vec(value)?)?)
}

/// An empty folder for the files that a publish adds. It goes when this is dropped, or with the next like publish.
pub struct Scratch {
    root: PathBuf,
    pub folder: PathBuf,
    lock: Option<File>,
}

impl Scratch {
    pub fn open(target: &str) -> Result<Self> {
        let identity = std::path::absolute(target).unwrap_or_default();
        let root = home()?.join(SCRATCH_FOLDER).join(short_hash(identity.as_os_str().as_encoded_bytes()));
        let failed =
            |error| error!("cannot write `{}`: {error}", root.display(), hint = "set QCONV_HOME to another folder");
        let path = root.join("lock");
        let lock = open_for_update(&path).and_then(|file| try_lock(file, &path)).map_err(failed)?;
        let lock =
            lock.ok_or_else(|| error!("another qconv is publishing to `{target}`", hint = "wait for it to finish"))?;
        let folder = root.join("files");
        if folder.exists() {
            busy::remove_dir_all(&folder).map_err(failed)?;
        }
        fs::create_dir(&folder).map_err(failed)?;
        Ok(Self { root, folder, lock: Some(lock) })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // `qconv list` shows whatever stays.
        let _ = busy::remove_dir_all(&self.folder);
        let _ = remove_locked_folder(&self.root, self.lock.take());
    }
}

/// The key of a server that was given none, and its file. It is the same at every start, so that clients keep working.
pub fn kept_api_key() -> Result<(String, PathBuf)> {
    let path = home()?.join("api-key");
    let made = if path.exists() { Ok(()) } else { make_api_key(&path) };
    let shown = path.display();
    let hint = "give --api-key, or set QCONV_HOME to a folder of yours";
    let text = made.and_then(|()| fs::read_to_string(&path));
    let text = text.map_err(|error| error!("cannot keep an API key in `{shown}`: {error}", hint = hint))?;
    let key = text.trim().to_owned();
    ensure!(
        !key.is_empty() && key.chars().all(|letter| letter.is_ascii_graphic()),
        "`{shown}` does not hold an API key",
        hint = "delete it, and the next start makes a new one"
    );
    Ok((key, path))
}

fn make_api_key(path: &Path) -> io::Result<()> {
    let mut secret = [0; 24];
    getrandom::fill(&mut secret).map_err(|error| io::Error::other(error.to_string()))?;
    match private::write_new(path, format!("sk-{}\n", hex::encode(secret)).as_bytes()) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        // Two servers that start together share the first one's key.
        _ => Ok(()),
    }
}
