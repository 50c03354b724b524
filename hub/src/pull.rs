//! The order of a pull: pin the commit, check the config, check the disk, fetch the rest.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{fs, slice, thread};

use anyhow::{Context, Result, bail, ensure};

use crate::cache::{RepoCache, disk_error, free_bytes};
use crate::download::Download;
use crate::file::is_contained;
use crate::http::Client;
use crate::listing::Listing;
use crate::offline::Cached;
use crate::retry::{Backoff, Failure};
use crate::select::{self, CONFIG, INDEX, SINGLE_WEIGHTS};
use crate::{HubConfig, HubFile, Progress, RepoId, Stage};

/// The config and the index are read into memory whole.
const MAX_JSON_BYTES: u64 = 128 << 20;

/// A checkpoint in the cache, every file of which has just passed its hash.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub folder: PathBuf,
    pub repo: RepoId,
    pub commit: String,
    /// Sorted by name.
    pub files: Vec<HubFile>,
    /// After [`pull_outline`], the bytes of weights that the cache still lacks.
    pub missing_bytes: u64,
}

impl Snapshot {
    pub(crate) fn new(folder: PathBuf, repo: &RepoId, commit: String, mut files: Vec<HubFile>) -> Self {
        files.sort_by(|a, b| a.name.cmp(&b.name));
        Self { folder, repo: repo.clone(), commit, files, missing_bytes: 0 }
    }
}

/// Brings a checkpoint into the cache: its config, its safetensors weights, and those of `model_files` that it has.
///
/// `check_config` gets the bytes of `config.json` before anything else is fetched, and its error ends the pull.
/// This blocks, so it must not run on an async runtime's thread.
pub fn pull(
    config: &HubConfig,
    repo: &RepoId,
    model_files: &[&str],
    check_config: &dyn Fn(&[u8]) -> Result<()>,
    progress: &dyn Progress,
) -> Result<Snapshot> {
    run(Job { config, repo, model_files, progress, weights: true }, check_config)
}

/// Like [`pull`], but while the hub can be reached it neither fetches nor checks the weights.
pub fn pull_outline(
    config: &HubConfig,
    repo: &RepoId,
    model_files: &[&str],
    check_config: &dyn Fn(&[u8]) -> Result<()>,
    progress: &dyn Progress,
) -> Result<Snapshot> {
    run(Job { config, repo, model_files, progress, weights: false }, check_config)
}

fn run(job: Job, check_config: &dyn Fn(&[u8]) -> Result<()>) -> Result<Snapshot> {
    let Job { config, repo, model_files, progress, .. } = job;
    if let Some(name) = model_files.iter().find(|name| !is_contained(name)) {
        bail!("`{}` is not a path inside a repository", name.escape_debug());
    }
    let cache = RepoCache::new(&config.cache, repo);
    let cached = Cached::find(&job, &cache);
    if config.offline {
        return cached.context("HF_HUB_OFFLINE is set")?.snapshot(check_config);
    }
    let fallback = cached.ok().filter(Cached::looks_complete);
    let backoff = if fallback.is_some() { Backoff::without_retries() } else { Backoff::new(config) };
    let client = Client::new(config, repo)?;
    match Listing::fetch(&client, backoff, progress) {
        Ok(listing) => Online { job: &job, client: &client, cache: &cache, listing }.snapshot(check_config),
        Err(Failure::Final(error)) => Err(error),
        Err(Failure::Transient(failure)) => {
            let unreachable = format!("cannot reach the hub at {} ({})", client.origin(), failure.cause);
            let Some(cached) = fallback else {
                bail!(
                    "{unreachable}, and the cache has no complete copy of `{repo}`\n\
                     hint: check the connection, any proxy and HF_ENDPOINT, then pull again"
                );
            };
            progress.warn(&format!("{unreachable}; using the cached `{repo}`, which may be out of date"));
            cached.snapshot(check_config)
        }
    }
}

/// What a pull from the hub and a pull from the cache have in common.
pub(crate) struct Job<'a> {
    pub config: &'a HubConfig,
    pub repo: &'a RepoId,
    pub model_files: &'a [&'a str],
    pub progress: &'a dyn Progress,
    pub weights: bool,
}

impl Job<'_> {
    pub(crate) fn check_config_in(&self, folder: &Path, check: &dyn Fn(&[u8]) -> Result<()>) -> Result<()> {
        check(&read(&folder.join(CONFIG))?).with_context(|| format!("`{}` cannot be used", self.repo))
    }

    pub(crate) fn shards_in(&self, folder: &Path) -> Result<BTreeSet<String>> {
        select::shards(&read(&folder.join(INDEX))?).with_context(|| format!("`{}` cannot be used", self.repo))
    }

    /// Works on several files at once. The first failure is the result, and sets the flag that the others are given.
    pub(crate) fn for_each(
        &self,
        files: &[HubFile],
        work: &(dyn Fn(&HubFile, &AtomicBool) -> Result<()> + Sync),
    ) -> Result<()> {
        let (next, cancelled, first_error) = (AtomicUsize::new(0), AtomicBool::new(false), OnceLock::new());
        let worker = || {
            while !cancelled.load(Ordering::Relaxed)
                && let Some(file) = files.get(next.fetch_add(1, Ordering::Relaxed))
            {
                match work(file, &cancelled) {
                    Ok(()) => self.progress.update(&file.name, Stage::Done, file.size, file.size),
                    Err(error) => {
                        first_error.get_or_init(|| error);
                        cancelled.store(true, Ordering::Relaxed);
                    }
                }
            }
        };
        thread::scope(|scope| {
            for _ in 1..self.config.parallel_files.min(files.len()) {
                scope.spawn(worker);
            }
            worker();
        });
        first_error.into_inner().map_or(Ok(()), Err)
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(|error| disk_error("read", path, &error))
}

