//! The forward pass, written once over `Inference`, and the tokenizer and chat template.

mod batch;
mod cache;
pub mod fingerprint;
mod layer;
mod model;
mod placement;
pub mod plan;
mod rope;
mod section;
mod selection;
mod sharded_layer;
pub mod streaming;
mod text;
pub mod vision;

pub use batch::Segment;
pub use cache::{Cache, CacheSize};
pub use layer::{Activations, Experts, Hidden, Layer, Router, Sublayer};
pub use model::{Inputs, LoadOptions, Model};
pub use placement::{Capacity, Placement, Share};
pub use rope::rope_frequencies;
pub use text::{
    ChatTemplate, Conversation, Tokenizer, TooManyTokens, end_of_turn, isolate_templates, run_template_worker,
};
