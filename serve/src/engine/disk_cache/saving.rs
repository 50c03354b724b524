//! Chooses which prefixes go to disk, and copies them out of the prompt cache in memory.
//!
//! What waits here is only tokens, and holds no page or slot. If memory evicts a prefix first, it is not written.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use qconv_error::{Result, error};
use qconv_kernels::PAGE_TOKENS;
use qconv_model::Cache;

use super::folder::cost;
use super::names::Name;
use super::writer::{Missing, Task, Wanted};
use super::{DiskCache, Store};
use crate::engine::Readout;
use crate::engine::memory::Memory;
use crate::engine::prompt_cache::SavePoint;
use crate::engine::sequence::Sequence;

/// A snapshot can be as large as the pages of thousands of tokens. So one between two messages is written only if it
/// saves this many, as after a long system prompt.
const BOUNDARY_GAP: usize = 1024;
/// Of the prefixes that wait. Memory keeps no more entries than this.
const MOST_WAITING: usize = 256;

#[derive(Default)]
pub(super) struct Unsaved {
    /// Prefixes whose snapshots are still to be copied.
    snapshots: VecDeque<Arc<[u32]>>,
    /// The same for their pages. They go one at a time, so that each survey sees the files of the one before.
    pages: VecDeque<Wanted>,
    copying: Option<(Arc<[u32]>, Stage)>,
    has_warned_of_size: bool,
}

enum Stage {
    Surveying(Receiver<Missing>),
    Copying(VecDeque<(usize, Name)>),
}

impl Unsaved {
    fn clear(&mut self) {
        *self = Self { has_warned_of_size: self.has_warned_of_size, ..Self::default() };
    }
}

fn enqueue<T>(queue: &mut VecDeque<T>, prefix: T) {
    if queue.len() == MOST_WAITING {
        queue.pop_front();
    }
    queue.push_back(prefix);
}

impl Store {
    /// How much of a prefix of this length is worth writing, given the folder's bound.
    fn fitting(&self, length: usize) -> usize {
        let Some(room) = self.folder.capacity().checked_sub(self.snapshot_bytes.map_or(0, cost)) else { return 0 };
        match room / cost(self.page_bytes) {
            pages if pages >= (length / PAGE_TOKENS) as u64 => length,
            _ if self.snapshot_bytes.is_some() => 0,
            pages => pages as usize * PAGE_TOKENS,
        }
    }

    /// `None` if memory no longer has it.
    fn copy_snapshot(&self, tokens: &[u32], memory: &Memory, cache: &mut Cache) -> Result<Option<Vec<u8>>> {
        let entry = memory.entries().find(|entry| entry.tokens == tokens);
        let Some((pages, snapshot)) = entry.and_then(|entry| Some((&entry.pages, entry.snapshot.as_ref()?))) else {
            return Ok(None);
        };
        let mut bytes = vec![0; self.page_bytes + self.slot_bytes + size_of_val(&snapshot.last_state[..])];
        let (page, rest) = bytes.split_at_mut(self.page_bytes);
        let (slot, hidden) = rest.split_at_mut(self.slot_bytes);
        if let Some(&partial) = pages.get(tokens.len() / PAGE_TOKENS) {
            cache.read_page(partial, page)?;
        }
        cache.read_slot(snapshot.slot, slot)?;
        hidden.as_chunks_mut().0.iter_mut().zip(&snapshot.last_state).for_each(|(to, from)| *to = from.to_le_bytes());
        Ok(Some(bytes))
    }
}

