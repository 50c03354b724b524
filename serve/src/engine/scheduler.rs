//! Which sequences run, and what each does in the next step. Nothing here touches a model.
//!
//! Requests join and leave between steps, which is continuous batching (Yu et al., "Orca", OSDI 2022). Prompts go in
//! chunks beside the decoding replies, which is chunked prefill (Agrawal et al., 2023, arXiv:2308.16369).

use std::collections::VecDeque;
use std::mem;

use qconv_kernels::{PAGE_TOKENS, Recycled};

use super::Stats;
use super::images::PendingImages;
use super::memory::{Memory, PoolLimits, Restore};
use super::prompt_cache::common_prefix;
use super::sequence::{ReplyState, Sequence};

/// One sequence's part of a step.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Scheduled {
    /// In [`Scheduler::running`].
    pub index: usize,
    /// How many of its tokens to compute.
    pub rows: usize,
    /// How many drafts may follow them.
    pub depth: usize,
}

impl Sequence {
    /// What it may take from the prompt cache. The last token is always computed, for its logits.
    pub(super) fn reusable(&self) -> &[u32] {
        if self.may_reuse_cache() { &self.cache_ids[..self.cache_ids.len() - 1] } else { &[] }
    }

    /// Notes that its memory has got this many tokens from the prompt cache.
    pub(super) fn resume_at(&mut self, tokens: usize) {
        self.computed = tokens;
        if self.output.usage.completion == 0 {
            self.output.usage.cached = tokens;
        }
    }
}

pub(super) struct Scheduler {
    pub running: Vec<Sequence>,
    /// In order of arrival.
    pub waiting: VecDeque<Sequence>,
    pub memory: Memory,
    prefill_chunk: usize,
    /// Steps, rows and preemptions so far.
    pub counts: Stats,
}

