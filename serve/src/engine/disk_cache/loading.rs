//! Fills a sequence that has just been admitted with what its reader finds.

use std::sync::mpsc::RecvTimeoutError;
use std::time::Instant;

use qconv_error::Result;
use qconv_kernels::PAGE_TOKENS;
use qconv_model::Cache;

use super::reader::{self, Piece};
use super::{DiskCache, Store};
use crate::engine::sequence::Sequence;

impl DiskCache {
    /// Starts to look for more of the sequence than memory had.
    pub(in crate::engine) fn begin_load(&self, sequence: &mut Sequence) {
        let reusable = sequence.reusable();
        // Loading may be what broke a suspect's step.
        if reusable.len() >= sequence.computed + PAGE_TOKENS && sequence.suspect_until.is_none() {
            sequence.lease.disk.load = reader::start(self.store.clone(), reusable.to_vec(), sequence.computed);
        }
    }

    /// Takes what is read until the `deadline`. True if the load has ended, and gave something.
    pub(in crate::engine) fn load(
        &self,
        sequence: &mut Sequence,
        cache: &mut Cache,
        deadline: Instant,
    ) -> Result<bool> {
        while let Some(load) = &sequence.lease.disk.load {
            match load.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(piece) => self.store.put(piece, sequence, cache)?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    sequence.lease.disk.load = None;
                    return Ok(sequence.lease.disk.saved > 0);
                }
            }
            if Instant::now() >= deadline {
                break;
            }
        }
        Ok(false)
    }
}

impl Store {
    /// The pages from `computed` on are the sequence's own, and what it has of them is what the files have too. So it
    /// is sound wherever the load ends.
    fn put(&self, piece: Piece, sequence: &mut Sequence, cache: &mut Cache) -> Result<()> {
        let pages = &sequence.lease.pages;
        let length = match piece {
            Piece::Page { index, bytes } => {
                cache.write_page(pages[index], &bytes)?;
                if self.snapshot_bytes.is_some() {
                    return Ok(());
                }
                (index + 1) * PAGE_TOKENS
            }
            Piece::Snapshot { length, bytes } => {
                let (page, rest) = bytes.split_at(self.page_bytes);
                let (slot, hidden) = rest.split_at(self.slot_bytes);
                if !length.is_multiple_of(PAGE_TOKENS) {
                    cache.write_page(pages[length / PAGE_TOKENS], page)?;
                }
                cache.write_slot(sequence.lease.slot, slot)?;
                sequence.unread_states = hidden.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
                length
            }
        };
        sequence.lease.disk.saved = length;
        sequence.resume_at(length);
        sequence.record_prefill(length);
        Ok(())
    }
}
