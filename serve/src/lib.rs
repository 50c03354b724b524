//! The serving engine and its HTTP API.
