//! The prompt cache on disk, which outlasts the engine.
//!
//! Each whole KV page is a file, and so is each snapshot. A file is named by a hash of the model and of every token up
//! to its end (`names.rs`), so there is no index to keep right, and a conversation's earlier pages are written once.
//! Other threads do the hashing and the files (`reader.rs`, `writer.rs`, `folder.rs`). The engine's thread only copies
//! bytes from and to the devices, a little at a time (`loading.rs`, `saving.rs`).

mod access;
mod folder;
mod loading;
mod names;
mod reader;
mod saving;
mod writer;

use std::sync::Arc;

pub use folder::CacheFolder;
use qconv_error::Result;
use qconv_format::hash_bytes;
use qconv_kernels::{KvType, PAGE_TOKENS};
use saving::Unsaved;
use writer::Writer;

use super::runner::Runner;

/// Changes whenever the names or the contents of the files do.
const FORMAT: u32 = 1;

/// Where an engine keeps its prompt cache across restarts.
#[derive(Clone, Debug)]
pub struct DiskCacheConfig {
    pub folder: CacheFolder,
    /// Differs whenever the weights, the image processor or the program do. The engine adds its own settings.
    pub identity: String,
}

/// One model's files in the folder.
struct Store {
    folder: CacheFolder,
    /// The hash of everything but the tokens that decides their bytes.
    model: String,
    page_bytes: usize,
    slot_bytes: usize,
    /// Of the last page, which is partly filled, then the slot, then the MTP head's hidden state. `None` if pages are
    /// all that the model needs.
    snapshot_bytes: Option<usize>,
}

/// What the disk cache has done for a running sequence.
#[derive(Debug, Default)]
pub(super) struct DiskProgress {
    load: Option<reader::Load>,
    /// The length of its latest prefix that is on disk, or on the way there.
    saved: usize,
}

impl DiskProgress {
    /// Whether the sequence's memory is being filled from disk, so that it must not be computed.
    pub(super) fn is_loading(&self) -> bool {
        self.load.is_some()
    }
}

/// Dropping it waits for the files of what has been copied.
pub(super) struct DiskCache {
    store: Arc<Store>,
    writer: Writer,
    unsaved: Unsaved,
}

impl DiskCache {
    pub(super) fn start(config: DiskCacheConfig, runner: &Runner, kv_type: KvType, snapshots: bool) -> Result<Self> {
        let Runner { model, uses_mtp, .. } = runner;
        let architecture = model.architecture();
        let page_bytes = runner.cache.page_bytes();
        let slot_bytes = runner.cache.slot_bytes();
        let hidden_bytes = if *uses_mtp { architecture.hidden_size * size_of::<f32>() } else { 0 };
        let layout = (FORMAT, PAGE_TOKENS, page_bytes, slot_bytes, hidden_bytes);
        // The architecture has YaRN's factor.
        let key = (layout, config.identity, architecture, format!("{kv_type:?}"), model.numerics());
        let store = Arc::new(Store {
            folder: config.folder,
            model: hash_bytes(&serde_json::to_vec(&key)?),
            page_bytes,
            slot_bytes,
            snapshot_bytes: snapshots.then_some(page_bytes + slot_bytes + hidden_bytes),
        });
        Ok(Self { writer: Writer::start(store.clone())?, store, unsaved: Unsaved::default() })
    }
}
