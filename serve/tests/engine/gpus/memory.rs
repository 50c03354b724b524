use std::sync::Arc;

use qconv_cuda::Cuda;
use qconv_format::TensorSource;
use qconv_kernels::{Cpu, DType, Inference, KvType};
use qconv_model::plan::{MemoryPlan, ServingNeeds, Split};
use qconv_serve::engine::{Draft, EngineConfig, FinishReason, Request};
use qconv_test_gpus::{compiler, emulated, events};

use super::hollow::Hollow;
use super::reserved;
use crate::placement::*;
use crate::support::*;

/// Plans, loads, and then serves a full batch and a request that fills the context, with the most drafts.
fn serve_at_capacity(gpus: Vec<Cuda>, source: &dyn TensorSource, needs: &ServingNeeds) -> (MemoryPlan, Vec<usize>) {
    let (mut devices, plan, config) = reserved(gpus, source, needs, Draft::Fixed(8));
    devices.push(Arc::new(Cpu::new(1)));
    let model = load_placed(&devices, &plan.placement, source);
    let engine = start(&model, config);
    let filling = Request { max_tokens: None, ..greedy(&vec![1; plan.context - 12], 0) };
    let requests = (1..plan.parallel).map(|index| greedy(&[index as u32; 3], 12)).chain([filling]);
    for outcome in engine.submit(requests.collect()).unwrap().into_iter().map(read) {
        assert_eq!((outcome.reason, outcome.tokens.len()), (Some(FinishReason::Length), 12), "{:?}", outcome.failure);
    }
    (plan, devices.iter().filter_map(|gpu| Some(gpu.memory()?.peak)).collect())
}

/// The driver sees one reservation, so the peak within it is compared too.
fn check_plan(gpus: Vec<Cuda>, source: &dyn TensorSource, needs: &ServingNeeds, most_unused: f64) {
    let (plan, peaks) = serve_at_capacity(gpus, source, needs);
    let events = events();
    for (index, (planned, needed)) in plan.devices.iter().map(|device| device.total()).zip(peaks).enumerate() {
        let allocations = events.iter().filter(|event| event["event"] == "alloc" && event["device"] == index);
        let taken = allocations.map(|event| event["used"].as_u64().unwrap() as usize).max().unwrap();
        println!("context {}, GPU {index}: planned {planned}, taken {taken}, needed {needed}", plan.context);
        assert!(taken == planned && needed as f64 >= (1.0 - most_unused) * planned as f64, "{plan:?}");
    }
}

#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn the_plan_is_true_at_real_sizes() {
    for (name, gpus, split) in [
        ("Qwen3.6-35B-A3B", "70:16384,86:12288", Split::Layer),
        ("Qwen3.6-27B", "86:24576", Split::Layer),
        ("Qwen3.6-35B-A3B", "70:16384,70:32768", Split::Tensor),
        ("Qwen3.5-4B", "86:4096,75:2048", Split::Tensor),
    ] {
        emulated(gpus).with("EMULATED_EXECUTE", "0").traced(|gpus| {
            let needs = ServingNeeds { split, context: Some(16_384), ..ServingNeeds::default() };
            check_plan(gpus, &Hollow(real(name), DType::Q4K), &needs, 0.05);
        });
    }
}

/// In a model this small, most of the plan is scratch space, so only the bound from above is tight.
#[test]
#[ignore = "needs NVRTC"]
fn a_small_model_fills_its_planned_context_within_the_plan() {
    for split in [Split::Layer, Split::Tensor] {
        emulated("86:24,70:16").traced(|gpus| {
            let needs = ServingNeeds {
                split,
                context: Some(80),
                parallel: Some(2),
                prefill_rows: Some(32),
                kv_type: KvType::Q8,
                ..ServingNeeds::default()
            };
            check_plan(gpus, &many_heads(true), &needs, 1.0);
        });
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn outgrowing_the_reservation_is_said_once() {
    let outcome = emulated("86:64").isolate(false, || {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        let gpu = Cuda::open(0, compiler()).unwrap();
        gpu.reserve(4 << 20).unwrap();
        let within = gpu.zeros(1, 1 << 18);
        eprintln!("so far, all fits");
        let beyond = [gpu.zeros(8, 1 << 18), gpu.zeros(8, 1 << 18)];
        gpu.download_all(&[&within, &beyond[0], &beyond[1]]).unwrap().len().to_string()
    });
    let logged = outcome.unwrap().stderr;
    let warnings = logged.split("so far, all fits").map(|part| part.matches("8 MiB more than was planned").count());
    assert_eq!(Vec::from_iter(warnings), [0, 1], "{logged}");
}

/// Layers of one kind launch alike, so four stand for all. The bf16 heads pass 2 GiB.
#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn every_launch_of_every_real_config_is_within_the_drivers_limits() {
    for (gpu, dtype) in [("60:65536", DType::Q4K), ("120:81920", DType::Bf16), ("86:65536", DType::Q6K)] {
        emulated(gpu).with("EMULATED_EXECUTE", "0").run(|mut gpus| {
            let gpu = Arc::new(gpus.remove(0));
            let folders =
                real_configs().read_dir().unwrap().map(|entry| entry.unwrap()).filter(|entry| entry.path().is_dir());
            let mut count = 0;
            for mut architecture in folders.map(|entry| real(entry.file_name().to_str().unwrap())) {
                architecture.layers.truncate(4);
                let model = load_on(gpu.clone(), &Hollow(architecture, dtype));
                let config = EngineConfig {
                    parallel: 3,
                    context: Some(1024),
                    prompt_cache_memory: Some(0),
                    ..config(Draft::Fixed(3))
                };
                let requests = vec![greedy(&[1; 300], 1), greedy(&[2; 3], 12), greedy(&[3; 3], 3)];
                assert!(
                    start(&model, config)
                        .submit(requests)
                        .unwrap()
                        .into_iter()
                        .map(read)
                        .all(|outcome| outcome.failure.is_none())
                );
                launch_at_the_end_of_the_context(&model);
                count += 1;
            }
            assert!(count >= 11);
        });
    }
}

fn launch_at_the_end_of_the_context(model: &qconv_model::Model) {
    let context = model.architecture().context_length;
    let tokens = [1; 4096];
    let pages: Vec<u32> = (0..context as u32 / 16).collect();
    let mut cache =
        model.new_cache(qconv_model::CacheSize { pages: pages.len(), slots: 1, kv_type: KvType::Bf16 }).unwrap();
    for rows in [4096, 9, 1] {
        let segment = qconv_model::Segment {
            tokens: &tokens[..rows],
            start: context - rows,
            pages: &pages,
            slot: 0,
            tentative: 0,
        };
        model.logits(&model.forward(&mut cache, &[segment], model.inputs(&[segment])).unwrap());
        model.download(&[]).unwrap();
    }
}
