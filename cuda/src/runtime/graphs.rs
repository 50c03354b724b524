//! Replays a script that repeats as one CUDA graph.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::FixedState;
use qconv_error::error;

use super::command::{Graph, Script};
use super::context::Context;
use crate::driver::api::Refusal;

/// Fewer commands are as quickly launched one by one.
const SMALLEST_GRAPH: usize = 12;
/// Commands in all graphs together. A graph takes a few kilobytes of the GPU for each.
const MOST_CAPTURED: usize = 1 << 15;
/// Scripts that are remembered to have come once.
const MOST_SEEN: usize = 256;

/// Which scripts become graphs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum GraphPolicy {
    Never,
    /// Those that come a second time. Only addresses within a reservation repeat.
    Repeated,
    Always,
}

pub(super) struct Graphs {
    /// What to call the GPUs.
    name: String,
    pub when: GraphPolicy,
    /// Hashes, the latest first. A prompt's scripts seldom come again, and here they push out no graph.
    seen: VecDeque<u64>,
    /// The latest first. `None` was refused, and trying again would cost a capture in every step.
    captured: VecDeque<(Script, Option<Graph>)>,
    has_warned: bool,
}

impl Graphs {
    pub(super) fn new(name: String) -> Self {
        Self { name, when: GraphPolicy::Never, seen: VecDeque::new(), captured: VecDeque::new(), has_warned: false }
    }

    pub(super) fn allow(&mut self, when: GraphPolicy) {
        self.when = self.when.max(when);
    }

    /// A graph may not outlive the allocations that it uses.
    pub(super) fn forget(&mut self) {
        self.seen.clear();
        self.captured.clear();
    }

    /// Starts the script on one GPU, or on those of a team.
    pub(super) fn run(&mut self, script: &Script, contexts: &[Arc<Context>]) -> Result<(), Refusal> {
        match self.when {
            GraphPolicy::Always if script.len() > 0 => return Graph::capture(script, contexts)?.launch(contexts),
            GraphPolicy::Repeated if script.len() >= SMALLEST_GRAPH => {}
            _ => return script.run(contexts),
        }
        // No key stands in for the script, so a replay cannot be stale. Others differ in length or early on.
        let known = self.captured.iter().position(|(known, _)| known == script);
        let mut refusal = None;
        let entry = match known.and_then(|index| self.captured.remove(index)) {
            Some(entry) => entry,
            None if self.is_new(script) => return script.run(contexts),
            None => {
                self.make_room(script.len());
                (script.clone(), Graph::capture(script, contexts).inspect_err(|&error| refusal = Some(error)).ok())
            }
        };
        entry.1.as_ref().map_or_else(|| script.run(contexts), |graph| graph.launch(contexts))?;
        // Only now is it clear that the GPU works, and that the refusal costs nothing but speed.
        refusal.into_iter().for_each(|refusal| self.warn_once(refusal));
        self.captured.push_front(entry);
        Ok(())
    }

    /// A collision only makes a graph early.
    fn is_new(&mut self, script: &Script) -> bool {
        let hash = FixedState::default().hash_one(script);
        let earlier = self.seen.iter().position(|&seen| seen == hash).and_then(|index| self.seen.remove(index));
        if earlier.is_none() {
            self.seen.push_front(hash);
            self.seen.truncate(MOST_SEEN);
        }
        earlier.is_none()
    }

    fn make_room(&mut self, mut commands: usize) {
        self.captured.retain(|(script, _)| {
            commands += script.len();
            commands <= MOST_CAPTURED
        });
    }

    fn warn_once(&mut self, refusal: Refusal) {
        if !std::mem::replace(&mut self.has_warned, true) {
            let hint = match refusal.is_out_of_memory() {
                true => "leave the driver more room, with a larger --gpu-margin",
                false => "report this, with the output of `qconv doctor`",
            };
            let cost = "Results are the same, but kernels are launched one by one, which is slower";
            tracing::warn!("{}", error!("{} cannot make a CUDA graph, as {refusal}. {cost}", self.name, hint = hint));
        }
    }
}
