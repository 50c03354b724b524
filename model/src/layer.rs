//! The wiring of one decoder layer. Serving, tensor parallelism, calibration and the fingerprint all go through it.
//!
//! A layer is two [`Sublayer`]s, and each adds to the residual stream in three stages:
//!
//! ```text
//! x += output(hidden(norm(x)))
//! ```

use std::sync::Arc;

use qconv_error::{Context, Result};
use qconv_format::{Family, FeedForward, Role, Section, TensorSource, TensorSpec};
use qconv_kernels::{
    AttentionInputs, DeltaInputs, Inference, KeyInputs, KvType, Matrix, Memo, Mixture, Precision, Routing, Weights,
};

use crate::Share;
use crate::batch::{Batch, WholeSequences};
use crate::cache::{LayerCache, Mixer, Store};
use crate::rope::Rotary;
use crate::section::{Tensors, one_each};
use crate::selection::Selection;

/// Attention's projections, each with its bias.
const QUERY: (Role, Role) = (Role::Query, Role::QueryBias);
const KEY: (Role, Role) = (Role::Key, Role::KeyBias);
const VALUE: (Role, Role) = (Role::Value, Role::ValueBias);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sublayer {
    /// Attention or Gated DeltaNet.
    Mixer,
    /// A dense network, or a mixture of experts beside a shared expert.
    FeedForward,
}

impl Sublayer {
    /// In the order in which tokens meet them.
    pub const ALL: [Self; 2] = [Self::Mixer, Self::FeedForward];

    pub fn norm_role(self) -> Role {
        if self == Self::Mixer { Role::MixerNorm } else { Role::FfnNorm }
    }
}

/// The inputs of a sublayer's last matrices.
pub struct Hidden {
    /// Of the matrix that [`Layer::output_role`] names.
    pub dense: Matrix,
    pub experts: Option<Experts>,
}

pub struct Experts {
    pub router: Router,
    /// The input of `ExpertDown`: a row per token and chosen expert.
    pub hidden: Matrix,
}

/// How each token's output is mixed from its experts and the shared one.
pub struct Router {
    pub routing: Routing,
    shared_gate: Matrix,
}

/// All that one sublayer computed for a batch.
pub struct Activations {
    /// The normed residual stream, which its first matrices read.
    pub input: Matrix,
    pub hidden: Hidden,
    /// The residual stream after it.
    pub residual: Matrix,
}

/// What a sublayer needs beside its input.
pub(crate) struct StepState<'a> {
    /// For the mixer: the sequences, and what it remembers of them.
    pub sequences: Option<(&'a Batch<'a>, &'a mut LayerCache)>,
    /// For a mixture: recorded choices of experts, to use in place of the router's.
    pub forced: Option<&'a [u32]>,
}

/// A whole layer, or one device's [`Share`] of it. Clones share their tensors, so a variant with one replaced is cheap.
#[derive(Clone)]
pub struct Layer {
    pub(crate) tensors: Tensors,
    pub(crate) share: Share,
    pub(crate) mixer: Mixer,
    rotary: Rotary,
    adjacent_pairs: bool,
    /// The MTP layer has no row for a sequence's first token.
    first_key: usize,
    active_experts: Option<usize>,
    /// Of the cache that whole sequences go through.
    pub kv_type: KvType,
}

impl Layer {
    /// Loads a layer of the main model, or the MTP head.
    pub fn load(
        device: Arc<dyn Inference>,
        source: &dyn TensorSource,
        section: Section,
        precision: Precision,
    ) -> Result<Self> {
        Self::load_share(device, source, section, precision, &Share::whole(0, source.architecture(), section), true)
    }

