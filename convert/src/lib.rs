//! Foreign layouts in and out: Hugging Face checkpoints, GGUF and imatrix files.
