//! A local Hugging Face hub that misbehaves on request, for tests.
