use std::sync::Arc;

use qconv_convert::synthetic::Synthetic;
use qconv_error::Kind;
use qconv_format::{Architecture, Family, FeedForward, LayerKind, TensorSource};
use qconv_kernels::{DType, Inference, KvType, Precision, WeightShape};
use qconv_model::{CacheSize, Placement, Segment, fingerprint};
use qconv_serve::engine::{Draft, EngineConfig};
use qconv_test_gpus::emulated;

use super::connected;
use crate::placement::*;
use crate::support::*;

/// Only the kernels for a few tokens are wrong, so the prompt alone would pass.
#[test]
#[ignore = "needs NVRTC"]
fn a_gpu_that_computes_wrongly_is_named_with_its_first_layer() {
    emulated("86:64,86:48,75:48").with("EMULATED_FAULT", "miscompute:1:matvec").run(|gpus| {
        let devices = connected(gpus);
        let source = many_heads(false);
        let recorded = fingerprint::record(devices[3].clone(), &source, drop).unwrap();
        let check = |placement| {
            fingerprint::check(&load_placed(&devices, &placement, &source), KvType::Bf16, &recorded, Some(&source))
        };
        check(Placement::by_layer(source.architecture(), |layer| 2 * layer)).unwrap();
        let by_layer = Placement::by_layer(source.architecture(), |layer| layer);
        for (placement, layer) in [(by_layer, 1), (placements(source.architecture()).remove(1).1, 0)] {
            let message = check(placement).unwrap_err().to_string();
            assert!(message.starts_with(&format!("on {}, layer {layer} ", devices[1].name())), "{message}");
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn a_4_bit_cache_is_checked_on_each_gpu_and_gives_steady_replies() {
    emulated("86:64,86:48").with("EMULATED_FAULT", "miscompute:1:finish").run(|gpus| {
        let devices = connected(gpus);
        let source = Cached::new(many_heads(false));
        let recorded = fingerprint::record(devices[2].clone(), &source, drop).unwrap();
        let [sound, faulty] =
            [0, 1].map(|gpu| load_placed(&devices, &Placement::by_layer(source.architecture(), |_| gpu), &source));
        fingerprint::check(&sound, KvType::Q4, &recorded, Some(&source)).unwrap();
        check_replies_with(&sound, KvType::Q4, "q4");
        check_host_copies(&sound, KvType::Q4);
        assert!(sound.numerics().starts_with("cuda sm_86 (release 1"), "{}", sound.numerics());
        let message = fingerprint::check(&faulty, KvType::Q4, &recorded, None).unwrap_err().to_string();
        assert!(message.starts_with(&format!("on {}, attention with a 4-bit", devices[1].name())), "{message}");
    });
}

/// So narrow that it blows rounding up: from layer 26 on, a healthy device is over 30% off the record.
fn deep_mixture() -> Cached {
    let architecture = Architecture {
        layers: [LayerKind::DeltaNet, LayerKind::DeltaNet, LayerKind::DeltaNet, LayerKind::Attention].repeat(10),
        feed_forward: FeedForward::Experts { count: 256, active: 8, width: 32, shared_width: 32 },
        hidden_size: 32,
        ..miniature(Family::Qwen35, 64).architecture().clone()
    };
    Cached::new(Quantized::gguf(Synthetic::new(architecture, 5)))
}

#[test]
#[ignore = "needs NVRTC"]
fn the_check_passes_a_deep_healthy_mixture_recorded_on_the_other_kind_of_device() {
    emulated("86:256,70:128").or_real(|gpus| {
        let devices = connected(gpus);
        let source = deep_mixture();
        let on_gpus = load_placed(&devices, &Placement::by_layer(source.architecture(), |layer| layer / 25), &source);
        for (recorder, model) in [(&devices[2], on_gpus), (&devices[0], load(&source))] {
            let recorded = fingerprint::record(recorder.clone(), &source, drop).unwrap();
            for kv_type in [KvType::Bf16, KvType::Q8] {
                fingerprint::check(&model, kv_type, &recorded, Some(&source)).unwrap();
            }
        }
    });
}

/// A deep layer is a small part of the stream, and by layer 35 rounding has hidden the record.
#[test]
#[ignore = "needs NVRTC"]
fn one_wrong_layer_is_found_however_deep_it_lies() {
    emulated("86:64").with("EMULATED_FAULT", "miscompute:0:combine").run(|gpus| {
        let devices: Devices = connected(gpus).into_iter().rev().collect();
        let source = deep_mixture();
        let recorded = fingerprint::record(devices[0].clone(), &source, drop).unwrap();
        for wrong in [1, 20, 35] {
            let placement = Placement::by_layer(source.architecture(), |layer| usize::from(layer == wrong));
            let model = load_placed(&devices, &placement, &source);
            let message = fingerprint::check(&model, KvType::Bf16, &recorded, Some(&source)).unwrap_err().to_string();
            assert!(message.starts_with(&format!("on {}, layer {wrong} ", devices[1].name())), "{message}");
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn a_full_gpu_says_what_was_needed_and_what_was_free_and_then_works_on() {
    emulated("86:16").run(|gpus| {
        let gpu = &gpus[0];
        let kept = gpus[0].zeros(4, 1 << 18);
        let too_large = gpu.zeros(20, 1 << 18);
        // A handle that never got its memory fails whenever it is used.
        for _ in 0..2 {
            let error = gpu.download(&gpu.swiglu(&too_large, &too_large)).unwrap_err();
            assert_eq!(error.kind, Kind::OutOfMemory);
            assert!(
                error.to_string().contains("20 MiB more are needed for activations, and 12 MiB are free"),
                "{error}"
            );
            assert!(gpu.download(&kept).unwrap().iter().all(|&value| value == 0.0));
        }
    });
}

/// The failure surfaces where the stream leaves the GPU, with no result asked for.
#[test]
#[ignore = "needs NVRTC"]
fn a_pass_that_a_full_gpu_ignored_leaves_nothing_to_the_next() {
    emulated("86:16,86:16").run(|gpus| {
        let devices = connected(gpus);
        let source = many_heads(false);
        let model = load_placed(&devices, &Placement::by_layer(source.architecture(), |layer| layer), &source);
        let mut cache = model.new_cache(CacheSize { pages: 1, slots: 1, kv_type: KvType::Bf16 }).unwrap();
        let segments = [Segment { tokens: &[1, 2], start: 0, pages: &[0], slot: 0, tentative: 0 }];
        let mut pass = || model.download(&[&model.forward(&mut cache, &segments, model.inputs(&segments))?]);
        let expected = pass().unwrap();
        devices[0].zeros(20, 1 << 18);
        assert_eq!(pass().unwrap_err().kind, Kind::OutOfMemory);
        assert_eq!(pass().unwrap(), expected);
    });
}

/// The first module is the one that opening a GPU loads.
#[test]
#[ignore = "needs NVRTC"]
fn a_gpu_without_room_for_a_module_is_full_and_not_lost() {
    emulated("86:16").with("EMULATED_FAULT", "module-memory:2").run(|gpus| {
        let gpu = &gpus[0];
        let bytes: Vec<u8> = [2.0f32; 32 * 32].iter().flat_map(|value| value.to_le_bytes()).collect();
        let product = || {
            let weights = gpu.load(WeightShape::dense(32, 32), DType::F32, Precision::Reduced, &bytes)?;
            gpu.download(&gpu.linear(&gpu.upload(1, 32, vec![1.0; 32]), &[&weights])[0])
        };
        let error = product().unwrap_err();
        assert!(error.kind == Kind::OutOfMemory && error.message.contains("for kernels"), "{error}");
        assert_eq!(product().unwrap(), [64.0; 32]);
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn after_a_sticky_error_the_engine_fails_every_request_and_stops() {
    emulated("86:64").with("EMULATED_FAULT", "sticky:400").run(|mut gpus| {
        let model = load_on(Arc::new(gpus.remove(0)), &miniature(Family::Qwen35, 32));
        let engine =
            start(&model, EngineConfig { parallel: 1, prompt_cache_memory: Some(0), ..config(Draft::Fixed(1)) });
        for outcome in engine.submit(vec![greedy(&[1, 2], 100); 2]).unwrap().into_iter().map(read) {
            let failure = outcome.failure.unwrap();
            let cause = failure.message.strip_prefix("the engine failed on this request: ").unwrap();
            assert!(failure.kind == Kind::Failed && cause.contains("ILLEGAL_ADDRESS"), "{failure:?}");
        }
        assert!(!engine.is_healthy() && engine.failure().is_some() && engine.submit_one(greedy(&[1], 1)).is_err());
    });
}
