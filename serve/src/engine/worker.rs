//! The engine's thread: receive, schedule, run, record.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use qconv_error::{Error, Kind, Result, ensure, error};
use qconv_kernels::{Recycled, Shelf};

use super::disk_cache::DiskCache;
use super::draft_count::{DepthControl, DraftOutcome, WARM_UP_STEPS};
use super::prompt_cache::SavePoint;
use super::request::engine_failure;
use super::runner::Runner;
use super::scheduler::Scheduler;
use super::sequence::{ReplyState, Sequence};
use super::{Draft, Stats};

/// The MTP head is reported as broken if, after this many checked drafts, under one in `BROKEN_RATIO` was right.
const CHECKS_BEFORE_WARNING: usize = 16;
const BROKEN_RATIO: usize = 20;
/// How long an engine with nothing else to do waits for an image's pixels or for the disk, before it looks for new
/// requests.
const POLL: Duration = Duration::from_millis(5);
/// Loading from disk, and saving to it, each get a step's time divided by this between two steps.
const DISK_SHARE: u32 = 4;

/// What the handle and the thread share.
#[derive(Default)]
pub(super) struct Mailbox {
    pub contents: Mutex<Contents>,
    pub changed: Condvar,
}

#[derive(Default)]
pub(super) struct Contents {
    pub arrivals: Vec<Sequence>,
    /// No more work is taken.
    pub closed: bool,
    /// When unfinished work is given up.
    pub deadline: Option<Instant>,
    /// Why a device was lost.
    pub failure: Option<Error>,
    pub stats: Stats,
}

impl Contents {
    pub(super) fn check_room(&self, more: usize, capacity: usize) -> Result<(), Error> {
        ensure!(!self.closed, error!("the engine is shutting down").with_kind(Kind::ShuttingDown));
        let fits = self.stats.running + self.stats.waiting + self.arrivals.len() + more <= capacity;
        ensure!(fits, error!("the queue is full", hint = "try again in a moment").with_kind(Kind::Busy));
        Ok(())
    }
}

pub(super) struct Worker {
    mailbox: Arc<Mailbox>,
    scheduler: Scheduler,
    runner: Runner,
    disk: Option<DiskCache>,
    depth: DepthControl,
    /// Right and checked MTP drafts, until the warning has been given.
    head_record: Option<(usize, usize)>,
}

impl Worker {
    pub(super) fn new(
        mailbox: Arc<Mailbox>,
        scheduler: Scheduler,
        runner: Runner,
        disk: Option<DiskCache>,
        draft: Draft,
    ) -> Self {
        mailbox.contents.lock().stats = scheduler.stats();
        let head_record = runner.uses_mtp.then_some((0, 0));
        let warm_up_steps = if runner.model.device().memory().is_some() { WARM_UP_STEPS } else { 0 };
        Self { mailbox, scheduler, runner, disk, depth: DepthControl::new(draft, warm_up_steps), head_record }
    }

    pub(super) fn run(mut self) {
        let mut disk_time = POLL;
        let mut shelf = Shelf::default();
        let is_on_cpu = self.runner.model.device().memory().is_none();
        while self.receive() {
            self.retire();
            while let Some(index) = self.scheduler.make_room() {
                self.stop(index);
            }
            self.admit();
            self.load_from_disk(Instant::now() + disk_time);
            let started = Instant::now();
            // Decoding steps repeat, and so use their buffers again. A prefill's are large, and are freed at once.
            let is_decoding = self.scheduler.decoding() == self.scheduler.running.len();
            let has_stepped = if is_decoding && is_on_cpu { shelf.lend(|| self.step()) } else { self.step() };
            let patience = if has_stepped { Duration::ZERO } else { POLL };
            disk_time = if has_stepped { started.elapsed() / DISK_SHARE } else { POLL };
            self.retire();
            self.save_to_disk(Instant::now() + disk_time, patience);
            if let Some(index) = self.scheduler.next_to_encode() {
                self.guard(&[index], |runner, scheduler| runner.encode_image(&mut scheduler.running[index], patience));
            }
            if self.scheduler.is_idle() {
                shelf = Shelf::default();
            }
        }
    }

