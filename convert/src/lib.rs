//! Foreign layouts in and out: Hugging Face checkpoints, GGUF and imatrix files.

mod checkpoint;
mod config;
mod export;
pub mod gguf;
mod imatrix;
mod mtp_from;
mod outline;
pub mod synthetic;

pub use checkpoint::Checkpoint;
pub use config::parse_config;
pub use export::{ExportOptions, ExportedFile, export_gguf};
pub use imatrix::{Imatrix, ImatrixEntry};
pub use mtp_from::WithMtpFrom;
pub use outline::Outline;
