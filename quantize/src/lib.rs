//! The pipeline that makes an artifact. `quantization.rs` runs the steps of the method, and each has a folder.
//!
//! | Folder | Step |
//! |---|---|
//! | `estimate/` | Predicts memory, disk space and time |
//! | `text/` | Tokenizes the calibration text and the held-out text |
//! | `imatrix/` | Measures the importance matrix |
//! | `allocation/` | Chooses each matrix's type |
//! | `transform/` | Activation-aware scaling (AWQ, SmoothQuant), applied to a layer whenever it is about to be rounded |
//! | `gptq/` | Rounds, with GPTQ error feedback and asymmetric calibration (GPTAQ, Qronos) |
//! | `eval/` | Measures the KL divergence from the source |
//! | `forward/` | Takes tokens through the model, for all of those that need it |
//!
//! Every step holds one layer's weights at a time. They save their place as they go, and the sizes of a ladder go
//! through each together.

mod allocation;
mod codec;
mod device_pool;
mod estimate;
mod eval;
mod forward;
mod gptq;
mod imatrix;
mod job;
mod ladder;
mod nearest;
mod pipeline;
mod progress;
mod quantization;
mod recipe;
mod run;
mod setup;
mod tensors;
mod text;
mod transform;
mod type_names;
mod types;
mod weights;
mod work;

pub use allocation::{default_bits, possible_bits};
pub use codec::{Codec, trellis_advice};
pub use estimate::{GpuBytes, ResourceEstimate, require_room_to_evaluate};
pub use eval::{EvaluationText, check_comparable, evaluate};
pub use job::{Job, Report};
pub use pipeline::{calibrate, convert};
pub use progress::{Event, Progress, Stage};
pub use quantization::{Quantization, quantize};
pub use recipe::{Effort, Recipe, SetRule, Target};
pub use setup::is_finished;
pub use text::{
    Draft, Generated, KeptText, Prompt, TextAmount, TextSource, available_tokens, built_in_calibration_sha256,
    read_text,
};
pub use type_names::parse_type;
pub use work::WORK_SUFFIX;
