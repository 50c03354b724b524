//! Pulling from a Hugging Face hub into the cache that Python's `huggingface_hub` uses.

mod cache;
mod config;
mod download;
mod file;
mod http;
mod listing;
mod offline;
mod progress;
mod pull;
mod repo;
mod retry;
mod select;

pub use cache::free_bytes;
pub use config::{HubConfig, Token};
pub use file::{Hash, HubFile};
pub use progress::{NoProgress, Progress, Stage};
pub use pull::{Snapshot, pull, pull_outline};
pub use repo::RepoId;
