//! One size of a ladder, from the hub or from the cache.

use qconv_error::Result;
use qconv_format::labels_among;

use super::gguf::files_in;
use super::offline::Cached;
use super::online::Online;
use crate::Snapshot;
use crate::repo::label_named;

/// The snapshot as if the size's folder were the whole repository.
fn narrowed(mut snapshot: Snapshot, label: &str) -> Snapshot {
    snapshot.folder.push(label);
    for file in &mut snapshot.files {
        file.name.drain(..=label.len());
    }
    snapshot
}

impl Online<'_> {
    pub(super) fn label(&self) -> Option<String> {
        label_named(self.job.repo.quant()?, labels_among(self.listing.names()))
    }

    pub(super) fn size(self, label: &str) -> Result<Snapshot> {
        Ok(narrowed(self.artifact(&format!("{label}/"))?, label))
    }
}

impl Cached<'_> {
    pub(super) fn label(&self) -> Option<String> {
        label_named(self.job.repo.quant()?, labels_among(files_in(&self.folder).keys().map(String::as_str)))
    }

    pub(super) fn size(self, label: &str) -> Result<Snapshot> {
        Ok(narrowed(self.artifact(&format!("{label}/"))?, label))
    }
}
