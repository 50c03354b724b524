//! Makes asynchronous copies of pinned memory behave as if they had not finished until the host waits for them.
//!
//! A download shows poison until then, and the source of an upload must not have changed by then.

use std::sync::Arc;

use super::{Allocation, Driver, Home, Touch, allocation::POISON};
use crate::error::{Result, error};

/// The pinned side of a copy that the host has not waited for.
pub struct Transfer {
    touch: Touch,
    stream: usize,
    tick: u64,
    /// What the copy read or wrote.
    bytes: Vec<u8>,
}

impl Transfer {
    fn complete(self) -> Result {
        let Touch { allocation, range, is_write } = self.touch;
        if is_write {
            allocation.write(range.start, &self.bytes);
            return Ok(());
        }
        let changed = allocation.to_vec(range.clone()).iter().zip(&self.bytes).position(|(now, then)| now != then);
        changed.map_or(Ok(()), |index| {
            let byte = range.start + index;
            Err(error!(LaunchFailed, "the host changed byte {byte} of pinned memory before waiting for its upload"))
        })
    }
}

impl Driver {
    /// Call this after the copy has run, as the latest operation of `stream`.
    pub(super) fn start_transfer(&mut self, touch: Touch, stream: usize) {
        if touch.allocation.home == Home::Pinned {
            let bytes = touch.allocation.to_vec(touch.range.clone());
            if touch.is_write {
                touch.allocation.fill(touch.range.clone(), [POISON; 4]);
            }
            self.transfers.push(Transfer { touch, stream, tick: self.streams[stream].clock.of(stream), bytes });
        }
    }

    /// Completes the transfers that the host has now waited for.
    pub(super) fn complete_transfers(&mut self) -> Result {
        let finished = |transfer: &mut Transfer| transfer.tick <= self.host.of(transfer.stream);
        self.transfers.extract_if(.., finished).try_for_each(Transfer::complete)
    }

    /// Completes the transfers that stand in the way of a device's access. Their order is checked elsewhere.
    pub(super) fn prepare_pinned(&mut self, allocation: &Arc<Allocation>, is_write: bool) -> Result {
        let conflicts = |transfer: &mut Transfer| {
            Arc::ptr_eq(&transfer.touch.allocation, allocation) && (is_write || transfer.touch.is_write)
        };
        self.transfers.extract_if(.., conflicts).try_for_each(Transfer::complete)
    }
}
