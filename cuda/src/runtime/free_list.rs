//! Deals out the ranges of a reservation.

use std::collections::BTreeMap;

/// First fit, with neighbours joined. So an offset depends only on what else is in use, and a step that repeats gets
/// the same addresses and can be replayed as a graph.
#[derive(Default)]
pub(super) struct FreeList {
    /// By offset, the length.
    free: BTreeMap<usize, usize>,
}

impl FreeList {
    pub(super) fn take(&mut self, len: usize) -> Option<usize> {
        let (&offset, &found) = self.free.iter().find(|&(_, &found)| found >= len)?;
        self.free.remove(&offset);
        if found > len {
            self.free.insert(offset + len, found - len);
        }
        Some(offset)
    }

    pub(super) fn give(&mut self, offset: usize, len: usize) {
        let len = len + self.free.remove(&(offset + len)).unwrap_or(0);
        match self.free.range_mut(..offset).next_back() {
            Some((start, before)) if start + *before == offset => *before += len,
            _ => drop(self.free.insert(offset, len)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_all_come_back() {
        let (mut random, mut list, mut used) = (fastrand::Rng::with_seed(1), FreeList::default(), Vec::new());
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
