//! What the engine is doing, and where its memory is.

use std::ops::Add;

/// The pages or state slots of a pool: `total` is `free + running + cached`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolStats {
    pub total: usize,
    pub free: usize,
    /// Held by running requests.
    pub running: usize,
    /// Held by the prompt cache alone.
    pub cached: usize,
    /// How many have ever been used, which is what occupies memory.
    pub touched: usize,
}

/// The engine's state after its latest step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    pub pages: PoolStats,
    pub slots: PoolStats,
    /// Passes through the main model.
    pub steps: u64,
    /// Tokens that went through those passes, drafts included.
    pub rows: u64,
    /// Times that a running request gave up its memory and went back to the queue.
    pub preemptions: u64,
}

impl Add for PoolStats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            total: self.total + other.total,
            free: self.free + other.free,
            running: self.running + other.running,
            cached: self.cached + other.cached,
            touched: self.touched + other.touched,
        }
    }
}

impl Add for Stats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            running: self.running + other.running,
            waiting: self.waiting + other.waiting,
            pages: self.pages + other.pages,
            slots: self.slots + other.slots,
            steps: self.steps + other.steps,
            rows: self.rows + other.rows,
            preemptions: self.preemptions + other.preemptions,
        }
    }
}
