//! Pulling from a Hugging Face hub into the cache that Python's `huggingface_hub` uses, and publishing to one.

mod cache;
mod card;
mod config;
mod credentials;
mod dataset;
mod file;
mod http;
mod inventory;
mod listing;
mod parallel;
mod pin;
mod progress;
mod publish;
mod pull;
mod range;
mod repo;
mod retry;
mod select;
mod snapshot;
mod store;

pub use card::{LadderCard, Licence, Measured, ModelCard, PLOT_FILE, PublishedSize, base_model_of, kld_plot};
pub use config::{HubConfig, Token};
pub use dataset::DATASET_PREFIX;
pub use file::{Hash, HubFile};
pub use inventory::CachedRepo;
pub use progress::{NoProgress, Progress, Stage};
pub use publish::{PublishOptions, Published, Publisher};
pub use pull::{DatasetReader, GgufReader, QuantNeeded, Weights, pull, pull_dataset, pull_quant, pull_signed};
pub use repo::RepoId;
pub use snapshot::{Snapshot, cached_artifact, has_cached_checkpoint, is_snapshot};
