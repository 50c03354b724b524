//! Finds again what an artifact was made from. It records repositories, and of local files only the hashes.

use qconv_error::{Error, Result, bail, invalid};
use qconv_format::{ADAPTER, Artifact, Provenance, gguf_parts};

use super::adapter::{OpenedAdapter, is_adapter, last_folder};
use super::{Companions, OpenedModel};
use crate::location::Location;
use crate::observer::Observer;

impl OpenedModel {
    /// An artifact's source, with any adapter merged. `None` for any other model, which is its own source.
    ///
    /// `local` is asked for a folder or a file only if the source or its adapter was one. Its hashes must match.
    pub fn own_source(
        &self,
        local: impl FnOnce() -> Result<Option<Location>>,
        observer: &dyn Observer,
    ) -> Result<Option<Self>> {
        let Some(recorded) = self.manifest().map(|manifest| &manifest.provenance) else { return Ok(None) };
        let has_adapter = recorded.recipe.contains_key(ADAPTER);
        let base = recorded.repository.as_ref().map(|repository| Location::Repository {
            name: recorded.source_gguf().map_or(repository.clone(), |(file, _)| format!("{repository}:{file}")),
            commit: recorded.commit.clone(),
        });
        let is_all_on_hub = base.is_some() && (!has_adapter || recorded.adapter_repository().is_some());
        let local = if is_all_on_hub { None } else { local()? };
        let local = local.filter(|location| !matches!(location, Location::Repository { .. }));
        let (local_adapter, local_base) = match local {
            Some(Location::Folder(folder)) if is_adapter(&folder, None) => (Some(Location::Folder(folder)), None),
            other => (None, other),
        };
        let alone = &Companions::default();
        let open = |base, adapter| Self::whole(base, None, alone, adapter, observer)?.complete(alone, observer);
        // A converted artifact has its adapter inside.
        let is_artifact = |base: &Location| matches!(base, Location::Folder(folder) if Artifact::is_artifact(folder));
        if let Some(source) = local_base.clone().filter(|base| has_adapter && is_artifact(base))
            && let Ok(source) = open(source, None)
            && !source.manifest().is_some_and(|manifest| manifest.provenance.is_quantized())
            && is_same_source(&source.provenance(None, observer)?, recorded)
        {
            return Ok(Some(source));
        }
        let adapter = has_adapter.then(|| self.own_adapter(recorded, local_adapter, observer)).transpose()?;
        if let Some(base) = base {
            return open(base, adapter).map(Some);
        }
        let found = match (local_base, adapter) {
            (Some(base), adapter) => open(base, adapter).ok(),
            (None, Some(adapter)) => adapter.with_base(observer, |base, adapter| open(base, Some(adapter))).ok(),
            (None, None) => None,
        };
        match found {
            Some(source) if is_same_source(&source.provenance(None, observer)?, recorded) => Ok(Some(source)),
            _ => bail!(self.made_locally(has_adapter)),
        }
    }

    fn own_adapter(
        &self,
        recorded: &Provenance,
        local: Option<Location>,
        observer: &dyn Observer,
    ) -> Result<OpenedAdapter> {
        if let Some((name, commit)) = recorded.adapter_repository() {
            let location = Location::Repository { name: name.into(), commit: Some(commit.into()) };
            return OpenedAdapter::open(location, observer);
        }
        let folders = local.into_iter().chain(last_folder());
        for adapter in folders.filter_map(|folder| OpenedAdapter::open(folder, observer).ok()) {
            let hashes = serde_json::to_value(adapter.provenance(observer)?.source_files)?;
            if hashes == recorded.recipe[ADAPTER]["source_files"] {
                return Ok(adapter);
            }
        }
        bail!(self.made_locally(true))
    }

    fn made_locally(&self, has_adapter: bool) -> Error {
        let model = &self.location;
        match has_adapter {
            false => invalid!("`{model}` was made from a local folder or file", hint = "name that with --base"),
            true => invalid!(
                "`{model}` was made with an adapter, and that or its base was a local folder",
                hint = "give --base the adapter, or else what `qconv convert BASE --adapter ADAPTER` makes"
            ),
        }
    }
}

/// A GGUF model is the same whichever projector goes with it.
fn is_same_source(found: &Provenance, recorded: &Provenance) -> bool {
    let [ours, theirs] = [found, recorded].map(|provenance| match provenance.source_gguf() {
        Some((file, _)) => {
            Vec::from_iter(gguf_parts(file).iter().filter_map(|part| provenance.source_files.get_key_value(part)))
        }
        None => Vec::from_iter(&provenance.source_files),
    });
    // An artifact passes on its source's hashes, with or without an adapter in it.
    let [our_adapter, their_adapter] =
        [found, recorded].map(|provenance| provenance.recipe.get(ADAPTER).map(|adapter| &adapter["source_files"]));
    ours == theirs && our_adapter == their_adapter
}
