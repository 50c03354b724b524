//! Finds accesses from different streams that nothing orders.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use super::Allocation;
use crate::error::{Result, error};

/// For each stream, how many of its operations are known to have finished.
#[derive(Clone, Default)]
pub struct Clock(Vec<u64>);

impl Clock {
    pub fn of(&self, stream: usize) -> u64 {
        self.0.get(stream).copied().unwrap_or(0)
    }

    pub fn advance(&mut self, stream: usize) {
        self.0.resize(self.0.len().max(stream + 1), 0);
        self.0[stream] += 1;
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.max(*own));
    }
}

/// Bytes that an operation read or wrote.
pub struct Touch {
    pub allocation: Arc<Allocation>,
    pub range: Range<usize>,
    pub is_write: bool,
}

struct Use {
    tick: u64,
    range: Range<usize>,
    is_write: bool,
}

/// Each stream's uses of one allocation that the host has not waited for, oldest first.
#[derive(Default)]
pub struct History(BTreeMap<usize, VecDeque<Use>>);

impl History {
    /// Adds a use by the latest operation of `stream`, whose clock is `clock`.
    pub fn add(&mut self, touch: &Touch, stream: usize, clock: &Clock, host: &Clock) -> Result {
        self.0.retain(|&user, uses| {
            uses.drain(..uses.partition_point(|earlier| earlier.tick <= host.of(user)));
            !uses.is_empty()
        });
        for (&other, uses) in &self.0 {
            for earlier in uses.iter().rev().take_while(|earlier| earlier.tick > clock.of(other)) {
                let common = earlier.range.start.max(touch.range.start)..earlier.range.end.min(touch.range.end);
                if !common.is_empty() && (earlier.is_write || touch.is_write) {
                    let size = touch.allocation.bytes;
                    let place = format!("bytes {common:?} of an allocation ({size} bytes)");
                    return Err(error!(
                        LaunchFailed,
                        "streams {other} and {stream} race on {place}: no event orders them"
                    ));
                }
            }
        }
        let latest = Use { tick: clock.of(stream), range: touch.range.clone(), is_write: touch.is_write };
        self.0.entry(stream).or_default().push_back(latest);
        Ok(())
    }
}
