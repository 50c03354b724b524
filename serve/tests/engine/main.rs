//! The engine on real models, at the level of tokens.

mod bench;
mod drafting;
mod faults;
mod invariance;
mod probe;
mod prompt_cache;
mod queue;
mod support;
