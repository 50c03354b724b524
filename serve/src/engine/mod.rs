//! Tokens in, tokens out: batching, drafting and the prompt cache, none of which changes a reply.

mod config;
mod request;
mod stats;

pub use config::{Draft, EngineConfig, MAX_DRAFTS};
pub use request::{Event, Failure, FinishReason, Reply, Request, SubmitError, Token, Usage};
pub use stats::{PoolStats, Stats};

// The handle follows once `Model` exists. `Engine` is `Send + Sync`; share it in an `Arc`.
//
//   Engine::start(model: Arc<Model>, config: EngineConfig) -> anyhow::Result<Engine>
//   engine.submit(Request) -> Result<Reply, SubmitError>      never blocks
//   engine.submit_all(Vec<Request>) -> Result<Vec<Reply>, SubmitError>   all or none; a shared prompt runs once
//   engine.context() -> usize
//   engine.is_healthy() -> bool                               whether it takes work
//   engine.stats() -> Stats
//   engine.close(grace: Duration)     never blocks; refuses new work, fails what is unfinished after `grace`
//   engine.shutdown(grace: Duration)  `close`, then waits for the thread. Dropping is `shutdown` with no grace.