    /// Takes new requests, waiting for one if there is nothing to do. False when it is time to end.
    fn receive(&mut self) -> bool {
        let mut contents = self.mailbox.contents.lock();
        let has_unsaved = self.disk.as_ref().is_some_and(DiskCache::has_unsaved);
        if self.scheduler.is_idle() && !has_unsaved {
            debug_assert!(self.scheduler.is_accounted_for(), "a page or a slot is lost");
            self.mailbox.changed.wait_while(&mut contents, |now| now.arrivals.is_empty() && !now.closed);
        }
        contents.arrivals.drain(..).for_each(|sequence| self.scheduler.enqueue(sequence));
        contents.stats = self.scheduler.stats();
        let is_late = contents.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        let shut_down = || error!("the engine shut down before the reply was complete").with_kind(Kind::ShuttingDown);
        let Scheduler { running, waiting, .. } = &mut self.scheduler;
        let sequences = running.iter_mut().chain(waiting);
        if let Some(failure) = contents.failure.clone().map(engine_failure) {
            sequences.for_each(|sequence| sequence.fail(failure.clone()));
        } else if is_late {
            // Their work is sound, and worth keeping for the next start.
            sequences.for_each(|sequence| _ = sequence.output.ending.get_or_insert_with(|| Err(shut_down())));
        }
        !self.scheduler.is_idle() || has_unsaved
    }

    fn admit(&mut self) {
        while let Some(restore) = self.scheduler.admit() {
            let index = self.scheduler.running.len() - 1;
            let restored = self.guard(&[index], |runner, scheduler| {
                runner.restore(&scheduler.running[index], &restore);
                Ok(())
            });
            if restored.is_none() {
                return self.stop(index);
            }
            self.disk.iter().for_each(|disk| disk.begin_load(&mut self.scheduler.running[index]));
        }
    }

    fn load_from_disk(&mut self, deadline: Instant) {
        for index in 0..self.scheduler.running.len() {
            let Some(disk) = self.disk.take_if(|_| self.scheduler.running[index].lease.disk.is_loading()) else {
                continue;
            };
            let loaded = self.guard(&[index], |runner, scheduler| {
                disk.load(&mut scheduler.running[index], &mut runner.cache, deadline)
            });
            self.disk = Some(disk);
            match loaded {
                // Requests with the same prefix wait for that.
                Some(true) => self.save(index, SavePoint::Boundary),
                Some(false) => {}
                None => return self.retire(),
            }
        }
    }

    fn save_to_disk(&mut self, deadline: Instant, patience: Duration) {
        let Some(mut disk) = self.disk.take_if(|disk| disk.has_unsaved()) else { return };
        self.guard(&[], |runner, scheduler| disk.save(&scheduler.memory, &mut runner.cache, deadline, patience));
        self.disk = Some(disk);
    }

    /// False if there was nothing to compute.
    fn step(&mut self) -> bool {
        let plan = self.scheduler.plan(self.depth.choose(self.scheduler.decoding()));
        let members: Recycled<usize> = plan.iter().map(|work| work.index).collect();
        if members.is_empty() {
            return false;
        }
        let Some(outcome) = self.guard(&members, |runner, scheduler| runner.step(&mut scheduler.running, &plan)) else {
            return true;
        };
        self.scheduler.counts.rows += (plan.iter().map(|work| work.rows).sum::<usize>() + outcome.drafts) as u64;
        self.depth.record(outcome);
        self.watch_head(outcome);
        for index in members {
            if let Some(place) = self.scheduler.running[index].save_point() {
                self.save(index, place);
            }
        }
        true
    }

