//! The most that a job holds on a GPU at once, from shapes alone.
//!
//! Widths count `f32` values for each token. A linear layer's input counts 1.5 times, as it is also kept in 8 bits.

use qconv_error::Result;
use qconv_format::{Architecture, FeedForward, LayerKind, Section, TensorSource, TensorSpec};
use qconv_kernels::DType;
use qconv_model::streaming;
use qconv_model::streaming::language_sections;

use crate::allocation::{Budget, long_probe_tokens, probe_tokens};
use crate::eval::logits;
use crate::forward::{BATCH_TOKENS, Input};
use crate::gptq::{MAX_HELD_OUT, VISITS_AT_ONCE};
use crate::setup::{checked_budget, default_tokens};
use crate::tensors::{expert_rows, matrices, slabs};
use crate::text::{SHORTEST_SEQUENCE, longest_sequence};
use crate::{Effort, EvaluationText, Recipe};

/// Weights on their way into a GPU's layout, both as stored and decoded.
const LOADING_BYTES: usize = 12 << 20;
/// Copies of a slab of rows while it is compensated or rounded.
const SLAB_COPIES: usize = 5;
/// What a factor keeps for each column, beside its triangle.
const FACTOR_EXTRAS: usize = 300;

/// Bytes of GPU memory, without what the driver takes for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuBytes {
    /// On the job's own device, which holds the layer.
    pub lead: usize,
    /// On each device that only rounds.
    pub helper: usize,
}

impl GpuBytes {
    pub fn to_quantize(source: &dyn TensorSource, recipe: &Recipe) -> Result<Self> {
        let estimator = Estimator::new(source, recipe);
        let budget = checked_budget(source, recipe)?;
        if recipe.rounds_to_nearest() {
            return Ok(Self::to_evaluate(&[source], &recipe.evaluation()));
        }
        let mut lead = Estimator::for_text(source, &recipe.evaluation()).forward_only();
        let mut helper = 0;
        for section in language_sections(source.architecture()) {
            let rounding = estimator.rounding(section, &budget);
            let slab = estimator.largest_slab(section);
            let probing = if budget.open.is_empty() { 0 } else { estimator.probing(section, &budget) };
            lead = lead.max(estimator.running(section)).max(probing).max(rounding.lead);
            helper = helper.max(slab).max(rounding.helper);
        }
        Ok(Self { lead: with_gaps(lead), helper: with_gaps(helper) })
    }

    pub fn to_calibrate(source: &dyn TensorSource, recipe: &Recipe) -> Self {
        Self { lead: with_gaps(Estimator::new(source, recipe).forward_only()), helper: 0 }
    }

    /// For the base and the models.
    pub fn to_evaluate(sources: &[&dyn TensorSource], text: &EvaluationText) -> Self {
        let each = sources.iter().map(|&source| Estimator::for_text(source, text).forward_only());
        Self { lead: with_gaps(each.max().unwrap_or(0)), helper: 0 }
    }

    /// For jobs that take turns on the same GPUs.
    pub fn max(self, other: Self) -> Self {
        Self { lead: self.lead.max(other.lead), helper: self.helper.max(other.helper) }
    }
}

/// Buffers that come and go leave gaps between them.
fn with_gaps(bytes: usize) -> usize {
    bytes + bytes / 8
}

/// Estimates each step of one job.
struct Estimator<'a> {
    source: &'a dyn TensorSource,
    architecture: &'a Architecture,
    effort: Effort,
    tokens: usize,
    /// The most tokens in a batch, and the fewest in most of its sequences.
    rows: usize,
    shortest: usize,
}

impl<'a> Estimator<'a> {
    fn new(source: &'a dyn TensorSource, recipe: &Recipe) -> Self {
        let architecture = source.architecture();
        let effort = recipe.effort;
        let tokens = recipe.calibration_tokens.unwrap_or_else(|| default_tokens(architecture, effort, true));
        let longest = recipe.sequence_length.unwrap_or(longest_sequence(tokens)).min(architecture.context_length);
        let shortest = recipe.sequence_length.unwrap_or(SHORTEST_SEQUENCE).min(architecture.context_length).max(2);
        Self { source, architecture, effort, tokens, rows: longest.min(tokens).max(BATCH_TOKENS), shortest }
    }

