//! A pull, from the hub or else from the cache.

mod dataset;
mod download;
mod gguf;
mod job;
mod ladder;
mod offline;
mod online;
mod quants;

pub use dataset::DatasetReader;
pub use gguf::GgufReader;
pub(crate) use gguf::files_in;
use job::PullJob;
pub use job::Weights;
use offline::Cached;
use online::Online;
use qconv_error::{Context, Result, bail};
use qconv_format::PublicKey;
pub use quants::QuantNeeded;

use crate::cache::RepoCache;
use crate::credentials::Access;
use crate::file::is_contained;
use crate::http::Client;
use crate::listing::Listing;
use crate::pin::Pin;
use crate::retry::{Backoff, Cause, Failure};
use crate::{HubConfig, Progress, RepoId, Snapshot};

/// Brings a checkpoint into the cache: its config, the chosen `weights`, and those of `model_files` that it has.
/// Of a published artifact it brings every file but the exports, and of a PEFT adapter its config and its weights.
///
/// `check_config` gets the bytes of `config.json` before anything else is fetched, and its error ends the pull.
/// This blocks, so it must not run on an async runtime's thread.
pub fn pull(
    config: &HubConfig,
    repo: &RepoId,
    model_files: &[&str],
    weights: Weights,
    check_config: &dyn Fn(&[u8]) -> Result<()>,
    progress: &dyn Progress,
) -> Result<Snapshot> {
    run(PullJob { model_files, weights, ..PullJob::new(config, repo, progress) }, Wanted::Folder(check_config))
}

/// Brings what the repository's [`quant`](RepoId::quant) picks into the cache: a ladder's size, or else a GGUF model
/// with its other parts, its projector and any MTP head in a file of its own. Of [`Weights::Unfetched`], it reads only
/// the manifest or the headers. With a `key`, it refuses what that did not sign.
pub fn pull_quant(
    config: &HubConfig,
    repo: &RepoId,
    weights: Weights,
    key: Option<&PublicKey>,
    reader: GgufReader,
    progress: &dyn Progress,
) -> Result<Snapshot> {
    run(PullJob { weights, key, ..PullJob::new(config, repo, progress) }, Wanted::Quant(reader))
}

/// Brings an artifact into the cache, unless its signature, which is fetched first, is missing or not by `key`.
///
/// The files have then passed the hub's hashes. It takes a `Verification` to hold them to the signed ones.
pub fn pull_signed(config: &HubConfig, repo: &RepoId, key: &PublicKey, progress: &dyn Progress) -> Result<Snapshot> {
    let refuse = |_: &[u8]| bail!("it is a checkpoint, not a signed artifact", hint = "leave out --key");
    run(PullJob { key: Some(key), ..PullJob::new(config, repo, progress) }, Wanted::Folder(&refuse))
}

/// Brings the first files of a dataset's part into the cache. The snapshot's [`quant`](RepoId::quant) names that part.
pub fn pull_dataset(
    config: &HubConfig,
    repo: &RepoId,
    reader: DatasetReader,
    progress: &dyn Progress,
) -> Result<Snapshot> {
    run(PullJob::new(config, repo, progress), Wanted::Dataset(reader))
}

#[derive(Clone, Copy)]
enum Wanted<'a> {
    /// A checkpoint or an artifact, and the check of its `config.json`.
    Folder(&'a dyn Fn(&[u8]) -> Result<()>),
    /// A ladder's size, or a GGUF model.
    Quant(GgufReader<'a>),
    Dataset(DatasetReader<'a>),
}

impl Wanted<'_> {
    fn looks_complete(self, cached: &Cached) -> bool {
        match self {
            Self::Folder(_) => cached.looks_complete(),
            Self::Quant(_) => match cached.label() {
                Some(label) => cached.artifact_files(&format!("{label}/")).is_ok(),
                None => cached.gguf_files().is_ok(),
            },
            Self::Dataset(reader) => cached.has_dataset(reader),
        }
    }

    fn out_of(self, cached: Cached) -> Result<Snapshot> {
        match self {
            Self::Folder(check_config) => cached.snapshot(check_config),
            Self::Quant(_) => match cached.label() {
                Some(label) => cached.size(&label),
                None => cached.gguf(),
            },
            Self::Dataset(reader) => cached.dataset(reader),
        }
    }

    fn through(self, online: Online) -> Result<Snapshot> {
        match self {
            Self::Folder(check_config) => online.snapshot(check_config),
            Self::Quant(reader) => match online.label() {
                Some(label) => online.size(&label),
                None => online.gguf(reader),
            },
            Self::Dataset(reader) => online.dataset(reader),
        }
    }
}

fn run(job: PullJob, wanted: Wanted) -> Result<Snapshot> {
    let PullJob { config, repo, model_files, progress, .. } = job;
    if let Some(name) = model_files.iter().find(|name| !is_contained(name)) {
        bail!("`{}` is not a path inside a repository", name.escape_debug());
    }
    let cached = Cached::find(&job);
    if config.offline {
        return wanted.out_of(cached.context("HF_HUB_OFFLINE is set")?);
    }
    let fallback = cached.ok().filter(|cached| wanted.looks_complete(cached));
    let client = Client::new(config, repo, Access::Read, progress)?;
    let backoff = if fallback.is_some() { Backoff { attempts: 1, ..client.backoff() } } else { client.backoff() };
    let listing = backoff.run(&format!("`{repo}`"), progress, || Listing::fetch(&client, repo.revision()));
    match (listing.and_then(|listing| vetted(listing, &job.cache, progress)), fallback) {
        (Ok(listing), _) => wanted.through(Online { job: &job, client: &client, listing }),
        // A commit never changes, so a cached copy is as good as the hub's.
        (Err(Failure { cause: Cause::BranchMoved, .. }), Some(cached)) => wanted.out_of(cached),
        (Err(failure), fallback) if failure.is_transient() => {
            let (trouble, hint) = match client.is_repo_found() {
                true => ("cannot get a listing from", "pull again later, or set HF_ENDPOINT to another hub"),
                false => ("cannot reach", "check the connection, any proxy and HF_ENDPOINT, then pull again"),
            };
            let trouble = format!("{trouble} the hub at {} ({})", client.origin(), failure.error.message);
            let Some(cached) = fallback else {
                bail!("{trouble}, and the cache has no complete copy of `{repo}` that it can check", hint = hint);
            };
            progress.warn(&format!("{trouble}; using the cached `{repo}`, which may be out of date"));
            wanted.out_of(cached)
        }
        (Err(failure), _) => Err(failure.into()),
    }
}

/// A mirror may list a branch as it is and name the commit that it was at, which must not rewrite that snapshot.
fn vetted(listing: Listing, cache: &RepoCache, progress: &dyn Progress) -> Result<Listing, Failure> {
    if !listing.is_by_name {
        return Ok(listing);
    }
    let Pin { commit, name, .. } = &listing.pin;
    let differs = |file: &&str| matches!(listing.file(file), Ok(Some(listed)) if cache.contradicts(commit, &listed));
    if let Some(file) = listing.names().filter(|file| is_contained(file)).find(differs) {
        let cause = format!("it says that `{name}` is at {commit}, and its `{file}` is not that commit's in the cache");
        return Err(Failure::transient(cause));
    }
    progress.warn(&format!("the hub does not list commit {commit}; listing `{name}`, which it says is at that commit"));
    Ok(listing)
}
