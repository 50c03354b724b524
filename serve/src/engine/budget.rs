//! Turns the settings' bytes into pages and slots.

use anyhow::{Result, ensure};
use qconv_kernels::PAGE_TOKENS;
use qconv_model::{Model, Room};

use super::memory::{Limits, pages_for};
use super::{Draft, EngineConfig, MAX_DRAFTS};

const DEFAULT_KV_MEMORY: usize = 4 << 30;
/// The cache is searched entry by entry.
const MAX_CACHE_ENTRIES: usize = 256;
const MAX_PARALLEL: usize = 4096;
/// Pages are numbered in a `u32`; running sequences and the cache get half of the numbers each.
const MAX_PAGES: usize = (u32::MAX / 2) as usize;

impl EngineConfig {
    /// What can be checked before loading a model whose longest context is `limit`.
    pub fn check(&self, limit: usize) -> Result<()> {
        let parallel = self.parallel;
        ensure!(
            (1..=MAX_PARALLEL).contains(&parallel),
            "cannot run {parallel} requests at once\nhint: give --parallel a number from 1 to {MAX_PARALLEL}"
        );
        ensure!(self.prefill_chunk > 0, "the prefill chunk is 0 tokens\nhint: make it at least 1");
        if let Draft::Fixed(depth) = self.draft {
            ensure!(depth <= MAX_DRAFTS, "cannot draft {depth} tokens\nhint: give --draft at most {MAX_DRAFTS}");
        }
        if let Some(context) = self.context {
            ensure!(
                (2..=limit).contains(&context),
                "this model cannot have a context of {context} tokens\nhint: give --context a number from 2 to {limit}"
            );
        }
        Ok(())
    }
}

/// The context length, and the limits of the pools.
pub(super) fn divide(model: &Model, config: &EngineConfig, uses_head: bool) -> Result<(usize, Limits)> {
    config.check(model.architecture().context_length)?;
    let page_bytes = model.page_bytes(config.kv_type).max(1);
    let needed = pages_for(config.context.unwrap_or(2));
    let pages = config.kv_memory.map_or(needed.max(DEFAULT_KV_MEMORY / page_bytes), |bytes| bytes / page_bytes);
    let room = model.room().unwrap_or(Room { pages: 2 * MAX_PAGES, slots: usize::MAX, prefill_rows: 0 });
    let pages = if model.room().is_some() && config.kv_memory.is_none() { room.pages } else { pages.min(room.pages) };
    let pages = pages.min(MAX_PAGES);
    ensure!(
        pages >= needed,
        "the context needs {} bytes of keys and values, but the limit is {}\nhint: lower --context, or raise --kv-memory",
        needed * page_bytes,
        pages * page_bytes
    );
    let context = config.context.unwrap_or(model.architecture().context_length.min(pages * PAGE_TOKENS));

    // Snapshots get most of the cache's budget, as entries can also borrow idle pages.
    let (budget, slot_bytes) = (config.prompt_cache_memory, model.slot_bytes());
    let affordable = (budget - budget / 4).checked_div(slot_bytes).unwrap_or(budget);
    let cache_entries = affordable.min(MAX_CACHE_ENTRIES).min(room.slots.saturating_sub(config.parallel));
    if cache_entries == 0 && budget > 0 {
        tracing::warn!("the prompt cache is off: {budget} bytes are too few for a recurrent state of {slot_bytes}");
    }
    let cache_pages = (budget - cache_entries * slot_bytes) / page_bytes;
    let running_pages = pages.min(config.parallel * (pages_for(context) + 1));
    let limits = Limits {
        parallel: config.parallel,
        running_pages,
        cache_pages: cache_pages.min(cache_entries * pages_for(context)).min(MAX_PAGES).min(room.pages - running_pages),
        cache_entries,
        snapshots: model.is_recurrent() || uses_head,
    };
    Ok((context, limits))
}
