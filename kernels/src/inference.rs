//! The operations of a forward pass.

use std::ops::Range;

use qconv_error::Error;

use crate::cache_copies::CacheCopies;
use crate::handles::HostRoutes;
use crate::sampling::Sampling;
use crate::vision::VisionOps;
use crate::{DType, KvCache, Matrix, Memo, Precision, RecurrentCache, Recycled, Routing, WeightShape, Weights};

/// Tokens in one page of a [`KvCache`].
pub const PAGE_TOKENS: usize = 16;

/// The most [tentative](Span::tentative) rows of a span that every device takes.
pub const MAX_TENTATIVE: usize = 8;

/// The most that attention or a linear layer holds at once of its partial results, unless a single row needs more.
pub const WORKSPACE: usize = 64 << 20;

/// The bytes of a device that has memory of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub total: usize,
    /// Not counting what is [reserved](Inference::reserve).
    pub free: usize,
    /// The most that this device's handles have needed at once, gaps in the reservation included.
    pub peak: usize,
}

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KvType {
    F32,
    #[default]
    Bf16,
    /// 8 bits, with an `f32` scale for each run of up to 32 values.
    Q8,
    /// 4 bits after a [rotation](crate::kv_rotation), with a `bf16` step for each run of up to 32 values. The step is
    /// an eighth of the run's largest magnitude, and code `c` stands for `c - 7.5` steps.
    Q4,
}

impl KvType {
    pub const ALL: [Self; 4] = [Self::F32, Self::Bf16, Self::Q8, Self::Q4];
}

/// One sequence's consecutive rows in a ragged batch. A sequence appears at most once in a batch.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub rows: usize,
    /// Index in the sequence of the first row. At 0 the recurrent state starts afresh.
    pub start: usize,
    /// The pages that hold the sequence, in order, up to and including these rows.
    pub pages: &'a [u32],
    /// The recurrent state's slot.
    pub slot: usize,
    /// How many of the last rows are drafts, which enter the recurrent state only through [`Inference::accept`].
    pub tentative: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    /// A multiple of 16.
    pub head_size: usize,
    /// Whether each query head is followed by a gate of the same size.
    pub gated: bool,
}

impl AttentionShape {
    /// Bytes that one page of one layer takes.
    pub fn page_bytes(&self, kv_type: KvType) -> usize {
        let vector = match kv_type {
            KvType::F32 => 4 * self.head_size,
            KvType::Bf16 => 2 * self.head_size,
            KvType::Q8 => self.head_size + 4 * self.head_size.div_ceil(32),
            KvType::Q4 => self.head_size / 2 + 2 * self.head_size.div_ceil(32),
        };
        2 * self.kv_heads * PAGE_TOKENS * vector
    }
}

pub struct AttentionInputs<'a> {
    pub query: &'a Matrix,
    pub key: &'a Matrix,
    pub value: &'a Matrix,
    /// Weights of the per-head RMS norms of query and key.
    pub norms: Option<(&'a Matrix, &'a Matrix)>,
    pub eps: f32,
    /// Per row, the cosines and then the sines of the rotary angles.
    pub rotary: &'a Matrix,
    /// Whether pair `j` is dimensions `2j` and `2j + 1`, not `j` and `j + pairs`.
    pub adjacent_pairs: bool,
    /// The first index that holds a key. The MTP head has none at 0.
    pub first_key: usize,
}

impl<'a> AttentionInputs<'a> {
    pub fn keys(&self) -> KeyInputs<'a> {
        let Self { key, value, norms, eps, rotary, adjacent_pairs, .. } = *self;
        KeyInputs { key, value, norm: norms.map(|(_, key)| key), eps, rotary, adjacent_pairs }
    }
}

/// The part of [`AttentionInputs`] that decides what is stored.
#[derive(Clone, Copy)]
pub struct KeyInputs<'a> {
    pub key: &'a Matrix,
    pub value: &'a Matrix,
    pub norm: Option<&'a Matrix>,
    pub eps: f32,
    pub rotary: &'a Matrix,
    pub adjacent_pairs: bool,
}