    pub(crate) fn load_share(
        device: Arc<dyn Inference>,
        source: &dyn TensorSource,
        section: Section,
        precision: Precision,
        share: &Share,
        leads: bool,
    ) -> Result<Self> {
        let architecture = source.architecture();
        let select = |spec: &TensorSpec| Selection::of(share, leads, architecture, spec);
        Ok(Self {
            mixer: Mixer::of(architecture, section, share)
                .with_context(|| format!("the model has no layer in {section:?}"))?,
            tensors: Tensors::load(device, source, section, precision, select)?,
            share: share.clone(),
            rotary: Rotary::new(&architecture.rope),
            adjacent_pairs: architecture.family == Family::Llama,
            first_key: usize::from(section == Section::Mtp),
            kv_type: KvType::F32,
            active_experts: match architecture.feed_forward {
                FeedForward::Dense { .. } => None,
                FeedForward::Experts { active, .. } => Some(active),
            },
        })
    }

    pub fn weights(&self, role: Role) -> &Arc<Weights> {
        self.tensors.shared_weights(role)
    }

    pub fn replace(&mut self, role: Role, weights: Arc<Weights>) {
        self.tensors.set_weights(role, weights);
    }

    /// Takes one whole tensor from another model of the same shape.
    pub fn reload(&mut self, source: &dyn TensorSource, spec: &TensorSpec) -> Result<()> {
        self.tensors.load_one(source, spec, &Selection::whole(spec), Precision::Reduced)
    }

    pub fn device(&self) -> &dyn Inference {
        self.tensors.device.as_ref()
    }

    /// The first stage.
    pub fn norm(&self, sublayer: Sublayer, residual: &Matrix) -> Matrix {
        self.tensors.norm(sublayer.norm_role(), residual)
    }

    /// The second stage. What a share lacks of a mixture stands as zeros, which the last stage passes on.
    pub(crate) fn hidden(&self, sublayer: Sublayer, input: &Matrix, state: StepState) -> Hidden {
        if sublayer == Sublayer::Mixer {
            let (batch, cache) = state.sequences.expect("a mixer has a cache");
            return Hidden { dense: self.mix(input, batch, cache), experts: None };
        }
        let device = self.device();
        let zeros = || device.zeros(input.rows(), input.columns());
        let swiglu = |[gate, up]: [Matrix; 2]| device.swiglu(&gate, &up);
        let dense = match self.share.width.is_empty() {
            true => zeros(),
            false => swiglu(self.tensors.linears([Role::Gate, Role::Up], input)),
        };
        let experts = self.route(input, state.forced).map(|router| {
            let hidden = match self.share.experts.is_empty() {
                true => zeros(),
                false => swiglu(self.expert_linears([Role::ExpertGate, Role::ExpertUp], input, &router)),
            };
            Experts { router, hidden }
        });
        Hidden { dense, experts }
    }

    /// The last stage: what the sublayer adds to the residual stream.
    pub fn output(&self, sublayer: Sublayer, Hidden { dense, experts }: &Hidden) -> Matrix {
        let project = || self.tensors.linear(self.output_role(sublayer), dense);
        let Some(Experts { router, hidden }) = experts else { return project() };
        let shared = (!self.share.width.is_empty()).then(project);
        let routed = (!self.share.experts.is_empty()).then(|| self.expert_linears([Role::ExpertDown], hidden, router));
        let routed = routed.as_ref().map_or(hidden, |[routed]| routed);
        self.device().combine(routed, &router.routing, shared.as_ref().unwrap_or(dense), &router.shared_gate)
    }

    /// The matrix that [`output`](Self::output) applies to [`Hidden::dense`].
    pub fn output_role(&self, sublayer: Sublayer) -> Role {
        match (sublayer, self.mixer) {
            (Sublayer::Mixer, Mixer::Attention(_)) => Role::AttentionOutput,
            (Sublayer::Mixer, Mixer::DeltaNet(_)) => Role::DeltaOutput,
            (Sublayer::FeedForward, _) => Role::Down,
        }
    }

