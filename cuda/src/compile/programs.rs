//! The kernel files, and the constants that each is compiled with.

use qconv_kernels::kv_rotation::{self, KvRotation};
use qconv_kernels::solver::SHIFT_STRIDE;
use qconv_kernels::{AttentionShape, DType, KvType, MAX_TENTATIVE};

use super::constants::{define, of_trellis, of_type};

/// Rows that a factorization takes without a matrix product.
pub(crate) const LEAF: usize = 32;
/// Columns rounded between two matrix products.
pub(crate) const PANEL_COLUMNS: usize = 256;
/// For one group's scale and minimum.
pub(crate) const MOST_CANDIDATES: usize = 320;
/// The most query heads that a warp has registers for.
const MOST_QUERIES: usize = 8;

/// The most queries of a vision tower whose tile, with its keys and values, fits in 48 KiB of shared memory.
pub(crate) fn vision_tile_queries(head_size: usize) -> usize {
    match head_size {
        ..=72 => 64,
        73..=108 => 32,
        _ => 16,
    }
}

macro_rules! sources {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../../kernels/", $name)))),*] };
}

/// Every file's name and text.
pub(super) const SOURCES: &[(&str, &str)] = sources![
    "activations.cuh",
    "attention.cu",
    "block_fragments.cuh",
    "block_linear.cu",
    "block_matmul.cuh",
    "block_pipeline.cuh",
    "codebook.cuh",
    "common.cuh",
    "delta_net.cu",
    "experts.cu",
    "factor.cu",
    "flash_attention.cuh",
    "float_linear.cu",
    "gemm.cu",
    "gguf.cuh",
    "gguf_rows.cuh",
    "gguf_writer.cuh",
    "group_search.cuh",
    "kv_pages.cuh",
    "kv_rotation.cuh",
    "linear.cuh",
    "narrow_linear.cuh",
    "panel.cuh",
    "pipeline.cuh",
    "plain_attention.cuh",
    "rms_norm.cuh",
    "rotation.cuh",
    "rounding.cu",
    "rows.cu",
    "sampling.cu",
    "softmax.cuh",
    "statistics.cu",
    "tf32.cuh",
    "tf32_linear.cuh",
    "tile.cuh",
    "trellis.cu",
    "trellis_code.cuh",
    "trellis_rows.cuh",
    "trellis_search.cuh",
    "trellis_unit.cuh",
    "vision_attention.cu",
    "vision_rows.cu",
];

/// Kernels that are compiled together, when the first of them is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Program {
    Rows,
    Experts,
    Sampling,
    #[strum(to_string = "linear {0}")]
    Linear(DType),
    /// `queries` heads share a reading of their keys.
    #[strum(to_string = "attention {queries}x{head_size} {kv_type:?}")]
    Attention {
        head_size: usize,
        queries: usize,
        kv_type: KvType,
    },
    #[strum(to_string = "DeltaNet {head_size}")]
    DeltaNet {
        head_size: usize,
    },
    #[strum(to_string = "vision rows")]
    VisionRows,
    #[strum(to_string = "vision attention {head_size}")]
    VisionAttention {
        head_size: usize,
    },
    Statistics,
    Gemm,
    Factor,
    /// To a grid type.
    #[strum(to_string = "rounding {0}")]
    Rounding(DType),
    /// What the trellis types need beside their linear layers.
    Trellis,
}

/// How many heads share a reading of their keys.
pub(crate) fn queries_together(shape: AttentionShape) -> usize {
    (1..=MOST_QUERIES).rfind(|count| (shape.heads / shape.kv_heads).is_multiple_of(*count)).unwrap_or(1)
}

/// Whether `attention.cu` takes the kernels of `flash_attention.cuh`.
pub(crate) fn is_flash(head_size: usize, kv_type: KvType, capability: u32) -> bool {
    [64, 128, 256].contains(&head_size) && kv_type != KvType::F32 && capability >= 75
}

