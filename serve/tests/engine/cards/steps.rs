use std::sync::Arc;

use qconv_kernels::Device;
use qconv_serve::engine::{Draft, EngineConfig, Request};
use qconv_serve::sampling::SamplingParams;
use qconv_test_cards::{emulated, events};

use crate::invariance::check_without_logprobs;
use crate::placement::many_heads;
use crate::support::*;

#[test]
#[ignore = "needs NVRTC"]
fn sampled_replies_are_the_same_with_drafts_and_in_batches() {
    emulated("86:64").or_real(|mut cards| {
        cards[0].reserve(48 << 20).unwrap();
        check_without_logprobs(&load_on(
            Arc::new(cards.remove(0)),
            &Quantized(miniature(qconv_format::Family::Qwen35, 32)),
        ));
    });
}

/// A size of step is launched piece by piece when it first comes, so the request is run once before it is counted.
#[test]
#[ignore = "needs NVRTC"]
fn a_decode_step_is_one_graph_launch_and_one_wait_and_brings_back_no_logits() {
    for (has_experts, drafts) in [(false, 0), (true, 0), (false, 3), (true, 3)] {
        emulated("86:64").traced(|mut cards| {
            cards[0].reserve(48 << 20).unwrap();
            let model = load_on(Arc::new(cards.remove(0)), &many_heads(has_experts));
            let config =
                EngineConfig { parallel: 1, context: Some(64), prompt_cache_memory: 0, ..config(Draft::Fixed(drafts)) };
            let sampling = SamplingParams {
                top_k: 20,
                top_p: 0.95,
                presence_penalty: 1.5,
                seed: Some(1),
                ..SamplingParams::default()
            };
            let (engine, request) = (start(&model, config), Request { sampling, ..greedy(&[1, 2, 3], 8) });
            run(&engine, &request);
            let (before, steps_before) = (events().len(), settle(&engine).steps);
            assert_eq!(run(&engine, &request).tokens.len(), 8);
            let (steps, events) = ((settle(&engine).steps - steps_before) as usize, events().split_off(before));

            let count = |kind: &str| events.iter().filter(|event| event["event"] == kind).count();
            assert_eq!([count("graph_launch"), count("synchronize"), count("alloc")], [steps, steps, 0]);
            assert!(events.iter().all(|event| event["in_graph"] != false));
            let downloads = events.iter().filter(|event| event["kind"] == "device_to_host");
            let is_states_or_tokens = |bytes: u64| bytes.is_multiple_of(4 * 256) || bytes <= 4 * (1 + drafts as u64);
            assert!(downloads.map(|event| event["bytes"].as_u64().unwrap()).all(is_states_or_tokens));
        });
    }
}
