//! What a long job tells its caller on the way.

/// The stages of a job, in order. A job skips those it does not need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Stage {
    #[strum(to_string = "writing calibration text")]
    Generating,
    #[strum(to_string = "measuring the imatrix")]
    Importance,
    #[strum(to_string = "measuring sensitivity")]
    Sensitivity,
    #[strum(to_string = "checking the allocation")]
    AllocationCheck,
    #[strum(to_string = "rounding")]
    Rounding,
    #[strum(to_string = "evaluating")]
    Evaluation,
    #[strum(to_string = "recording the fingerprint")]
    Fingerprint,
    #[strum(to_string = "writing")]
    Writing,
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
