//! The text that the source model writes for its own calibration, as far as it has been written.
//!
//! This crate cannot run an engine, so its caller has each [`Prompt`] continued and hands the reply in. Every document
//! is saved beside the job's work, since a killed job must get the same tokens, whichever devices it has by then.

use std::path::PathBuf;
use std::sync::Arc;

use qconv_error::Result;
use serde_json::{Value, json};

use super::encoder::Encoder;
use super::prompts::{Prompt, Prompts, TEMPLATES};
use crate::Job;
use crate::work::{TEXT_MARK, Work};

/// The most tokens of a prompt and its reply.
const CONTEXT: usize = 2048;

/// Where the text of a job is kept, and whether it has any.
pub struct KeptText {
    destination: PathBuf,
    /// All that decides the text, but for the devices.
    identity: Value,
}

impl KeptText {
    /// For a job with `amount` generated tokens.
    pub fn new(job: &Job, amount: usize) -> Self {
        let templates = qconv_format::hash_bytes(TEMPLATES.as_bytes());
        let identity = json!([TEXT_MARK, job.provenance, job.source.architecture(), templates, amount]);
        Self { destination: job.destination.clone(), identity }
    }

    /// Whether an earlier run has called [`mark`](Self::mark) or opened a [`Draft`]. Writes nothing.
    pub fn exists(&self) -> Result<bool> {
        Ok(Work::bytes(&self.destination, &self.identity)? > 0)
    }

    /// Records the choice of this amount, which may be none.
    pub fn mark(&self) -> Result<()> {
        self.open().map(drop)
    }

    fn open(&self) -> Result<Work> {
        let work = Work::open(&self.destination, &self.identity)?;
        work.save(TEXT_MARK, &()).map(|()| work)
    }

    /// For when every job that shares the text is finished.
    pub fn discard(&self) -> Result<()> {
        if self.exists()? { Work::clear_leftovers(&self.destination, &self.identity) } else { Ok(()) }
    }
}

pub struct Draft {
    work: Work,
    encoder: Encoder,
    prompts: Prompts,
    amount: usize,
    context: usize,
    documents: usize,
    tokens: Vec<u32>,
}

impl Draft {
    /// With the documents that earlier runs of the job have saved.
    pub fn open(job: &Job, amount: usize) -> Result<Self> {
        let work = KeptText::new(job, amount).open()?;
        let saved: Vec<Vec<u32>> = (0..).map_while(|index| work.find(&Self::name(index))).collect();
        Ok(Self {
            work,
            encoder: Encoder::new(&*job.source)?.knowing_the_end_of_a_turn(),
            prompts: Prompts::new(),
            amount,
            context: Self::context(job),
            documents: saved.len(),
            tokens: saved.concat(),
        })
    }

    /// What the engine must have room for.
    pub fn context(job: &Job) -> usize {
        CONTEXT.min(job.source.architecture().context_length).max(2)
    }

    fn name(index: usize) -> String {
        format!("document {index}")
    }

    /// How many are written, which is the index of the next.
    pub fn documents(&self) -> usize {
        self.documents
    }

    pub fn amount(&self) -> usize {
        self.amount
    }

    pub fn missing_tokens(&self) -> usize {
        self.amount.saturating_sub(self.tokens.len())
    }

    pub fn prompt(&self, index: usize) -> Result<Prompt> {
        self.prompts.get(&self.encoder, index, self.amount, self.context)
    }

    pub fn stop_tokens(&self) -> &[u32] {
        self.encoder.tokenizer.stop_tokens()
    }

    /// Saves the next document: its prompt, its reply and any stop token.
    pub fn push(&mut self, document: &[u32]) -> Result<()> {
        self.work.save(&Self::name(self.documents), &document)?;
        self.documents += 1;
        self.tokens.extend(document);
        Ok(())
    }

    /// `None` while some are missing.
    pub fn into_tokens(self) -> Option<Arc<[u32]>> {
        self.tokens.get(..self.amount).map(Arc::from)
    }
}
