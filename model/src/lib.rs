//! The forward pass, sequence state, tokenizer and chat template.
