//! Buffers that are used again, so that work which repeats, as a decoding step does, never calls the allocator.
//!
//! While a thread works under [`Shelf::lend`], a [`Recycled`] list takes its buffer from that shelf and puts it back
//! when it is dropped. Anywhere else, as on the CPU's worker threads, it allocates and frees like a `Vec`.

use std::alloc::{Layout, dealloc};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

/// The most bytes that wait on a shelf.
const SHELF_BYTES: usize = 256 << 20;
/// Capacities are powers of two from this on, so that lists of similar lengths share their buffers.
const LEAST_CAPACITY: usize = 64;

thread_local! {
    static LENDING: RefCell<Option<Shelf>> = const { RefCell::new(None) };
}

/// Memory from the global allocator that holds no value.
struct Buffer {
    start: NonNull<u8>,
    layout: Layout,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout, and nothing else owns it.
        unsafe { dealloc(self.start.as_ptr(), self.layout) }
    }
}

/// The buffers of one layout.
#[derive(Default)]
struct Stack {
    idle: Vec<Buffer>,
    /// How many were asked for and have not come back. No more are taken in, so others' buffers cannot pile up.
    lent: usize,
}

/// Idle buffers: of each size no more than were in use at once, and 256 MiB at most. Dropping it frees them.
#[derive(Default)]
pub struct Shelf {
    /// By size and alignment.
    stacks: BTreeMap<(usize, usize), Stack>,
    bytes: usize,
}

impl Shelf {
    /// Serves the lists that `work` makes on this thread.
    pub fn lend<R>(&mut self, work: impl FnOnce() -> R) -> R {
        struct Loan<'a> {
            owner: &'a mut Shelf,
            outer: Option<Shelf>,
        }
        impl Drop for Loan<'_> {
            fn drop(&mut self) {
                *self.owner = LENDING.replace(self.outer.take()).unwrap_or_default();
            }
        }
        let _loan = Loan { outer: LENDING.replace(Some(mem::take(self))), owner: self };
        work()
    }

    fn take(&mut self, layout: Layout) -> Option<Buffer> {
        let stack = self.stacks.entry((layout.size(), layout.align())).or_default();
        stack.lent = stack.lent.saturating_add(1);
        stack.idle.pop().inspect(|_| self.bytes -= layout.size())
    }

    fn put_back(&mut self, buffer: Buffer) {
        let size = buffer.layout.size();
        let stack = self.stacks.get_mut(&(size, buffer.layout.align()));
        let Some(stack) = stack.filter(|stack| stack.lent > 0 && size <= SHELF_BYTES / 2) else { return };
        stack.lent -= 1;
        stack.idle.push(buffer);
        self.bytes += size;
        // All go, as sizes that are no longer asked for would otherwise keep out those that are.
        if self.bytes > SHELF_BYTES {
            self.stacks.values_mut().for_each(|stack| stack.idle.clear());
            self.bytes = 0;
        }
    }
}

/// `None` unless a shelf is lending on this thread.
fn with_shelf<R>(access: impl FnOnce(&mut Shelf) -> R) -> Option<R> {
    LENDING.try_with(|shelf| shelf.borrow_mut().as_mut().map(access)).ok().flatten()
}

/// A `Vec` whose buffer comes from the [`Shelf`] that is lending, if there is one, and goes back to it.
///
/// Converting to or from a `Vec` keeps the buffer, so it can pass through an interface that takes or gives one.
pub struct Recycled<T>(Vec<T>);

impl<T> Recycled<T> {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn with_capacity(capacity: usize) -> Self {
        let rounded = capacity.max(LEAST_CAPACITY).next_power_of_two();
        let layout = Layout::array::<T>(rounded).ok().filter(|layout| capacity > 0 && layout.size() > 0);
        Self(match layout.and_then(|layout| with_shelf(|shelf| shelf.take(layout))) {
            None => Vec::with_capacity(capacity),
            Some(None) => Vec::with_capacity(rounded),
            // SAFETY: the buffer is from the global allocator, has the layout of `rounded` items, and is not dropped.
            Some(Some(buffer)) => unsafe {
                Vec::from_raw_parts(ManuallyDrop::new(buffer).start.as_ptr().cast(), 0, rounded)
            },
        })
    }

    pub fn filled(len: usize, item: T) -> Self
    where
        T: Clone,
    {
        let mut list = Self::with_capacity(len);
        list.0.resize(len, item);
        list
    }

    pub fn push(&mut self, item: T) {
        self.reserve(1);
        self.0.push(item);
    }

    pub fn extend_from_slice(&mut self, items: &[T])
    where
        T: Clone,
    {
        self.reserve(items.len());
        self.0.extend_from_slice(items);
    }

