//! A thread pool for jobs of a few microseconds: workers spin briefly between jobs, then park.

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytemuck::Pod;

/// Longer than the gaps within a decoding step, and short enough that an idle server uses no CPU.
const SPIN: Duration = Duration::from_micros(300);

thread_local! {
    static IN_TASK: Cell<bool> = const { Cell::new(false) };
}

/// It lives on the stack of the caller of [`Pool::run`], who waits until it is off the board and every task has
/// finished. So a worker may use it while it holds the board's lock or an unfinished task.
#[repr(align(128))]
struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    tasks: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn claim(&self) -> Option<usize> {
        Some(self.claimed.fetch_add(1, Ordering::Relaxed)).filter(|&task| task < self.tasks)
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Posted(*const Job<'static>);

// SAFETY: a `Job` is `Sync`.
unsafe impl Send for Posted {}

impl Posted {
    /// Runs `task`, and then others for as long as there are any.
    ///
    /// # Safety
    /// The caller has claimed `task` from this job.
    unsafe fn help(self, mut task: Option<usize>) {
        IN_TASK.set(true);
        while let Some(current) = task {
            // SAFETY: `current` is unfinished until the last use of `job`, and by then the next task has been claimed.
            let job = unsafe { &*self.0 };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (job.work)(current))) {
                *lock(&job.panic) = Some(panic);
            }
            task = job.claim();
            job.finished.fetch_add(1, Ordering::Release);
        }
        IN_TASK.set(false);
    }
}

#[derive(Default)]
struct Board {
    job: Mutex<Option<Posted>>,
    posted: AtomicUsize,
    closing: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// `threads` counts the caller. If the system refuses a thread, the pool does with fewer.
    pub(crate) fn new(threads: usize) -> Self {
        let board = Arc::new(Board::default());
        let spawn = |index| {
            let board = Arc::clone(&board);
            thread::Builder::new().name(format!("qconv-cpu-{index}")).spawn(move || work(&board)).ok()
        };
        let workers = (1..threads).map_while(spawn).collect();
        Self { board, workers }
    }

    pub(crate) fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `work` with every index below `tasks`, and passes on a panic once all have ended. Within a task it runs
    /// on the calling thread. It never waits for a worker that holds no task, so a busy machine only slows it in
    /// proportion.
    pub(crate) fn run(&self, tasks: usize, work: impl Fn(usize) + Sync) {
        self.run_erased(tasks, &work);
    }

    fn run_erased(&self, tasks: usize, work: &(dyn Fn(usize) + Sync)) {
        if tasks <= 1 || self.workers.is_empty() || IN_TASK.get() {
            return (0..tasks).for_each(work);
        }
        let job = Job { work, tasks, claimed: 0.into(), finished: 0.into(), panic: Mutex::new(None) };
        let posted = Posted((&raw const job).cast());
        *lock(&self.board.job) = Some(posted);
        self.board.posted.fetch_add(1, Ordering::Release);
        self.workers.iter().take(tasks - 1).for_each(|worker| worker.thread().unpark());
        // SAFETY: the task is this job's.
        unsafe { posted.help(job.claim()) };
        // Another caller may have posted a job since.
        lock(&self.board.job).take_if(|latest| *latest == posted);
        let pause = || thread::sleep(Duration::from_micros(50));
        wait_until(|| job.finished.load(Ordering::Acquire) == tasks, pause);
        if let Some(panic) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
    }

    /// Calls `work` with each chunk's index and contents.
    pub(crate) fn chunks_mut<T: Send>(&self, items: &mut [T], chunk_len: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        let len = items.len();
        let chunk_len = chunk_len.max(1);
        let items = Disjoint::new(items);
        self.run(len.div_ceil(chunk_len), |index| {
            let start = index * chunk_len;
            // SAFETY: each index is claimed once, and chunks do not overlap.
            work(index, unsafe { items.slice(start, chunk_len.min(len - start)) });
        });
    }

    /// [`chunks_mut`](Self::chunks_mut) on `len` new items. Each task zeroes its own, so no thread waits for that.
    pub(crate) fn build<T: Pod + Send>(
        &self,
        len: usize,
        chunk_len: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) -> Vec<T> {
        self.build_in(Vec::with_capacity(len), len, chunk_len, work)
    }

    /// [`build`](Self::build) in the buffer of `items`, which must have room.
    pub(crate) fn build_in<T: Pod + Send>(
        &self,
        mut items: Vec<T>,
        len: usize,
        chunk_len: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) -> Vec<T> {
        items.clear();
        self.chunks_mut(&mut items.spare_capacity_mut()[..len], chunk_len, |index, chunk| {
            chunk.fill(MaybeUninit::zeroed());
            // SAFETY: zeros are a valid `Pod`.
            work(index, unsafe { chunk.assume_init_mut() });
        });
        // SAFETY: the chunks cover `len` items, and every task has ended without a panic.
        unsafe { items.set_len(len) };
        items
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closing.store(true, Ordering::Release);
        self.board.posted.fetch_add(1, Ordering::Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Tasks' panics are caught, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

fn wait_until(ready: impl Fn() -> bool, pause: impl Fn()) {
    let began = Instant::now();
    while !ready() {
        if began.elapsed() < SPIN {
            (0..8).for_each(|_| std::hint::spin_loop());
        } else {
            pause();
        }
    }
}

fn work(board: &Board) {
    let mut seen = 0;
    loop {
        wait_until(|| board.posted.load(Ordering::Acquire) != seen, thread::park);
        seen = board.posted.load(Ordering::Acquire);
        if board.closing.load(Ordering::Acquire) {
            return;
        }
        let latest = lock(&board.job);
        let Some(posted) = *latest else { continue };
        // SAFETY: the job is on the board, whose lock is held.
        let task = unsafe { &*posted.0 }.claim();
        drop(latest);
        // SAFETY: the task is this job's.
        unsafe { posted.help(task) };
    }
}

/// A slice whose parts several tasks write, in a pattern that `chunks_mut` cannot express.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out parts that, by the contract of `slice`, one thread holds at a time.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(crate) fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), len: items.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other live slice from `self` overlaps this one.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub(crate) unsafe fn slice(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start + len <= self.len);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_when_nested() {
        let pool = Pool::new(3);
        let mut counts = vec![0_u32; 1000];
        for _ in 0..50 {
            pool.chunks_mut(&mut counts, 70, |_, chunk| pool.chunks_mut(chunk, 1, |_, count| count[0] += 1));
        }
        assert_eq!(counts, [50; 1000]);
    }

    #[test]
    fn several_callers_share_a_pool() {
        let pool = Pool::new(3);
        let count_up = || {
            let mut counts = [0_u32; 7];
            (0..5000).for_each(|_| pool.chunks_mut(&mut counts, 1, |_, count| count[0] += 1));
            counts
        };
        thread::scope(|scope| {
            for caller in [(); 3].map(|()| scope.spawn(count_up)) {
                assert_eq!(caller.join().unwrap(), [5000; 7]);
            }
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let pool = Pool::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, |task| assert_ne!(task, 5)))).is_err());
        let sum = AtomicUsize::new(0);
        pool.run(8, |task| _ = sum.fetch_add(task, Ordering::Relaxed));
        assert_eq!(sum.into_inner(), 28);
    }
}
