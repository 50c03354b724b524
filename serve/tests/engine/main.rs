//! The engine on real models, at the level of tokens.

mod bench;
mod budget;
mod disk_cache;
mod drafting;
mod faults;
mod gpus;
mod invariance;
mod placement;
mod plan;
mod probe;
mod prompt_cache;
mod queue;
mod support;
mod vision;
