//! What qconv keeps on disk: models, downloads and unfinished work.

mod records;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{MAIN_SEPARATOR, Path, PathBuf, is_separator};
use std::{env, fs, io};

use qconv_convert::{Adapter, GgufModel, mmproj_path, parse_config};
use qconv_error::{Error, Result, ensure, error, invalid};
use qconv_format::lock::is_locked;
use qconv_format::{
    Artifact, EXPORT_FILE, PARTIAL_SUFFIX, busy, bytes_in, canonical, discard_partial_folder, is_file_name,
    ladder_labels, partial_path, remove_artifact, remove_empty_ladder,
};
use qconv_hub::{CachedRepo, HubConfig};
use qconv_quantize::WORK_SUFFIX;
use serde::Serialize;

use crate::spelling::did_you_mean;
pub use records::{Scratch, kept_api_key, record_output, save};

/// The folder of qconv's own state and default outputs.
pub fn home() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let usual = || match cfg!(windows) {
        true => variable("LOCALAPPDATA").or_else(|| Some(env::home_dir()?.join(r"AppData\Local"))),
        false => Some(env::home_dir()?.join(".local/share")),
    };
    let data = || variable("XDG_DATA_HOME").or_else(usual);
    let home = variable("QCONV_HOME").or_else(|| Some(data()?.join("qconv")));
    Ok(home.ok_or_else(|| error!("there is no home folder to keep models in", hint = "set QCONV_HOME"))?)
}

/// Where artifacts go that are given no folder.
pub fn models_folder() -> Result<PathBuf> {
    Ok(home()?.join("models"))
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ItemKind {
    Model,
    Download,
    Unfinished,
}

/// One size of a ladder that was downloaded.
#[derive(Clone, Serialize)]
pub struct Size {
    /// `owner/name:LABEL`.
    pub name: String,
    /// Without the files that other sizes have too.
    pub bytes: u64,
}

#[derive(Clone, Serialize)]
pub struct Item {
    pub kind: ItemKind,
    /// Unfinished work has the name of what it would become.
    pub name: String,
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    pub bytes: u64,
    /// Whether a process is working on it now.
    pub in_use: bool,
    /// Those that a download has, each of which can be removed alone.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sizes: Vec<Size>,
    /// The folder of the ladder that it is a part of.
    #[serde(skip)]
    pub ladder: Option<PathBuf>,
    /// The path of the output that it is, or would become.
    #[serde(skip)]
    pub output: PathBuf,
    #[serde(skip)]
    repo: Option<CachedRepo>,
    /// The part of `bytes` that lies in the cache's shared store, where other downloads may have it too.
    #[serde(skip)]
    shared_blobs: BTreeMap<PathBuf, u64>,
}

fn lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&path.to_string_lossy())
}

impl Item {
    fn new(kind: ItemKind, name: &str, path: PathBuf, output: &Path) -> Self {
        let in_use =
            kind == ItemKind::Unfinished && is_locked(&if path.is_dir() { path.join("lock") } else { path.clone() });
        let bytes = bytes_in(&path);
        Self {
            kind,
            name: name.into(),
            path,
            bytes,
            in_use,
            sizes: Vec::new(),
            ladder: None,
            output: output.into(),
            repo: None,
            shared_blobs: BTreeMap::new(),
        }
    }

    /// Each of its [`sizes`](Self::sizes), as an item.
    pub fn size_items(&self) -> impl Iterator<Item = Self> {
        let whole = Self { sizes: Vec::new(), shared_blobs: BTreeMap::new(), ..self.clone() };
        self.sizes.iter().map(move |size| Self { name: size.name.clone(), bytes: size.bytes, ..whole.clone() })
    }

    /// If it is one size of a download.
    fn label(&self) -> Option<&str> {
        self.download().and(self.name.split_once(':')).map(|(_, label)| label)
    }

    fn unshared_bytes(&self) -> u64 {
        self.bytes - self.shared_blobs.values().sum::<u64>()
    }

    fn download(&self) -> Option<&CachedRepo> {
        self.repo.as_ref().filter(|_| self.kind == ItemKind::Download)
    }

