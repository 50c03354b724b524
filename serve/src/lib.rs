//! The serving engine and its HTTP API.

pub mod engine;
pub mod sampling;
