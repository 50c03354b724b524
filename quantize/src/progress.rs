//! What a long job tells its caller on the way.

use std::fmt;

/// The stages of a job, in order. A job skips those it does not need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Importance,
    Sensitivity,
    AllocationCheck,
    Rounding,
    Evaluation,
    Fingerprint,
    Writing,
}

impl fmt::Display for Stage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Importance => "measuring importance",
            Self::Sensitivity => "measuring sensitivity",
            Self::AllocationCheck => "checking the allocation",
            Self::Rounding => "rounding",
            Self::Evaluation => "evaluating",
            Self::Fingerprint => "recording the fingerprint",
            Self::Writing => "writing",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A stage of `total` steps begins. An interrupted run has already `done` some of them.
    Started {
        stage: Stage,
        done: usize,
        total: usize,
    },
    /// One more step is done, and safe from interruption if the stage can be resumed.
    Advanced {
        stage: Stage,
        done: usize,
        total: usize,
    },
    /// A layer, the embedding or the head is rounded.
    Rounded {
        /// Such as `layer 3`.
        name: String,
        bits_per_weight: f64,
        /// The mean relative error of its matrices' outputs.
        error: f64,
    },
    Warning(String),
}

/// Receives a job's events, on the thread that runs the job.
pub type Progress = std::sync::Arc<dyn Fn(Event) + Send + Sync>;