    fn for_text(source: &'a dyn TensorSource, text: &EvaluationText) -> Self {
        let usual = Self::new(source, &Recipe { calibration_tokens: Some(BATCH_TOKENS), ..Recipe::default() });
        Self { rows: text.longest().min(usual.architecture.context_length).max(BATCH_TOKENS), ..usual }
    }

    fn forward_only(&self) -> usize {
        let sections = language_sections(self.architecture).into_iter();
        sections.map(|section| self.running(section)).fold(self.head(), usize::max)
    }

    /// Comparing heads' logits, or recording the fingerprint's.
    fn head(&self) -> usize {
        let hidden = self.architecture.hidden_size;
        let vocabulary = self.architecture.vocab_size;
        let rows = logits::SLAB_ROWS.min(vocabulary);
        let comparing =
            4 * ((1 + logits::HEADS_AT_ONCE) * rows * hidden + logits::TOKENS_AT_ONCE * 2 * (rows + hidden));
        let recording = 4 * streaming::SLAB_WEIGHTS.min(vocabulary * hidden) + self.layer(Section::Mtp);
        comparing.max(recording)
    }

    /// A layer's tensors, and room to load one.
    fn layer(&self, section: Section) -> usize {
        if self.architecture.layer_kind(section).is_none() {
            return 0;
        }
        let bytes = |spec: &TensorSpec| match spec.role.is_always_f32() {
            true => spec.bytes(DType::F32),
            false => spec.weight_shape().padded_bytes(self.source.dtype(spec)),
        };
        let sizes: Vec<usize> = self.architecture.section_tensors(section).iter().map(bytes).collect();
        sizes.iter().sum::<usize>() + sizes.iter().fold(0, |most, &size| size.max(most)).min(LOADING_BYTES)
    }

    /// A batch on its way through a section, with every matrix's input kept.
    fn batch(&self, section: Section, rows: usize) -> usize {
        let Architecture { hidden_size: hidden, attention, delta_net, .. } = *self.architecture;
        let (inner, mixing, states) = match (self.architecture.layer_kind(section), delta_net) {
            (None, _) => return 4 * rows * 3 * hidden,
            (Some(LayerKind::DeltaNet), Some(delta)) => {
                let shape = delta.shape();
                let inner = shape.value_heads * shape.head_size;
                (
                    inner,
                    2 * shape.input_width() + inner * 7 / 2,
                    rows.div_ceil(self.shortest) * shape.padded_slot_bytes(),
                )
            }
            _ => {
                let [inner, keys] = [attention.heads, attention.kv_heads].map(|heads| heads * attention.head_size);
                (inner, inner * 11 / 2 + 4 * keys, 0)
            }
        };
        let feeding = match self.architecture.feed_forward_in(section) {
            FeedForward::Dense { width } => width * 7 / 2,
            FeedForward::Experts { count, active, width, shared_width } => {
                count + shared_width * 7 / 2 + active * (width * 3 / 2 + hidden.max(2 * width)) + hidden
            }
        };
        4 * rows * (6 * hidden + mixing.max(inner * 3 / 2 + feeding)) + states
    }

    /// A whole trace of the MTP head also keeps the input of its projection, and its final states.
    fn mtp_ends(&self, section: Section, rows: usize) -> usize {
        if section == Section::Mtp { 4 * rows * 3 * self.architecture.hidden_size } else { 0 }
    }

    /// Measuring importance, or evaluating.
    fn running(&self, section: Section) -> usize {
        self.layer(section) + self.batch(section, self.rows) + self.mtp_ends(section, self.rows)
    }

    /// Rounding the largest slab of some matrices.
    fn slab(specs: &[TensorSpec]) -> usize {
        let values = |spec| slabs(spec, expert_rows(spec, 0)).next().map_or(0, |rows| rows.len() * spec.columns());
        4 * SLAB_COPIES * specs.iter().map(values).max().unwrap_or(0)
    }

    fn largest_slab(&self, section: Section) -> usize {
        Self::slab(&matrices(self.architecture, section))
    }

