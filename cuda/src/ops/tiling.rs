//! Which kernel takes a matrix product, and how its work is cut up. The choice changes no result, except that
//! calibration takes float types in TF32.

use qconv_kernels::{DType, InputTransform, ROW_GROUP, WORKSPACE, WeightShape, Weights};

use super::routing::Visits;
use super::values::{RECORD_UNITS, UNIT};
use super::weights::Panels;
use crate::Cuda;
use crate::compile::{LARGE_FROM, LARGE_TOKENS, SKINNY_FROM, SPLIT_BLOCKS};
use crate::runtime::Buffer;

/// As in `linear.cuh`.
const MOST_SLICES: usize = 8;
const MOST_SHARED_TILES: usize = 2048;

/// More fill the GPU even where a block takes a whole panel of a narrow matrix.
pub(super) const FEW_TOKENS: usize = 32;

/// What decides the order of a matrix's sums, and so which kernels can take it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct KernelFamily {
    pub dtype: DType,
    pub input: InputTransform,
    /// See `narrow_linear.cuh`.
    pub is_narrow: bool,
}

impl KernelFamily {
    pub(super) fn of(weights: &Weights) -> Self {
        let &Panels { dtype, input, .. } = weights.data.get();
        let WeightShape { experts, rows, columns } = weights.shape();
        Self { dtype, input, is_narrow: !dtype.is_quantized() && experts == 1 && rows <= 512 && columns >= 1024 }
    }
}

/// The matrices of one launch, times their input.
pub(super) struct Product<'a> {
    pub kind: KernelFamily,
    /// Of each output.
    pub rows: usize,
    /// In a row of the input.
    pub units: usize,
    /// The columns of all outputs.
    pub outputs: usize,
    pub visits: Option<&'a Visits>,
}

impl Product<'_> {
    pub(super) fn slice_units(&self) -> usize {
        let dtype = self.kind.dtype;
        let together = if dtype.is_quantized() { (dtype.block_len() / UNIT).max(RECORD_UNITS) } else { 1 };
        self.units.div_ceil(together).div_ceil(MOST_SLICES) * together
    }

    fn slices(&self) -> usize {
        self.units.div_ceil(self.slice_units())
    }
}

/// A kernel, and what one of its blocks takes.
pub(super) struct Tiling {
    pub kernel: &'static str,
    pub tokens: usize,
    pub rows: usize,
    pub block: [usize; 3],
    /// Whether several blocks can share a tile's slices.
    splits: bool,
}

impl Cuda {
    pub(super) fn has_tensor_cores(&self, kind: KernelFamily) -> bool {
        kind.dtype.is_quantized() && self.gpu.info.capability >= 75
    }

    pub(super) fn tiling(&self, product: &Product) -> Tiling {
        let &Product { kind, visits, .. } = product;
        let tokens = visits.map_or(product.rows, Visits::tokens);
        // Some experts get twice the mean.
        let in_tile = visits.map_or(tokens, |visits| tokens.min((2 * visits.per_expert()).max(8)));
        let slices = product.slices();
        let whole = |kernel, tokens, rows, block| Tiling { kernel, tokens, rows, block, splits: false };
        let narrow = |kernel, tokens, rows| whole(kernel, tokens, rows, [256, 1, 1]);
        let matvec = |kernel, tokens| whole(kernel, tokens, 16 / slices * ROW_GROUP, [ROW_GROUP, slices, 16 / slices]);
        let skinny = |kernel, tokens| {
            let panels = MOST_SLICES / slices;
            whole(kernel, tokens, panels * ROW_GROUP, [32 * slices * panels, 1, 1])
        };
        let matmul = |kernel, tokens| Tiling { kernel, tokens, rows: 64, block: [128, 1, 1], splits: visits.is_none() };
        let has_tensor_cores = self.has_tensor_cores(kind);
        match in_tile {
            1 if kind.is_narrow => narrow("narrow_1", 1, 4),
            _ if kind.is_narrow && tokens <= FEW_TOKENS => narrow("narrow_4", 4, 4),
            _ if kind.is_narrow => narrow("narrow_many", 4, 16),
            1 if !has_tensor_cores || self.tuning.get(SKINNY_FROM).unwrap_or(2) > 1 => matvec("matvec_1", 1),
            ..=4 if has_tensor_cores => skinny("skinny_4", 4),
            ..=8 if has_tensor_cores => skinny("skinny_8", 8),
            ..=16 if has_tensor_cores => skinny("skinny_16", 16),
            ..=4 => matvec("matvec_4", 4),
            5..=8 => matvec("matvec_8", 8),
            _ if !kind.dtype.is_quantized() && self.in_tf32 => whole("matmul_tf32", 128, 128, [256, 1, 1]),
            _ if !kind.dtype.is_quantized() => whole("matmul_64", 64, 128, [256, 1, 1]),
            9..=32 => matmul("matmul_32", 32),
            _ => self.large_tiling(product).unwrap_or_else(|| matmul("matmul_64", 64)),
        }
    }

    /// Large tiles read less for each product, but a few long ones leave much of the GPU idle at the end.
    fn large_tiling(&self, product: &Product) -> Option<Tiling> {
        let is_compiled = self.has_tensor_cores(product.kind) && product.kind.dtype.group_len() >= 32;
        let tokens = self.tuning.get(LARGE_TOKENS).unwrap_or(128);
        let rows = 128;
        let tiles = product.rows.div_ceil(tokens) * product.outputs.div_ceil(rows);
        let enough = self.tuning.get(LARGE_FROM).unwrap_or(2) * self.gpu.info.multiprocessors;
        let pays = product.rows > 64 && (tiles >= enough || product.units < 32);
        let tiling = Tiling { kernel: "matmul_large", tokens, rows, block: [2 * tokens, 1, 1], splits: false };
        (is_compiled && pays && product.visits.is_none()).then_some(tiling)
    }

    /// How many blocks share each of `tiles`, so that the GPU is filled; and the room for their slices' sums.
    pub(super) fn split(&self, product: &Product, tiling: &Tiling, tiles: usize) -> (usize, Option<Buffer>) {
        let wanted = self.tuning.get(SPLIT_BLOCKS).unwrap_or(2) * self.gpu.info.multiprocessors;
        let slices = product.slices();
        let blocks = slices.div_ceil((slices / wanted.div_ceil(tiles.max(1)).max(1)).max(1));
        let bytes = 4 * slices * tiles * tiling.tokens * tiling.rows;
        // The sums are written and read again, which must cost less than weights of four bits do.
        let most_bytes = WORKSPACE.min(product.outputs.next_multiple_of(tiling.rows) * product.units * UNIT / 2);
        match tiling.splits && blocks > 1 && tiles <= MOST_SHARED_TILES && bytes <= most_bytes {
            true => (blocks, Some(self.gpu.allocate(bytes, "activations"))),
            false => (1, None),
        }
    }
}
