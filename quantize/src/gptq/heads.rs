//! Error feedback between the rows of an attention head's queries or keys, after BoA (Kim et al. 2024,
//! arXiv:2406.13474).
//!
//! An error in a query matters only as far as the keys have a part in its direction, and the other way round. Both lie
//! mostly in a few directions. So a head's rows are rounded in runs, and later runs move to cancel what the earlier
//! ones left in those directions. This is LDLQ once more, with the other side's second moments as the Hessian.

use std::cmp::Reverse;
use std::ops::Range;

use qconv_error::{Error, Result};
use qconv_format::{Architecture, Attention, Family, Role};
use qconv_kernels::{DType, Device, Matrix};
use qconv_model::{Sublayer, rope_frequencies};

use super::layer::Original;
use crate::tensors::{pick_rows, runs, spread, stack};

const SAMPLED_TOKENS: usize = 512;
/// The distances from a query to its keys are taken to be spread evenly on a logarithmic scale, up to this.
const FARTHEST_KEY: f32 = 2048.0;
/// Of the mean of a Hessian's diagonal.
const DAMPING: f64 = 0.05;
/// More would gain little, and leave a GPU few rows to round at once.
const RUNS: usize = 8;

/// For the rows of the queries and of the keys, a Hessian for each key head.
pub(super) struct HeadHessians {
    attention: Attention,
    /// Of each dimension. It is zero for those that RoPE leaves alone.
    frequencies: Vec<f32>,
    of_queries: Vec<Vec<f32>>,
    of_keys: Vec<Vec<f32>>,
}

/// The two dimensions that RoPE turns together, and their frequency.
fn rotary_pairs(architecture: &Architecture) -> Vec<(usize, usize, f32)> {
    let frequencies = rope_frequencies(&architecture.rope);
    let count = frequencies.len();
    let place = |(pair, frequency)| match architecture.family {
        Family::Llama => (2 * pair, 2 * pair + 1, frequency),
        _ => (pair, pair + count, frequency),
    };
    frequencies.into_iter().enumerate().map(place).collect()
}

impl HeadHessians {
    /// The source's stream is before the attention.
    pub fn measure(original: &Original) -> Result<Self> {
        let Original { source, section, layer, .. } = *original;
        let architecture = source.architecture();
        let attention = architecture.attention;
        let size = attention.head_size;
        let device = &**original.batches.device;
        let tokens = Vec::from_iter(spread(SAMPLED_TOKENS, original.stream.rows()));
        let input = layer.norm(Sublayer::Mixer, &original.stream.gather(device, &tokens)?);
        let parameter = |role| architecture.tensor(section, role).map(|spec| source.read_f32(&spec)).transpose();
        let pairs = rotary_pairs(architecture);

        // What one side's vectors weigh in the other side's rows. A query is later than its keys.
        let moments = |[role, bias, norm]: [Role; 3], other_norm, direction: f32| -> Result<Vec<Vec<f32>>> {
            let projected = device.linear(&input, &[layer.weights(role)]).remove(0);
            let [bias, norm, other_norm] = [parameter(bias)?, parameter(norm)?, parameter(other_norm)?];
            let stride = if role == Role::Query && attention.gated { 2 * size } else { size };
            let mut vectors = vec![Vec::new(); attention.kv_heads];
            for (token, row) in device.download(&projected)?.chunks_mut(projected.columns()).enumerate() {
                row.iter_mut().zip(bias.iter().flatten()).for_each(|(value, bias)| *value += bias);
                let distance = direction * FARTHEST_KEY.powf((token % 32) as f32 / 31.0);
                for (head, vector) in row.chunks_mut(stride).map(|head| &mut head[..size]).enumerate() {
                    norm.as_ref().inspect(|weights| normalize(vector, weights, architecture.norm_eps));
                    turn(vector, &pairs, distance);
                    vector.iter_mut().zip(other_norm.iter().flatten()).for_each(|(value, weight)| *value *= weight);
                    vectors[head * attention.kv_heads * stride / projected.columns()].extend_from_slice(vector);
                }
            }
            let hessian = |vectors: Vec<f32>| {
                let vectors = device.upload(vectors.len() / size, size, vectors);
                let mut hessian = device.zeros(size, size);
                device.add_cross(&mut hessian, &vectors, &vectors);
                Ok(device.download(&hessian)?)
            };
            vectors.into_iter().map(hessian).collect()
        };
        let mut frequencies = vec![0.0; size];
        for &(first, second, frequency) in &pairs {
            frequencies[first] = frequency;
            frequencies[second] = frequency;
        }
        Ok(Self {
            attention,
            frequencies,
            of_queries: moments([Role::Key, Role::KeyBias, Role::KeyNorm], Role::QueryNorm, -1.0)?,
            of_keys: moments([Role::Query, Role::QueryBias, Role::QueryNorm], Role::KeyNorm, 1.0)?,
        })
    }