    /// What [`remove`](Self::remove) would free, were the items `gone` removed first.
    pub fn bytes_to_free(&self, gone: &[Self]) -> u64 {
        if let Some((repo, label)) = self.download().zip(self.label()) {
            let others = Vec::from_iter(gone.iter().filter(|item| item.path == self.path).filter_map(Self::label));
            return repo.bytes_only_of(&[&others[..], &[label]].concat()) - repo.bytes_only_of(&others);
        }
        let gone: Vec<_> = gone.iter().filter(|item| item.label().is_none()).filter_map(Self::download).collect();
        self.unshared_bytes() + self.download().map_or(0, |repo| repo.shared_bytes_to_free(&gone))
    }

    /// Gives the bytes freed, which leave out any files that the user put into a model's folder.
    pub fn remove(&self) -> Result<u64> {
        let path = &self.path;
        ensure!(!self.in_use, "`{}` is in use", self.name, hint = "wait for that qconv to finish, or stop it");
        let failed = |error: io::Error| {
            error!("cannot remove `{}`: {error}", path.display(), hint = busy::hint(&error, "check its permissions"))
        };
        let before = bytes_in(path);
        let mut shared = 0;
        match (self.kind, &self.repo) {
            (ItemKind::Unfinished, Some(repo)) => repo.remove_partial_files()?,
            (_, Some(repo)) => shared = self.label().map_or_else(|| repo.remove(), |label| repo.remove_size(label))?,
            (ItemKind::Model, _) => remove_artifact(path).map_err(failed)?,
            _ if !path.is_dir() => busy::remove_file(path).map_err(failed)?,
            _ if Some(path) == partial_path(&self.output).as_ref() => discard_partial_folder(&self.output)?,
            _ => busy::remove_dir_all(path).map_err(failed)?,
        }
        // A ladder's folder goes with the last thing in it.
        let _ = self.ladder.as_deref().map(remove_empty_ladder);
        Ok(before.saturating_sub(bytes_in(path)) + shared)
    }
}

/// A file that several downloads share counts once.
pub fn total_bytes(items: &[Item]) -> u64 {
    let shared: BTreeMap<_, _> = items.iter().flat_map(|item| &item.shared_blobs).collect();
    items.iter().map(Item::unshared_bytes).chain(shared.into_values().copied()).sum()
}

/// Sorted by kind and name.
pub fn items() -> Result<Vec<Item>> {
    let home = home()?;
    let home = canonical(&home).unwrap_or(home);
    let models = models_folder()?;
    let mut items = downloads()?;
    let models = canonical(&models).unwrap_or(models);
    let named: BTreeSet<_> = entries(&models).map(output_of).chain(records::outputs()).collect();
    let mut outputs = BTreeMap::from_iter(named.iter().map(|output| (output.clone(), None)));
    for ladder in named.iter().filter(|output| is_ladder(output)) {
        outputs.extend(entries(ladder).map(|size| (output_of(size), Some(ladder.clone()))));
    }
    for (output, ladder) in &outputs {
        let name = name_within(&models, output);
        let item = |kind, path| Item { ladder: ladder.clone(), ..Item::new(kind, &name, path, output) };
        if !output.is_symlink() && (Artifact::is_artifact(output) || output.join(EXPORT_FILE).is_file()) {
            items.push(item(ItemKind::Model, output.clone()));
        }
        let work = PathBuf::from(OsString::from_iter([output.as_os_str(), WORK_SUFFIX.as_ref()]));
        let unfinished = [Some(work), partial_path(output), partial_path(&mmproj_path(output))];
        let unfinished = unfinished.into_iter().flatten().filter(|path| path.exists());
        items.extend(unfinished.map(|path| item(ItemKind::Unfinished, path)));
    }
    for path in entries(&home.join(records::SCRATCH_FOLDER)) {
        let name = name_within(&home, &path);
        items.push(Item::new(ItemKind::Unfinished, &name, path.clone(), &path));
    }
    items.sort_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
    Ok(items)
}

