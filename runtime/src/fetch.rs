//! Brings a repository, or the part of it that is needed, into the cache.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use qconv_convert::gguf::Header;
use qconv_convert::{GgufModel, OTHER_TEMPLATE_FILES, is_mtp_tensor, is_vision_tensor, parse_config};
use qconv_error::{Result, bail, invalid};
use qconv_format::{MODEL_FILES, OTHER_LICENCE_FILES, PROCESSOR_FILES, PublicKey, ladder_labels};
use qconv_hub::{GgufReader, HubConfig, Progress, RepoId, Snapshot, Weights};

use crate::location::Location;
use crate::observer::Observer;
use crate::prequantized;

/// How much of a repository to fetch.
#[derive(Clone, Copy)]
pub enum Download<'a> {
    /// The small files that say what the model is, or a GGUF model's headers.
    Outline,
    /// The shards that hold one part. A plan does without them, unless it has only the cache to go by.
    Part { part: Part, is_for_planning: bool },
    /// A PEFT adapter, even if the repository has a whole model too.
    Adapter,
    /// With a key, only what the key signed.
    Everything(Option<&'a PublicKey>),
}

/// What one model can borrow from another.
#[derive(Clone, Copy)]
pub enum Part {
    MtpHead,
    VisionTower,
}

thread_local! {
    static IS_OFFLINE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with only what the cache has, whichever repositories it comes to: a model's, its base's or a donor's.
pub(crate) fn offline<T>(work: impl FnOnce() -> T) -> T {
    let before = IS_OFFLINE.replace(true);
    let result = work();
    IS_OFFLINE.set(before);
    result
}

fn hub_config() -> Result<HubConfig> {
    let config = HubConfig::from_env()?;
    Ok(HubConfig { offline: config.offline || IS_OFFLINE.get(), ..config })
}

pub fn pinned(config: &HubConfig, name: &str, commit: Option<&str>) -> Result<RepoId> {
    let repo = config.parse_repo(name)?;
    commit.map_or(Ok(repo.clone()), |commit| repo.pinned(commit))
}

/// The folder with a model's files, and for a repository what the hub says of them.
pub fn fetch(location: &Location, part: Download, observer: &dyn Observer) -> Result<(PathBuf, Option<Snapshot>)> {
    match location {
        Location::Folder(folder) => refuse_ladder(folder).map(|()| (folder.clone(), None)),
        Location::File(path) => match part {
            Download::Everything(Some(_)) => {
                bail!(invalid!("`{location}` is a GGUF file, which has no signature", hint = "leave out --key"))
            }
            _ => Ok((path.parent().unwrap_or(path).to_owned(), None)),
        },
        Location::Repository { name, commit } => {
            pull(name, commit.as_deref(), part, observer).map(|snapshot| (snapshot.folder.clone(), Some(snapshot)))
        }
    }
}

/// A ladder is several models, and most commands take one.
pub(crate) fn refuse_ladder(folder: &Path) -> Result<()> {
    let labels = ladder_labels(folder).unwrap_or_default();
    let Some(example) = labels.get(labels.len() / 2) else { return Ok(()) };
    bail!(invalid!(
        "`{}` is a ladder, with the sizes {}",
        folder.display(),
        labels.join(", "),
        hint = format!("name one of them, as in `{}`", folder.join(example).display())
    ))
}

/// After a repository's colon may come a GGUF model or a ladder's size. Unless the cache knows which, the hub is asked.
pub fn is_gguf(location: &Location, observer: &dyn Observer) -> Result<bool> {
    let Location::Repository { name, commit } = location else { return Ok(matches!(location, Location::File(_))) };
    let config = hub_config()?;
    let repo = pinned(&config, name, commit.as_deref())?;
    if repo.quant().is_none() || qconv_hub::cached_artifact(&config, &repo).is_some() {
        return Ok(false);
    }
    let reader = GgufReader { is_cut: |_| false, check: &|_| Ok(()) };
    let progress = &*observer.download_progress();
    let ask = |config: &HubConfig| qconv_hub::pull_quant(config, &repo, Weights::Unfetched, None, reader, progress);
    Ok(ask(&HubConfig { offline: true, ..config.clone() }).or_else(|_| ask(&config))?.gguf.is_some())
}

pub fn pull(name: &str, commit: Option<&str>, part: Download, observer: &dyn Observer) -> Result<Snapshot> {
    let config = hub_config()?;
    let repo = &pinned(&config, name, commit)?;
    let progress = &*observer.download_progress();
    let small_files = &[&MODEL_FILES[..], &OTHER_LICENCE_FILES, &OTHER_TEMPLATE_FILES].concat();
    let check = &|config: &[u8]| parse_config(config).map(drop);
    let pull = |config: &HubConfig| match part {
        _ if repo.quant().is_some() => pull_quant(config, repo, part, progress),
        Download::Outline => qconv_hub::pull(config, repo, small_files, Weights::Unfetched, check, progress),
        Download::Part { part, is_for_planning } => {
            let (files, shards): (&[&str], _) = match part {
                Part::MtpHead => (&[], Weights::Holding(is_mtp_tensor)),
                Part::VisionTower => (&PROCESSOR_FILES, Weights::Holding(is_vision_tensor)),
            };
            let weights = if is_for_planning && !config.offline { Weights::Unfetched } else { shards };
            qconv_hub::pull(config, repo, files, weights, check, progress)
        }
        Download::Adapter => qconv_hub::pull(config, repo, small_files, Weights::Adapter, check, progress),
        Download::Everything(Some(key)) => qconv_hub::pull_signed(config, repo, key, progress),
        Download::Everything(None) => qconv_hub::pull(config, repo, small_files, Weights::All, check, progress),
    };
    // A commit that is already in the cache needs no hub.
    let cached = commit.and_then(|_| pull(&HubConfig { offline: true, ..config.clone() }).ok());
    let pulled = cached.map_or_else(|| pull(&config), Ok);
    pulled.map_err(|error| prequantized::advise_on_repository(error, &config, repo, progress))
}

/// A GGUF file that qconv cannot run is refused by its header, before its weights are fetched.
fn pull_quant(config: &HubConfig, repo: &RepoId, part: Download, progress: &dyn Progress) -> Result<Snapshot> {
    let (weights, key) = match part {
        Download::Outline | Download::Part { is_for_planning: true, .. } => (Weights::Unfetched, None),
        Download::Part { .. } | Download::Adapter => (Weights::All, None),
        Download::Everything(key) => (Weights::All, key),
    };
    let check = &|Snapshot { gguf, unfetched, .. }: &Snapshot| match (gguf, part) {
        (None, _) => Ok(()),
        (Some(files), Download::Part { part: Part::MtpHead, .. }) => {
            GgufModel::open_mtp_head(&files.parts[0], files.mtp_head.as_deref(), unfetched).map(drop)
        }
        (Some(files), _) => GgufModel::open(&files.parts[0], unfetched)?.check_tokenizer(),
    };
    qconv_hub::pull_quant(config, repo, weights, key, GgufReader { is_cut: Header::is_cut, check }, progress)
}
