//! Every device against the reference.

mod cpu;
mod cuda;