/// Value head `j` reads key head `j % key_heads`, as in GGUF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    /// Of keys and values alike; a multiple of 32.
    pub head_size: usize,
    pub conv_kernel: usize,
}

impl DeltaShape {
    /// Width of the convolution: queries, keys, then values.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.head_size
    }

    /// Bytes that one slot of one layer takes.
    pub fn slot_bytes(&self) -> usize {
        4 * (self.value_heads * self.head_size * self.head_size + (self.conv_kernel - 1) * self.channels())
    }

    /// Values that one token puts in: the convolution's channels, then each value head's two gates, padded to 16 bytes.
    pub fn input_width(&self) -> usize {
        (self.channels() + 2 * self.value_heads).next_multiple_of(4)
    }

    /// [`slot_bytes`](Self::slot_bytes) on a device that keeps room in every slot for the inputs of tentative rows.
    pub fn padded_slot_bytes(&self) -> usize {
        let kept_rows = self.conv_kernel - 1 + MAX_TENTATIVE;
        4 * (self.value_heads * self.head_size * self.head_size + kept_rows * self.input_width())
    }
}

pub struct DeltaInputs<'a> {
    pub qkv: &'a Matrix,
    pub gate: &'a Matrix,
    pub alpha: &'a Matrix,
    pub beta: &'a Matrix,
    /// A row per tap, oldest first.
    pub conv: &'a Matrix,
    /// `-exp(A_log)` per value head.
    pub decay_rate: &'a Matrix,
    pub dt_bias: &'a Matrix,
    pub norm: &'a Matrix,
    pub eps: f32,
}

/// The weights of a mixture of experts.
#[derive(Clone, Copy)]
pub struct Mixture<'a> {
    /// Of the RMS norm that comes first.
    pub norm: &'a Matrix,
    pub eps: f32,
    pub router: &'a Weights,
    pub active: usize,
    /// Gate, up and down.
    pub experts: [&'a Weights; 3],
    pub shared_expert: [&'a Weights; 3],
    pub shared_gate: &'a Weights,
}

/// A [`Routing`] on the host: `active` entries per token, best first.
#[derive(Clone, Debug, PartialEq)]
pub struct Routes {
    pub active: usize,
    pub experts: Vec<u32>,
    pub shares: Vec<f32>,
}

/// One device in [`Inference::all_reduce`].
pub struct Rank<'a> {
    pub device: &'a dyn Inference,
    pub sum: &'a mut Matrix,
    /// Of the sum's shape.
    pub part: Option<Matrix>,
}

/// [`Inference::all_reduce`] for any mix of devices, by a copy of each part for each of the others.
pub fn all_reduce_by_copies(ranks: Vec<Rank>) -> Result<(), Error> {
    let (mut sums, parts): (Vec<_>, Vec<_>) =
        ranks.into_iter().map(|Rank { device, sum, part }| ((device, sum), (device, part))).unzip();
    for (owner, (from, part)) in parts.into_iter().enumerate() {
        let Some(part) = part else { continue };
        for (index, (device, sum)) in sums.iter_mut().enumerate() {
            let copy = (index != owner).then(|| device.receive(from, &part)).transpose()?;
            device.add(sum, copy.as_ref().unwrap_or(&part));
        }
    }
    Ok(())
}

/// The operations of a forward pass, on one processor and its memory.
///
/// A row's result never depends on the other rows of its batch, nor on the number of threads. Operations may run
/// asynchronously, so their failures surface where data comes back. Shapes that disagree are a caller's bug and panic.
///
/// On the CPU, matrices and lists of matrices are made of [`Recycled`] buffers. A caller that must not allocate uploads
/// such a buffer, and converts a list that it is given back into one.
pub trait Inference: Send + Sync {
    /// What to call the device in messages, such as `cpu (avx2, 8 threads)`.
    fn name(&self) -> String;

