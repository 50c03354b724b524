//! A whole model on one device.

use std::sync::Arc;

use anyhow::{Context, Result};
use qconv_format::{Architecture, LayerKind, Role, RopeScaling, Section, TensorSource};
use qconv_kernels::{Device, KvType, Matrix, Precision, Weights};

use crate::batch::Batch;
use crate::cache::{LayerCache, Mixer};
use crate::rope::Rotary;
use crate::section::{Tensors, one_each};
use crate::{Cache, CacheSize, Layer, Segment};

#[derive(Clone, Copy, Debug)]
pub struct LoadOptions {
    pub precision: Precision,
    /// Whether to load the MTP head, if there is one.
    pub mtp: bool,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { precision: Precision::Reduced, mtp: true }
    }
}

pub struct Model {
    architecture: Architecture,
    device: Arc<dyn Device>,
    rotary: Rotary,
    embedding: Tensors,
    pub(crate) layers: Vec<Layer>,
    output: Tensors,
    pub(crate) mtp: Option<Layer>,
}

impl Model {
    pub fn load(device: Arc<dyn Device>, source: &dyn TensorSource, options: LoadOptions) -> Result<Self> {
        let mut architecture = source.architecture().clone();
        architecture.mtp = architecture.mtp.filter(|_| options.mtp);
        architecture.validate().context("the model cannot be run as asked")?;
        let tensors = |section| Tensors::load(device.clone(), source, section, options.precision, |_| true);
        let layer = |section| Layer::load(device.clone(), source, section, options.precision);
        Ok(Self {
            rotary: Rotary::new(&architecture.rope),
            embedding: tensors(Section::Embedding)?,
            layers: (0..architecture.layers.len()).map(Section::Layer).map(layer).collect::<Result<_>>()?,
            output: tensors(Section::Output)?,
            mtp: architecture.mtp.map(|_| layer(Section::Mtp)).transpose()?,
            architecture,
            device,
        })
    }

    /// Replaces the model's own rotary scaling. YaRN also extends its context. The fingerprint no longer holds.
    pub fn scale_rope(&mut self, scaling: RopeScaling) -> Result<()> {
        let mut architecture = self.architecture.clone();
        architecture.scale_rope(scaling);
        architecture.validate().context("the model cannot be run as asked")?;
        (self.rotary, self.architecture) = (Rotary::new(&architecture.rope), architecture);
        Ok(())
    }

    /// As loaded, so with the [`LoadOptions`] and any other rotary scaling applied.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    pub fn device(&self) -> &dyn Device {
        self.device.as_ref()
    }

    pub fn has_mtp(&self) -> bool {
        self.mtp.is_some()
    }

    /// Whether some of a sequence's state is not in its pages, and so cannot be cut back.
    pub fn is_recurrent(&self) -> bool {
        self.architecture.layers.contains(&LayerKind::DeltaNet)
    }

    fn mixers(&self) -> impl Iterator<Item = Mixer> {
        self.layers.iter().chain(&self.mtp).map(|layer| layer.mixer)
    }

    /// Bytes of one page, over all layers.
    pub fn page_bytes(&self, kv_type: KvType) -> usize {
        self.mixers().map(|mixer| if let Mixer::Attention(shape) = mixer { shape.page_bytes(kv_type) } else { 0 }).sum()
    }

    /// Bytes of one slot, over all layers.
    pub fn slot_bytes(&self) -> usize {
        self.mixers().map(|mixer| if let Mixer::DeltaNet(shape) = mixer { shape.slot_bytes() } else { 0 }).sum()
    }

    pub fn new_cache(&self, size: CacheSize) -> Result<Cache> {
        let layers = self.mixers().map(|mixer| LayerCache::new(self.device(), mixer, size)).collect::<Result<_>>()?;
        Ok(Cache { device: self.device.clone(), layers })
    }

    /// The state of each token after the final norm. Tokens must lie within the vocabulary.
    pub fn forward(&self, cache: &mut Cache, segments: &[Segment]) -> Matrix {
        let (mut residual, rotary) = self.begin(segments);
        let batch = Batch { spans: segments.iter().map(Segment::span).collect(), rotary: &rotary };
        for (layer, cache) in self.layers.iter().zip(&mut cache.layers) {
            layer.step(&mut residual, &batch, cache, None);
        }
        self.final_norm(&residual)
    }

    /// Runs the MTP head, which the model must have. Each output row predicts the token after that row's.
    ///
    /// The row for index `i` joins token `i` with its row of `previous`: the main model's state at `i - 1`, or the last
    /// draft step's output. So there is no row at index 0. Its key and value go to index `i` of the same pages, which
    /// keeps a page dependent only on the tokens up to its end. An index may be written again.
    pub fn draft(&self, cache: &mut Cache, segments: &[Segment], previous: &Matrix) -> Matrix {
        let (head, mut residual, rotary) = self.begin_draft(segments, previous);
        let batch = Batch { spans: segments.iter().map(Segment::span).collect(), rotary: &rotary };
        head.step(&mut residual, &batch, &mut cache.layers[self.layers.len()], None);
        head.mtp_output(&residual)
    }

    /// Leaves in the cache what [`draft`](Self::draft) would, for a fraction of the work.
    pub fn fill_draft_cache(&self, cache: &mut Cache, segments: &[Segment], previous: &Matrix) {
        let (head, residual, rotary) = self.begin_draft(segments, previous);
        let batch = Batch { spans: segments.iter().map(Segment::span).collect(), rotary: &rotary };
        head.mix_cached(&head.mixer_input(&residual), &batch, &mut cache.layers[self.layers.len()]);
    }

    /// The MTP head, the residual stream that enters its layer, and the rotary angles.
    fn begin_draft(&self, segments: &[Segment], previous: &Matrix) -> (&Layer, Matrix, Matrix) {
        let head = self.mtp.as_ref().expect("drafting needs an MTP head");
        assert!(segments.iter().all(|segment| segment.start > 0), "the MTP head has no row at index 0");
        let (embeddings, rotary) = self.begin(segments);
        (head, head.mtp_residual(&head.mtp_input(&embeddings, previous)), rotary)
    }

    pub fn logits(&self, states: &Matrix) -> Matrix {
        let [logits] = one_each(self.device.linear(states, &[self.head()]));
        logits
    }

    /// Some groups of logits only, as [`Device::linear_groups`] lays them out.
    pub fn logits_of_groups(&self, states: &Matrix, groups: &[u32]) -> Matrix {
        self.device.linear_groups(states, self.head(), groups)
    }

    /// The segments' embeddings and rotary angles.
    pub(crate) fn begin(&self, segments: &[Segment]) -> (Matrix, Matrix) {
        let tokens: Vec<u32> = segments.iter().flat_map(|segment| segment.tokens).copied().collect();
        let positions = segments.iter().flat_map(|segment| segment.start..segment.start + segment.tokens.len());
        (
            self.device.embed(self.embedding.weights(Role::Embedding), &tokens),
            self.rotary.table(self.device(), positions),
        )
    }

    pub(crate) fn final_norm(&self, residual: &Matrix) -> Matrix {
        self.output.norm(Role::OutputNorm, residual)
    }

    fn head(&self) -> &Weights {
        match self.architecture.tied_embeddings {
            true => self.embedding.weights(Role::Embedding),
            false => self.output.weights(Role::OutputHead),
        }
    }
}
