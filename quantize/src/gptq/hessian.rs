//! The Hessian of one input of some matrices, its Cholesky factor, and asymmetric calibration.
//!
//! `X̃` is the input as the model rounded so far produces it, `X` the original model's, and the Hessian is `H = X̃ᵀX̃`.
//! Plain GPTQ picks the rounded `Q` that minimizes `‖X̃(W - Q)ᵀ‖²`. Asymmetric calibration first moves `W` so that
//! `X̃Wᵀ` comes closest to what the original model computed, as in GPTAQ (Li et al. 2025, arXiv:2504.02692) and Qronos
//! (Zhang et al. 2025, arXiv:2505.11695).

use std::collections::BTreeMap;
use std::ops::Range;

use qconv_error::Result;
use qconv_kernels::{DType, Device, Factor, Matrix, Regularization};

use crate::forward::Input;
use crate::tensors::{copy, pick_rows, stack};

/// One token in this many is kept out of the statistics to judge the result by, up to [`MAX_HELD_OUT`].
const HELD_OUT_EVERY: usize = 16;
pub(crate) const MAX_HELD_OUT: usize = 384;
/// Fewer held-out tokens than this would judge by chance.
const MIN_HELD_OUT: usize = 4;

/// What the rounded matrices should reproduce.
pub(crate) enum FitTarget {
    /// Their original weights' outputs on `X̃`.
    Weights,
    /// Their outputs on these original inputs.
    Inputs(Matrix),
    /// These outputs, of the only matrix.
    Outputs(Matrix),
}

impl FitTarget {
    fn matrix(&self) -> Option<&Matrix> {
        match self {
            Self::Weights => None,
            Self::Inputs(matrix) | Self::Outputs(matrix) => Some(matrix),
        }
    }

    /// The same kind of target, for other tokens.
    fn map(&self, change: impl FnOnce(&Matrix) -> Matrix) -> Self {
        match self {
            Self::Weights => Self::Weights,
            Self::Inputs(matrix) => Self::Inputs(change(matrix)),
            Self::Outputs(matrix) => Self::Outputs(change(matrix)),
        }
    }
}

/// The product of `X̃` with the target, in whichever form is cheapest.
enum CrossTerm {
    Nothing,
    /// `X̃ᵀ(X - X̃)`.
    Drift(Matrix),
    /// `X - X̃` and `X̃` themselves, which is cheaper when there are few tokens.
    Tokens(Vec<(Matrix, Matrix)>),
    /// `X - X̃` and `X̃ Hd⁻¹`: with fewer tokens than rows, solving for the tokens is the cheaper way.
    SolvedTokens(Vec<(Matrix, Matrix)>),
    /// `YᵀX̃`.
    Outputs(Matrix),
}

pub(crate) struct Statistics<'a> {
    device: &'a dyn Device,
    tokens: usize,
    outputs: usize,
    hessian: Matrix,
    cross_term: CrossTerm,
    held_out: Vec<(Matrix, FitTarget)>,
}

impl<'a> Statistics<'a> {
    /// For `tokens` inputs of `columns` values, read by matrices with `outputs` rows in all.
    pub fn new(device: &'a dyn Device, tokens: usize, columns: usize, outputs: usize) -> Self {
        Self {
            device,
            tokens,
            outputs,
            hessian: device.zeros(columns, columns),
            cross_term: CrossTerm::Nothing,
            held_out: Vec::new(),
        }
    }

    pub fn hessian(&self) -> &Matrix {
        &self.hessian
    }

