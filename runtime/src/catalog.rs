//! The models that a server was started with.
