//! The choice that a repository of several models offers.

use std::fmt;

use qconv_format::{GgufListing, gguf_parts, labels_among};

use crate::RepoId;

/// The error for a ladder or a repository of GGUF files, if its name does not pick one model.
#[derive(Debug)]
pub struct QuantNeeded {
    pub repo: RepoId,
    /// What picks each model, and its bytes, smallest first. Never empty.
    pub quants: Vec<(String, u64)>,
    is_ladder: bool,
}

impl QuantNeeded {
    /// A ladder's sizes, or else the GGUF models. `None` if files of these names hold neither.
    pub(super) fn new(repo: &RepoId, names: &[&str], size: impl Fn(&str) -> Option<u64>) -> Option<Self> {
        let bytes = |files: Vec<String>| files.iter().filter_map(|name| size(name)).fold(0, u64::saturating_add);
        let shards = |label: &str| {
            let is_shard = |name: &&&str| name.starts_with(&format!("{label}/")) && name.ends_with(".safetensors");
            names.iter().filter(is_shard).map(|name| (*name).to_owned()).collect()
        };
        let labels = labels_among(names.iter().copied());
        let mut quants = Vec::from_iter(labels.iter().map(|label| ((*label).to_owned(), bytes(shards(label)))));
        if labels.is_empty() {
            let listing = GgufListing::new(names.iter().copied());
            quants.extend(listing.models().map(|(quant, first)| (quant.to_owned(), bytes(gguf_parts(first)))));
        }
        quants.sort_by_key(|(_, bytes)| *bytes);
        (!quants.is_empty()).then(|| Self { repo: repo.clone(), quants, is_ladder: !labels.is_empty() })
    }

    /// The sizes, if it is a ladder.
    pub(super) fn labels(&self) -> Option<String> {
        self.is_ladder.then(|| Vec::from_iter(self.quants.iter().map(|(label, _)| label.as_str())).join(", "))
    }
}

impl fmt::Display for QuantNeeded {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let repo = self.repo.with_quant(None);
        match (self.repo.quant(), self.labels()) {
            (Some(quant), Some(labels)) => write!(formatter, "`{repo}` has no size `{quant}`, only {labels}"),
            (None, Some(labels)) => {
                write!(formatter, "`{repo}` is a ladder, and none of its sizes was named: {labels}")
            }
            (Some(quant), None) => write!(formatter, "`{quant}` does not pick one of the GGUF files of `{repo}`"),
            (None, None) => write!(formatter, "`{repo}` holds GGUF files, and none of them was named"),
        }
    }
}

impl std::error::Error for QuantNeeded {}