    /// The same on another device.
    pub fn sent_to(&self, device: &'a dyn Device) -> Result<Self> {
        let send = |matrix: &Matrix| device.receive(self.device, matrix);
        let send_all = |blocks: &[(Matrix, Matrix)]| -> Result<Vec<_>> {
            blocks.iter().map(|(drift, inputs)| Ok((send(drift)?, send(inputs)?))).collect()
        };
        let cross_term = match &self.cross_term {
            CrossTerm::Nothing => CrossTerm::Nothing,
            CrossTerm::Drift(sum) => CrossTerm::Drift(send(sum)?),
            CrossTerm::Tokens(blocks) => CrossTerm::Tokens(send_all(blocks)?),
            CrossTerm::SolvedTokens(blocks) => CrossTerm::SolvedTokens(send_all(blocks)?),
            CrossTerm::Outputs(sum) => CrossTerm::Outputs(send(sum)?),
        };
        // The held-out tokens stay behind, as the method is chosen where they are.
        Ok(Self { device, hessian: send(&self.hessian)?, cross_term, held_out: Vec::new(), ..*self })
    }

    /// Adds some tokens, each with its weight if they differ.
    pub fn add(&mut self, mut inputs: Matrix, mut target: FitTarget, weights: Option<&[f32]>) {
        let device = self.device;
        if let Some(weights) = weights {
            device.scale_rows(&mut inputs, weights);
            if let FitTarget::Inputs(matrix) | FitTarget::Outputs(matrix) = &mut target {
                device.scale_rows(matrix, weights);
            }
        }
        let rows = inputs.rows();
        let held_in_all = MAX_HELD_OUT.min(self.tokens / HELD_OUT_EVERY);
        let used = rows - rows * held_in_all / self.tokens;
        if used < rows && held_in_all >= MIN_HELD_OUT {
            let part = |rows: Range<usize>| {
                let pick = |matrix: &Matrix| pick_rows(device, matrix, rows.clone());
                (pick(&inputs), target.map(pick))
            };
            self.held_out.push(part(used..rows));
            (inputs, target) = part(0..used);
        }
        device.add_hessian(&mut self.hessian, &inputs);
        self.add_cross_term(inputs, target);
    }

    fn add_cross_term(&mut self, inputs: Matrix, target: FitTarget) {
        let Self { device, tokens, outputs, .. } = *self;
        let columns = inputs.columns();
        if matches!(self.cross_term, CrossTerm::Nothing) {
            let few_tokens = tokens <= 2 * columns && 2 * tokens * outputs < columns * (tokens + outputs);
            self.cross_term = match target {
                FitTarget::Weights => CrossTerm::Nothing,
                FitTarget::Inputs(_) if few_tokens => CrossTerm::Tokens(Vec::new()),
                FitTarget::Inputs(_) => CrossTerm::Drift(device.zeros(columns, columns)),
                FitTarget::Outputs(_) => CrossTerm::Outputs(device.zeros(outputs, columns)),
            };
        }
        let drift = |mut original| {
            device.add_scaled(&mut original, -1.0, &inputs);
            original
        };
        match (&mut self.cross_term, target) {
            (CrossTerm::Nothing, FitTarget::Weights) => {}
            (CrossTerm::Drift(sum), FitTarget::Inputs(original)) => device.add_cross(sum, &inputs, &drift(original)),
            (CrossTerm::Tokens(blocks), FitTarget::Inputs(original)) => blocks.push((drift(original), inputs)),
            (CrossTerm::Outputs(sum), FitTarget::Outputs(wanted)) => device.add_cross(sum, &wanted, &inputs),
            _ => unreachable!("one input has one kind of target"),
        }
    }

    /// Adds a share of another Hessian, worth some `tokens`. It draws the weights towards their original values.
    pub fn add_prior(&mut self, hessian: &Matrix, share: f32, tokens: usize) {
        assert!(!matches!(self.cross_term, CrossTerm::Outputs(_)), "a target of outputs needs the tokens' own Hessian");
        self.device.add_scaled(&mut self.hessian, share, hessian);
        self.tokens += tokens;
    }

