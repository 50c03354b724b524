//! GGUF version 3, little-endian: the container of llama.cpp's models and importance matrices.

mod ggml_type;
mod reader;
mod writer;

pub use ggml_type::GgmlType;
pub use reader::{Gguf, Header, Tensor};
pub use writer::{TensorInfo, Writer};

const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;
const DEFAULT_ALIGNMENT: usize = 32;
const MAX_AXES: usize = 4;

/// GGUF's numbers for the types of metadata.
mod kind {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}

/// The types of metadata that qconv uses. The reader gives other wide numbers as these, and steps over the rest.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// Only written: llama.cpp takes the numbers of a split model's parts in no other type.
    U16(u16),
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