    /// The stages as serving runs them: in place, and fused where the device can. The bits are those of
    /// [`trace`](Self::trace). With a `memo`, the device may replay the commands that it recorded in an earlier step.
    pub(crate) fn step(&self, residual: &mut Matrix, state: StepState, memo: Option<&Memo>) {
        let forced = state.forced;
        let mixed = self.hidden(Sublayer::Mixer, &self.norm(Sublayer::Mixer, residual), state);
        // From here on nothing depends on a cache or a position.
        let rest = |residual: &mut Matrix, _: &Matrix| {
            self.add_output(Sublayer::Mixer, residual, &mixed);
            if self.mixture().and_then(|mixture| self.device().add_mixture(residual, &mixture, forced)).is_none() {
                let sublayer = Sublayer::FeedForward;
                let hidden =
                    self.hidden(sublayer, &self.norm(sublayer, residual), StepState { sequences: None, forced });
                self.add_output(sublayer, residual, &hidden);
            }
        };
        match memo.filter(|_| forced.is_none()) {
            Some(memo) => self.device().repeat(memo, residual, &mixed.dense, &rest),
            None => rest(residual, &mixed.dense),
        }
    }

    /// One sublayer on whole sequences of these `lengths`, keeping all that passes between its stages.
    pub fn trace(
        &self,
        sublayer: Sublayer,
        residual: &Matrix,
        lengths: &[usize],
        forced: Option<&[u32]>,
    ) -> Result<Activations> {
        let input = self.norm(sublayer, residual);
        let hidden = self.hidden_of_sequences(sublayer, &input, lengths, forced)?;
        Ok(Activations { residual: self.residual_after(sublayer, residual, &hidden), input, hidden })
    }

    /// The second stage on whole sequences, with a cache that lasts only this long.
    pub fn hidden_of_sequences(
        &self,
        sublayer: Sublayer,
        input: &Matrix,
        lengths: &[usize],
        forced: Option<&[u32]>,
    ) -> Result<Hidden> {
        if sublayer == Sublayer::FeedForward {
            return Ok(self.hidden(sublayer, input, StepState { sequences: None, forced }));
        }
        let sequences = WholeSequences::new(self.device(), &self.rotary, self.first_key, lengths);
        let cache = &mut LayerCache::new(&self.tensors.device, self.mixer, sequences.cache_size(self.kv_type))?;
        Ok(self.hidden(sublayer, input, StepState { sequences: Some((&sequences.batch(), cache)), forced }))
    }

    /// `residual` plus the last stage, as a new matrix.
    pub fn residual_after(&self, sublayer: Sublayer, residual: &Matrix, hidden: &Hidden) -> Matrix {
        let mut sum = self.output(sublayer, hidden);
        self.device().add(&mut sum, residual);
        sum
    }

    fn add_output(&self, sublayer: Sublayer, residual: &mut Matrix, hidden: &Hidden) {
        match hidden.experts {
            None => self.device().add_linear(residual, &hidden.dense, self.tensors.weights(self.output_role(sublayer))),
            Some(_) => self.device().add(residual, &self.output(sublayer, hidden)),
        }
    }

    fn mix(&self, input: &Matrix, batch: &Batch, cache: &mut LayerCache) -> Matrix {
        let tensors = &self.tensors;
        match &mut cache.store {
            Store::Pages(cache) => {
                let [query, key, value] = &self.project([QUERY, KEY, VALUE], input);
                let inputs = AttentionInputs {
                    query,
                    key,
                    value,
                    norms: tensors.optional_parameter(Role::QueryNorm).zip(tensors.optional_parameter(Role::KeyNorm)),
                    eps: tensors.eps(),
                    rotary: batch.rotary,
                    adjacent_pairs: self.adjacent_pairs,
                    first_key: self.first_key,
                };
                self.device().attention(&inputs, cache, &batch.spans)
            }
            Store::Slots(cache) => {
                let [qkv, gate, alpha, beta] =
                    &tensors.linears([Role::DeltaQkv, Role::DeltaGate, Role::DeltaAlpha, Role::DeltaBeta], input);
                let inputs = DeltaInputs {
                    qkv,
                    gate,
                    alpha,
                    beta,
                    conv: tensors.parameter(Role::DeltaConv),
                    decay_rate: tensors.parameter(Role::DeltaDecayRate),
                    dt_bias: tensors.parameter(Role::DeltaDtBias),
                    norm: tensors.parameter(Role::DeltaNorm),
                    eps: tensors.eps(),
                };
                self.device().delta_net(&inputs, cache, &batch.spans)
            }
        }
    }

