//! Foreign layouts in and out: Hugging Face checkpoints, GGUF and imatrix files.

mod checkpoint;
mod config;
mod mtp_from;
pub mod synthetic;

pub use checkpoint::Checkpoint;
pub use config::parse_config;
pub use mtp_from::WithMtpFrom;
