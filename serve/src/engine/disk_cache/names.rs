//! The names of the files. Each is a hash of the one before it and its own tokens, as in vLLM's prefix cache.

use std::time::{Duration, SystemTime};

use qconv_format::hash_bytes;
use qconv_kernels::PAGE_TOKENS;

const PAGE_SUFFIX: &str = ".qconv-page";
const SNAPSHOT_SUFFIX: &str = ".qconv-state";

/// Whether a file of this name is a page or a snapshot, of any model.
pub(super) fn is_entry(name: &str) -> bool {
    let hash = name.strip_suffix(PAGE_SUFFIX).or(name.strip_suffix(SNAPSHOT_SUFFIX));
    hash.is_some_and(|hash| hash.len() == 64 && hash.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')))
}

/// A file of one of a sequence's prefixes.
pub(super) struct Name {
    pub file: String,
    /// What to record as its latest use.
    pub used: SystemTime,
}

/// The names for all prefixes of some tokens.
pub(super) struct Chain<'a> {
    tokens: &'a [u32],
    /// The hash of the model, and then that of the tokens up to the end of each whole page.
    links: Vec<String>,
    now: SystemTime,
}

fn link(previous: &str, tokens: &[u32]) -> String {
    hash_bytes(&Vec::from_iter(previous.bytes().chain(tokens.iter().flat_map(|token| token.to_le_bytes()))))
}

impl<'a> Chain<'a> {
    pub(super) fn new(model: &str, tokens: &'a [u32]) -> Self {
        let mut links = vec![model.to_owned()];
        for (index, page) in tokens.chunks_exact(PAGE_TOKENS).enumerate() {
            links.push(link(&links[index], page));
        }
        Self { tokens, links, now: SystemTime::now() }
    }

    pub(super) fn whole_pages(&self) -> usize {
        self.links.len() - 1
    }

    pub(super) fn page(&self, index: usize) -> Name {
        self.name(&self.links[index + 1], PAGE_SUFFIX, index)
    }

    /// Of the state after `length` tokens.
    pub(super) fn snapshot(&self, length: usize) -> Name {
        let pages = length / PAGE_TOKENS;
        self.name(&link(&self.links[pages], &self.tokens[pages * PAGE_TOKENS..length]), SNAPSHOT_SUFFIX, pages)
    }

    /// A file is useless without the pages before it, so it counts as a little older than they, and goes first.
    fn name(&self, hash: &str, suffix: &str, pages_before: usize) -> Name {
        Name { file: format!("{hash}{suffix}"), used: self.now - Duration::from_micros(pages_before as u64) }
    }
}
