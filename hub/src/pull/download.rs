//! Brings one file into the cache: checks the copy there, or downloads, resumes and checks a new one.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use qconv_error::{Result, bail, ensure};
use qconv_format::lock::open_for_update;
use reqwest::blocking::Response;

use crate::cache::{RepoCache, disk_error, remove_file};
use crate::file::{CHUNK_BYTES, Hasher};
use crate::http::{Client, WHOLE, header};
use crate::pin::Pin;
use crate::range::Range;
use crate::retry::{Failure, retry_notice};
use crate::store::Store;
use crate::{HubFile, Stage};

/// Whole downloads of one file that may fail its hash. The first may only have resumed from damaged bytes.
const MAX_DAMAGED_DOWNLOADS: u32 = 3;
/// Resumptions in a row that may be answered with something other than the file, before all of it is asked for.
const MAX_STRAY_ANSWERS: u32 = 2;
const POLL: Duration = Duration::from_millis(50);

pub(super) struct Download<'a> {
    pub client: &'a Client<'a>,
    pub cache: &'a RepoCache,
    pub pin: &'a Pin,
    pub file: &'a HubFile,
    /// Set when another file has failed for good.
    pub cancelled: &'a AtomicBool,
}

impl Download<'_> {
    /// On success the snapshot has the file, with the hub's hash.
    pub(super) fn run(&self) -> Result<()> {
        let Self { cache, pin, file, .. } = self;
        // Reading takes no lock, so a complete cache may be read-only.
        if self.intact_copy()?.is_some_and(|copy| cache.link(&pin.commit, file, &copy).is_ok()) {
            return Ok(());
        }
        let _lock = self.lock()?;
        if let Some(copy) = self.intact_copy()? {
            return cache.link(&pin.commit, file, &copy).or_else(|_| cache.duplicate(&pin.commit, file, &copy));
        }
        self.discard_damaged()?;
        self.download()?;
        cache.keep_download(&pin.commit, file)
    }

    fn report(&self, stage: Stage, bytes: u64) {
        self.client.progress.update(&self.file.name, stage, bytes, self.file.size);
    }

    fn entry(&self) -> PathBuf {
        self.cache.snapshot(&self.pin.commit).join(&self.file.name)
    }

    fn intact_copy(&self) -> Result<Option<PathBuf>> {
        let entry = self.entry();
        if !entry.is_symlink() && self.is_intact(&entry)? {
            // Python notes no hash. Only an offline pull needs one, and the cache may be read-only.
            let _ = self.cache.note_hash(&self.pin.commit, self.file);
            return Ok(Some(entry));
        }
        for copy in self.cache.copies(self.file).into_iter().filter(|copy| *copy != entry) {
            if self.is_intact(&copy)? {
                return Ok(Some(copy));
            }
        }
        Ok(None)
    }

    fn is_intact(&self, path: &Path) -> Result<bool> {
        match self.file.matches(path, &|bytes| self.report(Stage::Checking, bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            checked => checked.map_err(|error| disk_error("read", path, &error)),
        }
    }

    /// A blob may be a link into a store that Python shares between repositories. Others may still link to it.
    fn discard_damaged(&self) -> Result<()> {
        let copies = [self.entry(), self.cache.blob(self.file)];
        if copies.iter().any(|path| path.exists()) {
            let warning =
                format!("the cached `{}` is damaged: it fails the hub's hash; fetching it again", self.file.name);
            self.client.progress.warn(&warning);
        }
        if let Some(store) = Store::open(&self.client.config.cache) {
            store.release(&self.cache.blob(self.file))?;
        }
        copies.iter().filter(|path| path.symlink_metadata().is_ok()).try_for_each(|path| remove_file(path))
    }

    fn lock(&self) -> Result<File> {
        loop {
            if let Some(lock) = self.cache.try_lock(self.file)? {
                return Ok(lock);
            }
            self.report(Stage::Waiting, 0);
            self.pause(POLL)?;
        }
    }

    fn ensure_wanted(&self) -> Result<()> {
        ensure!(!self.cancelled.load(Ordering::Relaxed), "cancelled");
        Ok(())
    }

    fn pause(&self, wait: Duration) -> Result<()> {
        let start = Instant::now();
        while let Some(left) = wait.checked_sub(start.elapsed()) {
            self.ensure_wanted()?;
            thread::sleep(left.min(POLL));
        }
        Ok(())
    }

    fn download(&self) -> Result<()> {
        let HubFile { name, hash: expected, .. } = self.file;
        let progress = self.client.progress;
        let path = self.cache.partial_blob(self.file);
        let mut partial = PartialFile::open(path, self.file, &|bytes| self.report(Stage::Checking, bytes))?;
        let ensure_unmoved = || self.ensure_wanted().and_then(|()| self.pin.ensure_unmoved(self.client, name));
        let mut damaged = 0;
        loop {
            self.fill(&mut partial).or_else(|error| ensure_unmoved().and(Err(error)))?;
            let found = partial.hasher.hash();
            if found == *expected {
                return partial.close();
            }
            partial.restart()?;
            ensure_unmoved()?;
            damaged += 1;
            ensure!(
                damaged < MAX_DAMAGED_DOWNLOADS,
                "`{name}` arrived damaged {damaged} times: its hash is {found}, and the hub lists {expected}",
                hint = "a mirror or proxy may hold a bad copy; check HF_ENDPOINT, or try again later"
            );
            progress.warn(&format!("`{name}` arrived damaged: it fails the hub's hash; fetching it again"));
        }
    }

    /// Transfers until the file has its full length, for as long as transfers keep getting further.
    fn fill(&self, partial: &mut PartialFile) -> Result<()> {
        let subject = format!("`{}` of `{}`", self.file.name, self.client.repo);
        let size = self.file.size;
        let mut failures = 0;
        let mut furthest = partial.length;
        while partial.length < size {
            let Err(failure) = self.transfer(partial, &subject) else { break };
            ensure!(failure.is_transient(), failure);
            if partial.length > furthest {
                furthest = partial.length;
                failures = 0;
            }
            let Some(wait) = self.client.backoff().wait(&failure, failures) else {
                let kept = partial.length;
                let hint = format!("check the connection and pull again; the {kept} of {size} bytes so far are kept");
                bail!(failure.error.context(format!("cannot download {subject}")).with_hint(hint));
            };
            failures += 1;
            self.client.progress.warn(&retry_notice(&subject, &failure, wait));
            self.pause(wait)?;
        }
        Ok(())
    }

    fn transfer(&self, partial: &mut PartialFile, subject: &str) -> Result<(), Failure> {
        self.report(Stage::Downloading, partial.length);
        let offset = if partial.stray_answers < MAX_STRAY_ANSWERS { partial.length } else { 0 };
        let mut response = self.pin.get(self.client, &self.file.name, &(offset..WHOLE.end), subject)?;
        self.align(partial, &response)?;
        let may_be_a_slice = offset > 0 && header(&response, "content-range").is_none();
        let mut buffer = vec![0; CHUNK_BYTES];
        while partial.length < self.file.size {
            self.ensure_wanted()?;
            let wanted = (self.file.size - partial.length).min(CHUNK_BYTES as u64) as usize;
            match response.read(&mut buffer[..wanted]).map_err(Failure::broken)? {
                0 if may_be_a_slice => return Err(partial.reject_range()),
                0 => return Err(Failure::transient("the transfer ended early")),
                count => partial.append(&buffer[..count])?,
            }
            self.report(Stage::Downloading, partial.length);
        }
        Ok(())
    }

    /// Makes the partial file end where the response begins.
    fn align(&self, partial: &mut PartialFile, response: &Response) -> Result<(), Failure> {
        let size = self.file.size;
        let is_web_page = header(response, "content-type").is_some_and(|kind| kind.starts_with("text/html"));
        match Range::of(response) {
            // The rest of the file, with nothing to say so.
            Range { start: Some(0), total } if partial.length > 0 && total == Some(size - partial.length) => {
                return Err(partial.reject_range());
            }
            // An error page sent as a success must not cost what has already arrived.
            Range { start: Some(0), total: Some(offered) } if offered != size => {
                partial.stray_answers += 1;
                return Err(Failure::transient(format!("the server offers {offered} bytes, and the hub lists {size}")));
            }
            Range { start: Some(0), total: None } if partial.length > 0 && is_web_page => {
                partial.stray_answers += 1;
                return Err(Failure::transient("the server sends a web page in place of the file"));
            }
            Range { start: Some(0), .. } => partial.restart()?,
            Range { start, total } if start == Some(partial.length) && total.is_none_or(|total| total == size) => {}
            _ => return Err(partial.reject_range()),
        }
        partial.stray_answers = 0;
        Ok(())
    }
}