impl Program {
    pub fn attention(shape: AttentionShape, kv_type: KvType) -> Self {
        Self::Attention { head_size: shape.head_size, queries: queries_together(shape), kv_type }
    }

    /// The program that is compiled in its place. On tensor cores, one serves every number of query heads.
    pub fn on(self, capability: u32) -> Self {
        match self {
            Self::Attention { head_size, kv_type, .. } if is_flash(head_size, kv_type, capability) => {
                Self::Attention { head_size, queries: 1, kv_type }
            }
            _ => self,
        }
    }

    /// The programs behind every supported model's published sizes.
    pub fn usual() -> Vec<Self> {
        let mut programs = vec![Self::Rows, Self::Experts, Self::Sampling, Self::DeltaNet { head_size: 128 }];
        programs.extend(DType::ALL.map(Self::Linear));
        programs.push(Self::VisionRows);
        programs.extend([64, 72].map(|head_size| Self::VisionAttention { head_size }));
        for kv_type in KvType::ALL {
            let shapes = [(256, 4), (256, 6), (256, 8), (64, 3)];
            programs.extend(shapes.map(|(head_size, queries)| Self::Attention { head_size, queries, kv_type }));
        }
        programs.extend([Self::Statistics, Self::Gemm, Self::Factor]);
        programs.extend(DType::made().filter(|dtype| dtype.grid().is_some()).map(Self::Rounding));
        programs.push(Self::Trellis);
        programs
    }

    /// The file's text, after its constants.
    pub(super) fn source(self) -> String {
        let (file, constants) = match self {
            Self::Rows => ("rows.cu", String::new()),
            Self::Experts => ("experts.cu", String::new()),
            Self::Sampling => ("sampling.cu", String::new()),
            Self::Linear(dtype) => {
                (if dtype.is_quantized() { "block_linear.cu" } else { "float_linear.cu" }, of_type(dtype))
            }
            Self::Attention { head_size, queries, kv_type } => {
                let bits = match kv_type {
                    KvType::F32 => 32,
                    KvType::Bf16 => 16,
                    KvType::Q8 => 8,
                    KvType::Q4 => 4,
                };
                let [keys, values] = [KvRotation::of_keys, KvRotation::of_values]
                    .map(|rotation| rotation(kv_type, head_size).map_or(1, |KvRotation(run)| run));
                let signs = &kv_rotation::SIGNS;
                let shape = define(&[("HEAD_SIZE", &head_size), ("QUERIES", &queries), ("VALUE_BITS", &bits)]);
                let rotation =
                    [("KEYS_ROTATED", &keys as _), ("VALUES_ROTATED", &values as _), ("ROTATION_SIGNS", signs as _)];
                ("attention.cu", shape + &define(&rotation))
            }
            Self::VisionRows => ("vision_rows.cu", String::new()),
            Self::VisionAttention { head_size } => {
                let queries = vision_tile_queries(head_size);
                ("vision_attention.cu", define(&[("HEAD_SIZE", &head_size), ("TILE_QUERIES", &queries)]))
            }
            Self::DeltaNet { head_size } => {
                ("delta_net.cu", define(&[("HEAD_SIZE", &head_size), ("MAX_TENTATIVE", &MAX_TENTATIVE)]))
            }
            Self::Statistics => ("statistics.cu", String::new()),
            Self::Trellis => ("trellis.cu", of_trellis()),
            Self::Gemm => ("gemm.cu", String::new()),
            Self::Factor => ("factor.cu", define(&[("LEAF", &LEAF), ("PANEL", &PANEL_COLUMNS)])),
            Self::Rounding(dtype) => {
                let search = define(&[("MOST_CANDIDATES", &MOST_CANDIDATES), ("SHIFT_STRIDE", &SHIFT_STRIDE)]);
                ("rounding.cu", of_type(dtype) + &define(&[("PANEL", &PANEL_COLUMNS)]) + &search)
            }
        };
        format!("{constants}#include \"{file}\"\n")
    }
}
