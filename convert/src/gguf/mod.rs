//! GGUF version 3, little-endian: the container of llama.cpp's models and importance matrices.

mod foreign;
mod reader;
mod writer;

pub use foreign::ForeignType;
use qconv_kernels::DType;
pub use reader::{Gguf, Tensor};
pub use writer::{TensorInfo, Writer};

const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;
const DEFAULT_ALIGNMENT: usize = 32;
const MAX_AXES: usize = 4;

/// GGUF's numbers for the types of metadata.
mod kind {
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
}

/// The types of metadata that qconv uses. The reader steps over the others.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    String(String),
    I32s(Vec<i32>),
    F32s(Vec<f32>),
    Bools(Vec<bool>),
    Strings(Vec<String>),
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

/// Keys and values, in the file's order.
pub type Metadata = Vec<(String, Value)>;

/// ggml's number for a tensor type.
fn type_number(dtype: DType) -> u32 {
    match dtype {
        DType::F32 => 0,
        DType::Q4_0 => 2,
        DType::Q5_0 => 6,
        DType::Q8_0 => 8,
        DType::Q2K => 10,
        DType::Q3K => 11,
        DType::Q4K => 12,
        DType::Q5K => 13,
        DType::Q6K => 14,
        DType::Iq4Nl => 20,
        DType::Iq4Xs => 23,
        DType::Bf16 => 30,
    }
}
