//! Counts a job's work, step by step as it is done, and so predicts its time.

use qconv_error::Result;
use qconv_format::{Architecture, FeedForward, Role, TensorSpec};
use qconv_kernels::{Cpu, DType, Device};
use qconv_model::streaming::language_sections;

use super::rates::Amounts;
use crate::allocation::probe_tokens;
use crate::forward::Input;
use crate::setup::{Setup, count};
use crate::tensors::{host_section, matrices};
use crate::text::ScoredText;
use crate::{Effort, Job};

/// A job that would take a usual core or GPU less than this many seconds is not timed first.
const WORTH_TIMING: f64 = 60.0;
/// Weights that the host reads, hashes and writes in a second. More threads or a GPU do not help with that.
const WEIGHTS_COPIED: f64 = 250e6;
/// How often a matrix's inputs and outputs are streamed in a forward pass, and its weights in a pass over the model.
const STREAMED_PER_TOKEN: f64 = 3.0;
const STREAMED_PER_WEIGHT: f64 = 3.0;

#[derive(Default)]
pub(super) struct Workload {
    on_device: Amounts,
    weights_copied: f64,
}

/// Some sequences: their tokens, and the pairs of a query and a key in them.
#[derive(Clone, Copy, Default)]
struct Tokens {
    count: f64,
    pairs: f64,
}

impl Tokens {
    fn of(sequences: &[Vec<u32>]) -> Self {
        let pairs = sequences.iter().map(|tokens| (tokens.len() as f64).powi(2) / 2.0).sum();
        Self { count: count(sequences) as f64, pairs }
    }

    fn times(self, factor: f64) -> Self {
        Self { count: factor * self.count, pairs: factor * self.pairs }
    }
}

#[derive(Clone, Copy)]
enum Arithmetic {
    Fast,
    Exact,
    Blocks,
}

/// Counts the work on one matrix.
struct Tally<'a> {
    amounts: &'a mut Amounts,
    architecture: &'a Architecture,
    spec: &'a TensorSpec,
}

impl Tally<'_> {
    /// Its experts, those that a token visits, and one's rows and columns.
    fn sizes(&self) -> [f64; 4] {
        let shape = self.spec.weight_shape();
        let active = match self.architecture.feed_forward {
            FeedForward::Experts { active, .. } if shape.experts > 1 => active,
            _ => 1,
        };
        [shape.experts, active, shape.rows, shape.columns].map(|size| size as f64)
    }

    fn weights(&self) -> f64 {
        self.spec.elements() as f64
    }

    fn is_head(&self) -> bool {
        *self.spec == self.architecture.head()
    }

    /// A forward pass. What attention and DeltaNet do counts with the matrix that comes after them.
    fn forward(&mut self, tokens: Tokens, arithmetic: Arithmetic) {
        let [_, active, rows, columns] = self.sizes();
        let amounts = &mut *self.amounts;
        *match arithmetic {
            Arithmetic::Fast => &mut amounts.fast_products,
            Arithmetic::Exact => &mut amounts.exact_products,
            Arithmetic::Blocks => &mut amounts.block_products,
        } += tokens.count * active * rows * columns;
        amounts.streamed += STREAMED_PER_TOKEN * tokens.count * active * (rows + columns) / 2.0;
        amounts.exact_products += match (self.spec.role, self.architecture.delta_net) {
            (Role::AttentionOutput, _) => 3.0 * tokens.pairs * columns,
            (Role::DeltaOutput, Some(delta)) => 8.0 * tokens.count * columns * delta.head_size as f64,
            _ => 0.0,
        };
    }

    fn load(&mut self, times: f64) {
        self.amounts.streamed += times * STREAMED_PER_WEIGHT * self.weights();
    }

    fn evaluate(&mut self, text: &ScoredText, sizes: f64) {
        let mut tokens = Tokens::of(&text.sequences);
        if self.is_head() {
            let heads = if self.architecture.mtp.is_some() { 2.0 } else { 1.0 };
            tokens = Tokens { count: heads * text.scored.iter().map(Vec::len).sum::<usize>() as f64, pairs: 0.0 };
            self.amounts.streamed += 12.0 * sizes * tokens.count * self.spec.rows() as f64;
        }
        self.forward(tokens, Arithmetic::Exact);
        self.forward(tokens.times(sizes), Arithmetic::Blocks);
        self.load(1.0 + sizes);
    }

    /// Measuring sensitivity, and checking the allocation of so many sizes.
    fn allocate(&mut self, setup: &Setup, effort: Effort, checked: f64) {
        let short = Tokens::of(&setup.survey);
        let long = Tokens::of(&setup.long_survey);
        let probed = probe_tokens(effort) as f64 * (1 + setup.long_survey.len()) as f64;
        self.amounts.rounded_quickly += (1.0 + 1.5 * checked) * self.weights();
        self.load(2.0 + 2.0 * checked);
        // The streams that have one layer rounded. Each goes through the layers after that one.
        let streams = if effort == Effort::Fast { 0.0 } else { self.architecture.layers.len() as f64 };
        if self.is_head() {
            let models = 2.0 + streams + 2.0 * checked;
            self.amounts.streamed += 12.0 * models * short.count / 2.0 * self.spec.rows() as f64;
            return self.forward(short.times(1.0 + models / 2.0), Arithmetic::Fast);
        }
        let is_in_mixer = matches!(Input::of(self.spec.role), Some(Input::Mixer | Input::Mixed));
        self.forward(short.times(1.0 + streams / 2.0), Arithmetic::Fast);
        self.forward(short.times(2.0 + 2.0 * checked), Arithmetic::Blocks);
        self.forward(long.times(if is_in_mixer { 3.5 } else { 1.0 }), Arithmetic::Fast);
        self.forward(Tokens { count: probed * if is_in_mixer { 2.0 } else { 7.5 }, pairs: 0.0 }, Arithmetic::Fast);
    }

    /// GPTQ for so many sizes, without the search for each block's codes.
    fn gptq(&mut self, tokens: Tokens, sizes: f64, is_on_gpu: bool, devices: f64) {
        let [experts, active, rows, columns] = self.sizes();
        let input = Input::of(self.spec.role);
        let readers = input.map(|input| input.matrices(self.architecture, host_section(self.architecture, self.spec)));
        let adds_to_residual = experts == 1.0 && matches!(input, Some(Input::Mixed | Input::Hidden));
        let is_compensated = self.spec.role != Role::Embedding;
        let amounts = &mut *self.amounts;
        if readers.is_some_and(|readers| readers.first() == Some(self.spec)) {
            let share = sizes / experts.min(devices);
            let cross = if adds_to_residual { rows } else { f64::from(is_compensated) * columns };
            amounts.fast_products += share * tokens.count * active * columns * (columns / 2.0 + cross);
            amounts.exact_products += share * experts * columns.powi(3) / 4.0;
            amounts.streamed += share * (12.0 * tokens.count * active + 8.0 * experts * columns) * columns;
        }
        let products = sizes * experts * rows * columns * columns / devices;
        amounts.fast_products += products * if is_compensated && !adds_to_residual { 1.5 } else { 0.5 };
        amounts.exact_products += products * f64::from(is_compensated);
        if !self.is_head() {
            let passes = if is_on_gpu && experts == 1.0 && !adds_to_residual { 2.0 } else { 1.0 };
            self.forward(tokens, Arithmetic::Fast);
            self.forward(tokens.times(passes * sizes), Arithmetic::Blocks);
        }
        self.load(2.0 + 2.0 * sizes);
    }
}