    fn save(&mut self, index: usize, place: SavePoint) {
        let sequence = &self.scheduler.running[index];
        if !sequence.tainted && sequence.computed > 0 && self.scheduler.memory.limits.cache_entries > 0 {
            let saved = self.guard(&[index], |runner, scheduler| {
                runner.save(&mut scheduler.running[index], &mut scheduler.memory, place);
                Ok(())
            });
            if let Some(disk) = saved.and(self.disk.as_mut()) {
                disk.note_saved(&mut self.scheduler.running[index], place);
            }
        }
    }

    /// Stops the sequences that are over or must start again.
    fn retire(&mut self) {
        for index in (0..self.scheduler.running.len()).rev() {
            let sequence = &self.scheduler.running[index];
            if sequence.tainted || sequence.output.is_over() {
                self.stop(index);
            }
        }
        let outputs = self.scheduler.drop_waiting();
        self.close(outputs);
    }

    /// Takes a sequence out of the batch, keeping its work for whoever needs it next.
    fn stop(&mut self, index: usize) {
        self.save(index, SavePoint::End);
        let output = self.scheduler.stop(index);
        self.close(output);
    }

    /// Whoever sees a reply end also sees its place in the queue free.
    fn close(&self, outputs: impl IntoIterator<Item = ReplyState>) {
        self.mailbox.contents.lock().stats = self.scheduler.stats();
        outputs.into_iter().for_each(ReplyState::close);
    }

    /// Runs device work for some sequences. If it breaks off, their state is lost and nobody knows whose fault it was:
    /// each computes its tokens again alone, and one that breaks off then has failed.
    fn guard<T>(
        &mut self,
        members: &[usize],
        work: impl FnOnce(&mut Runner, &mut Scheduler) -> Result<T>,
    ) -> Option<T> {
        let problem = match panic::catch_unwind(AssertUnwindSafe(|| work(&mut self.runner, &mut self.scheduler))) {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => Error::from(error),
            Err(payload) => Error::new(panic_message(payload.as_ref())),
        };
        if problem.kind.is_of_a_device() {
            self.distrust_device(&problem);
        }
        tracing::error!("a step failed: {problem}");
        for &index in members {
            let sequence = &mut self.scheduler.running[index];
            if members.len() == 1 && sequence.suspect_until.is_some() {
                sequence.fail(engine_failure(problem.clone()));
            }
            sequence.tainted = true;
            sequence.suspect_until = Some(sequence.tokens.len());
        }
        None
    }

    /// A device reports a failure late, so any state that was written since its last answer may be incomplete.
    fn distrust_device(&mut self, error: &Error) {
        self.scheduler.memory.forget(|_| true);
        self.scheduler.running.iter_mut().for_each(|sequence| sequence.tainted = true);
        if error.kind == Kind::DeviceLost {
            let mut contents = self.mailbox.contents.lock();
            contents.closed = true;
            contents.failure = Some(error.clone());
        }
    }

    fn watch_head(&mut self, outcome: DraftOutcome) {
        let Some((hits, checks)) = &mut self.head_record else { return };
        *hits += outcome.hits;
        *checks += outcome.hits + outcome.misses;
        if *checks >= CHECKS_BEFORE_WARNING && *hits * BROKEN_RATIO < *checks {
            let warning = error!(
                "the MTP head got {hits} of {checks} drafts right, so it may not belong to these weights; \
                 replies are not affected"
            );
            tracing::warn!("{}", warning.with_hint("`--draft 0` turns drafting off"));
            self.head_record = None;
        }
    }
}

impl Drop for Worker {
    /// However the thread ends, nobody is left waiting for it.
    fn drop(&mut self) {
        let mut contents = self.mailbox.contents.lock();
        contents.closed = true;
        contents.arrivals.clear();
        contents.stats = Stats { running: 0, waiting: 0, ..contents.stats };
    }
}

fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str).or_else(|| payload.downcast_ref::<&str>().copied());
    text.unwrap_or("a panic without a message")
}
