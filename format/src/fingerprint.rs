//! What the finished weights answer to a fixed input, so that any device can be checked against it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Fingerprint {
    pub tokens: Vec<u32>,
    pub layers: Vec<LayerSummary>,
    /// The best logits after each of the last few tokens.
    pub logits: Vec<TopLogits>,
    /// The MTP layer, which has no row for the first token.
    pub mtp_layer: Option<LayerSummary>,
    /// The MTP head's best logits after the same tokens; empty without a head.
    pub mtp_logits: Vec<TopLogits>,
    /// For a fixed image: the vision tower's patch embedding, what each block adds to it, and the tower's output.
    /// Absent without a tower, and from older artifacts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vision: Vec<LayerSummary>,
}

/// The residual stream after one layer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LayerSummary {
    /// Root mean square of each token's row.
    pub rms: Vec<f32>,
    /// Each row divided by its RMS, then summed with fixed signs into a few buckets.
    pub sketch: Vec<f32>,
    /// The experts chosen for each token in turn; empty for a dense layer.
    pub experts: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TopLogits {
    pub tokens: Vec<u32>,
    pub logits: Vec<f32>,
}
