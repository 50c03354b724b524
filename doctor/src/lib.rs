//! Checks every operation of a device against the plain reference, and times it. It needs no model and no file.
//!
//! `qconv doctor` and the tests of every device run the same cases.

mod checks;
mod inputs;
mod speed;

pub use checks::{Check, Shapes, Verdict, checks, shapes};
pub use speed::{COPY, Speed, Timing, Unit, timings};