    /// Leaves in an attention layer's cache what the mixer would.
    pub(crate) fn store_keys(&self, residual: &Matrix, batch: &Batch, cache: &mut LayerCache) {
        let Store::Pages(cache) = &mut cache.store else { panic!("only attention has keys") };
        let [key, value] = &self.project([KEY, VALUE], &self.norm(Sublayer::Mixer, residual));
        let norm = self.tensors.optional_parameter(Role::KeyNorm);
        let eps = self.tensors.eps();
        let inputs = KeyInputs { key, value, norm, eps, rotary: batch.rotary, adjacent_pairs: self.adjacent_pairs };
        self.device().store_keys(&inputs, cache, &batch.spans);
    }

    fn project<const N: usize>(&self, roles: [(Role, Role); N], input: &Matrix) -> [Matrix; N] {
        let mut projections = self.tensors.linears(roles.map(|(weights, _)| weights), input);
        for (projection, (_, bias)) in projections.iter_mut().zip(roles) {
            self.tensors.optional_parameter(bias).inspect(|bias| self.device().add(projection, bias));
        }
        projections
    }

    /// `None` for a dense layer. Each device with experts routes for itself, as all get the same logits.
    pub fn route(&self, input: &Matrix, forced: Option<&[u32]>) -> Option<Router> {
        let active = self.active_experts?;
        let Share { width, experts, .. } = &self.share;
        let device = self.device();
        let zeros = || device.zeros(input.rows(), 1);
        let held = experts.start as u32..experts.end as u32;
        let routing = match held.is_empty() {
            true => device.route(&zeros(), 1, None),
            false => device.route_among(&self.tensors.linear(Role::Router, input), active, forced, held),
        };
        let shared_gate = if width.is_empty() { zeros() } else { self.tensors.linear(Role::SharedExpertGate, input) };
        Some(Router { routing, shared_gate })
    }

    fn expert_linears<const N: usize>(&self, roles: [Role; N], input: &Matrix, router: &Router) -> [Matrix; N] {
        one_each(self.device().expert_linear(input, &router.routing, &roles.map(|role| self.tensors.weights(role))))
    }

    /// For a device with a fused kernel, which must compute what the three stages of a mixture do.
    fn mixture(&self) -> Option<Mixture<'_>> {
        let weights = |role| self.tensors.weights(role);
        Some(Mixture {
            active: self.active_experts?,
            norm: self.tensors.parameter(Role::FfnNorm),
            eps: self.tensors.eps(),
            router: weights(Role::Router),
            experts: [Role::ExpertGate, Role::ExpertUp, Role::ExpertDown].map(weights),
            shared_expert: [Role::Gate, Role::Up, Role::Down].map(weights),
            shared_gate: weights(Role::SharedExpertGate),
        })
    }

    /// MTP head only: the input of `MtpProjection`, from each token's embedding and the state before that token.
    /// The head is DeepSeek-V3's (DeepSeek-AI 2024, arXiv:2412.19437).
    pub fn mtp_input(&self, embeddings: &Matrix, previous: &Matrix) -> Matrix {
        let embeddings = self.tensors.norm(Role::MtpEmbeddingNorm, embeddings);
        self.device().join(&embeddings, &self.tensors.norm(Role::MtpHiddenNorm, previous))
    }

    /// MTP head only: the residual stream that enters its layer.
    pub fn mtp_residual(&self, input: &Matrix) -> Matrix {
        self.tensors.linear(Role::MtpProjection, input)
    }

    /// MTP head only: the state that goes to the output head.
    pub(crate) fn mtp_output(&self, residual: &Matrix) -> Matrix {
        self.tensors.norm(Role::MtpOutputNorm, residual)
    }
}