impl Workload {
    fn for_each_matrix(job: &Job, mut count: impl FnMut(&mut Tally)) -> Amounts {
        let architecture = job.source.architecture();
        let mut amounts = Amounts::default();
        for spec in language_sections(architecture).into_iter().flat_map(|section| matrices(architecture, section)) {
            count(&mut Tally { amounts: &mut amounts, architecture, spec: &spec });
        }
        amounts
    }

    /// For the sizes with these `setups`. `job` is any of the ladder's.
    pub fn of_ladder(job: &Job, setups: &[&Setup], devices: usize) -> Result<Self> {
        let Some(setup) = setups.first() else { return Ok(Self::default()) };
        let effort = job.recipe.effort;
        let evaluated = job.recipe.evaluation().tokenize(&*job.source)?.text;
        let sizes = setups.len() as f64;
        let allocated = setups.iter().filter(|setup| !setup.budget.open.is_empty()).count() as f64;
        let on_device = Self::for_each_matrix(job, |tally| {
            tally.amounts.rounded += sizes * tally.weights() / devices as f64;
            if tally.spec.role == Role::Embedding && !tally.is_head() {
                return;
            }
            if let Some(text) = setup.importance_text(effort).filter(|_| !tally.is_head()) {
                tally.forward(Tokens::of(text), Arithmetic::Fast);
                tally.load(1.0);
            }
            if allocated > 0.0 {
                tally.allocate(setup, effort, if job.recipe.has_trellis() { 0.0 } else { allocated });
            }
            if effort != Effort::Fast {
                tally.gptq(Tokens::of(&setup.sequences), sizes, job.is_on_gpu(), devices as f64);
            }
            tally.evaluate(&evaluated, sizes);
        });
        Ok(Self { on_device, weights_copied: sizes * setup.budget.weights as f64 })
    }

    pub fn without_calibration(job: &Job) -> Result<Self> {
        let tokenize = |_| job.recipe.evaluation().tokenize(&*job.source);
        let evaluated = job.recipe.evaluation_chunks.map(tokenize).transpose()?;
        let mut weights_copied = 0.0;
        let on_device = Self::for_each_matrix(job, |tally| {
            weights_copied += 2.0 * tally.weights();
            if let Some(evaluated) =
                evaluated.as_ref().filter(|_| tally.spec.role != Role::Embedding || tally.is_head())
            {
                tally.evaluate(&evaluated.text, 1.0);
            }
        });
        Ok(Self { on_device, weights_copied })
    }

    /// The seconds on the job's devices, and on one core.
    pub fn time(&self, job: &Job) -> (f64, f64) {
        let seconds = |rates: &Amounts| self.on_device.seconds(rates) + self.weights_copied / WEIGHTS_COPIED;
        let usual = if job.is_on_gpu() { Amounts::USUAL_GPU } else { Amounts::USUAL_CORE };
        if seconds(&usual) < WORTH_TIMING {
            return (seconds(&usual), seconds(&Amounts::USUAL_CORE));
        }
        let dtype = if job.recipe.has_trellis() { DType::Trellis4 } else { DType::Q4K };
        // A dry run must answer even if other programs have filled the GPU.
        let measure =
            |device: &dyn Device, usual| Amounts::measure(device, dtype, job.recipe.effort.search()).unwrap_or(usual);
        let own = measure(&*job.device, usual);
        (seconds(&own), seconds(&measure(&Cpu::new(1), Amounts::USUAL_CORE)))
    }
}
