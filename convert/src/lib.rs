//! Foreign layouts in and out: Hugging Face checkpoints, compressed-tensors, GGUF and imatrix files.

mod adapted;
mod checkpoint;
mod compressed;
mod config;
mod export;
pub mod gguf;
mod gguf_model;
mod imatrix;
mod mtp_from;
mod outline;
pub mod synthetic;
mod vision_from;

pub use adapted::{Dequantized, Widened, WithTextOf};
pub use checkpoint::{
    Adapter, Checkpoint, NO_MTP_HEAD, NO_VISION_TOWER, OTHER_TEMPLATE_FILES, is_mtp_tensor, is_vision_tensor,
};
pub use compressed::export_compressed_tensors;
pub use config::{ORIGINAL_HINT, parse_config, parse_object};
pub use export::{Credits, ExportOptions, ExportedFile, export_gguf, export_mtp_head, mmproj_path};
pub use gguf_model::{GgufModel, Unfetched, gguf_files_beside, ggufs_in};
pub use imatrix::{Imatrix, ImatrixEntry};
pub use mtp_from::WithMtpFrom;
pub use outline::Outline;
pub use vision_from::WithVisionFrom;
