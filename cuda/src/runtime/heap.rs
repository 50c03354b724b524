//! Which of a GPU's memory is in use.

use std::ops::Range;

use super::context::Pinned;

#[derive(Default)]
pub(super) struct Heap {
    /// The reservation's address, once there is one.
    pub base: Option<u64>,
    pub free: FreeList,
    /// Allocations of their own that were dropped, and that recorded commands may still use.
    pub retired: Vec<u64>,
    pub retired_on_host: Vec<Pinned>,
    /// Ranges of the reservation that were dropped, and that other GPUs may still be reading.
    pub lent: Vec<(usize, usize)>,
    /// How far the reservation has ever been used.
    pub highest: usize,
    pub outside: usize,
    pub peak: usize,
    pub has_overflowed: bool,
}

impl Heap {
    /// For when the GPU's next command comes after those readings.
    pub(super) fn take_back_lent(&mut self) {
        self.lent.drain(..).for_each(|(offset, len)| self.free.give(offset, len));
    }
}

/// First fit, with neighbours joined. So an offset depends only on what else is in use, and a step that repeats gets
/// the same addresses and can be replayed as a graph.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct FreeList {
    /// In order. There are few, as a step's buffers live briefly.
    free: Vec<Range<usize>>,
}

impl FreeList {
    pub(super) fn take(&mut self, len: usize) -> Option<usize> {
        let index = self.free.iter().position(|range| range.len() >= len)?;
        let range = &mut self.free[index];
        let offset = range.start;
        range.start += len;
        if range.start == range.end {
            self.free.remove(index);
        }
        Some(offset)
    }

    pub(super) fn give(&mut self, offset: usize, len: usize) {
        let end = offset + len;
        let next = self.free.partition_point(|range| range.start < offset);
        let joins_before = next > 0 && self.free[next - 1].end == offset;
        match (joins_before, self.free.get(next).is_some_and(|range| range.start == end)) {
            (true, true) => self.free[next - 1].end = self.free.remove(next).end,
            (true, false) => self.free[next - 1].end = end,
            (false, true) => self.free[next].start = offset,
            (false, false) => self.free.insert(next, offset..end),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_all_come_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut list = FreeList::default();
        let mut used = Vec::new();
        list.give(0, 1000);
        for _ in 0..5000 {
            let len = random.usize(1..100);
            if let Some(offset) = random.bool().then(|| list.take(len)).flatten() {
                assert!(offset + len <= 1000);
                assert!(used.iter().all(|&(start, taken)| start + taken <= offset || offset + len <= start));
                used.push((offset, len));
            } else if !used.is_empty() {
                let (offset, len) = used.swap_remove(random.usize(..used.len()));
                list.give(offset, len);
            }
        }
        used.into_iter().for_each(|(offset, len)| list.give(offset, len));
        assert_eq!(list.take(1000), Some(0));
    }
}
