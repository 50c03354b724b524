//! Pictures: from a file to the rows that stand for it in a prompt, and where those rows are.

mod layout;
mod picture;
mod processor;
mod resize;
mod tower;

pub use layout::{Grid, Layout, Position};
pub use picture::{MAX_PIXELS, Picture};
pub use processor::Processor;
pub(crate) use tower::scratch;
pub use tower::{Encoding, Tower};

/// The token that a chat template writes for a picture. A prompt repeats it for each of the picture's rows.
pub const PLACEHOLDER: &str = "<|image_pad|>";

/// The most tokens of one picture unless the user says otherwise: a megapixel for Qwen3.5.
pub const DEFAULT_TOKENS: usize = 1024;
