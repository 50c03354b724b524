//! From logits to a token.

mod params;

pub use params::{Dry, InvalidParameter, Logprobs, SamplingParams, Xtc};