/// The beginning of a file on disk, and the hash of exactly those bytes.
struct PartialFile<'a> {
    of: &'a HubFile,
    path: PathBuf,
    file: File,
    length: u64,
    hasher: Hasher,
    /// Answers in a row that held something other than the file.
    stray_answers: u32,
}

impl<'a> PartialFile<'a> {
    fn open(path: PathBuf, of: &'a HubFile, on_progress: &dyn Fn(u64)) -> Result<Self> {
        let mut file = open_for_update(&path).map_err(|error| disk_error("create", &path, &error))?;
        let mut hasher = of.hasher();
        let length = hasher.read_all(&mut file, on_progress).map_err(|error| disk_error("read", &path, &error))?;
        let mut partial = Self { of, path, file, length, hasher, stray_answers: 0 };
        if length > of.size {
            partial.restart()?;
        }
        Ok(partial)
    }

    fn written(&self, outcome: io::Result<()>) -> Result<()> {
        outcome.map_err(|error| disk_error("write", &self.path, &error))
    }

    fn restart(&mut self) -> Result<()> {
        self.length = 0;
        self.hasher = self.of.hasher();
        let outcome = self.file.set_len(0).and_then(|()| self.file.rewind());
        self.written(outcome)
    }

    /// Starts over, since the same request would get the same answer.
    fn reject_range(&mut self) -> Failure {
        let cause = "the server did not send the range asked for, so the file starts over";
        self.restart().map_or_else(Failure::from, |()| Failure::transient(cause))
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.length += bytes.len() as u64;
        self.hasher.update(bytes);
        let outcome = self.file.write_all(bytes);
        self.written(outcome)
    }

    /// On Windows, a file that is open for writing keeps its readers out.
    fn close(self) -> Result<()> {
        self.written(self.file.sync_all())
    }
}