    fn upload(&self, rows: usize, columns: usize, values: Vec<f32>) -> Matrix;

    fn download(&self, matrix: &Matrix) -> Result<Vec<f32>, Error>;

    /// Takes weights as they are stored: experts one after another, row by row.
    fn load(&self, shape: WeightShape, dtype: DType, precision: Precision, bytes: &[u8]) -> Result<Weights, Error>;

    /// The rows of `table` that `tokens` name.
    fn embed(&self, table: &Weights, tokens: &[u32]) -> Matrix;

    /// Stacks the named rows of matrices of one width. There must be at least one.
    fn gather(&self, rows: &[(&Matrix, usize)]) -> Matrix;

    /// Each row of `left` followed by the same row of `right`.
    fn join(&self, left: &Matrix, right: &Matrix) -> Matrix;

    /// `sum += addend`; an addend of one row goes to every row.
    fn add(&self, sum: &mut Matrix, addend: &Matrix);

    fn rms_norm(&self, input: &Matrix, weight: &Matrix, eps: f32) -> Matrix;

    /// `silu(gate) * up`.
    fn swiglu(&self, gate: &Matrix, up: &Matrix) -> Matrix;

    /// `input` times the transpose of each of `weights`.
    fn linear(&self, input: &Matrix, weights: &[&Weights]) -> Vec<Matrix>;

    /// [`linear`](Self::linear) for some groups of [`ROW_GROUP`](crate::ROW_GROUP) outputs only, side by side in the
    /// order given. Outputs past the last row are zero.
    fn linear_groups(&self, input: &Matrix, weights: &Weights, groups: &[u32]) -> Matrix;

    /// Picks each row's `active` largest logits, or the `forced` experts, and shares the output by their softmax.
    fn route(&self, logits: &Matrix, active: usize, forced: Option<&[u32]>) -> Routing;

    fn routes(&self, routing: &Routing) -> Result<Routes, Error>;

    /// Gives a row per token and chosen expert, in the order of [`Routes`]. `input` has such rows, or one per token.
    fn expert_linear(&self, input: &Matrix, routing: &Routing, weights: &[&Weights]) -> Vec<Matrix>;

    /// Per token, its experts' rows by their shares, plus `sigmoid(shared_gate) * shared`.
    fn combine(&self, experts: &Matrix, routing: &Routing, shared: &Matrix, shared_gate: &Matrix) -> Matrix;

    fn kv_cache(&self, shape: AttentionShape, kv_type: KvType, pages: usize) -> Result<KvCache, Error>;

    fn copy_page(&self, cache: &mut KvCache, from: u32, to: u32);

    /// Norms and rotates queries and keys, stores keys and values, attends causally to what is stored, and gates.
    fn attention(&self, inputs: &AttentionInputs, cache: &mut KvCache, spans: &[Span]) -> Matrix;

    /// Leaves in the cache the bits that [`attention`](Self::attention) would, and attends to nothing.
    fn store_keys(&self, inputs: &KeyInputs, cache: &mut KvCache, spans: &[Span]);

    fn recurrent_cache(&self, shape: DeltaShape, slots: usize) -> Result<RecurrentCache, Error>;

    fn copy_slot(&self, cache: &mut RecurrentCache, from: usize, to: usize);

    /// Convolution, the gated delta rule token by token, and the gated norm.
    fn delta_net(&self, inputs: &DeltaInputs, cache: &mut RecurrentCache, spans: &[Span]) -> Matrix;

    /// Marks the first `rows` tentative rows of the slot's latest span as accepted: its next span replays them into the
    /// state before its own rows. The others, and all of them without this call, never reach the state.
    fn accept(&self, cache: &mut RecurrentCache, slot: usize, rows: usize);

