//! As many files of a dataset's split as its reader needs.

use std::path::PathBuf;
use std::{fs, slice};

use qconv_error::{Context, Result};

use super::job::PullJob;
use super::offline::Cached;
use super::online::Online;
use crate::dataset::Contents;
use crate::{HubFile, Snapshot};

#[derive(Clone, Copy)]
pub struct DatasetReader<'a> {
    /// If the name gives no split, the first of these that there is.
    pub splits: &'a [&'a str],
    /// Whether these first files of the split hold enough.
    pub is_enough: &'a dyn Fn(&[PathBuf]) -> Result<bool>,
}

impl DatasetReader<'_> {
    /// `bring` puts one file into the snapshot, and checks it.
    fn take(
        self,
        job: &PullJob,
        commit: &str,
        contents: &Contents,
        bring: impl Fn(&str) -> Result<HubFile>,
    ) -> Result<Snapshot> {
        let (part, names) = contents.choose(job.repo, self.splits)?;
        let mut files = Vec::new();
        let mut paths = Vec::new();
        for name in names {
            files.push(bring(name)?);
            paths.push(job.cache.snapshot(commit).join(name));
            if (self.is_enough)(&paths)? {
                break;
            }
        }
        Ok(Snapshot { repo: job.repo.with_quant(Some(&part)), ..job.snapshot(commit, files) })
    }
}

impl Online<'_> {
    pub(super) fn dataset(self, reader: DatasetReader) -> Result<Snapshot> {
        let pin = &self.listing.pin;
        let names = self.listing.names().map(String::from).collect();
        let contents = Contents { names, configs: pin.card["configs"].clone() };
        // Only an offline job needs it, and the cache may be read-only.
        let _ = self.job.cache.keep_listing(&pin.commit, &serde_json::to_vec(&contents)?);
        reader.take(self.job, &pin.commit, &contents, |name| {
            let file = self.listing.file(name)?.context("a file has left the listing")?;
            self.finish(Vec::new(), Vec::new(), vec![file.clone()]).map(|_| file)
        })
    }
}

impl Cached<'_> {
    fn contents(&self) -> Result<Contents> {
        let kept = fs::read(self.job.cache.listing(&self.commit)).ok();
        Ok(kept.and_then(|bytes| serde_json::from_slice(&bytes).ok()).ok_or_else(|| self.lacks("the listing"))?)
    }

    pub(super) fn has_dataset(&self, reader: DatasetReader) -> bool {
        let first = |contents: Contents| self.file(contents.choose(self.job.repo, reader.splits)?.1[0]);
        self.contents().and_then(first).is_ok()
    }

    pub(super) fn dataset(self, reader: DatasetReader) -> Result<Snapshot> {
        reader.take(self.job, &self.commit, &self.contents()?, |name| {
            let file = self.file(name)?;
            self.verify_all(slice::from_ref(&file)).map(|()| file)
        })
    }
}
