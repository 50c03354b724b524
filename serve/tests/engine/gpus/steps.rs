use std::sync::Arc;

use qconv_cuda::Cuda;
use qconv_format::{LayerKind, TensorSource};
use qconv_kernels::{DType, Inference, KvType, PAGE_TOKENS};
use qconv_model::{CacheSize, Model, Placement, Segment};
use qconv_serve::bench::Cost;
use qconv_serve::engine::{Draft, EngineConfig, Request};
use qconv_serve::sampling::SamplingParams;
use qconv_test_gpus::{compiler, emulated, events};
use serde_json::Value;

use super::connected;
use super::hollow::Hollow;
use crate::drafting::check_filled_head;
use crate::invariance::check_without_logprobs;
use crate::placement::*;
use crate::support::*;

#[test]
#[ignore = "needs NVRTC"]
fn sampled_replies_are_the_same_with_drafts_and_in_batches() {
    emulated("86:256").or_real(|mut gpus| {
        gpus[0].reserve(192 << 20).unwrap();
        check_without_logprobs(&load_on(
            Arc::new(gpus.remove(0)),
            &Quantized::gguf(miniature(qconv_format::Family::Qwen35, 32)),
        ));
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn filling_the_heads_cache_stores_the_keys_and_values_of_drafting() {
    emulated("86:64").or_real(|mut gpus| check_filled_head(&load_on(Arc::new(gpus.remove(0)), &many_heads(false))));
}

/// The events of a request. A size of step is launched piece by piece when it first comes, so
/// the request is run once before it is counted.
fn steady_events(model: &Arc<Model>, gpus: usize, drafts: usize, tokens: usize) -> Vec<Value> {
    let config =
        EngineConfig { parallel: 1, context: Some(64), prompt_cache_memory: Some(0), ..config(Draft::Fixed(drafts)) };
    let sampling =
        SamplingParams { top_k: 20, top_p: 0.95, presence_penalty: 1.5, seed: Some(1), ..SamplingParams::default() };
    let engine = start(model, config);
    let request = Request { sampling, ..greedy(&[1, 2, 3], tokens) };
    let first = run(&engine, &request);
    let before = events().len();
    let steps_before = settle(&engine).steps;
    assert_eq!((run(&engine, &request).content(), first.tokens.len()), (first.content(), tokens));
    let steps = (settle(&engine).steps - steps_before) as usize;
    let events = events().split_off(before);

    // A step is one launch and all of its work, and only then a wait for each GPU.
    let mut outline = Vec::new();
    let mut step = vec!["graph_launch", "work"];
    step.extend(vec!["synchronize"; gpus]);
    for event in &events {
        let kind = if event["in_graph"] == true { "work" } else { event["event"].as_str().unwrap() };
        outline.extend((kind != "work" || outline.last() != Some(&kind)).then_some(kind));
    }
    assert_eq!(outline, step.repeat(steps));
    events
}

fn count(events: &[Value], kind: &str) -> usize {
    events.iter().filter(|event| event["event"] == kind).count()
}

fn copied(events: &[Value], kind: &str) -> usize {
    events.iter().filter(|event| event["kind"] == kind).map(|event| event["bytes"].as_u64().unwrap() as usize).sum()
}

#[test]
#[ignore = "needs NVRTC"]
fn a_decode_step_is_one_graph_launch_and_one_wait() {
    emulated("86:64").traced(|mut gpus| {
        gpus[0].reserve(48 << 20).unwrap();
        let model = load_on(Arc::new(gpus.remove(0)), &many_heads(true));
        [0, 3].into_iter().for_each(|drafts| drop(steady_events(&model, 1, drafts, 4)));
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn an_embedding_on_the_host_changes_no_bit_and_no_step() {
    emulated("86:64").traced(|gpus| {
        let devices = connected(gpus);
        devices[0].reserve(48 << 20).unwrap();
        let source = Cached::new(many_heads(false));
        let whole = Placement::by_layer(source.architecture(), |_| 0);
        let [on_host, on_gpu] = [true, false].map(|embedding_on_host| {
            let model = load_placed(&devices[..1], &Placement { embedding_on_host, ..whole.clone() }, &source);
            let events = steady_events(&model, 1, 2, 3);
            let counts = (count(&events, "launch"), copied(&events, "host_to_device"));
            (devices[0].memory().unwrap().peak, logits(&model), counts)
        });
        assert!(on_host.0 < on_gpu.0 && (on_host.1, on_host.2) == (on_gpu.1, on_gpu.2));
    });
}

fn split_in_two(gpus: Vec<Cuda>, has_experts: bool) -> Arc<Model> {
    let devices = connected(gpus);
    let source = many_heads(has_experts);
    devices.iter().for_each(|device| device.reserve(48 << 20).unwrap());
    load_placed(&devices, &by_tensor(source.architecture(), &[(4, 2), (8, 3)]), &source)
}

#[test]
#[ignore = "needs NVRTC"]
fn a_tensor_parallel_step_is_one_graph_with_no_wait_before_its_end() {
    for (peers, has_experts) in [("0", true), ("1", false)] {
        emulated("120:64,86:64").with("EMULATED_PEERS", peers).traced(|gpus| {
            let model = split_in_two(gpus, has_experts);
            for drafts in [0, 3] {
                let events = steady_events(&model, 2, drafts, 4);
                // The embeddings, and then two sums for each of two layers.
                let sums = 5 * count(&events, "graph_launch");
                let on_second = Vec::from_iter(events.into_iter().filter(|event| event["device"] == 1));
                assert_eq!(on_second.iter().filter(|event| event["kernel"] == "add_parts").count(), sums);
                assert_eq!(copied(&on_second, "device_to_host") > 0, peers == "0");
            }
        });
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn gpus_that_cannot_make_their_graph_launch_one_by_one() {
    let logits_with = |fault| {
        emulated("86:64,70:64").with("EMULATED_PEERS", "1").with("EMULATED_FAULT", fault).isolate(true, || {
            tracing_subscriber::fmt().with_writer(std::io::stderr).init();
            let model = split_in_two([0, 1].map(|index| Cuda::open(index, compiler()).unwrap()).into(), false);
            format!("{:?}", [(); 3].map(|()| logits(&model)))
        })
    };
    let [Some(healthy), Some(refused)] = ["", "capture"].map(logits_with) else { return };
    assert_eq!(healthy.result, refused.result);
    assert!(count(&healthy.events(), "graph_launch") > 0 && count(&refused.events(), "graph_launch") == 0);
    assert_eq!(refused.stderr.matches("cannot make a CUDA graph").count(), 1, "{}", refused.stderr);
}

/// It prints the counts of `docs/gpus.md`.
#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn a_real_models_step_is_one_graph_and_brings_back_only_states_and_tokens() {
    for name in ["Qwen3.6-27B", "Qwen3.6-35B-A3B"] {
        emulated("86:24576").with("EMULATED_EXECUTE", "0").traced(|mut gpus| {
            gpus[0].reserve(23 << 30).unwrap();
            let source = Hollow(real(name), DType::Q4K);
            let model = load_on(Arc::new(gpus.remove(0)), &source);
            for drafts in [0, 3] {
                let events = steady_events(&model, 1, drafts, 1 + 3 * (1 + drafts));
                let step = events.split(|event| event["event"] == "synchronize").nth(2).unwrap();
                let up = copied(step, "host_to_device");
                let down = copied(step, "device_to_host");
                println!("{name}, {drafts} drafts: {} kernels, {up} bytes up, {down} down", count(step, "launch"));
                assert_eq!(down, 4 * ((1 + drafts) * (source.0.hidden_size + 1) + drafts));
            }
            let cost = Cost::of(&source, KvType::Bf16);
            println!("{name}: {cost:?}");
            assert_eq!(cost.state_bytes, 2 * model.slot_bytes());
            // A page also holds the MTP head's one layer.
            let layers = source.0.layers.iter().filter(|&&kind| kind == LayerKind::Attention).count();
            assert_eq!(cost.kv_bytes * PAGE_TOKENS * (layers + 1), model.page_bytes(KvType::Bf16) * layers);
        });
    }
}

/// Commit 38ed557 took 91.
#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn four_layers_of_a_mixture_and_the_head_take_few_launches() {
    emulated("86:5120").with("EMULATED_EXECUTE", "0").traced(|mut gpus| {
        gpus[0].reserve(4 << 30).unwrap();
        let mut architecture = real("Qwen3.6-35B-A3B");
        architecture.layers.truncate(4);
        let model = load_on(Arc::new(gpus.remove(0)), &Hollow(architecture, DType::Q4K));
        let events = steady_events(&model, 1, 0, 4);
        let launches = count(events.split(|event| event["event"] == "synchronize").nth(2).unwrap(), "launch");
        println!("{launches} launches");
        assert!((1..=91 * 65 / 100).contains(&launches), "{launches}");
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn the_pieces_of_a_prompt_go_from_gpu_to_gpu_without_the_host_waiting() {
    emulated("86:64,86:48").with("EMULATED_EXECUTE", "0").traced(|gpus| {
        gpus.iter().for_each(|gpu| gpu.reserve(32 << 20).unwrap());
        let devices: Devices = gpus.into_iter().map(|gpu| Arc::new(gpu) as _).collect();
        let source = many_heads(false);
        let placement = Placement { piece_rows: Some(4), ..Placement::by_layer(source.architecture(), |layer| layer) };
        let model = load_placed(&devices, &placement, &source);
        let mut cache = model.new_cache(CacheSize { pages: 1, slots: 1, kv_type: KvType::Bf16 }).unwrap();
        let before = events().len();
        model
            .forward(
                &mut cache,
                &[Segment { tokens: &[1; 16], start: 0, pages: &[0], slot: 0, tentative: 0 }],
                model.inputs(&[Segment { tokens: &[1; 16], start: 0, pages: &[0], slot: 0, tentative: 0 }]),
            )
            .unwrap();
        let events = events().split_off(before);
        let mixers = events.iter().filter(|event| event["kernel"] == "decode" || event["kernel"] == "attend");
        let gpus: Vec<_> = mixers.map(|event| event["device"].as_u64().unwrap()).collect();
        assert_eq!((gpus.len(), count(&events, "synchronize")), (8, 0));
        assert!(gpus[..3].contains(&1), "the second GPU starts late: {gpus:?}");
    });
}
