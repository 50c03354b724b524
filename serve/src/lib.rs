//! The serving engine and its HTTP API.

pub mod bench;
pub mod engine;
pub mod sampling;
