//! Has the source model write calibration text, through the serving engine.

use std::collections::VecDeque;
use std::sync::Arc;

use qconv_error::{Context, Result, bail};
use qconv_quantize::{Draft, Event, Job, Prompt, Stage};
use qconv_serve::Service;
use qconv_serve::engine::{self, FinishReason, Reply, Request};
use qconv_serve::sampling::SamplingParams;

use crate::devices::Hardware;
use crate::load::load_named;
use crate::observer::{Observer, Silent};
use crate::options::ModelOptions;
use crate::plan::place;

/// How many replies are written at once: the most that the GPUs hold. No size changes a token.
const BATCH_SIZES: [usize; 4] = [64, 32, 16, 8];
/// Where the CPU computes, more would only take memory.
const CPU_BATCH: usize = 16;

fn options(job: &Job, hardware: &Hardware, parallel: usize) -> ModelOptions {
    ModelOptions {
        hardware: hardware.clone(),
        context: Some(Draft::context(job)),
        parallel: Some(parallel),
        queue_limit: Some(4 * parallel),
        // A full batch gains nothing from drafts, and no prompt comes twice.
        draft: engine::Draft::Fixed(0),
        prompt_cache: Some(0),
        image_tokens: Some(0),
        absent_flags: &[
            "--context",
            "--parallel",
            "--kv-cache",
            "--draft",
            "--split",
            "--prefill-chunk",
            "--gpu-memory",
        ],
        ..ModelOptions::default()
    }
}

/// The largest batch with which the source is wholly on the GPUs.
fn batch_on_gpus(job: &Job, hardware: &Hardware) -> Option<usize> {
    let architecture = job.source.architecture();
    BATCH_SIZES.into_iter().find(|&parallel| {
        let options = options(job, hardware, parallel);
        let needs = options.needs(architecture);
        let placed = place(&*job.source, architecture, &needs, &options, &Silent);
        placed.is_ok_and(|placed| placed.is_some_and(|(gpus, plan)| plan.devices.len() <= gpus.len()))
    })
}

pub(crate) fn fits_on_gpus(job: &Job, hardware: &Hardware) -> bool {
    batch_on_gpus(job, hardware).is_some()
}

/// Completes the draft, and then gives the devices back.
pub(crate) fn write(job: &Job, draft: &mut Draft, hardware: &Hardware, observer: &dyn Observer) -> Result<()> {
    let options = options(job, hardware, batch_on_gpus(job, hardware).unwrap_or(CPU_BATCH));
    let service = start(job, &options, observer).map_err(|error| {
        let hint = "free some memory, or give --calibration other text, such as `built-in`";
        qconv_error::Error::from(error).context("the source cannot be loaded to write calibration text").with_hint(hint)
    })?;
    let most_pending = options.queue_limit.unwrap_or(1);
    let stage = Stage::Generating;
    let total = draft.amount();
    (job.progress)(Event::Started { stage, done: total - draft.missing_tokens(), total });
    // Documents are taken in the order of their prompts, so the text does not depend on which ends first.
    let mut pending: VecDeque<(Prompt, Reply)> = VecDeque::new();
    while draft.missing_tokens() > 0 {
        let most_tokens = |(prompt, _): &(Prompt, Reply)| prompt.tokens.len() + prompt.max_tokens;
        // Replies often end early, so a quarter more are begun than could be needed.
        let wanted = draft.missing_tokens() + draft.missing_tokens() / 4;
        while pending.len() < most_pending && pending.iter().map(most_tokens).sum::<usize>() < wanted {
            let prompt = draft.prompt(draft.documents() + pending.len())?;
            let reply = service.engine().submit(vec![request(&prompt, draft)])?.remove(0);
            pending.push_back((prompt, reply));
        }
        let (prompt, reply) = pending.pop_front().context("no reply is pending")?;
        draft.push(&document(prompt, reply)?)?;
        (job.progress)(Event::Advanced { stage, done: total - draft.missing_tokens(), total });
    }
    Ok(())
}

fn start(job: &Job, options: &ModelOptions, observer: &dyn Observer) -> Result<Service> {
    let source = &*job.source;
    let mut config = options.engine_config(source.architecture())?;
    let (model, ..) = load_named(source, "the source", None, options, observer)?;
    config.prefill_chunk = model.room().map_or(config.prefill_chunk, |room| room.prefill_rows);
    Service::new("source", Arc::new(model), source, config)
}

/// The model's own distribution without its tail, whatever its `generation_config.json` prefers.
fn request(prompt: &Prompt, draft: &Draft) -> Request {
    Request {
        prompt: prompt.tokens.clone(),
        max_tokens: Some(prompt.max_tokens),
        sampling: SamplingParams { top_k: 40, top_p: 0.95, seed: Some(prompt.seed), ..SamplingParams::default() },
        stop_tokens: draft.stop_tokens().to_vec(),
        ..Request::default()
    }
}

fn document(Prompt { mut tokens, .. }: Prompt, mut reply: Reply) -> Result<Vec<u32>> {
    while let Some(event) = reply.blocking_recv() {
        match event {
            engine::Event::Token(token) => tokens.push(token.id),
            engine::Event::Finished { reason: FinishReason::Stop(token), .. } => tokens.push(token),
            engine::Event::Finished { .. } => {}
            engine::Event::Failed(error) => bail!(error.context("the source cannot write calibration text")),
        }
    }
    Ok(tokens)
}