impl DiskCache {
    /// Notes that what the sequence has computed has entered the prompt cache in memory.
    pub(in crate::engine) fn note_saved(&mut self, sequence: &mut Sequence, place: SavePoint) {
        let saved = sequence.lease.disk.saved;
        let new_from = saved.max(sequence.output.usage.cached);
        let earliest = match place {
            SavePoint::Boundary => new_from + BOUNDARY_GAP,
            SavePoint::Header | SavePoint::End => saved + PAGE_TOKENS,
        };
        // Texts that are scored or embedded come by the thousand, and would push out every conversation.
        if sequence.computed < earliest || sequence.output.readout != Readout::Nothing {
            return;
        }
        sequence.lease.disk.saved = sequence.computed;
        if self.writer.has_failed() {
            self.unsaved.clear();
            self.writer.try_again();
        }
        let length = self.store.fitting(sequence.computed);
        if length < sequence.computed && !mem::replace(&mut self.unsaved.has_warned_of_size, true) {
            let warning = error!(
                "the prompt cache on disk is too small for a conversation of {} tokens",
                sequence.computed,
                hint = "raise --prompt-cache-disk"
            );
            tracing::warn!("{warning}");
        }
        if length == 0 {
            return;
        }
        let tokens: Arc<[u32]> = sequence.cache_ids[..length].into();
        if self.store.snapshot_bytes.is_some() {
            enqueue(&mut self.unsaved.snapshots, tokens.clone());
        }
        let is_covered = |earlier: &Wanted| tokens.starts_with(&earlier.tokens);
        let covered = self.unsaved.pages.iter().filter(|earlier| is_covered(earlier));
        let first_new = covered.map(|earlier| earlier.first_new).fold(new_from / PAGE_TOKENS, usize::min);
        self.unsaved.pages.retain(|earlier| !is_covered(earlier));
        enqueue(&mut self.unsaved.pages, Wanted { tokens, first_new });
    }

    pub(in crate::engine) fn has_unsaved(&self) -> bool {
        !self.unsaved.snapshots.is_empty() || !self.unsaved.pages.is_empty() || self.unsaved.copying.is_some()
    }

    /// Hands copies to the writer until the `deadline`, waiting for it at most `patience` at a time. What fails to be
    /// copied is given up.
    pub(in crate::engine) fn save(
        &mut self,
        memory: &Memory,
        cache: &mut Cache,
        deadline: Instant,
        patience: Duration,
    ) -> Result<()> {
        while self.has_unsaved() && self.writer.has_room(patience) {
            if self.writer.has_failed() {
                self.unsaved.clear();
            } else if let Some(tokens) = self.unsaved.snapshots.pop_front() {
                // These come first, since memory evicts a snapshot sooner than its pages.
                if let Some(bytes) = self.store.copy_snapshot(&tokens, memory, cache)? {
                    self.writer.send(Task::Snapshot(tokens, bytes));
                }
            } else if !self.save_pages(memory, cache, deadline, patience)? {
                break;
            }
            if Instant::now() >= deadline {
                break;
            }
        }
        Ok(())
    }

    /// Takes the oldest prefix's pages one stage on. False if that has to wait for the writer.
    fn save_pages(
        &mut self,
        memory: &Memory,
        cache: &mut Cache,
        deadline: Instant,
        patience: Duration,
    ) -> Result<bool> {
        self.unsaved.copying = match self.unsaved.copying.take() {
            None => self.unsaved.pages.pop_front().map(|wanted| {
                let (answer, survey) = mpsc::channel();
                self.writer.send(Task::Survey(wanted.clone(), answer));
                (wanted.tokens, Stage::Surveying(survey))
            }),
            Some((tokens, Stage::Surveying(survey))) => match survey.recv_timeout(patience) {
                Ok(missing) => Some((tokens, Stage::Copying(missing.into()))),
                Err(RecvTimeoutError::Disconnected) => None,
                Err(RecvTimeoutError::Timeout) => {
                    self.unsaved.copying = Some((tokens, Stage::Surveying(survey)));
                    return Ok(false);
                }
            },
            Some((tokens, Stage::Copying(mut missing))) => {
                let pages = memory.whole_pages_of(&tokens);
                missing.truncate(missing.partition_point(|&(index, _)| index < pages.len()));
                while let Some((index, name)) = missing.pop_front() {
                    let mut bytes = vec![0; self.store.page_bytes];
                    cache.read_page(pages[index], &mut bytes)?;
                    self.writer.send(Task::Page(name, bytes));
                    if Instant::now() >= deadline || !self.writer.has_room(Duration::ZERO) {
                        break;
                    }
                }
                (!missing.is_empty()).then_some((tokens, Stage::Copying(missing)))
            }
        };
        Ok(true)
    }
}