    /// `None` for any other matrix.
    pub fn feedback(&self, role: Role, dtype: DType) -> Option<HeadFeedback> {
        let Attention { heads, kv_heads, head_size, gated, .. } = self.attention;
        let (hessians, owners) = match role {
            Role::Key => (&self.of_keys, Vec::from_iter((0..kv_heads).map(Some))),
            Role::Query => {
                let of_head = |head| [Some(head * kv_heads / heads), None].into_iter().take(1 + usize::from(gated));
                (&self.of_queries, (0..heads).flat_map(of_head).collect())
            }
            _ => return None,
        };
        // The slowest dimensions go first: they hold the large parts that all tokens share.
        let mut runs = Vec::from_iter(runs(0..head_size, head_size.div_ceil(RUNS).next_multiple_of(dtype.tile_rows())));
        runs.sort_by_key(|run| (self.frequencies[run.start].to_bits(), Reverse(run.start)));
        let shares = hessians.iter().map(|hessian| shares(hessian, head_size, &runs)).collect();
        Some(HeadFeedback { dtype, head_size, runs, owners, shares })
    }
}

fn normalize(vector: &mut [f32], weights: &[f32], eps: f32) {
    let size = (vector.iter().map(|value| value * value).sum::<f32>() / vector.len() as f32 + eps).sqrt();
    vector.iter_mut().zip(weights).for_each(|(value, weight)| *value *= weight / size);
}

fn turn(vector: &mut [f32], pairs: &[(usize, usize, f32)], distance: f32) {
    for &(first, second, frequency) in pairs {
        let (sin, cos) = (distance * frequency).sin_cos();
        let [x, y] = [vector[first], vector[second]];
        vector[first] = x * cos - y * sin;
        vector[second] = x * sin + y * cos;
    }
}

/// Block elimination, from the last run to the first. Afterwards, entry `(i, j)` is what row `i` takes from its target
/// for each unit of error in row `j` of an earlier run. A Hessian of zeros, or one that overflowed, gives zeros.
fn shares(hessian: &[f32], size: usize, runs: &[Range<usize>]) -> Vec<f32> {
    let mut square: Vec<f64> = hessian.iter().copied().map(f64::from).collect();
    let damping = DAMPING * square.iter().step_by(size + 1).sum::<f64>() / size as f64;
    if !damping.is_normal() {
        return vec![0.0; size * size];
    }
    square.iter_mut().step_by(size + 1).for_each(|entry| *entry += damping);
    for last in (0..runs.len()).rev() {
        for pivot in runs[last].clone() {
            let row =
                Vec::from_iter(square[pivot * size..][..size].iter().map(|entry| entry / square[pivot * (size + 1)]));
            for other in runs[..=last].iter().cloned().flatten() {
                let entries = &mut square[other * size..][..size];
                let factor = entries[pivot];
                entries.iter_mut().zip(&row).for_each(|(entry, own)| *entry -= factor * own);
            }
            square[pivot * size..][..size].copy_from_slice(&row);
        }
    }
    square.into_iter().map(|share| share as f32).collect()
}