impl Scheduler {
    pub(super) fn new(limits: PoolLimits, prefill_chunk: usize) -> Self {
        let memory = Memory::new(limits);
        Self { running: Vec::new(), waiting: VecDeque::new(), memory, prefill_chunk, counts: Stats::default() }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub(super) fn enqueue(&mut self, mut sequence: Sequence) {
        let limits = self.memory.limits;
        if limits.cache_entries == 0 {
            sequence.save_points.clear();
        } else if !limits.snapshots {
            // Any prefix of the last one can be reused.
            sequence.save_points.drain(..sequence.save_points.len() - 1);
        }
        let place = self.waiting.partition_point(|waiting| waiting.id < sequence.id);
        self.waiting.insert(place, sequence);
    }

    /// Moves the next waiting sequence to the end of `running`, if there is room.
    pub(super) fn admit(&mut self) -> Option<Restore> {
        if self.running.len() == self.memory.limits.parallel {
            return None;
        }
        let index = self.waiting.iter().position(|sequence| !self.gains_by_waiting(sequence))?;
        let next = &self.waiting[index];
        let (lease, mut restore) = self.memory.admit(next.reusable(), next.tokens.len())?;
        let mut sequence = self.waiting.remove(index)?;
        sequence.lease = lease;
        sequence.resume_at(restore.tokens);
        sequence.unread_states = mem::take(&mut restore.last_state);
        self.running.push(sequence);
        Some(restore)
    }

    /// Whether a running sequence is about to save much more of this one than the cache has now.
    fn gains_by_waiting(&self, sequence: &Sequence) -> bool {
        let needs_snapshot = self.memory.limits.snapshots;
        let coming = self.running.iter().filter_map(|other| {
            let mut ahead = other.save_points.iter().map(|&(length, _)| length).filter(|&at| at > other.computed);
            let end = ahead.clone().next_back()?;
            let common = common_prefix(&other.cache_ids[..end], sequence.reusable());
            if needs_snapshot {
                return ahead.rfind(|&length| length <= common);
            }
            // Waiting lasts for the rest of the other prompt, so that must be mostly shared.
            (2 * common >= other.computed + end).then_some(common)
        });
        coming.max().is_some_and(|length| length >= self.memory.cached(sequence.reusable()) + PAGE_TOKENS)
    }

    /// Gives each running sequence room for its newest token, or names the one to preempt first: the youngest.
    pub(super) fn make_room(&mut self) -> Option<usize> {
        let mut running = self.running.iter_mut();
        if running.all(|sequence| self.memory.grow(&mut sequence.lease, sequence.tokens.len())) {
            return None;
        }
        self.counts.preemptions += 1;
        (0..self.running.len()).max_by_key(|&index| self.running[index].id)
    }

    /// Takes a sequence's memory back. It returns to the queue, unless it is over.
    pub(super) fn stop(&mut self, index: usize) -> Option<ReplyState> {
        let mut sequence = self.running.remove(index);
        self.memory.release(mem::take(&mut sequence.lease));
        if mem::take(&mut sequence.tainted) {
            self.memory.forget(|entry| entry.owner == sequence.id);
        }
        if sequence.output.is_over() {
            return Some(sequence.output);
        }
        sequence.computed = 0;
        sequence.unread_states = Vec::new();
        sequence.pending_images = PendingImages::new(sequence.pending_images.images);
        self.enqueue(sequence);
        None
    }

    /// Removes the waiting sequences that are over.
    pub(super) fn drop_waiting(&mut self) -> Vec<ReplyState> {
        let mut outputs = Vec::new();
        while let Some(index) = self.waiting.iter().position(|sequence| sequence.output.is_over()) {
            outputs.extend(self.waiting.remove(index).map(|sequence| sequence.output));
        }
        outputs
    }

    /// The running sequences that do not wait for the disk.
    fn ready(&self) -> impl Iterator<Item = usize> {
        (0..self.running.len()).filter(|&index| !self.running[index].lease.disk.is_loading())
    }

    /// The sequence whose image the tower works on next. Memory is planned for one image at a time.
    pub(super) fn next_to_encode(&self) -> Option<usize> {
        let waiting = self.ready().filter(|&index| self.running[index].waits_for_image());
        waiting.min_by_key(|&index| (self.running[index].pending_images.encoding.is_none(), self.running[index].id))
    }

    pub(super) fn decoding(&self) -> usize {
        self.running.iter().filter(|sequence| sequence.is_decoding()).count()
    }

    /// The next step, by ascending index: every decoding sequence with up to `depth` drafts, and a chunk of prompts.
    pub(super) fn plan(&mut self, depth: usize) -> Recycled<Scheduled> {
        let (suspects, mut members): (Recycled<_>, Recycled<_>) =
            self.ready().partition(|&index| self.running[index].is_suspect());
        // A suspect takes turns with everyone else.
        if !suspects.is_empty() && (members.is_empty() || self.counts.steps.is_multiple_of(2)) {
            members = Recycled::from_iter([suspects[0]]);
        }
        let (decoding, prefilling): (Recycled<_>, Recycled<_>) =
            members.into_iter().partition(|&index| self.running[index].is_decoding());
        let mut plan = self.share_chunk(prefilling);
        plan.extend(decoding.into_iter().map(|index| Scheduled {
            index,
            rows: 1,
            depth: self.draft_room(index, depth),
        }));
        plan.sort_unstable_by_key(|work| work.index);
        self.counts.steps += u64::from(!plan.is_empty());
        plan
    }

    /// Equal shares, with what short prompts leave going to the longer ones.
    fn share_chunk(&self, mut prefilling: Recycled<usize>) -> Recycled<Scheduled> {
        let wanted = |index: usize| self.running[index].next_stop() - self.running[index].computed;
        prefilling.sort_by_key(|&index| wanted(index));
        let mut left = self.prefill_chunk;
        let shares = prefilling.iter().enumerate().map(|(served, &index)| {
            let rows = wanted(index).min(left.div_ceil(prefilling.len() - served));
            left -= rows;
            Scheduled { index, rows, depth: 0 }
        });
        shares.filter(|work| work.rows > 0).collect()
    }

    /// How many of `depth` drafts a sequence can use and has pages for. Drafts preempt nobody.
    fn draft_room(&mut self, index: usize, depth: usize) -> usize {
        let sequence = &mut self.running[index];
        // Drafting may be what panicked.
        let depth = if sequence.suspect_until.is_some() { 0 } else { depth.min(sequence.output.remaining()) };
        self.memory.grow(&mut sequence.lease, sequence.tokens.len() + depth);
        depth.min(sequence.lease.pages.len() * PAGE_TOKENS - sequence.tokens.len())
    }

    pub(super) fn stats(&self) -> Stats {
        let (pages, slots) = self.memory.stats();
        Stats { running: self.running.len(), waiting: self.waiting.len(), pages, slots, ..self.counts }
    }

    pub(super) fn is_accounted_for(&self) -> bool {
        self.memory.is_accounted_for(&self.running.iter().map(|sequence| &sequence.lease).collect::<Vec<_>>())
    }
}