    /// [`load`](Self::load) into the host's memory, for a table that is only looked up. Its rows keep their bits.
    fn load_on_host(
        &self,
        shape: WeightShape,
        dtype: DType,
        precision: Precision,
        bytes: &[u8],
    ) -> Result<Weights, Error> {
        self.load(shape, dtype, precision, bytes)
    }

    /// Equal for devices that give the same bits and lay out their caches alike.
    fn numerics(&self) -> String {
        self.name()
    }

    /// `None` if the device cannot hand over what its caches hold.
    fn cache_copies(&self) -> Option<&dyn CacheCopies> {
        None
    }

    /// `None` for a device that uses the host's memory.
    fn memory(&self) -> Option<Memory> {
        None
    }

    /// Takes `bytes` once and for all, and serves later handles from them as far as they last.
    fn reserve(&self, _bytes: usize) -> Result<(), Error> {
        Ok(())
    }

    /// `None` if logits are as well sampled on the host.
    fn sampling(&self) -> Option<&dyn Sampling> {
        None
    }

    /// `None` if the device cannot run a vision tower.
    fn vision(&self) -> Option<&dyn VisionOps> {
        None
    }

    fn zeros(&self, rows: usize, columns: usize) -> Matrix {
        self.upload(rows, columns, vec![0.0; rows * columns])
    }

    /// Waits for the device once, however many matrices there are.
    fn download_all(&self, matrices: &[&Matrix]) -> Result<Vec<Vec<f32>>, Error> {
        matrices.iter().map(|matrix| self.download(matrix)).collect()
    }

    /// A copy of a matrix of the device `from`, whose failures surface here.
    fn receive(&self, from: &dyn Inference, matrix: &Matrix) -> Result<Matrix, Error> {
        Ok(self.upload(matrix.rows(), matrix.columns(), from.download(matrix)?))
    }

    /// Calls `work` with `sum` and `input`, or does again what an earlier call with this memo did. So the work must be
    /// the same each time: it changes only `sum`, and reads only these two and weights that are as old as the memo.
    fn repeat(&self, _memo: &Memo, sum: &mut Matrix, input: &Matrix, work: &dyn Fn(&mut Matrix, &Matrix)) {
        work(sum, input);
    }

    /// Whether attention rounds its queries and weights to 16 bits, for tensor cores.
    fn rounds_attention(&self, _shape: AttentionShape, _kv_type: KvType) -> bool {
        false
    }

    /// Adds every rank's part to every rank's sum, one by one in the ranks' order, so that equal sums stay equal bit
    /// for bit. This device is the first rank's.
    fn all_reduce(&self, ranks: Vec<Rank>) -> Result<(), Error> {
        all_reduce_by_copies(ranks)
    }

    /// Adds the result of [`linear`](Self::linear) to `sum`.
    fn add_linear(&self, sum: &mut Matrix, input: &Matrix, weights: &Weights) {
        self.add(sum, &Recycled::from(self.linear(input, &[weights]))[0]);
    }

    /// Adds to `sum` what a mixture makes of it, with the bits that the separate operations give, and returns a routing
    /// that serves only [`routes`](Self::routes). `None`, with nothing done, if the device has no quicker way than
    /// those.
    fn add_mixture(&self, _sum: &mut Matrix, _mixture: &Mixture, _forced: Option<&[u32]>) -> Option<Routing> {
        None
    }

    /// [`route`](Self::route) for weights that are only the `held` experts. The others get no share.
    ///
    /// The default serves the CPU and the reference.
    fn route_among(&self, logits: &Matrix, active: usize, forced: Option<&[u32]>, held: Range<u32>) -> Routing {
        let mut routing = self.route(logits, active, forced);
        let HostRoutes { experts, shares, .. } = routing.0.get_mut();
        for (expert, share) in experts.iter_mut().zip(shares.iter_mut()) {
            (*expert, *share) = if held.contains(expert) { (*expert - held.start, *share) } else { (0, 0.0) };
        }
        routing
    }
}