    /// Measuring sensitivity: the layer and a rounded copy, with a trace and a second pass.
    fn probing(&self, section: Section, budget: &Budget) -> usize {
        if self.architecture.layer_kind(section).is_none() {
            return self.head() + self.largest_slab(section);
        }
        let specs = matrices(self.architecture, section);
        let rounded: usize = specs.iter().map(|spec| spec.bytes(widest_type(spec, budget, DType::Q8_0))).sum();
        let rows = probe_tokens(self.effort).max(long_probe_tokens(self.effort, self.tokens).unwrap_or(0));
        let batch = self.batch(section, rows);
        let trace = batch / 2 + self.batch(section, probe_tokens(self.effort)) / 2 + self.mtp_ends(section, rows);
        self.layer(section) + rounded + (trace + batch).max(self.largest_slab(section))
    }

    fn rounding(&self, section: Section, budget: &Budget) -> GpuBytes {
        if self.effort == Effort::Fast {
            return GpuBytes { lead: self.largest_slab(section), helper: self.largest_slab(section) };
        }
        let mut most = GpuBytes { lead: 0, helper: 0 };
        for input in Input::all() {
            let specs = input.matrices(self.architecture, section);
            let Some(first) = specs.first() else { continue };
            let columns = first.columns();
            let hidden = self.architecture.hidden_size;
            let solving = budget.factors_for(&specs) * 4 * columns * (columns + FACTOR_EXTRAS) + Self::slab(&specs);
            let mut held = self.statistics(input, columns);
            if input == Input::Routed {
                held += self.statistics(Input::Ffn, columns);
            }
            // Inputs and targets are there twice while the held-out tokens are taken from them.
            let (gathering, visiting) = match input {
                Input::Routed | Input::ExpertHidden => (0, 4 * VISITS_AT_ONCE.min(self.tokens) * 4 * columns),
                _ => (self.batch(section, self.rows).max(4 * self.rows * (3 * columns + 3 * hidden)), 0),
            };
            // The rounded matrices of one sublayer are loaded as the tokens reach them.
            let loaded = |inputs: &[Input]| -> usize {
                let specs = inputs.iter().flat_map(|input| input.matrices(self.architecture, section));
                specs.map(|spec| spec.bytes(widest_type(&spec, budget, DType::Bf16))).sum()
            };
            let (before, own) = match input {
                Input::Mixed => (loaded(&[Input::Mixer]), loaded(&[input])),
                Input::Ffn => (loaded(&[Input::Routed]), loaded(&[input])),
                Input::Hidden => (loaded(&[Input::Routed, Input::Ffn]), loaded(&[input])),
                Input::ExpertHidden => (loaded(&[Input::Routed, Input::Ffn, Input::Hidden]), loaded(&[input])),
                Input::Routed | Input::Joined => (0, loaded(&[input])),
                Input::Mixer | Input::Final => (0, 0),
            };
            let working = held + solving.max(visiting);
            let leaving = own + self.batch(section, self.rows);
            most.lead = most.lead.max(before + working.max(held + gathering).max(leaving));
            most.helper = most.helper.max(working);
        }
        GpuBytes { lead: self.layer(section) + most.lead, ..most }
    }

    /// The Hessian of one input, the sums behind asymmetric calibration, and the held-out tokens.
    fn statistics(&self, input: Input, columns: usize) -> usize {
        let Architecture { hidden_size: hidden, feed_forward, .. } = *self.architecture;
        let targets_outputs =
            matches!((input, feed_forward), (Input::Mixed, _) | (Input::Hidden, FeedForward::Dense { .. }));
        let may_keep_tokens = self.tokens <= 2 * columns || matches!(input, Input::Routed | Input::ExpertHidden);
        let cross_term = match (targets_outputs, may_keep_tokens) {
            (true, _) => hidden,
            (false, true) => columns.max(2 * self.tokens.min(2 * columns)),
            (false, false) => columns,
        };
        4 * columns * (columns + cross_term) + 4 * MAX_HELD_OUT.min(self.tokens) * (columns + columns.max(hidden))
    }
}

/// A matrix's type if that is settled, and otherwise the widest that it may have.
fn widest_type(spec: &TensorSpec, budget: &Budget, if_open: DType) -> DType {
    let open = if if_open.fits(spec.columns()) { if_open } else { DType::Bf16 };
    budget.settled.get(&spec.name).map_or(open, |choice| choice.dtype)
}
