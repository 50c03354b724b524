//! The forward pass, written once over `Device`, and the tokenizer and chat template.

mod batch;
mod cache;
pub mod fingerprint;
mod layer;
mod model;
mod rope;
mod section;
pub mod streaming;
mod text;

pub use batch::{Segment, Sequences};
pub use cache::{Cache, CacheSize};
pub use layer::Layer;
pub use model::{LoadOptions, Model};
pub use text::{ChatTemplate, Conversation, Tokenizer};