    pub fn retain(&mut self, keep: impl FnMut(&T) -> bool) {
        self.0.retain(keep);
    }

    fn reserve(&mut self, more: usize) {
        if more > self.0.capacity() - self.0.len() {
            let mut larger = Self::with_capacity((self.0.len() + more).max(2 * self.0.capacity()));
            larger.0.append(&mut self.0);
            *self = larger;
        }
    }
}

impl<T> Drop for Recycled<T> {
    fn drop(&mut self) {
        self.0.clear();
        let Some(layout) = Layout::array::<T>(self.0.capacity()).ok().filter(|layout| layout.size() > 0) else {
            return;
        };
        let start = ManuallyDrop::new(mem::take(&mut self.0)).as_mut_ptr().cast();
        let buffer = Buffer { start: NonNull::new(start).expect("a vector's pointer is never null"), layout };
        with_shelf(|shelf| shelf.put_back(buffer));
    }
}

impl<T> Default for Recycled<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Deref for Recycled<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Recycled<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T: fmt::Debug> fmt::Debug for Recycled<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl<T> From<Vec<T>> for Recycled<T> {
    fn from(items: Vec<T>) -> Self {
        Self(items)
    }
}

impl<T> From<Recycled<T>> for Vec<T> {
    fn from(mut items: Recycled<T>) -> Self {
        mem::take(&mut items.0)
    }
}

impl<T> Extend<T> for Recycled<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, items: I) {
        let items = items.into_iter();
        let (least, most) = items.size_hint();
        self.reserve(least);
        if most == Some(least) { self.0.extend(items) } else { items.for_each(|item| self.push(item)) }
    }
}

impl<T> FromIterator<T> for Recycled<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut list = Self::new();
        list.extend(items);
        list
    }
}

/// The items of a [`Recycled`] list, which it holds last to first.
pub struct IntoIter<T>(Recycled<T>);

impl<T> Iterator for IntoIter<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        self.0.0.pop()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.0.len(), Some(self.0.len()))
    }
}

impl<T> IntoIterator for Recycled<T> {
    type Item = T;
    type IntoIter = IntoIter<T>;

    fn into_iter(mut self) -> IntoIter<T> {
        self.reverse();
        IntoIter(self)
    }
}

impl<'a, T> IntoIterator for &'a Recycled<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::rc::Rc;

    use super::*;

    #[test]
    fn a_buffer_serves_again_for_any_items_of_its_layout_even_after_a_trip_through_a_vec() {
        let mut shelf = Shelf::default();
        let first = shelf.lend(|| Recycled::from(Vec::from(Recycled::filled(100, 1.0_f32))).as_ptr().addr());
        assert_eq!(shelf.bytes, 128 * 4);
        shelf.lend(|| {
            let [second, third] = [70, 128].map(|len| Recycled::from_iter(0..len as u32));
            assert_eq!(second.as_ptr().addr(), first);
            assert!(second.into_iter().eq(0..70) && third.into_iter().eq(0..128));
        });
        assert_eq!(shelf.bytes, 2 * 128 * 4);
    }

    #[test]
    fn every_item_is_dropped_once_and_a_panic_ends_the_loan() {
        let (mut shelf, item) = (Shelf::default(), Rc::new(()));
        let work = || {
            let list: Recycled<_> = (0..300).filter(|index| index % 3 > 0).map(|_| item.clone()).collect();
            let _rest = list.into_iter().nth(5);
            assert_eq!(Rc::strong_count(&item), 2);
            std::panic::panic_any(7);
        };
        assert!(catch_unwind(AssertUnwindSafe(|| shelf.lend(work))).is_err_and(|panic| panic.is::<i32>()));
        assert_eq!((Rc::strong_count(&item), shelf.bytes), (1, (64 + 128 + 256) * size_of::<Rc<()>>()));
        assert_eq!(Recycled::<u8>::with_capacity(3).0.capacity(), 3);
    }

    #[test]
    fn a_shelf_keeps_neither_what_it_did_not_lend_nor_more_than_its_bound() {
        let mut shelf = Shelf::default();
        shelf.lend(|| drop(Recycled::<u8>::with_capacity(64)));
        shelf.lend(|| (0..9).for_each(|_| drop(Recycled::from(vec![0_u8; 64]))));
        shelf.lend(|| drop(Recycled::<u8>::with_capacity(SHELF_BYTES / 2 + 1)));
        assert_eq!(shelf.bytes, 64);
        shelf.lend(|| drop([(); 5].map(|()| Recycled::<u8>::with_capacity(SHELF_BYTES / 4))));
        assert_eq!(shelf.bytes, SHELF_BYTES / 4);
    }
}
