//! Pictures: from a file to the rows that stand for it in a prompt, and where those rows are.

mod jpeg;
mod layout;
mod picture;
mod processor;
mod resize;
mod tower;

pub use layout::{Grid, Layout, Position};
pub use picture::Picture;
pub use processor::{Processor, Scaled};
pub(crate) use tower::scratch;
pub use tower::{Encoding, Tower};

/// The token that a chat template writes for a picture. A prompt repeats it for each of the picture's rows.
pub const PLACEHOLDER: &str = "<|image_pad|>";

/// The most tokens of one picture unless the user says otherwise: for Qwen3.5, a 1080p screenshot at full size.
pub const DEFAULT_TOKENS: usize = 2048;
