//! A snapshot from the hub: first the files that say what the model is, then the disk check, then the rest.

use std::collections::HashMap;
use std::slice;

use qconv_error::{Error, Result, bail, ensure, error};
use qconv_format::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, GgufListing, MANIFEST_FILE, free_bytes, is_export, labels_among};

use super::download::Download;
use super::job::{PullJob, Weights};
use crate::file::is_contained;
use crate::http::Client;
use crate::listing::Listing;
use crate::select::{self, CONFIG, INDEX, INDEX_FILES, SINGLE_WEIGHTS};
use crate::{HubFile, Snapshot};

/// The config, the index and an artifact's manifest are read into memory whole.
const MAX_JSON_BYTES: u64 = 128 << 20;

pub(super) struct Online<'a> {
    pub job: &'a PullJob<'a>,
    pub client: &'a Client<'a>,
    pub listing: Listing,
}

impl Online<'_> {
    pub(super) fn snapshot(self, check_config: &dyn Fn(&[u8]) -> Result<()>) -> Result<Snapshot> {
        let folder = self.job.cache.snapshot(&self.listing.pin.commit);
        if self.job.is_for_an_adapter(|name| self.listing.has(name)) {
            return self.adapter();
        }
        if self.listing.has(MANIFEST_FILE) {
            return self.artifact("");
        }
        if !self.listing.has(INDEX) && !self.listing.has(SINGLE_WEIGHTS) {
            // With sizes or GGUF files, this fails and lists them.
            self.choose_gguf()?;
        }
        select::ensure_checkpoint(self.job.repo, self.listing.names())?;
        let config = self.fetch_json(CONFIG)?;
        self.job.check_config_in(&folder, check_config)?;

        let index = self.fetch_json(INDEX)?;
        // Only `listed` leaves the mark by which an offline pull knows that a file is absent.
        let names = self.job.weights_in(&folder, |name| !matches!(self.listed(name), Ok(None)))?;
        let weights = names.iter().map(|name| self.weight_file(name)).collect::<Result<Vec<_>>>()?;
        self.finish(config.into_iter().chain(index).collect(), self.small_files()?, weights)
    }

    fn adapter(&self) -> Result<Snapshot> {
        select::ensure_adapter(self.job.repo, |name| self.listing.has(name))?;
        let config = Vec::from_iter(self.fetch_json(ADAPTER_CONFIG)?);
        self.finish(config, self.small_files()?, vec![self.weight_file(ADAPTER_WEIGHTS)?])
    }

    fn small_files(&self) -> Result<Vec<HubFile>> {
        select::optional_files(self.job.model_files).iter().filter_map(|name| self.listed(name).transpose()).collect()
    }

    /// The artifact whose files' names start with `prefix`.
    pub(super) fn artifact(&self, prefix: &str) -> Result<Snapshot> {
        let indexes = INDEX_FILES.iter().filter_map(|name| self.fetch_json(&format!("{prefix}{name}")).transpose());
        let indexes = indexes.collect::<Result<_>>()?;
        let contents = self.job.artifact_files_in(&self.job.cache.snapshot(&self.listing.pin.commit), prefix)?;
        let mut files = contents.model.iter().map(|name| self.weight_file(name)).collect::<Result<Vec<_>>>()?;
        for name in &contents.companions {
            files.extend(self.listed(name)?);
        }
        self.finish(indexes, Vec::new(), files)
    }

    /// Fetches the rest, after the files that said what it is.
    pub(super) fn finish(&self, first: Vec<HubFile>, small: Vec<HubFile>, weights: Vec<HubFile>) -> Result<Snapshot> {
        let PullJob { repo, cache, progress, .. } = self.job;
        let commit = &self.listing.pin.commit;
        self.ensure_distinct(first.iter().chain(&small).chain(&weights))?;
        if let Weights::Unfetched = self.job.weights {
            self.fetch(&small)?;
            let missing_bytes = self.missing_bytes(weights.iter());
            return Ok(Snapshot { missing_bytes, ..self.job.snapshot(commit, [first, small].concat()) });
        }
        self.ensure_room(self.missing_bytes(small.iter().chain(&weights)))?;
        // Weights come last, so a snapshot that has all of them is complete.
        self.fetch(&small)?;
        self.fetch(&weights)?;

        if repo.quant().is_some() && cache.commit_of(repo.revision()).is_some_and(|earlier| earlier != *commit) {
            self.link_other_models();
        }
        // The revision moves only now, so an interrupted update leaves the previous commit usable offline.
        let may_move =
            matches!(self.job.weights, Weights::All | Weights::Adapter) || cache.commit_of(repo.revision()).is_none();
        if may_move && let Err(error) = cache.set_commit_of(repo.revision(), commit) {
            let warning = Error::from(error).context(format!("offline pulls will not find this commit of `{repo}`"));
            progress.warn(&warning.to_string());
        }
        Ok(self.job.snapshot(commit, [first, small, weights].concat()))
    }

    /// On Windows and macOS, one would replace the other after that had passed its hash.
    fn ensure_distinct<'f>(&self, files: impl Iterator<Item = &'f HubFile>) -> Result<()> {
        let mut names = HashMap::new();
        for HubFile { name, .. } in files {
            let other = *names.entry(name.to_lowercase()).or_insert(name);
            ensure!(
                other == name,
                "`{other}` and `{name}` of `{}` differ only in case, so many disks cannot hold both",
                self.job.repo,
                hint = "try another revision, or tell the repository's owner"
            );
        }
        Ok(())
    }

    /// A commit that adds a size leaves the others as they were. Those that the cache has whole get their names in the
    /// new snapshot, so that they still work offline once the revision has moved there.
    fn link_other_models(&self) {
        let Self { job: PullJob { cache, .. }, listing, .. } = self;
        let names = || listing.names().filter(|name| is_contained(name));
        let of_size = |label: &str| {
            let is_inside = |name: &&str| name.starts_with(&format!("{label}/")) && !is_export(name);
            Vec::from_iter(names().filter(is_inside).map(str::to_owned))
        };
        let ggufs = GgufListing::new(names());
        let of_gguf = |(_, first)| {
            let files = ggufs.files_of(first, true);
            Vec::from_iter(files.companions().chain(&files.parts).cloned())
        };
        let cached = |name: &String| {
            let file = listing.file(name).ok()??;
            Some((cache.copies(&file).into_iter().next()?, file))
        };
        for model in labels_among(names()).into_iter().map(of_size).chain(ggufs.models().map(of_gguf)) {
            // The copies are not checked, so they must not replace what this pull has just checked.
            let lacking = model.iter().filter(|name| !cache.snapshot(&listing.pin.commit).join(name).exists());
            let files: Vec<_> = lacking.map(cached).collect::<Option<_>>().unwrap_or_default();
            // The model that was asked for does not depend on these.
            let _ = files.iter().try_for_each(|(copy, file)| cache.link(&listing.pin.commit, file, copy));
        }
    }

    fn fetch(&self, files: &[HubFile]) -> Result<()> {
        let Self { job: PullJob { cache, .. }, client, listing: Listing { pin, .. } } = self;
        self.job.for_each(files, &|file, cancelled| Download { client, cache, pin, file, cancelled }.run())
    }

    pub(super) fn fetch_json(&self, name: &str) -> Result<Option<HubFile>> {
        let Some(file) = self.listed(name)? else { return Ok(None) };
        ensure!(
            file.size <= MAX_JSON_BYTES,
            "`{name}` of `{}` is {}, far more than any model's",
            self.job.repo,
            gigabytes(file.size),
            hint = "check that this is the repository you mean"
        );
        self.fetch(slice::from_ref(&file))?;
        Ok(Some(file))
    }

    fn listed(&self, name: &str) -> Result<Option<HubFile>> {
        let file = self.listing.file(name)?;
        // Python trusts the marker for good, so it takes the commit's own listing.
        if file.is_none() && !self.listing.is_by_name {
            self.job.cache.mark_absent(&self.listing.pin.commit, name);
        }
        Ok(file)
    }

    fn weight_file(&self, name: &str) -> Result<HubFile> {
        let lacking = error!("`{}` lacks `{name}`, which its index names", self.job.repo);
        let lacking = lacking.with_hint("the upload may be unfinished; try again later, or try another revision");
        self.listing.file(name)?.ok_or(lacking.into())
    }

    pub(super) fn missing_bytes<'f>(&self, files: impl Iterator<Item = &'f HubFile>) -> u64 {
        files.map(|file| self.job.cache.missing_bytes(&self.listing.pin.commit, file)).fold(0, u64::saturating_add)
    }

    fn ensure_room(&self, needed: u64) -> Result<()> {
        match free_bytes(&self.job.cache.folder.join("blobs")) {
            Some(free) if free < needed => bail!(
                "not enough disk space: `{}` needs {} more in `{}`, and {} is free",
                self.job.repo,
                gigabytes(needed),
                self.job.cache.folder.display(),
                gigabytes(free),
                hint = "free some space, or set HF_HUB_CACHE to a folder on a larger disk"
            ),
            _ => Ok(()),
        }
    }
}

fn gigabytes(bytes: u64) -> String {
    format!("{:.2} GB", bytes as f64 / 1e9)
}
