//! Which device computes which part of a model.

use std::ops::Range;

use qconv_error::{Result, ensure};
use qconv_format::{Architecture, FeedForward, LayerKind, Section};
use serde::Serialize;

/// Devices are counted from 0, the main device, which holds the embedding, the output head and the MTP head.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Placement {
    /// For each layer of the main model, its shares. The first one *leads*. It and every share with heads hold the
    /// residual stream and add up all the parts. The others get their input from the lead, and send it their output.
    pub layers: Vec<Vec<Share>>,
    /// A larger batch goes through the layers in pieces, so that a GPU can work on one while the next has another.
    pub piece_rows: Option<usize>,
    /// Whether the main device looks tokens up in the host's memory. A table that is also the output head never is.
    pub embedding_on_host: bool,
    /// What the devices have been planned to hold, if anything.
    pub room: Option<Capacity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Capacity {
    pub pages: usize,
    pub slots: usize,
    /// Of prompts, in one step.
    pub prefill_rows: usize,
}

/// One device's part of a layer. Any of the ranges may be empty.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Share {
    pub device: usize,
    /// Query heads, which come with the KV heads that they read; or DeltaNet's key heads, with their value heads.
    pub heads: Range<usize>,
    /// Of the dense feed-forward network, or of the shared expert.
    pub width: Range<usize>,
    pub experts: Range<usize>,
}

impl Share {
    pub fn whole(device: usize, architecture: &Architecture, section: Section) -> Self {
        let heads = match (architecture.layer_kind(section), architecture.delta_net) {
            (Some(LayerKind::DeltaNet), Some(delta)) => delta.key_heads,
            _ => architecture.attention.heads,
        };
        let (width, experts) = match architecture.feed_forward_in(section) {
            FeedForward::Dense { width } => (width, 0),
            FeedForward::Experts { count, shared_width, .. } => (shared_width, count),
        };
        Self { device, heads: 0..heads, width: 0..width, experts: 0..experts }
    }

    pub(crate) fn holds_stream(&self, leads: bool) -> bool {
        leads || !self.heads.is_empty()
    }

    /// The KV heads that its query heads read.
    pub(crate) fn kv_heads(&self, architecture: &Architecture) -> Range<usize> {
        let group = architecture.attention.heads / architecture.attention.kv_heads;
        self.heads.start / group..self.heads.end.div_ceil(group)
    }
}

impl Placement {
    /// Whole layers, each on the device that `device_of` gives for its index.
    pub fn by_layer(architecture: &Architecture, device_of: impl Fn(usize) -> usize) -> Self {
        let whole = |index| vec![Share::whole(device_of(index), architecture, Section::Layer(index))];
        Self::of((0..architecture.layers.len()).map(whole).collect())
    }

    pub fn of(layers: Vec<Vec<Share>>) -> Self {
        Self { layers, piece_rows: None, embedding_on_host: false, room: None }
    }

    /// Checks that every part of every layer is computed exactly once.
    pub(crate) fn validate(&self, architecture: &Architecture, devices: usize) -> Result<()> {
        ensure!(self.layers.len() == architecture.layers.len(), "the placement is for another number of layers");
        ensure!(self.piece_rows != Some(0), "a piece of a batch cannot have 0 rows");
        ensure!(!(self.embedding_on_host && architecture.tied_embeddings), "a tied embedding cannot stay on the host");
        for (index, (shares, &kind)) in self.layers.iter().zip(&architecture.layers).enumerate() {
            let whole = Share::whole(0, architecture, Section::Layer(index));
            let is_covered = |part: fn(&Share) -> &Range<usize>| {
                let mut ranges = shares.iter().map(part).filter(|range| !range.is_empty());
                ranges.try_fold(0, |end, range| (range.start == end).then_some(range.end)) == Some(part(&whole).end)
            };
            let all_covered = is_covered(|it| &it.heads) && is_covered(|it| &it.width) && is_covered(|it| &it.experts);
            ensure!(all_covered, "the shares of layer {index} do not cover it in order");
            ensure!(shares.iter().all(|share| share.device < devices), "layer {index} is on a device that is missing");
            let group = architecture.attention.heads / architecture.attention.kv_heads;
            let reads_evenly = |share: &Share| {
                let kv_heads = share.kv_heads(architecture).len();
                kv_heads <= 1 || kv_heads * group == share.heads.len()
            };
            ensure!(
                kind == LayerKind::DeltaNet || shares.iter().all(reads_evenly),
                "a share of layer {index} has neither whole KV heads nor only one"
            );
        }
        Ok(())
    }
}
