//! Divides KV pages and recurrent-state slots between running sequences and the prompt cache. Sequences with a common
//! prefix share its pages, as in PagedAttention (Kwon et al., 2023, arXiv:2309.06180).
//!
//! It only keeps the books: the copies that it asks for must be made before it is called again.

use qconv_kernels::PAGE_TOKENS;

use super::PoolStats;
use super::disk_cache::DiskProgress;
use super::pool::{FreeList, Holder, Pages};
use super::prompt_cache::{Entry, PromptCache, SavePoint, Snapshot, common_prefix};

#[derive(Clone, Copy, Debug)]
pub(super) struct PoolLimits {
    /// Sequences that run at once.
    pub parallel: usize,
    /// Pages that they may hold together.
    pub running_pages: usize,
    /// Pages beyond those. The cache also borrows what running sequences leave idle.
    pub cache_pages: usize,
    /// 0 turns the cache off.
    pub cache_entries: usize,
    /// Whether an entry needs a [`Snapshot`], and so serves only prompts that start with all of it.
    pub snapshots: bool,
}

impl PoolLimits {
    pub(super) fn pages(&self) -> usize {
        self.running_pages + self.cache_pages
    }

    pub(super) fn slots(&self) -> usize {
        self.parallel + if self.snapshots { self.cache_entries } else { 0 }
    }
}

/// The memory of a running sequence.
#[derive(Debug, Default)]
pub(super) struct Lease {
    pub pages: Vec<u32>,
    pub slot: usize,
    pub disk: DiskProgress,
}

/// How to start a sequence from the cache.
#[derive(Debug, Default)]
pub(super) struct Restore {
    pub tokens: usize,
    /// A partly filled page is copied, from and to, as the sequence writes in it.
    pub page: Option<(u32, u32)>,
    /// The slot to copy into the sequence's own.
    pub slot: Option<usize>,
    pub last_state: Vec<f32>,
}

/// A computed prefix of a running sequence.
pub(super) struct Prefix<'a> {
    pub tokens: &'a [u32],
    pub lease: &'a Lease,
    pub last_state: &'a [f32],
    pub owner: u64,
}

pub(super) fn pages_for(tokens: usize) -> usize {
    tokens.div_ceil(PAGE_TOKENS)
}

pub(super) struct Memory {
    pub limits: PoolLimits,
    pages: Pages,
    slots: FreeList,
    cache: PromptCache,
    leases: usize,
}

impl Memory {
    pub(super) fn new(limits: PoolLimits) -> Self {
        let pages = Pages::new(limits.pages());
        let slots = FreeList::new(limits.slots());
        Self { limits, pages, slots, cache: PromptCache::default(), leases: 0 }
    }

    /// How many of the `reusable` tokens a new sequence would not have to compute.
    pub(super) fn cached(&self, reusable: &[u32]) -> usize {
        self.cache.find(reusable).map_or(0, |(_, saved)| saved)
    }

    /// Finds room for `length` tokens, if that leaves each running sequence a page to grow into. The first of them are
    /// `reusable`, and may come from the cache.
    pub(super) fn admit(&mut self, reusable: &[u32], length: usize) -> Option<(Lease, Restore)> {
        let hit = self.cache.find(reusable);
        let shared = hit.map_or(&[][..], |(entry, saved)| &entry.pages[..saved / PAGE_TOKENS]);
        let needed = pages_for(length) - shared.iter().filter(|&&page| self.pages.is_running(page)).count();
        let is_full = self.pages.running + needed + self.leases > self.limits.running_pages;
        if is_full || self.leases == self.limits.parallel {
            return None;
        }
        let saved = hit.map_or(0, |(_, saved)| saved);
        let partial = hit.filter(|_| !saved.is_multiple_of(PAGE_TOKENS)).map(|(entry, _)| entry.pages[shared.len()]);
        let snapshot = hit.and_then(|(entry, _)| entry.snapshot.as_ref());
        let slot = snapshot.map(|snapshot| snapshot.slot);
        let last_state = snapshot.map_or_else(Vec::new, |snapshot| snapshot.last_state.clone());

        let mut lease = Lease { pages: shared.to_vec(), slot: self.slots.take(), disk: DiskProgress::default() };
        self.leases += 1;
        self.pages.retain(&lease.pages, Holder::Running);
        self.cache.visit(reusable);
        // This may evict the entry itself, but nothing overwrites its page or slot before they are copied.
        assert!(self.grow(&mut lease, length), "the pages were counted");
        let page = partial.map(|from| (from, lease.pages[saved / PAGE_TOKENS])).filter(|(from, to)| from != to);
        Some((lease, Restore { tokens: saved, page, slot, last_state }))
    }

