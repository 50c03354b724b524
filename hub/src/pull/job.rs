//! What a pull from the hub and a pull from the cache have in common.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use qconv_error::{Context, Result};
use qconv_format::{
    CHECKSUMS_FILE, Manifest, PublicKey, ReleaseFile, check_signature, check_signed_files, is_export, listed_names,
};

use crate::cache::{RepoCache, disk_error};
use crate::select::{self, CONFIG, INDEX, INDEX_FILES, SINGLE_WEIGHTS};
use crate::{HubConfig, HubFile, Progress, RepoId, Snapshot, Stage};

/// Which of a model's files of weights to fetch and check.
#[derive(Clone, Copy)]
pub enum Weights {
    All,
    Unfetched,
    /// The shards with a tensor whose name passes.
    Holding(fn(&str) -> bool),
    /// A PEFT adapter's, even if the repository has a whole model too.
    Adapter,
}

pub(super) struct PullJob<'a> {
    pub config: &'a HubConfig,
    pub repo: &'a RepoId,
    pub cache: RepoCache,
    pub model_files: &'a [&'a str],
    pub progress: &'a dyn Progress,
    pub weights: Weights,
    pub key: Option<&'a PublicKey>,
}

/// The names of an artifact's other files.
pub(super) struct ArtifactFiles {
    pub model: Vec<String>,
    /// Such as the model card. The model runs without them.
    pub companions: BTreeSet<String>,
}

impl<'a> PullJob<'a> {
    /// For all of a model's weights, and no other files than those that it must have.
    pub(super) fn new(config: &'a HubConfig, repo: &'a RepoId, progress: &'a dyn Progress) -> Self {
        let cache = RepoCache::new(config, repo);
        Self { config, repo, cache, model_files: &[], progress, weights: Weights::All, key: None }
    }

    pub(super) fn snapshot(&self, commit: &str, mut files: Vec<HubFile>) -> Snapshot {
        files.sort_by(|a, b| a.name.cmp(&b.name));
        let folder = self.cache.snapshot(commit);
        let repo = self.repo.clone();
        Snapshot {
            folder,
            repo,
            commit: commit.into(),
            files,
            missing_bytes: 0,
            gguf: None,
            unfetched: BTreeMap::new(),
        }
    }

    /// `exists` says whether the repository has a file.
    pub(super) fn is_for_an_adapter(&self, exists: impl Fn(&str) -> bool) -> bool {
        matches!(self.weights, Weights::Adapter) || self.key.is_none() && select::is_only_an_adapter(exists)
    }

    fn unusable(&self) -> String {
        format!("`{}` cannot be used", self.repo)
    }

    pub(super) fn check_config_in(&self, folder: &Path, check: &dyn Fn(&[u8]) -> Result<()>) -> Result<()> {
        check(&read(&folder.join(CONFIG))?).context(self.unusable())
    }

    /// From the [`INDEX_FILES`] in a snapshot, whose names start with `prefix` as those of the result do. Refuses a
    /// format that is too new, and what the job's key did not sign.
    pub(super) fn artifact_files_in(&self, snapshot: &Path, prefix: &str) -> Result<ArtifactFiles> {
        let folder = &PathBuf::from_iter(snapshot.join(prefix).components());
        self.key.map_or(Ok(()), |key| check_signature(folder, key)).context(self.unusable())?;
        let Manifest { shards, files, .. } = Manifest::read(folder).context(self.unusable())?;
        let model: Vec<_> = files.into_iter().chain(shards).map(|file| file.name).collect();
        let listed = listed_names(&fs::read(folder.join(CHECKSUMS_FILE)).unwrap_or_default()).into_iter();
        let is_companion = |name: &String| !is_export(name) && !model.contains(name) && !INDEX_FILES.contains(&&**name);
        let prefixed = |name: String| format!("{prefix}{name}");
        let companions = listed.filter(is_companion).map(prefixed).collect();
        Ok(ArtifactFiles { companions, model: model.into_iter().map(prefixed).collect() })
    }

    /// Holds GGUF files to the signature at the top of their snapshot. One that is not in LFS must have been fetched.
    pub(super) fn check_signed(&self, snapshot: &Path, files: &[HubFile]) -> Result<()> {
        let Some(key) = self.key else { return Ok(()) };
        let mut hashes = Vec::new();
        for HubFile { name, hash, .. } in files {
            let hash =
                if hash.is_sha256() { hash.to_string() } else { ReleaseFile::read(&snapshot.join(name))?.sha256 };
            hashes.push((name.as_str(), hash));
        }
        check_signed_files(snapshot, key, &hashes).context(self.unusable())
    }

    /// The weights to take, once any index is in `folder`. `exists` says whether the repository has a file.
    pub(super) fn weights_in(&self, folder: &Path, exists: impl Fn(&str) -> bool) -> Result<BTreeSet<String>> {
        if exists(SINGLE_WEIGHTS) || !exists(INDEX) {
            let index = exists(INDEX).then(|| read(&folder.join(INDEX))).transpose()?;
            return Ok(select::beside_single_file(index.as_deref(), exists));
        }
        let is_wanted = |tensor: &str| match self.weights {
            Weights::Holding(is_wanted) => is_wanted(tensor),
            Weights::All | Weights::Unfetched | Weights::Adapter => true,
        };
        select::shards(&read(&folder.join(INDEX))?, is_wanted).context(self.unusable())
    }

    /// Works on several files at once, and reports each that is done.
    pub(super) fn for_each(
        &self,
        files: &[HubFile],
        work: &(dyn Fn(&HubFile, &AtomicBool) -> Result<()> + Sync),
    ) -> Result<()> {
        crate::parallel::for_each(self.config.parallel_files, files, &|file, cancelled| {
            work(file, cancelled).map(|()| self.progress.update(&file.name, Stage::Done, file.size, file.size))
        })
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(|error| disk_error("read", path, &error))
}
