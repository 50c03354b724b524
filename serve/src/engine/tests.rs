//! The scheduler and the prompt cache without a model. Pages and slots hold hashes of the prefixes that they stand for.

use std::ops::Range;

use fastrand::Rng;
use qconv_kernels::PAGE_TOKENS;

use super::memory::PoolLimits;
use super::prompt_cache::SavePoint;
use super::scheduler::{Scheduled, Scheduler};
use super::sequence::Sequence;
use super::verify::{Prediction, verify_drafts};
use super::{Reply, Request, Usage};

const VOCABULARY: usize = 4;
const ROOMY: PoolLimits =
    PoolLimits { parallel: 4, running_pages: 400, cache_pages: 400, cache_entries: 8, snapshots: true };

fn hash(state: u64, token: u32) -> u64 {
    (state ^ u64::from(token)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

struct Simulation {
    scheduler: Scheduler,
    pages: Vec<[u64; PAGE_TOKENS]>,
    slots: Vec<u64>,
    next_id: u64,
    finished: Vec<Usage>,
}

impl Simulation {
    fn new(limits: PoolLimits, chunk: usize) -> Self {
        let pages = vec![[0; PAGE_TOKENS]; limits.pages()];
        let slots = vec![0; limits.slots()];
        Self { scheduler: Scheduler::new(limits, chunk), pages, slots, next_id: 0, finished: Vec::new() }
    }

    fn submit(&mut self, prompt: &[u32], save_points: &[usize], max_tokens: usize) -> Reply {
        let prompt = prompt.to_vec();
        let save_points = save_points.to_vec();
        let max_tokens = Some(max_tokens);
        let request = Request { prompt, save_points, max_tokens, ..Request::default() };
        let (sequence, reply) = Sequence::new(self.next_id, request, usize::MAX, [].into());
        self.next_id += 1;
        self.scheduler.enqueue(sequence);
        reply
    }

    fn save(&mut self, index: usize, place: SavePoint) {
        let Scheduler { running, memory, .. } = &mut self.scheduler;
        if running[index].computed > 0
            && let Some(slot) = memory.save(running[index].prefix(), place)
        {
            self.slots[slot] = self.slots[running[index].lease.slot];
        }
    }

    fn stop(&mut self, index: usize) {
        self.save(index, SavePoint::End);
        self.finished.extend(self.scheduler.stop(index).map(|output| output.usage));
    }

    /// Checks that the sequence's memory holds its own prefix, and adds to it.
    fn compute(&mut self, work: &Scheduled) {
        let has_state = self.scheduler.memory.limits.snapshots;
        let sequence = &mut self.scheduler.running[work.index];
        let start = sequence.computed;
        let end = sequence.computed + work.rows;
        let mut state = 0;
        for at in 0..end + work.depth {
            assert!(at != start || at == 0 || !has_state || self.slots[sequence.lease.slot] == state, "a wrong state");
            let cell = &mut self.pages[sequence.lease.pages[at / PAGE_TOKENS] as usize][at % PAGE_TOKENS];
            state = if at < end { hash(state, sequence.tokens[at]) } else { state };
            assert!(at >= start || *cell == state, "a page holds something else");
            *cell = if at < end { state } else { 0 };
        }
        (self.slots[sequence.lease.slot], sequence.computed) = (state, end);
        if end == sequence.tokens.len() {
            let mut logits = [-1e9; VOCABULARY];
            logits[state as usize % VOCABULARY] = 0.0;
            verify_drafts(sequence, Prediction::Logits(&mut logits), &[]);
        }
    }

    fn step(&mut self) -> Vec<Scheduled> {
        while let Some(index) = self.scheduler.running.iter().position(|sequence| sequence.output.is_over()) {
            self.stop(index);
        }
        self.finished.extend(self.scheduler.drop_waiting().into_iter().map(|output| output.usage));
        while let Some(index) = self.scheduler.make_room() {
            self.stop(index);
        }
        while let Some(restore) = self.scheduler.admit() {
            restore.page.into_iter().for_each(|(from, to)| self.pages[to as usize] = self.pages[from as usize]);
            let own = self.scheduler.running.last().unwrap().lease.slot;
            self.slots[own] = self.slots[restore.slot.unwrap_or(own)];
        }
        let plan = self.scheduler.plan(2);
        assert!(!plan.is_empty() || self.scheduler.is_idle(), "the scheduler is stuck");
        for work in &plan {
            self.compute(work);
            if let Some(place) = self.scheduler.running[work.index].save_point() {
                self.save(work.index, place);
            }
        }
        assert!(self.scheduler.is_accounted_for());
        plan.into()
    }

    fn drain(&mut self) {
        while !self.step().is_empty() {}
    }

    /// Runs a request to its end, and gives how much of it was cached.
    fn cached(&mut self, prompt: &[u32], save_points: &[usize]) -> usize {
        let _reply = self.submit(prompt, save_points, 1);
        self.drain();
        self.finished.last().unwrap().cached
    }
}

fn ids(range: Range<u32>) -> Vec<u32> {
    range.collect()
}

#[test]
fn random_traffic_in_tight_memory_keeps_every_sequence_intact() {
    let mut preemptions = 0;
    let mut cached = 0;
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let limits = PoolLimits {
            parallel: rng.usize(1..6),
            running_pages: rng.usize(10..18),
            cache_pages: rng.usize(..12),
            cache_entries: rng.usize(1..10),
            snapshots: rng.bool(),
        };
        let mut simulation = Simulation::new(limits, rng.usize(1..50));
        let mut replies = Vec::new();
        let mut prompt = Vec::new();
        for _ in 0..60 {
            if let Some(sequence) = rng.choice(&simulation.scheduler.running) {
                prompt = sequence.tokens.clone();
            }
            prompt.truncate(rng.usize(..100));
            prompt.extend((0..rng.usize(1..20)).map(|_| rng.u32(..VOCABULARY as u32)));
            let save_points: Vec<usize> = (0..rng.usize(..4)).map(|_| rng.usize(..130)).collect();
            replies.push(simulation.submit(&prompt, &save_points, rng.usize(..40)));
            (0..rng.usize(..6)).for_each(|_| drop(simulation.step()));
            if rng.usize(..4) == 0 {
                replies.pop();
            }
        }
        simulation.drain();
        let stats = simulation.scheduler.stats();
        assert_eq!((simulation.finished.len(), stats.pages.running, stats.slots.running), (60, 0, 0));
        preemptions += stats.preemptions;
        cached += simulation.finished.iter().map(|usage| usage.cached).sum::<usize>();
    }
    assert!(preemptions > 100 && cached > 10_000, "{preemptions} preemptions, {cached} cached tokens");
}

#[test]
fn a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt() {
    let mut simulation = Simulation::new(ROOMY, 32);
    let _reply = simulation.submit(&[1], &[], 50);
    simulation.step();
    let _others = [simulation.submit(&ids(100..1100), &[], 1), simulation.submit(&ids(10..16), &[], 1)];
    let work = |index, rows, depth| Scheduled { index, rows, depth };
    assert_eq!(simulation.step(), [work(0, 1, 2), work(1, 27, 0), work(2, 5, 0)]);
}

#[test]
fn requests_with_one_prompt_compute_it_once_and_share_its_pages() {
    for snapshots in [true, false] {
        let mut simulation = Simulation::new(PoolLimits { snapshots, ..ROOMY }, 64);
        let _replies: Vec<_> = (0..4).map(|_| simulation.submit(&ids(0..330), &[], 5)).collect();
        simulation.drain();
        let cached: Vec<usize> = simulation.finished.iter().map(|usage| usage.cached).collect();
        assert_eq!(cached, [0, 329, 329, 329]);
        assert_eq!(simulation.scheduler.stats().pages.touched, 20 + 4);
    }
}

#[test]
fn without_a_recurrent_state_any_common_prefix_is_reused() {
    for (snapshots, expected) in [(false, 77), (true, 40)] {
        let mut simulation = Simulation::new(PoolLimits { snapshots, ..ROOMY }, 64);
        simulation.cached(&ids(0..200), &[40]);
        assert_eq!(simulation.cached(&[ids(0..77), ids(500..520)].concat(), &[]), expected);
    }
}

#[test]
fn a_long_chat_outlasts_short_requests() {
    for snapshots in [true, false] {
        let mut simulation = Simulation::new(PoolLimits { snapshots, cache_pages: 8, ..ROOMY }, 512);
        simulation.cached(&ids(0..2000), &[500, 1000, 1995]);
        for other in 1..100 {
            simulation.cached(&ids(other * 10_000..other * 10_000 + 30), &[10, 25]);
        }
        assert_eq!(simulation.cached(&[ids(0..1995), ids(5000..5050)].concat(), &[]), 1995);
    }
}

#[test]
fn a_long_chats_history_does_not_crowd_out_a_short_chat() {
    let mut simulation = Simulation::new(PoolLimits { cache_entries: 12, ..ROOMY }, 512);
    for turn in 0..20 {
        for (first, start) in [(0, 3000), (100_000, 100)] {
            let header = start + 20 * turn;
            let prompt = [ids(first..first + header), vec![7, 7]].concat();
            let expected = if turn == 0 { 0 } else { header - 20 };
            assert_eq!(simulation.cached(&prompt, &[header as usize - 3, header as usize]), expected as usize);
        }
    }
}

#[test]
fn the_first_header_of_a_tool_loop_is_kept_through_it() {
    let mut simulation = Simulation::new(PoolLimits { cache_entries: 6, ..ROOMY }, 512);
    simulation.cached(&ids(0..102), &[97, 100]);
    for round in 1..20 {
        let length = 102 + 200 * round;
        assert_eq!(simulation.cached(&ids(0..length as u32), &[97, 100, length - 5, length - 2]), length - 200);
    }
    assert_eq!(simulation.cached(&[ids(0..100), ids(9000..9100)].concat(), &[]), 100);
}

#[test]
fn alternating_chats_share_the_pages_that_running_requests_leave_idle() {
    let mut simulation = Simulation::new(PoolLimits { cache_pages: 8, ..ROOMY }, 512);
    for (length, expected) in [(1000, 0), (1100, 1000), (1200, 1100)] {
        for first in [0, 50_000] {
            assert_eq!(simulation.cached(&ids(first..first + length), &[]), expected);
        }
    }
}