/// A name has `/` on every system. What lies outside the folder goes by its path.
fn name_within(folder: &Path, path: &Path) -> String {
    match path.strip_prefix(folder) {
        Ok(name) => name.to_string_lossy().replace(MAIN_SEPARATOR, "/"),
        Err(_) => path.to_string_lossy().into(),
    }
}

/// Also one whose first size is still being made.
fn is_ladder(output: &Path) -> bool {
    let is_unfinished = |path: PathBuf| output_of(path.clone()) != path;
    !output.is_symlink()
        && !Artifact::is_artifact(output)
        && (ladder_labels(output).is_ok_and(|labels| !labels.is_empty()) || entries(output).any(is_unfinished))
}

/// The size that `list` shows as `LADDER/LABEL`.
pub(crate) fn size_named(name: &str) -> Option<PathBuf> {
    let (ladder, label) = name
        .split_once(is_separator)
        .filter(|(ladder, _)| !["", ".", ".."].contains(ladder) && is_file_name(ladder))?;
    let ladder = models_folder().ok()?.join(ladder);
    ladder_labels(&ladder).ok()?.iter().any(|other| other == label).then(|| ladder.join(label))
}

/// The folder of the model that `list` shows under this name.
pub(crate) fn model_named(name: &str) -> Result<PathBuf, Error> {
    let models = models_folder();
    let outputs: Vec<_> = models.iter().flat_map(|models| entries(models).map(output_of)).collect();
    let guess = did_you_mean(name, outputs.iter().filter_map(|output| output.file_name()?.to_str()));
    match outputs.iter().find(|output| output.file_name() == Some(name.as_ref())) {
        Some(output) if output.is_dir() => Ok(output.clone()),
        Some(_) => Err(invalid!("`{name}` is unfinished", hint = "repeat the command that was making it")),
        None => Err(invalid!(
            "there is no folder `{name}`, and no model of that name",
            hint = "{guess}give a folder, a name that `qconv list` shows, or a hub repository as `owner/name`"
        )),
    }
}

/// The cache is shared with other programs, so only the repositories that qconv can read count.
fn downloads() -> Result<Vec<Item>> {
    let is_ours = |snapshot: &PathBuf| {
        Artifact::is_artifact(snapshot)
            || Adapter::open(snapshot).is_ok()
            || fs::read(snapshot.join("config.json")).is_ok_and(|config| parse_config(&config).is_ok())
    };
    let has_our_gguf =
        |repo: &CachedRepo| repo.gguf_files().iter().chain(&repo.partial_files()).any(|file| GgufModel::is_known(file));
    let mut items = Vec::new();
    let all = CachedRepo::all(&HubConfig::from_env()?);
    for repo in all {
        let labels = repo.labels();
        if labels.is_empty() && !repo.snapshots().iter().any(is_ours) && !has_our_gguf(&repo) {
            continue;
        }
        let name = repo.repo.full_name();
        let folder = repo.folder();
        let partial = repo.partial_files();
        let in_use = repo.is_busy();
        let item = |kind, path| Item { in_use, repo: Some(repo.clone()), ..Item::new(kind, &name, path, &folder) };
        let partial_bytes = partial.iter().map(|path| bytes_in(path)).sum();
        let shared_blobs = repo.shared_blobs();
        let whole = item(ItemKind::Download, folder.clone());
        let bytes = whole.bytes.saturating_sub(partial_bytes) + shared_blobs.values().sum::<u64>();
        let size = |label: &String| Size { name: format!("{name}:{label}"), bytes: repo.bytes_only_of(&[label]) };
        items.push(Item { bytes, shared_blobs, sizes: labels.iter().map(size).collect(), ..whole });
        let unfinished = partial.first().map(|_| item(ItemKind::Unfinished, folder.join("blobs")));
        items.extend(unfinished.map(|item| Item { bytes: partial_bytes, ..item }));
    }
    Ok(items)
}

/// What `path` is, or is the unfinished work on.
pub(crate) fn output_of(path: PathBuf) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let output = name.strip_suffix(WORK_SUFFIX).or_else(|| name.strip_prefix('.')?.strip_suffix(PARTIAL_SUFFIX));
    output.map_or_else(|| path.clone(), |output| path.with_file_name(output))
}

pub(crate) fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
