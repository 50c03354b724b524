//! Memory on a GPU.

use std::sync::{Arc, Mutex};

use qconv_error::{Error, Kind, error};
use qconv_kernels::Memory;

use crate::driver::api::{Refusal, call};

use super::command::Command;
use super::context::Pinned;
use super::graphs::GraphPolicy;
use super::queue::Queue;
use super::{Argument, Arguments, Gpu, lock};

const ALIGNMENT: usize = 256;
/// Spare memory leaves an eighth of the GPU, up to this, to the driver, later kernels and the desktop.
const MOST_UNTOUCHED: usize = 1 << 30;

enum Place {
    Nowhere,
    Reserved {
        offset: usize,
    },
    Own,
    /// Its own too, but taken from what the plan left over.
    Spare,
    Host(Pinned),
    Failed(Box<Error>),
}

/// Commands run in order, so a buffer may be dropped as soon as its last use has been recorded.
pub(crate) struct Buffer {
    pub gpu: Arc<Gpu>,
    address: u64,
    pub bytes: usize,
    place: Place,
}

impl Buffer {
    /// If there was no room for the buffer, the GPU ignores commands from here until that has been reported.
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        if let Place::Failed(error) = &self.place {
            self.fail_again(error);
        }
        self.address
    }

    #[cold]
    fn fail_again(&self, error: &Error) {
        self.gpu.fail(error.clone());
    }

    pub(crate) fn at(&self, offset: usize) -> u64 {
        self.address() + offset as u64
    }

    /// Keeps its memory from reuse when it is dropped. An allocation of its own is freed only after a wait anyway.
    pub(super) fn lend(&mut self) {
        if let Place::Reserved { offset } = self.place {
            lock(&self.gpu.heap).lent.push((offset, self.bytes.next_multiple_of(ALIGNMENT)));
            self.place = Place::Nowhere;
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut heap = lock(&self.gpu.heap);
        self.gpu.watch.note();
        match std::mem::replace(&mut self.place, Place::Nowhere) {
            Place::Reserved { offset } => heap.free.give(offset, self.bytes.next_multiple_of(ALIGNMENT)),
            Place::Own => {
                heap.retired.push(self.address);
                heap.outside -= self.bytes;
            }
            Place::Spare => heap.retired.push(self.address),
            Place::Host(pinned) => heap.retired_on_host.push(pinned),
            Place::Nowhere | Place::Failed(_) => {}
        }
    }
}

