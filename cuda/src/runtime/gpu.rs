//! One open GPU: the commands that operations give it, and its failures.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use qconv_error::{Error, Kind, error};

use super::command::Command;
use super::context::{Context, Pinned};
use super::graphs::GraphPolicy;
use super::heap::Heap;
use crate::driver::api::{Refusal, call};

use super::modules::{Function, Modules};
use super::queue::Queue;
use super::watch::Watch;
use super::{Arguments, Kernel, lock};
use crate::{Compiler, GpuInfo, Program};

/// The ways out of a GPU.
#[derive(Default)]
pub(super) struct Links {
    /// The indices of the GPUs that copy from it, and read it, directly.
    pub peers: HashSet<usize>,
    pub relays: HashMap<usize, Pinned>,
}

/// `queue` is locked before its team, and before `heap`. The context is last, so that it is dropped last.
pub(crate) struct Gpu {
    pub info: GpuInfo,
    pub(super) queue: Mutex<Queue>,
    pub(super) heap: Mutex<Heap>,
    pub(super) links: Mutex<Links>,
    pub(super) watch: Watch,
    pub modules: Mutex<Modules>,
    /// While there is one, commands are ignored.
    fault: Mutex<Option<Error>>,
    /// Spares every command the lock above, until the first fault.
    has_ever_failed: AtomicBool,
    pub(super) context: Arc<Context>,
}

impl Gpu {
    pub(crate) fn open(info: GpuInfo, compiler: Arc<Compiler>) -> Result<Self, Error> {
        let context = Arc::new(Context::new(info.device)?);
        let modules = Mutex::new(Modules::new(compiler, info.capability));
        let queue = Mutex::new(Queue::new(&context, info.to_string())?);
        let (heap, links, watch, fault, has_ever_failed) = Default::default();
        let gpu = Self { info, queue, heap, links, watch, modules, fault, has_ever_failed, context };
        gpu.function((Program::Rows, "add"))?;
        Ok(gpu)
    }

    fn function(&self, kernel: Kernel) -> Result<Function, Error> {
        lock(&self.modules).function(&self.context, kernel, |code_bytes| self.full(code_bytes, "kernels"))
    }

    pub(super) fn loaded(&self, kernel: Kernel) -> Result<Function, Error> {
        self.function(kernel).map_err(|error| match error.kind.is_of_a_device() {
            true => error,
            // The cause's own hint, such as how to install NVRTC, is the next move.
            false => error.hint.into_iter().fold(self.lost(error.message), Error::with_hint),
        })
    }

    pub(crate) fn always_use_graphs(&self) {
        lock(&self.queue).graphs.allow(GraphPolicy::Always);
    }

    pub(crate) fn launch(&self, kernel: Kernel, grid: [usize; 3], block: [usize; 3], arguments: Arguments) {
        if grid.contains(&0) || self.fault().is_some() {
            return;
        }
        let function = match self.loaded(kernel) {
            Ok(function) => function,
            Err(error) => return self.fail(error),
        };
        assert_eq!(arguments.words().len(), function.argument_words, "words of {kernel:?}'s arguments");
        // The driver refuses a size that is out of range.
        let [grid, block] = [grid, block].map(|sizes| sizes.map(|size| u32::try_from(size).unwrap_or(u32::MAX)));
        let mut queue = lock(&self.queue);
        self.watch.note();
        queue.pending.launch(function, grid, block, &arguments);
        if queue.is_long() {
            drop(queue);
            self.with_queue(|queue| queue.send(&self.context));
        }
    }

    /// Launches a kernel that has 256 threads in a block, with a thread for each of `count` things.
    pub(crate) fn launch_for_each(&self, kernel: Kernel, count: usize, arguments: Arguments) {
        self.launch(kernel, [count.div_ceil(256), 1, 1], [256, 1, 1], arguments);
    }

    pub(crate) fn copy(&self, to: u64, from: u64, bytes: usize) {
        if bytes > 0 && to != from {
            self.with_queue(|queue| queue.record(&self.context, Command::Copy { to, from, bytes }));
        }
    }

    pub(crate) fn write(&self, to: u64, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.with_queue(|queue| queue.write(&self.context, to, bytes));
        }
    }

    /// Fills each slice from its address, once the GPU has done everything.
    pub(crate) fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Error> {
        self.with_queue(|queue| queue.read(&self.context, parts).map(|()| lock(&self.heap).take_back_lent()));
        self.report()
    }

    /// For anything but recording a launch.
    pub(super) fn queue(&self) -> MutexGuard<'_, Queue> {
        let queue = lock(&self.queue);
        self.watch.spoil();
        queue
    }

    pub(super) fn with_queue(&self, work: impl FnOnce(&mut Queue) -> Result<(), Refusal>) {
        if self.fault().is_none()
            && let Err(refusal) = work(&mut self.queue())
        {
            self.fail(self.lost(refusal));
        }
    }

    pub(super) fn fault(&self) -> Option<Error> {
        if self.has_ever_failed.load(Relaxed) { lock(&self.fault).clone() } else { None }
    }

    pub(crate) fn fail(&self, error: Error) {
        self.has_ever_failed.store(true, Relaxed);
        self.watch.spoil();
        let mut fault = lock(&self.fault);
        if fault.as_ref().is_none_or(|earlier| earlier.kind == Kind::OutOfMemory && error.kind == Kind::DeviceLost) {
            *fault = Some(error);
        }
    }

    /// The failure since the last report. Only a lost GPU stays failed.
    pub(crate) fn report(&self) -> Result<(), Error> {
        let mut fault = lock(&self.fault);
        fault.take_if(|error| error.kind != Kind::DeviceLost).or_else(|| fault.clone()).map_or(Ok(()), Err)
    }

    pub(super) fn full(&self, needed: usize, purpose: &'static str) -> Error {
        let needed = needed.div_ceil(1 << 20);
        let free = self.context.free_bytes().unwrap_or(0) >> 20;
        let hint =
            "close other programs that use the GPU, or use a smaller model, context or number of parallel requests";
        error!("{} is out of memory: {needed} MiB more are needed for {purpose}, and {free} MiB are free", self.info)
            .with_hint(hint)
            .with_kind(Kind::OutOfMemory)
    }

    /// After any error but a lack of memory, nobody knows which commands ran.
    pub(super) fn lost(&self, reason: impl Display) -> Error {
        error!("{} has failed: {reason}", self.info, hint = "run `qconv doctor`, and start again")
            .with_kind(Kind::DeviceLost)
    }
}

/// The queues of distinct GPUs, in the order given. They are locked in one that rules out a deadlock.
pub(super) fn lock_queues<'a>(gpus: impl Iterator<Item = &'a Arc<Gpu>>) -> Vec<MutexGuard<'a, Queue>> {
    let mut gpus: Vec<_> = gpus.enumerate().collect();
    gpus.sort_by_key(|(_, gpu)| Arc::as_ptr(gpu));
    let mut queues: Vec<_> = gpus.into_iter().map(|(index, gpu)| (index, gpu.queue())).collect();
    queues.sort_by_key(|&(index, _)| index);
    queues.into_iter().map(|(_, queue)| queue).collect()
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let mut queue = lock(&self.queue);
        let heap = lock(&self.heap);
        let _ = queue.finish(&self.context);
        queue.forget_graphs();
        // The team may be the last to hold another GPU's context, which is entered as it is dropped.
        queue.team = None;
        let _ = self.context.enter();
        for &address in heap.retired.iter().chain(&heap.base) {
            let _ = call!(cuMemFree_v2(address));
        }
    }
}
