//! What a model is: its architecture, its canonical tensors, and the artifact that stores them.

mod architecture;
mod fingerprint;
mod source;
mod tensors;

pub use architecture::*;
pub use fingerprint::{Fingerprint, LayerSummary, TopLogits};
pub use source::{MODEL_FILES, TensorSource};
pub use tensors::{Role, Section, TensorSpec};