    /// Extends a lease to hold `tokens`, at the cache's expense if need be. False if running sequences are in the way.
    pub(super) fn grow(&mut self, lease: &mut Lease, tokens: usize) -> bool {
        let more = pages_for(tokens).saturating_sub(lease.pages.len());
        if self.pages.running + more > self.limits.running_pages {
            return false;
        }
        while self.pages.free.in_use() + more > self.limits.pages() {
            let entry = self.cache.evict(|entry| entry.pages.last().is_some_and(|&page| !self.pages.is_running(page)));
            self.discard(entry.expect("what running sequences do not hold, the cache does"));
        }
        lease.pages.extend((0..more).map(|_| self.pages.take()));
        true
    }

    pub(super) fn release(&mut self, lease: Lease) {
        self.pages.release(&lease.pages, Holder::Running);
        self.slots.give_back(lease.slot);
        self.leases -= 1;
    }

    /// Enters a prefix in the cache, which must be on. Returns the slot into which to copy the sequence's, if any.
    pub(super) fn save(&mut self, prefix: Prefix, place: SavePoint) -> Option<usize> {
        if self.cache.renew(prefix.tokens, place) {
            return None;
        }
        self.forget(|entry| entry.snapshot.is_none() && prefix.tokens.starts_with(&entry.tokens));
        if self.cache.entries().len() == self.limits.cache_entries {
            self.cache.evict(|_| true).into_iter().for_each(|entry| self.discard(entry));
        }

        let pages = prefix.lease.pages[..pages_for(prefix.tokens.len())].to_vec();
        self.pages.retain(&pages, Holder::Cache);
        let slot = self.limits.snapshots.then(|| self.slots.take());
        let snapshot = slot.map(|slot| Snapshot { slot, last_state: prefix.last_state.to_vec() });
        self.cache.insert(Entry { tokens: prefix.tokens.to_vec(), pages, snapshot, place, owner: prefix.owner });
        slot
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.cache.entries()
    }

    /// As many of the whole pages of `tokens` as the cache has, whether or not it has their snapshot.
    pub(super) fn whole_pages_of(&self, tokens: &[u32]) -> &[u32] {
        let shared = self.entries().map(|entry| &entry.pages[..common_prefix(&entry.tokens, tokens) / PAGE_TOKENS]);
        shared.max_by_key(|pages| pages.len()).unwrap_or_default()
    }

    /// Drops entries from the cache.
    pub(super) fn forget(&mut self, unwanted: impl Fn(&Entry) -> bool) {
        self.cache.remove(unwanted).into_iter().for_each(|entry| self.discard(entry));
    }

    fn discard(&mut self, entry: Entry) {
        self.pages.release(&entry.pages, Holder::Cache);
        entry.snapshot.into_iter().for_each(|snapshot| self.slots.give_back(snapshot.slot));
    }

    fn snapshots(&self) -> usize {
        self.cache.entries().filter(|entry| entry.snapshot.is_some()).count()
    }

    /// Of pages, then of slots.
    pub(super) fn stats(&self) -> (PoolStats, PoolStats) {
        (self.pages.stats(), self.slots.stats(self.leases, self.snapshots()))
    }

    /// Whether every page and slot is free, in the cache, or in one of `leases`.
    pub(super) fn is_accounted_for(&self, leases: &[&Lease]) -> bool {
        let running = leases.iter().map(|lease| (Holder::Running, &lease.pages[..]));
        let cached = self.cache.entries().map(|entry| (Holder::Cache, &entry.pages[..]));
        self.pages.is_held_by(running.chain(cached)) && self.slots.in_use() == leases.len() + self.snapshots()
    }
}