    /// Damps the Hessian and has the device factorize it. `None` if the input was always zero.
    pub fn factorize(self, dtypes: &[DType], input: Option<Input>) -> Result<Option<FactoredHessian<'a>>> {
        let Self { device, tokens, outputs, hessian, cross_term, held_out } = self;
        let held_out = joined(device, held_out);
        let importance = device.diagonal(&hessian);
        let diagonal = device.download(&importance)?;
        if diagonal.iter().all(|&value| value == 0.0) {
            return Ok(None);
        }
        // The fewer the tokens per column, the less their correlations can be trusted. This is far more caution than is
        // usual, and it lowers the divergence on unseen text of every kind.
        let scarcity = hessian.columns() as f32 / (hessian.columns() + tokens) as f32;
        // The inputs of attention and DeltaNet differ less from one kind of text to the next.
        let least = if matches!(input, Some(Input::Mixer | Input::Mixed)) { 0.1 } else { 0.3 };
        let shrink = (least + (0.9 - least) * scarcity).min(0.75);
        let damping = 0.1 + 0.3 * scarcity;
        let mut factors = BTreeMap::new();
        for is_trellis in [false, true] {
            let dtypes = Vec::from_iter(dtypes.iter().copied().filter(|dtype| dtype.is_trellis() == is_trellis));
            if !dtypes.is_empty() {
                factors.insert(is_trellis, device.factorize(&hessian, &dtypes, Regularization { shrink, damping })?);
            }
        }
        let factor = any(&factors);
        let mean = (diagonal.iter().map(|&value| f64::from(value)).sum::<f64>() / diagonal.len() as f64) as f32;
        let added = diagonal.iter().map(|value| shrink * value + factor.damping() * mean).collect();
        let cross_term = match cross_term {
            CrossTerm::Tokens(blocks) if blocks.iter().map(|(_, inputs)| inputs.rows()).sum::<usize>() < outputs => {
                CrossTerm::SolvedTokens(
                    blocks.into_iter().map(|(drift, inputs)| (drift, device.solve(&inputs, factor))).collect(),
                )
            }
            cross_term => cross_term,
        };
        Ok(Some(FactoredHessian { device, factors, importance, trust: 1.0 - shrink, added, cross_term, held_out }))
    }
}

/// Every batch holds out a few tokens, too few to keep a GPU busy.
fn joined(device: &dyn Device, pieces: Vec<(Matrix, FitTarget)>) -> Option<HeldOut<'_>> {
    let (_, first) = pieces.first()?;
    let target = first.map(|_| stack(device, pieces.iter().filter_map(|(_, target)| target.matrix())));
    Some(HeldOut { device, inputs: stack(device, pieces.iter().map(|(inputs, _)| inputs)), target })
}

pub(crate) struct FactoredHessian<'a> {
    pub device: &'a dyn Device,
    /// The Cholesky factors, by whether they are for the trellis types. GPTQ takes its error feedback from its type's,
    /// and asymmetric calibration solves with either.
    factors: BTreeMap<bool, Factor>,
    /// The Hessian's diagonal, which is this input's imatrix.
    pub importance: Matrix,
    /// The factor is that of `Hd = trust H + diag(added)`.
    trust: f32,
    added: Vec<f32>,
    cross_term: CrossTerm,
    pub held_out: Option<HeldOut<'a>>,
}

/// Tokens that the statistics have not seen.
pub(crate) struct HeldOut<'a> {
    device: &'a dyn Device,
    inputs: Matrix,
    target: FitTarget,
}

fn any(factors: &BTreeMap<bool, Factor>) -> &Factor {
    factors.values().next().expect("a Hessian is factorized for some type")
}

