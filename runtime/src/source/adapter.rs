//! Opens a LoRA adapter, and finds the base of one that is given alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use qconv_convert::Adapter;
use qconv_error::{Error, Result, bail, ensure, invalid};
use qconv_format::{ADAPTER_CONFIG, Provenance};
use qconv_hub::Snapshot;

use crate::fetch::{Download, fetch, is_gguf};
use crate::location::{Location, expand_home, is_only_a_path, parse_repository};
use crate::observer::Observer;
use crate::store;

/// In the home. An artifact records no path, so this is how `eval` finds the adapter again.
const LAST_FOLDER: &str = "adapter.json";

pub(super) struct OpenedAdapter {
    /// With the commit, for a repository.
    pub location: Location,
    pub contents: Arc<Adapter>,
    folder: PathBuf,
    snapshot: Option<Snapshot>,
}

/// Whether what was fetched is an adapter, and no whole model.
pub(crate) fn is_adapter(folder: &Path, snapshot: Option<&Snapshot>) -> bool {
    snapshot.map_or_else(|| Adapter::is_alone_in(folder), Snapshot::is_adapter)
}

/// The local adapter of the last artifact that was made with one.
pub(super) fn last_folder() -> Option<Location> {
    serde_json::from_slice(&fs::read(store::home().ok()?.join(LAST_FOLDER)).ok()?).ok()
}

impl OpenedAdapter {
    /// Even a plan fetches its weights, since their shapes say what it does to the base.
    pub fn open(location: Location, observer: &dyn Observer) -> Result<Self> {
        ensure!(
            !is_gguf(&location, observer)?,
            invalid!(
                "`{location}` is a GGUF file, not a PEFT adapter",
                hint = "give the adapter that it was made from"
            )
        );
        let (folder, snapshot) = fetch(&location, Download::Adapter, observer)?;
        Self::fetched(location, folder, snapshot)
    }

    pub fn fetched(location: Location, folder: PathBuf, snapshot: Option<Snapshot>) -> Result<Self> {
        let location = location.at_commit_of(snapshot.as_ref());
        Ok(Self { location, contents: Adapter::open(&folder)?.into(), folder, snapshot })
    }

    /// Gives the base that its config names to `open`.
    pub fn with_base<T>(self, observer: &dyn Observer, open: impl FnOnce(Location, Self) -> Result<T>) -> Result<T> {
        let own = self.location.to_string();
        let by_hand = format!("give the base as the source, with `--adapter {own}`");
        let base = self.base(&by_hand)?;
        observer.note(&format_args!("{own} is an adapter; merging it into {base}, which its config names"));
        open(base, self).map_err(|error| {
            let error = Error::from(error);
            let earlier = error.hint.as_ref().map(|hint| format!("{hint}; ")).unwrap_or_default();
            error.with_hint(format!("{earlier}to use another base than the adapter's config names, {by_hand}")).into()
        })
    }

    fn base(&self, hint: &str) -> Result<Location> {
        let own = &self.location;
        let Some(name) = self.contents.base() else {
            bail!("`{own}` is an adapter, and its {ADAPTER_CONFIG} names no base model", hint = hint);
        };
        // A stranger's config does not get to pick among this machine's folders.
        let path = expand_home(name);
        if self.snapshot.is_none() && path.is_dir() {
            return Location::folder(&path);
        }
        let revision = self.contents.base_revision().map(|revision| format!("@{revision}")).unwrap_or_default();
        match parse_repository(&format!("{name}{revision}")).ok().filter(|_| !is_only_a_path(name)) {
            Some(name) => Ok(Location::Repository { name, commit: None }),
            None => bail!(
                "`{own}` is an adapter for `{}`, which is {}",
                name.escape_debug(),
                if self.snapshot.is_some() { "no repository" } else { "neither a folder here nor a repository" },
                hint = hint
            ),
        }
    }

    /// Shapes cannot tell a base from its fine-tunes, but names can. A copy under another owner keeps its name.
    pub fn doubt(&self, base: &Snapshot) -> Option<String> {
        let named = self.contents.base().filter(|name| !is_only_a_path(name))?;
        let is_same = named.rsplit('/').next().is_some_and(|name| name.eq_ignore_ascii_case(base.repo.name()));
        let (named, given) = (named.escape_debug(), base.repo.full_name());
        (!is_same).then(|| format!("the adapter was trained on {named}, and is merged into {given}"))
    }

    /// Its repository, or its folder's own name.
    pub fn name(&self) -> String {
        let own_name = || self.folder.file_name().unwrap_or("adapter".as_ref()).to_string_lossy().into_owned();
        self.snapshot.as_ref().map_or_else(own_name, |snapshot| snapshot.repo.full_name())
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        [self.contents.files(), vec![self.folder.clone()]].concat()
    }

    pub fn provenance(&self, observer: &dyn Observer) -> Result<Provenance> {
        let snapshot = self.snapshot.as_ref();
        let known = snapshot.map(Snapshot::sha256_hashes).unwrap_or_default();
        Ok(Provenance {
            repository: snapshot.map(|snapshot| snapshot.repo.full_name()),
            commit: snapshot.map(|snapshot| snapshot.commit.clone()),
            source_files: self.contents.hashes(&known, &observer.byte_progress("hashing the adapter"))?,
            ..Provenance::default()
        })
    }

    /// Failing costs only a default, and the command warns of such a home when it ends.
    pub fn remember_folder(&self) {
        if self.snapshot.is_none() {
            store::save(LAST_FOLDER, &self.location).ok();
        }
    }
}
