//! The forward pass, sequence state, tokenizer and chat template.

mod text;

pub use text::{ChatTemplate, Conversation, Tokenizer};
