//! The table of types ([`DType`]), and the operations a model is made of, behind [`Device`].

pub mod blocks;
pub mod cache_copies;
pub mod codebook;
mod cpu;
mod dtype;
pub mod grid;
mod handles;
mod host;
mod inference;
pub mod kv_rotation;
mod recycling;
mod reference;
pub mod sampling;
pub mod solver;
pub mod trellis;
pub mod vision;

pub use cpu::{Cpu, check_isa_cap};
pub use dtype::{DType, Encoding, GgufIds, InputTransform, Precision, UnknownType};
pub use handles::{KvCache, Matrix, Memo, Opaque, ROW_GROUP, RecurrentCache, Routing, WeightShape, Weights};
pub use inference::*;
pub use recycling::{Recycled, Shelf};
pub use reference::Reference;
pub use solver::{Factor, Regularization, Search, Solver};

/// A processor that can both run a model and quantize one.
pub trait Device: Inference + Solver {}

impl<T: Inference + Solver> Device for T {}
