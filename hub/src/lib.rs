//! Pulling from a Hugging Face hub.