/// How the rows of one matrix are rounded.
pub(crate) struct HeadFeedback {
    dtype: DType,
    pub head_size: usize,
    /// A head's rows, in the order of rounding.
    runs: Vec<Range<usize>>,
    /// For each `head_size` rows of the matrix, which of the `shares` they take. A gate's rows take none.
    owners: Vec<Option<usize>>,
    shares: Vec<Vec<f32>>,
}

impl HeadFeedback {
    /// Has `round` take the same run of every head at once. `target` is whole heads, from `first_row` of the matrix.
    pub fn round(
        &self,
        device: &dyn Device,
        target: &Matrix,
        first_row: usize,
        round: impl Fn(&Matrix) -> Result<Vec<u8>, Error>,
    ) -> Result<Vec<u8>, Error> {
        let size = self.head_size;
        let row_bytes = self.dtype.row_bytes(target.columns());
        let share = |earlier: usize, row: usize| match self.owners[(first_row + row) / size] {
            Some(owner) if earlier / size == row / size => -self.shares[owner][row % size * size + earlier % size],
            _ => 0.0,
        };
        let mut bytes = vec![0; target.rows() * row_bytes];
        let mut done = Vec::new();
        let mut errors = Vec::new();
        for run in &self.runs {
            let rows = Vec::from_iter((0..target.rows()).filter(|row| run.contains(&(row % size))));
            let pick = || pick_rows(device, target, rows.iter().copied());
            let mut moved = pick();
            if !done.is_empty() {
                let shares = done.iter().flat_map(|&earlier| rows.iter().map(move |&row| share(earlier, row)));
                let shares = device.upload(done.len(), rows.len(), shares.collect());
                device.add_cross(&mut moved, &shares, &stack(device, &errors));
            }
            let rounded = round(&moved)?;
            errors.push(device.rounding_error(&pick(), self.dtype, &rounded));
            for (&row, stored) in rows.iter().zip(rounded.chunks(row_bytes)) {
                bytes[row * row_bytes..][..row_bytes].copy_from_slice(stored);
            }
            done.extend(rows);
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use qconv_kernels::{Cpu, Inference, Search, Solver};

    use super::*;

    #[test]
    fn errors_leave_the_directions_that_the_other_side_reads_and_a_gate_is_left_alone() {
        const SIZE: usize = 64;
        let cpu = Cpu::new(1);
        let mut random = fastrand::Rng::with_seed(1);
        let mut matrix =
            |rows, columns| cpu.upload(rows, columns, (0..rows * columns).map(|_| random.f32() - 0.5).collect());
        let keys = matrix(3, SIZE);
        let mut hessian = cpu.zeros(SIZE, SIZE);
        cpu.add_cross(&mut hessian, &keys, &keys);
        let hessians = HeadHessians {
            attention: Attention {
                heads: 2,
                kv_heads: 1,
                head_size: SIZE,
                gated: true,
                qk_norm: false,
                qkv_bias: false,
            },
            frequencies: vec![0.0; SIZE],
            of_queries: vec![cpu.download(&hessian).unwrap()],
            of_keys: Vec::new(),
        };
        let weights = matrix(2 * SIZE, 256);
        for dtype in [DType::Q4K, DType::Trellis4] {
            let round = |rows: &Matrix| cpu.round(rows, dtype, None, Search::Quick);
            let plain = round(&weights).unwrap();
            let fed = hessians.feedback(Role::Query, dtype).unwrap().round(&cpu, &weights, 2 * SIZE, round).unwrap();
            assert!(plain[plain.len() / 2..] == fed[fed.len() / 2..]);
            let [plain, fed] = [plain, fed].map(|bytes| {
                let errors = pick_rows(&cpu, &cpu.rounding_error(&weights, dtype, &bytes), 0..SIZE);
                let mut products = cpu.zeros(SIZE, 256);
                cpu.add_cross(&mut products, &hessian, &errors);
                cpu.sum_of_squares(&products, None).unwrap()
            });
            assert!(fed < 0.35 * plain, "{dtype}: {fed} against {plain}");
        }
    }
}
