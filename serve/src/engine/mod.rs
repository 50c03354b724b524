//! Tokens in, tokens out. One thread (`worker.rs`) repeats a step that advances all running requests together:
//!
//! 1. **Schedule** (`scheduler.rs`): admit requests, give them KV pages (`memory.rs`), and choose the batch.
//! 2. **Draft**: guess each reply's next tokens, with the model's MTP head (`mtp.rs`) or else by prompt lookup
//!    (`lookup.rs`). `draft_count.rs` chooses how many.
//! 3. **Forward** (`runner.rs`): one pass of the model over each reply's newest token and its drafts, and over a chunk
//!    of the prompts in prefill.
//! 4. **Verify** (`verify.rs`): sample a token at each position, and accept drafts for as long as they equal it.
//! 5. **Record** (`runner.rs`): keep the accepted tokens' state, leave the rejected drafts' keys and values to be
//!    overwritten, and save prefixes for later prompts (`prompt_cache.rs`, and `disk_cache/` across restarts).
//!
//! Steps 2 to 4 are speculative decoding. It never changes a reply, and neither do batching and the prompt cache: every
//! token is sampled from the main model's logits, which do not depend on the batch, with noise that depends only on
//! the seed and the position. Drafts decide only how many tokens one step gives.

mod budget;
mod config;
mod disk_cache;
mod draft_count;
mod free_memory;
mod image_scaling;
mod images;
mod lookup;
mod memory;
mod mtp;
mod pool;
mod progress;
mod prompt_cache;
mod request;
mod runner;
mod scheduler;
mod scoring;
mod sequence;
mod stats;
#[cfg(test)]
mod tests;
mod verify;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use budget::SHORT_CONTEXT;
pub use config::{Draft, EngineConfig, MAX_DRAFTS};
use disk_cache::DiskCache;
pub use disk_cache::{CacheFolder, DiskCacheConfig};
pub(crate) use draft_count::WARM_UP_STEPS;
pub use free_memory::FreeMemory;
use image_scaling::BackgroundScaler;
pub(crate) use image_scaling::{ScalableImage, Scaler};
pub use images::PromptImages;
pub use progress::Progress;
use qconv_error::{Context, Error, Kind, Result, bail, ensure, error, invalid};
use qconv_model::{CacheSize, Model};
pub(crate) use request::Record;
pub use request::{Event, FinishReason, Readout, Reply, Request, Token, Usage};
use runner::Runner;
use scheduler::Scheduler;
use sequence::Sequence;
pub use stats::{PoolStats, Stats};
use worker::{Mailbox, Worker};

use crate::RequestError;

/// A model at work on a thread of its own. Dropping it fails the replies that are unfinished, and waits until the
/// prompt cache is on disk, if it has a folder.
pub struct Engine {
    mailbox: Arc<Mailbox>,
    thread: Option<JoinHandle<()>>,
    context: usize,
    vocabulary: usize,
    /// How many requests may run and wait together.
    pub(crate) capacity: usize,
    ids_without_token: Arc<[u32]>,
    next_id: AtomicU64,
}

impl Engine {
    pub fn start(model: Arc<Model>, config: EngineConfig) -> Result<Self> {
        let uses_mtp = model.has_mtp() && config.draft != Draft::Fixed(0);
        let (context, limits) = budget::divide(&model, &config, uses_mtp)?;
        let size = CacheSize { pages: limits.pages(), slots: limits.slots(), kv_type: config.kv_type };
        let cache = model.new_cache(size)?;
        let vocabulary = model.architecture().vocab_size;

        let mailbox = Arc::new(Mailbox::default());
        let scheduler = Scheduler::new(limits, config.prefill_chunk);
        let full_draft_vocabulary = config.full_draft_vocabulary;
        let runner = Runner { model, cache, uses_mtp, full_draft_vocabulary, background: BackgroundScaler::default() };
        if config.disk_cache.is_some() && limits.cache_entries == 0 {
            let warning = error!("nothing is kept in --prompt-cache-dir, as the prompt cache in memory is off");
            tracing::warn!("{}", warning.with_hint("raise --prompt-cache; on GPUs, lower --context or --parallel"));
        }
        let disk = config.disk_cache.filter(|_| limits.cache_entries > 0);
        let disk = disk.map(|disk| DiskCache::start(disk, &runner, config.kv_type, limits.snapshots)).transpose()?;
        let worker = Worker::new(mailbox.clone(), scheduler, runner, disk, config.draft);
        let thread = thread::Builder::new().name("engine".into()).spawn(|| worker.run());
        Ok(Self {
            mailbox,
            thread: Some(thread.context("cannot start the engine's thread")?),
            context,
            vocabulary,
            capacity: config.parallel.saturating_add(config.queue_limit),
            ids_without_token: config.ids_without_token.into(),
            next_id: AtomicU64::new(0),
        })
    }

    /// Queues all of the requests, or none. Never blocks.
    pub fn submit(&self, requests: Vec<Request>) -> Result<Vec<Reply>, RequestError> {
        for request in &requests {
            self.check_prompt(&request.prompt)?;
            request.sampling.validate(self.vocabulary)?;
        }
        let prepare = |request| {
            let id = self.next_id.fetch_add(1, Ordering::Relaxed);
            Sequence::new(id, request, self.context, self.ids_without_token.clone())
        };
        let (sequences, replies): (Vec<_>, Vec<_>) = requests.into_iter().map(prepare).unzip();
        let mut contents = self.mailbox.contents.lock();
        contents.check_room(sequences.len(), self.capacity)?;
        contents.arrivals.extend(sequences);
        self.mailbox.changed.notify_one();
        Ok(replies)
    }

    pub(crate) fn check_prompt(&self, prompt: &[u32]) -> Result<(), Error> {
        let Self { context, vocabulary, .. } = *self;
        ensure!(!prompt.is_empty(), invalid!("the prompt is empty", hint = "send at least one token"));
        ensure!(prompt.len() < context, context_exceeded(prompt.len(), context));
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocabulary) {
            bail!(invalid!("the prompt holds the token id {token}, but the model's ids are below {vocabulary}"));
        }
        Ok(())
    }

    /// Whether so many more requests would be taken now.
    pub(crate) fn check_room(&self, requests: usize) -> Result<(), Error> {
        self.mailbox.contents.lock().check_room(requests, self.capacity)
    }

    /// The most tokens of a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Whether the engine is running and has not been closed.
    pub fn is_healthy(&self) -> bool {
        !self.mailbox.contents.lock().closed
    }

    /// Why the engine has stopped for good, if a device was lost.
    pub fn failure(&self) -> Option<Error> {
        self.mailbox.contents.lock().failure.clone()
    }

    pub fn stats(&self) -> Stats {
        let contents = self.mailbox.contents.lock();
        Stats { waiting: contents.stats.waiting + contents.arrivals.len(), ..contents.stats }
    }

    /// Refuses new requests. Those already taken have `grace` to finish, and fail after that. Never blocks.
    pub fn close(&self, grace: Duration) {
        let mut contents = self.mailbox.contents.lock();
        contents.closed = true;
        contents.deadline = contents.deadline.into_iter().chain(Instant::now().checked_add(grace)).min();
        self.mailbox.changed.notify_one();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close(Duration::ZERO);
        // A panic has been printed, and its replies have failed.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

pub(crate) fn context_exceeded(prompt: usize, context: usize) -> Error {
    error!("the prompt has at least {prompt} tokens, which leaves no room for a reply in the context of {context}")
        .with_kind(Kind::ContextExceeded)
        .with_hint("shorten the prompt, or raise --context")
}