impl Gpu {
    /// Uninitialized memory, from the reservation if it has room.
    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize, purpose: &'static str) -> Buffer {
        let buffer = |address, place| Buffer { gpu: self.clone(), address, bytes, place };
        if bytes == 0 {
            return buffer(0, Place::Nowhere);
        }
        let mut heap = lock(&self.heap);
        self.watch.note();
        if let Some((base, offset)) = heap.base.zip(heap.free.take(bytes.next_multiple_of(ALIGNMENT))) {
            heap.highest = heap.highest.max(offset + bytes);
            heap.peak = heap.peak.max(heap.highest + heap.outside);
            return buffer(base + offset as u64, Place::Reserved { offset });
        }
        drop(heap);
        match self.fault().map_or_else(|| self.ask_driver(bytes, purpose), Err) {
            Ok(address) => {
                let mut heap = lock(&self.heap);
                if heap.base.is_some() && !std::mem::replace(&mut heap.has_overflowed, true) {
                    let warning = error!(
                        "{} needs {} MiB more than was planned, for {purpose}. Results are the same, but each such \
                         allocation waits for the GPU and discards its CUDA graphs, which is slow",
                        self.info,
                        bytes.div_ceil(1 << 20)
                    );
                    tracing::warn!("{}", warning.with_hint("report this, with the command that you ran"));
                }
                heap.outside += bytes;
                heap.peak = heap.peak.max(heap.highest + heap.outside);
                buffer(address, Place::Own)
            }
            Err(error) => {
                self.fail(error.clone());
                buffer(0, Place::Failed(Box::new(error)))
            }
        }
    }

    /// Pinned memory, which kernels reach at its host address.
    pub(crate) fn allocate_on_host(self: &Arc<Self>, bytes: usize) -> Result<Buffer, Error> {
        let refused = |refusal: Refusal| {
            error!("the host cannot pin {} MiB for {}, as {refusal}", bytes.div_ceil(1 << 20), self.info)
                .with_hint("close other programs, or give a shorter --context, which leaves room on the GPU")
                .with_kind(Kind::OutOfMemory)
        };
        let pinned = self.context.enter().and_then(|()| Pinned::new(bytes)).map_err(refused)?;
        Ok(Buffer { gpu: self.clone(), address: pinned.at(0, bytes) as u64, bytes, place: Place::Host(pinned) })
    }

    /// Up to `count` pieces of uninitialized memory beside the reservation, as many as are free.
    pub(crate) fn allocate_spare(self: &Arc<Self>, count: usize, piece_bytes: usize) -> Option<Buffer> {
        lock(&self.heap).base.filter(|_| count * piece_bytes > 0)?;
        let Memory { total, free, .. } = self.memory();
        let spare = free.checked_sub((total / 8).min(MOST_UNTOUCHED))?;
        let bytes = Some(count.min(spare / piece_bytes) * piece_bytes).filter(|&bytes| bytes > 0)?;
        // Another program may have been quicker, and the caller can do without.
        let address = self.ask_driver(bytes, "activations").ok()?;
        Some(Buffer { gpu: self.clone(), address, bytes, place: Place::Spare })
    }

    pub(crate) fn zeroed(self: &Arc<Self>, bytes: usize, purpose: &'static str) -> Buffer {
        let buffer = self.allocate(bytes, purpose);
        let command = Command::Zero { to: buffer.address(), bytes };
        if bytes > 0 {
            self.with_queue(|queue| queue.record(&self.context, command));
        }
        buffer
    }

    pub(crate) fn filled<T: bytemuck::Pod>(self: &Arc<Self>, values: &[T]) -> Buffer {
        let buffer = self.allocate(size_of_val(values), "activations");
        self.write(buffer.address(), bytemuck::cast_slice(values));
        buffer
    }

    /// Only the first call has an effect.
    pub(crate) fn reserve(&self, bytes: usize) -> Result<(), Error> {
        if bytes > 0 && lock(&self.heap).base.is_none() {
            let base = self.ask_driver(bytes, "the model and its working space")?;
            lock(&self.queue).graphs.allow(GraphPolicy::Repeated);
            let mut heap = lock(&self.heap);
            heap.base = Some(base);
            heap.free.give(0, bytes - bytes % ALIGNMENT);
        }
        Ok(())
    }

    pub(crate) fn memory(&self) -> Memory {
        let free = self.free_retired(&mut self.queue()).and_then(|()| self.context.free_bytes()).unwrap_or(0);
        Memory { total: self.info.total_bytes, free, peak: lock(&self.heap).peak }
    }

    fn ask_driver(&self, needed: usize, purpose: &'static str) -> Result<u64, Error> {
        let mut address = 0;
        let free = self.free_retired(&mut self.queue()).and_then(|()| self.context.free_bytes());
        // On Windows and in WSL the driver would not refuse, but page to the host's memory, which is far slower.
        // An integrated GPU's figure leaves out the page cache, which the system gives up when asked.
        if needed > free.map_err(|refusal| self.lost(refusal))? && !self.info.is_integrated {
            return Err(self.full(needed, purpose));
        }
        match call!(cuMemAlloc_v2(&mut address, needed)) {
            Ok(()) => Ok(address),
            Err(refusal) if refusal.is_out_of_memory() => Err(self.full(needed, purpose)),
            Err(refusal) => Err(self.lost(refusal)),
        }
    }

    pub(super) fn free_retired(&self, queue: &mut Queue) -> Result<(), Refusal> {
        let retired = std::mem::take(&mut lock(&self.heap).retired);
        let on_host = std::mem::take(&mut lock(&self.heap).retired_on_host);
        if !retired.is_empty() || !on_host.is_empty() {
            queue.finish(&self.context)?;
            queue.forget_graphs();
        }
        retired.into_iter().try_for_each(|address| call!(cuMemFree_v2(address)))
    }
}

/// A kind of table that every layer of a pass sends again.
#[derive(Clone, Copy)]
pub(crate) enum Table {
    Pages,
    Spans,
}

/// The latest table of each kind, so that a pass uploads it once.
#[derive(Default)]
pub(crate) struct Tables(Mutex<[Option<Uploaded>; 2]>);

type Uploaded = (Vec<u32>, Arc<Buffer>);

impl Tables {
    /// The parts side by side, and then `padding` zeros. Every layer asks, so they are joined only for an upload.
    pub(crate) fn get(&self, gpu: &Arc<Gpu>, kind: Table, parts: &[&[u32]], padding: usize) -> Arc<Buffer> {
        let latest = &mut lock(&self.0)[kind as usize];
        latest.take_if(|(known, _)| {
            let rest = parts.iter().try_fold(&known[..], |rest, &part| rest.strip_prefix(part));
            rest.is_none_or(|rest| rest.len() != padding)
        });
        let upload = || {
            let mut words = parts.concat();
            words.resize(words.len() + padding, 0);
            let buffer = Arc::new(gpu.filled(&words));
            (words, buffer)
        };
        let table = latest.get_or_insert_with(upload).1.clone();
        // A GPU with a fault ignores the upload, and may work again by the time the table is next asked for.
        latest.take_if(|_| gpu.fault().is_some());
        table
    }

    /// Between steps, so that each records the same commands.
    pub(crate) fn clear(&self) {
        *lock(&self.0) = Default::default();
    }
}

impl Argument for Buffer {
    #[inline(always)]
    fn append_to(&self, arguments: &mut Arguments) {
        self.address().append_to(arguments);
    }
}