impl FactoredHessian<'_> {
    pub fn factor_for(&self, dtype: DType) -> &Factor {
        &self.factors[&dtype.is_trellis()]
    }

    /// `W + trust (Y - X̃Wᵀ)ᵀ X̃ Hd⁻¹` for some `rows` of a matrix: the weights that make up for earlier errors.
    pub fn compensated(&self, weights: &Matrix, rows: &[usize]) -> Matrix {
        let device = self.device;
        let mut result = copy(device, weights);
        let cross_term = match &self.cross_term {
            CrossTerm::Nothing => return result,
            CrossTerm::Drift(sum) => device.product(weights, sum),
            CrossTerm::Tokens(blocks) | CrossTerm::SolvedTokens(blocks) => {
                let mut sum = device.zeros(weights.rows(), weights.columns());
                for (drift, inputs) in blocks {
                    device.add_cross(&mut sum, &device.product(drift, weights), inputs);
                }
                sum
            }
            // The same as `(trust YᵀX̃ + W diag(added)) Hd⁻¹`, which spares the product of `W` with every token.
            CrossTerm::Outputs(sum) => {
                device.scale_columns(&mut result, &self.added);
                device.add_scaled(&mut result, self.trust, &pick_rows(device, sum, rows.iter().copied()));
                return device.solve(&result, any(&self.factors));
            }
        };
        let step = if matches!(self.cross_term, CrossTerm::SolvedTokens(_)) {
            cross_term
        } else {
            device.solve(&cross_term, any(&self.factors))
        };
        device.add_scaled(&mut result, self.trust, &step);
        result
    }
}

impl HeldOut<'_> {
    /// The sum of the squared outputs of `weights`.
    pub fn energy(&self, weights: &Matrix) -> Result<f64> {
        Ok(self.device.sum_of_squares(&self.device.product(&self.inputs, weights), None)?)
    }

    /// The target for some `rows` of a matrix, whose values are `weights`.
    pub fn wanted(&self, weights: &Matrix, rows: &[usize]) -> Result<Matrix> {
        let device = self.device;
        Ok(match &self.target {
            FitTarget::Weights => device.product(&self.inputs, weights),
            FitTarget::Inputs(inputs) => device.product(inputs, weights),
            FitTarget::Outputs(outputs) => {
                let all = device.download(outputs)?;
                let picked = all.chunks(outputs.columns()).flat_map(|token| rows.iter().map(|&row| token[row]));
                device.upload(outputs.rows(), rows.len(), picked.collect())
            }
        })
    }

    /// How far the outputs of `candidate` are from those [`wanted`](Self::wanted).
    pub fn miss(&self, candidate: &Matrix, wanted: &Matrix) -> Result<f64> {
        let mut error = self.device.product(&self.inputs, candidate);
        self.device.add_scaled(&mut error, -1.0, wanted);
        Ok(self.device.sum_of_squares(&error, None)?)
    }
}

#[cfg(test)]
mod tests {
    use qconv_kernels::{Cpu, Inference, Solver};

    use super::*;

    #[test]
    fn every_form_of_the_cross_term_gives_the_same_weights() {
        let cpu = Cpu::new(1);
        let mut random = fastrand::Rng::with_seed(7);
        let mut matrix = |rows| cpu.upload(rows, 64, (0..rows * 64).map(|_| random.f32() - 0.5).collect());
        let original = matrix(20);
        let rounded = matrix(20);
        let weights = matrix(8);
        let compensated = |outputs, target, cross_term| {
            let mut statistics = Statistics { cross_term, ..Statistics::new(&cpu, 20, 64, outputs) };
            statistics.add(copy(&cpu, &rounded), target, None);
            let factored = statistics.factorize(&[DType::Q8_0], None).unwrap().unwrap();
            factored.compensated(&weights, &Vec::from_iter(0..8))
        };
        let distance = |mut one, other: &Matrix| {
            cpu.add_scaled(&mut one, -1.0, other);
            cpu.sum_of_squares(&one, None).unwrap()
        };
        let inputs = || FitTarget::Inputs(copy(&cpu, &original));
        let expected = compensated(8, FitTarget::Outputs(cpu.product(&original, &weights)), CrossTerm::Nothing);
        assert!(distance(copy(&cpu, &weights), &expected) > 1.0);
        // The number of outputs decides whether the tokens are solved for.
        for (outputs, cross_term) in
            [(8, CrossTerm::Drift(cpu.zeros(64, 64))), (8, CrossTerm::Nothing), (100, CrossTerm::Nothing)]
        {
            assert!(distance(compensated(outputs, inputs(), cross_term), &expected) < 1e-8);
        }
    }
}