struct Online<'a> {
    job: &'a Job<'a>,
    client: &'a Client<'a>,
    cache: &'a RepoCache,
    listing: Listing,
}

impl Online<'_> {
    fn snapshot(self, check_config: &dyn Fn(&[u8]) -> Result<()>) -> Result<Snapshot> {
        let (repo, commit) = (self.job.repo, &self.listing.commit);
        let folder = self.cache.snapshot(commit);
        select::ensure_checkpoint(repo, self.listing.names())?;
        let config = self.fetch_json(CONFIG)?;
        self.job.check_config_in(&folder, check_config)?;

        let index = self.fetch_json(INDEX)?;
        let names = if index.is_some() { self.job.shards_in(&folder)? } else { [SINGLE_WEIGHTS.to_owned()].into() };
        let weights = names.iter().map(|name| self.weight_file(name)).collect::<Result<Vec<_>>>()?;
        let small = self.small_files()?;
        if !self.job.weights {
            self.fetch(&small)?;
            let files = config.into_iter().chain(index).chain(small).collect();
            let missing_bytes = self.missing_bytes(weights.iter());
            return Ok(Snapshot { missing_bytes, ..Snapshot::new(folder, repo, commit.clone(), files) });
        }
        self.ensure_room(self.missing_bytes(small.iter().chain(&weights)))?;
        // Weights come last, so a snapshot that has all of them is complete.
        self.fetch(&small)?;
        self.fetch(&weights)?;

        // The revision moves only now, so an interrupted update leaves the previous commit usable offline.
        if let Err(error) = self.cache.set_commit_of(repo.revision(), commit) {
            self.job.progress.warn(&format!("offline pulls will not find this commit of `{repo}`: {error}"));
        }
        let files = config.into_iter().chain(index).chain(small).chain(weights).collect();
        Ok(Snapshot::new(folder, repo, commit.clone(), files))
    }

    fn fetch(&self, files: &[HubFile]) -> Result<()> {
        let Job { config, progress, .. } = *self.job;
        let (client, cache, commit) = (self.client, self.cache, self.listing.commit.as_str());
        self.job.for_each(files, &|file, cancelled| {
            Download { config, client, cache, commit, file, progress, cancelled }.run()
        })
    }

    fn fetch_json(&self, name: &str) -> Result<Option<HubFile>> {
        let Some(file) = self.listed(name)? else { return Ok(None) };
        ensure!(
            file.size <= MAX_JSON_BYTES,
            "`{name}` of `{}` is {}, far more than any model's\nhint: check that this is the repository you mean",
            self.job.repo,
            gigabytes(file.size)
        );
        self.fetch(slice::from_ref(&file))?;
        Ok(Some(file))
    }

    fn listed(&self, name: &str) -> Result<Option<HubFile>> {
        let file = self.listing.file(name)?;
        if file.is_none() {
            self.cache.mark_absent(&self.listing.commit, name);
        }
        Ok(file)
    }

    fn small_files(&self) -> Result<Vec<HubFile>> {
        select::optional_files(self.job.model_files).iter().filter_map(|name| self.listed(name).transpose()).collect()
    }

    fn weight_file(&self, name: &str) -> Result<HubFile> {
        self.listing.file(name)?.with_context(|| {
            format!(
                "`{}` lacks `{name}`, which its index names\n\
                 hint: the upload may be unfinished; try again later, or try another revision",
                self.job.repo
            )
        })
    }

    fn missing_bytes<'f>(&self, files: impl Iterator<Item = &'f HubFile>) -> u64 {
        files.map(|file| self.cache.missing_bytes(&self.listing.commit, file)).fold(0, u64::saturating_add)
    }

    fn ensure_room(&self, needed: u64) -> Result<()> {
        match free_bytes(&self.cache.folder().join("blobs")) {
            Some(free) if free < needed => bail!(
                "not enough disk space: `{}` needs {} more in `{}`, and {} is free\n\
                 hint: free some space, or set HF_HUB_CACHE to a folder on a larger disk",
                self.job.repo,
                gigabytes(needed),
                self.cache.folder().display(),
                gigabytes(free)
            ),
            _ => Ok(()),
        }
    }
}

fn gigabytes(bytes: u64) -> String {
    format!("{:.2} GB", bytes as f64 / 1e9)
}
