//! A snapshot from the cache alone. The cache knows each file's hash, so files can still be checked.

use std::path::PathBuf;
use std::{fs, slice};

use qconv_error::{Error, Result, bail, ensure, error};
use qconv_format::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, MANIFEST_FILE};

use super::job::{PullJob, Weights};
use crate::cache::disk_error;
use crate::select::{self, CONFIG, INDEX, INDEX_FILES, SINGLE_WEIGHTS};
use crate::{HubFile, Snapshot, Stage};

const HINT: &str = "pull it again with the hub reachable and HF_HUB_OFFLINE unset";

pub(super) struct Cached<'a> {
    pub job: &'a PullJob<'a>,
    pub commit: String,
    pub folder: PathBuf,
}

impl<'a> Cached<'a> {
    pub(super) fn find(job: &'a PullJob<'a>) -> Result<Self> {
        let PullJob { config, repo, cache, .. } = job;
        match cache.commit_of(repo.revision()).filter(|commit| cache.snapshot(commit).is_dir()) {
            Some(commit) => Ok(Self { job, folder: cache.snapshot(&commit), commit }),
            None => bail!("`{repo}` is not in the cache at `{}`", config.cache.display(), hint = HINT),
        }
    }

    /// Whether every file is there, without the cost of hashing the weights.
    pub(super) fn looks_complete(&self) -> bool {
        if self.is_adapter() {
            return self.adapter_files().is_ok();
        }
        if self.has(MANIFEST_FILE) {
            return self.artifact_files("").is_ok();
        }
        self.file(CONFIG).is_ok() && self.other_files().is_ok()
    }

    pub(super) fn snapshot(self, check_config: &dyn Fn(&[u8]) -> Result<()>) -> Result<Snapshot> {
        if self.is_adapter() {
            return Ok(self.job.snapshot(&self.commit, self.verified(self.adapter_files()?)?));
        }
        if self.has(MANIFEST_FILE) {
            return self.artifact("");
        }
        if !self.has(CONFIG) {
            // With sizes or GGUF files, this fails and lists them.
            self.choose_gguf()?;
        }
        let config = self.file(CONFIG)?;
        self.verify_all(slice::from_ref(&config))?;
        self.job.check_config_in(&self.folder, check_config)?;
        let mut files = self.verified(self.other_files()?)?;
        files.push(config);
        Ok(self.job.snapshot(&self.commit, files))
    }

    /// True also of a link or a hash whose bytes are gone: that file is missing, not absent from the repository.
    fn has(&self, name: &str) -> bool {
        self.folder.join(name).symlink_metadata().is_ok() || self.job.cache.noted_hash(&self.commit, name).is_some()
    }

    fn is_adapter(&self) -> bool {
        self.job.is_for_an_adapter(|name| self.has(name))
    }

    fn adapter_files(&self) -> Result<Vec<HubFile>> {
        let optional = select::optional_files(self.job.model_files).into_iter().filter(|name| self.has(name));
        optional.chain([ADAPTER_CONFIG, ADAPTER_WEIGHTS]).map(|name| self.file(name)).collect()
    }

    /// The artifact whose files' names start with `prefix`.
    pub(super) fn artifact(&self, prefix: &str) -> Result<Snapshot> {
        Ok(self.job.snapshot(&self.commit, self.verified(self.artifact_files(prefix)?)?))
    }

    pub(super) fn artifact_files(&self, prefix: &str) -> Result<Vec<HubFile>> {
        let indexes = INDEX_FILES.map(|name| format!("{prefix}{name}"));
        let indexes = indexes.iter().filter(|name| self.has(name));
        indexes.clone().try_for_each(|name| self.verify(&self.file(name)?, &|_| ()))?;
        let contents = self.job.artifact_files_in(&self.folder, prefix)?;
        let companions = contents.companions.iter().filter(|name| self.has(name));
        indexes.chain(&contents.model).chain(companions).map(|name| self.file(name)).collect()
    }

    fn other_files(&self) -> Result<Vec<HubFile>> {
        let optional = select::optional_files(self.job.model_files).into_iter().filter(|name| self.has(name));
        let mut names: Vec<String> = optional.map(str::to_owned).collect();
        if self.has(INDEX) {
            self.verify(&self.file(INDEX)?, &|_| ())?;
            names.push(INDEX.to_owned());
        }
        // A shard that the cache lacks may be one that an interrupted pull did not reach.
        let is_absent = |name: &str| self.job.cache.absence_marker(&self.commit, name).exists();
        let may_be_unfetched = |name: &str| ![INDEX, SINGLE_WEIGHTS].contains(&name) && !is_absent(name);
        names.extend(self.job.weights_in(&self.folder, |name| self.has(name) || may_be_unfetched(name))?);
        names.iter().map(|name| self.file(name)).collect()
    }

    pub(super) fn lacks(&self, what: &str) -> Error {
        error!("the cache lacks {what} of `{}`", self.job.repo, hint = HINT)
    }

    pub(super) fn file(&self, name: &str) -> Result<HubFile> {
        let path = self.folder.join(name);
        let repo = self.job.repo;
        let size = fs::metadata(&path).map_err(|_| self.lacks(&format!("`{name}`")))?.len();
        let Some(hash) = self.job.cache.known_hash(&self.commit, name) else {
            let folder = self.folder.display();
            bail!(
                "the cached `{name}` of `{repo}` is not a link to a blob and was not pulled by qconv, so only the hub knows its hash",
                hint = "pull once with the hub reachable, or name the folder `{folder}` to use it unchecked"
            );
        };
        Ok(HubFile { name: name.to_owned(), size, hash })
    }

    /// Without the weights, if the job is only for an outline.
    fn verified(&self, mut files: Vec<HubFile>) -> Result<Vec<HubFile>> {
        if let Weights::Unfetched = self.job.weights {
            files.retain(|file| !file.name.ends_with(".safetensors"));
        }
        self.verify_all(&files).map(|()| files)
    }

    pub(super) fn verify_all(&self, files: &[HubFile]) -> Result<()> {
        self.job.for_each(files, &|file, _| {
            self.verify(file, &|bytes| self.job.progress.update(&file.name, Stage::Checking, bytes, file.size))
        })
    }

    fn verify(&self, file: &HubFile, on_progress: &dyn Fn(u64)) -> Result<()> {
        let HubFile { name, hash, .. } = file;
        let repo = self.job.repo;
        let path = self.folder.join(name);
        let intact = file.matches(&path, on_progress).map_err(|error| disk_error("read", &path, &error))?;
        ensure!(intact, "the cached `{name}` of `{repo}` is damaged: it fails its hash {hash}", hint = HINT);
        Ok(())
    }
}
