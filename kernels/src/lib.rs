//! Block types, and the operations a model is made of, behind [`Device`].

pub mod blocks;
mod device;
mod dtype;
mod handles;

pub use device::*;
pub use dtype::{DType, UnknownType};
pub use handles::{KvCache, Matrix, RecurrentCache, Routing, WeightShape, Weights};
