//! Texts in, vectors out.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::time::Duration;

use qconv_error::{Kind, bail, ensure, error};

use super::{Admission, Preparation, Purpose, Service};
use crate::engine::{Event, Readout, Reply, Request};
use crate::error::{RequestError, Result};
use crate::request::EmbeddingRequest;
use crate::sampling::SamplingParams;

/// How many of a request's texts are in the engine at once. A long list would otherwise fill the queue.
const AT_ONCE: usize = 8;
/// How soon a request tries again for a place that others have taken.
const QUEUE_POLL: Duration = Duration::from_millis(10);

impl Preparation<'_> {
    pub fn embedding_request(&self) -> Result<EmbeddingRequest> {
        let Service { name, engine, tokenizer, description, width, appended_token, .. } = self.service;
        description.check(Purpose::Embeddings, name)?;
        // The engine keeps a place for a reply's first token.
        let limit = engine.context() - 1;
        let request = EmbeddingRequest::read(&self.request, tokenizer, limit, *width, *appended_token)?;
        for (field, input) in &request.inputs {
            engine.check_prompt(input).map_err(|error| RequestError::new(field, error))?;
        }
        Ok(request)
    }
}

impl Service {
    /// A request for embeddings keeps one place until it ends, however many of its texts are in the engine.
    pub(crate) fn admit_embeddings(&self) -> Result<Admission> {
        let (admission, count) = self.take_place();
        let full = || error!("the queue is full", hint = "try again in a moment").with_kind(Kind::Busy);
        ensure!(count <= self.engine.capacity, full());
        Ok(admission)
    }

    /// A vector of length 1 for each input. Dropping the future cancels the work.
    pub(crate) async fn embed(&self, request: &EmbeddingRequest) -> Result<Vec<Vec<f32>>> {
        let mut vectors = Vec::new();
        let mut running = VecDeque::new();
        while vectors.len() < request.inputs.len() {
            let next = request.inputs.get(vectors.len() + running.len()).filter(|_| running.len() < AT_ONCE);
            match next.map(|(_, input)| self.engine.submit(vec![last_state_of(input)])) {
                Some(Ok(replies)) => running.extend(replies),
                Some(Err(error)) if error.kind != Kind::Busy => return Err(error),
                _ => match running.pop_front() {
                    Some(reply) => vectors.push(normalized(&last_state(reply).await?[..request.dimensions])),
                    None => tokio::time::sleep(QUEUE_POLL).await,
                },
            }
        }
        Ok(vectors)
    }
}

fn last_state_of(prompt: &[u32]) -> Request {
    let sampling = SamplingParams::greedy();
    Request { prompt: prompt.into(), max_tokens: Some(0), sampling, readout: Readout::LastState, ..Request::default() }
}

async fn last_state(mut reply: Reply) -> Result<Vec<f32>> {
    if let Some(Event::Failed(failure)) = poll_fn(|context| reply.poll_recv(context)).await {
        bail!(failure);
    }
    Ok(std::mem::take(&mut reply.record.lock().last_state))
}

fn normalized(vector: &[f32]) -> Vec<f32> {
    let length = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
    vector.iter().map(|&value| (f64::from(value) / length) as f32).collect()
}
