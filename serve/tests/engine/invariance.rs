//! Drafting, batching, chunking, caching and preemption never change a reply.

use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use qconv_convert::Checkpoint;
use qconv_convert::synthetic::{Synthetic, tiny, tiny_moe};
use qconv_format::Family;
use qconv_kernels::{KvType, Reference};
use qconv_model::Model;
use qconv_serve::engine::{Draft, Engine, EngineConfig, Request};

use crate::support::*;

/// Submits each request when the one before has given a few tokens.
fn run_staggered(engine: &Engine, requests: &[Request], rng: &mut Rng) -> Vec<Outcome> {
    let begin = |request: &Request| {
        let mut outcome = Outcome::default();
        let mut reply = engine.submit_one(request.clone()).unwrap();
        (0..rng.usize(..3)).for_each(|_| _ = outcome.advance(&mut reply));
        (outcome, reply)
    };
    let begun: Vec<_> = requests.iter().map(begin).collect();
    begun.into_iter().map(|(outcome, reply)| outcome.finish(reply)).collect()
}

fn check(model: &Arc<Model>, prompts: &[Vec<u32>], kv_type: KvType, seed: u64, logprobs: Option<usize>) {
    let mut rng = Rng::with_seed(seed);
    let request = |prompt: &Vec<u32>| Request {
        sampling: random_sampling(&mut rng),
        save_points: vec![rng.usize(..prompt.len())],
        stop_tokens: if rng.bool() { vec![13] } else { Vec::new() },
        logprobs,
        ..greedy(prompt, rng.usize(20..50))
    };
    let requests: Vec<Request> = prompts.iter().map(request).collect();
    let plain =
        start(model, EngineConfig { parallel: 1, prompt_cache_memory: Some(0), kv_type, ..config(Draft::Fixed(0)) });
    let solo: Vec<Outcome> = requests.iter().map(|request| run(&plain, request)).collect();
    assert!(solo.iter().all(|outcome| outcome.reason.is_some()));

    let mut accepted = 0;
    let mut rejected = 0;
    let mut cached = 0;
    let mut preemptions = 0;
    for (round, draft) in (0..=4).map(Draft::Fixed).chain([Draft::Auto]).enumerate() {
        let mut config = EngineConfig { kv_type, prefill_chunk: [1, 256, 3, 7, 16, 5][round], ..config(draft) };
        if round == 3 {
            config.context = Some(80);
            config.kv_memory = Some(5 * model.page_bytes(kv_type));
        }
        let engine = start(model, config);
        let cold = match round {
            3 => engine.submit(requests.clone()).unwrap().into_iter().map(read).collect(),
            _ => run_staggered(&engine, &requests, &mut rng),
        };
        let warm = run_staggered(&engine, &requests[round..], &mut rng);
        let alone = [run(&engine, &requests[round])];
        let pairs =
            cold.iter().zip(&solo).chain(warm.iter().zip(&solo[round..])).chain(alone.iter().zip(&solo[round..]));
        for (index, (outcome, solo)) in pairs.enumerate() {
            assert_eq!(outcome.content(), solo.content(), "reply {index} with --draft {draft}");
            accepted += outcome.usage.accepted;
            rejected += outcome.usage.rejected;
            cached += outcome.usage.cached;
        }
        preemptions += settle(&engine).preemptions;
    }
    let counts = [accepted, rejected, cached, preemptions as usize];
    assert!(counts.iter().all(|&count| count > 0), "some path was never taken: {counts:?}");
}

fn check_trained(folder: &Path, kv_type: KvType, seed: u64) {
    let cases: Vec<Case> = expected(folder, "free_text.json");
    let prompts: Vec<_> = cases.into_iter().map(|case| case.prompt_ids).collect();
    check(&load(&Quantized::gguf(Checkpoint::open(folder).unwrap())), &prompts, kv_type, seed, Some(2));
}

/// They share an opening, for the prompt cache.
fn random_prompts() -> Vec<Vec<u32>> {
    let mut rng = Rng::with_seed(9);
    let opening = random_ids(&mut rng, 20);
    (0..8).map(|index| [&opening[..3 * (index % 7)], &random_ids(&mut rng, 6)].concat()).collect()
}

/// A random model, with so few tokens that even its drafts are sometimes right.
fn check_random(source: Synthetic, kv_type: KvType) {
    check(&load(&Quantized::gguf(source)), &random_prompts(), kv_type, 3, Some(2));
}

/// So that a device that can choose tokens does, beside the requests with rare samplers.
pub fn check_without_logprobs(model: &Arc<Model>) {
    check(model, &random_prompts(), KvType::Bf16, 5, None);
}

#[test]
fn on_a_device_that_samples_and_drafts_by_itself() {
    for family in [Family::Qwen35, Family::Llama] {
        check_without_logprobs(&load_on(Arc::new(Reference), &miniature(family, 32)));
    }
}

#[test]
fn on_the_quantized_fixture() {
    check_trained(&fixture(), KvType::Bf16, 1);
}

#[test]
fn on_a_quantized_mixture_of_experts_with_8_bit_keys() {
    check_random(Synthetic::new(qconv_format::Architecture { vocab_size: 32, ..tiny_moe() }, 1), KvType::Q8);
}

#[test]
fn on_a_quantized_llama_that_drafts_by_lookup() {
    let architecture = qconv_format::Architecture { vocab_size: 32, ..tiny(Family::Llama) };
    check_random(Synthetic::new(architecture, 1), KvType::Bf16);
}

#[test]
#[ignore = "needs QCONV_SHARED"]
fn on_both_quantized_tiny_models() {
    check_trained(&shared("tiny-dense"), KvType::Q8, 2);
    check_trained(&shared("tiny-moe"), KvType::Bf16, 3);
}
