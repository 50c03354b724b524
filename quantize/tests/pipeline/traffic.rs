//! What one layer of the 27B moves between the host and an emulated GPU with room to spare.

use std::collections::BTreeMap;

use qconv_convert::Outline;
use qconv_format::Section;
use qconv_kernels::Inference;
use qconv_quantize::{GpuBytes, Stage};
use qconv_test_gpus::{emulated, events};

use crate::gpus::configs;
use crate::idle::{Flat, Idle};
use crate::*;

/// Through the host, their activations would be several times the weights. `QCONV_TOKENS` sets another count.
const TOKENS: usize = 16_384;

#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn a_layers_weights_reach_a_gpu_once_in_each_stage_and_calibration_runs_on_tensor_cores() {
    emulated("80:81920").with("EMULATED_EXECUTE", "0").traced(|mut gpus| {
        let real = Outline::open(configs().join("Qwen3.6-27B")).unwrap().architecture().clone();
        let architecture =
            Architecture { layers: vec![LayerKind::DeltaNet], vocab_size: 512, mtp: None, vision: None, ..real };
        let layer_bytes: usize =
            architecture.section_tensors(Section::Layer(0)).iter().map(|spec| 2 * spec.elements()).sum();
        let mut trial = Trial::new(Arc::new(Flat(Synthetic::new(architecture, 1))), Target::Bits(4.5), Effort::Normal);
        trial.job.recipe.calibration_tokens =
            Some(std::env::var("QCONV_TOKENS").map_or(TOKENS, |count| count.parse().unwrap()));
        let gpu = gpus.remove(0);
        gpu.reserve(GpuBytes::to_quantize(&*trial.job.source, &trial.job.recipe).unwrap().lead).unwrap();
        trial.job.device = Arc::new(Idle { gpu: Arc::new(gpu), experts: 1 });

        // Where the layer's part of each stage lies in the trace. In all but the fingerprint, the embedding comes first.
        let spans = Arc::new(Mutex::new(BTreeMap::<String, Range<usize>>::new()));
        let noted = spans.clone();
        trial.job.progress = Arc::new(move |event| {
            let (Event::Started { stage, done, .. } | Event::Advanced { stage, done, .. }) = event else { return };
            let mut spans = noted.lock().unwrap();
            match done + usize::from(stage == Stage::Fingerprint) {
                _ if stage == Stage::Writing => {}
                1 => spans.entry(stage.to_string()).or_default().start = events().len(),
                2 => spans.entry(stage.to_string()).or_default().end = events().len(),
                _ => {}
            }
        });
        trial.run();

        let events = events();
        let mut all_bytes = 0;
        for (stage, span) in spans.lock().unwrap().iter() {
            let events = &events[span.clone()];
            let copies =
                events.iter().filter(|event| event["kind"] == "host_to_device" || event["kind"] == "device_to_host");
            let bytes: u64 = copies.map(|event| event["bytes"].as_u64().unwrap()).sum();
            let has_tf32 = events.iter().any(|event| event["kernel"] == "matmul_tf32");
            // The quantized types' kernel of this name has 128 threads, and does use tensor cores.
            let has_f32 = events.iter().any(|event| event["kernel"] == "matmul_64" && event["block"][0] == 256);
            println!("{stage}: {bytes} bytes");
            all_bytes += bytes as usize;
            let is = |other: Stage| other.to_string() == *stage;
            let runs_source = !is(Stage::AllocationCheck) && !is(Stage::Fingerprint);
            let is_exact = is(Stage::Evaluation);
            assert_eq!((has_tf32, has_f32), (runs_source && !is_exact, is_exact), "{stage}");
        }
        println!("{all_bytes} bytes in all, for {layer_bytes} of weights");
        // Five stages load the source. The rounded layer is under a third of that, and crosses four times.
        assert!((4 * layer_bytes..7 * layer_bytes).contains(&all_bytes));
    });
}

#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn a_long_job_is_timed_on_its_gpu_and_estimated_even_on_a_full_one() {
    for (gpu, has_room) in [("80:8192", true), ("80:4", false)] {
        emulated(gpu).with("EMULATED_EXECUTE", "0").traced(|mut gpus| {
            let real = Outline::open(configs().join("Qwen3.6-27B")).unwrap().architecture().clone();
            let mut trial = Trial::new(Arc::new(Flat(Synthetic::new(real, 1))), Target::Bits(4.5), Effort::Normal);
            trial.job.device = Arc::new(gpus.remove(0));
            let jobs = [trial.job.clone()];
            let estimate = Quantization::new(&jobs, &[]).unwrap().estimate().unwrap().remove(0);
            assert!(estimate.gpu_seconds.is_some_and(f64::is_normal));
            assert_eq!(events().iter().any(|event| event["kernel"] == "matmul_tf32"), has_room);
        });
    }
}
