//! Serving, in four layers: `http` speaks the APIs, [`Models`] loads the model that a request names, [`Service`] turns
//! the request's JSON into tokens and tokens into text, and [`engine`] runs the model, with batching, speculative
//! decoding and the prompt cache.

pub mod bench;
pub mod engine;
mod error;
mod generation;
mod grammar;
mod http;
mod images;
mod models;
mod reply;
mod request;
pub mod sampling;
mod service;

pub use error::RequestError;
pub use generation::{Generation, Update};
pub use http::{ServerOptions, Shutdown, serve};
pub use images::ImageHosts;
pub use models::{Listing, LoadLimits, Loadable, Loader, Models};
pub use reply::{Delta, Finish, TokenLogprob, TokenLogprobs, ToolCall};
pub use request::RequestDefaults;
pub use service::{Description, Service};
