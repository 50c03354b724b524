//! Jobs on several devices, and on emulated CUDA GPUs.

use std::collections::BTreeSet;
use std::fs;

use qconv_convert::Outline;
use qconv_format::{Artifact, Attention, DeltaNet, FeedForward};
use qconv_kernels::{Device, Regularization, Search};
use qconv_quantize::GpuBytes;
use qconv_test_gpus::emulated;

use crate::idle::{Flat, Idle};
use crate::resume::interrupt;
use crate::*;

type Devices = Vec<Arc<dyn Device>>;

fn devices(gpus: Vec<impl Device + 'static>) -> Devices {
    gpus.into_iter().map(|gpu| Arc::new(gpu) as _).collect()
}

impl Trial {
    pub fn checksums(&self) -> String {
        fs::read_to_string(self.job.destination.join("SHA256SUMS")).unwrap()
    }

    fn run_on(&mut self, devices: &[Arc<dyn Device>]) -> String {
        (self.job.device, self.job.destination) =
            (devices[0].clone(), self.folder.path().join(devices.len().to_string()));
        Quantization::new(slice::from_ref(&self.job), &devices[1..]).unwrap().run().unwrap();
        self.checksums()
    }
}

#[test]
fn helpers_change_no_byte() {
    let processors = devices(vec![Cpu::new(1), Cpu::new(1), Cpu::new(1)]);
    for (target, effort) in [(Target::Bits(4.0), Effort::Fast), (Target::Type(DType::Q4_0), Effort::Normal)] {
        let mut trial = Trial::new(everything(), target, effort);
        assert_eq!(trial.run_on(&processors), trial.run_on(&processors[..1]));
    }
}

/// Reserves what the estimate says, runs the job, and gives each GPU's peak as a share of that.
fn run_within_estimate(trial: &mut Trial, gpus: &[Arc<dyn Device>], devices: &[Arc<dyn Device>]) -> Vec<f64> {
    let GpuBytes { lead, helper } = GpuBytes::to_quantize(&*trial.job.source, &trial.job.recipe).unwrap();
    let gpus = gpus.iter().zip([lead, helper]);
    gpus.clone().for_each(|(gpu, bytes)| gpu.reserve(bytes).unwrap());
    trial.run_on(devices);
    let shares: Vec<f64> = gpus.map(|(gpu, bytes)| gpu.memory().unwrap().peak as f64 / bytes as f64).collect();
    println!("the peaks are {shares:.2?} of {:?} MiB", [lead >> 20, helper >> 20]);
    assert!(shares.iter().all(|&share| share <= 1.0), "{shares:?}");
    shares
}

/// Rows of 128 and of 256, so that both families of block types are chosen.
fn narrow(architecture: Architecture) -> Source {
    random(Architecture {
        hidden_size: 128,
        attention: Attention { heads: 2, kv_heads: 1, ..architecture.attention },
        delta_net: Some(DeltaNet { key_heads: 1, value_heads: 2, head_size: 128, conv_kernel: 4 }),
        ..architecture
    })
}

/// Both artifacts are scored on the processor, and on more text than a job's own evaluation takes here.
fn reaches_the_processors_kld(source: &Source, target: Target, gpus: &[Arc<dyn Device>]) -> Trial {
    let [on_cpu, mut on_gpu] = [(); 2].map(|()| Trial::new(source.clone(), target, Effort::Normal));
    on_cpu.run();
    run_within_estimate(&mut on_gpu, gpus, gpus);
    let kld = |trial: &Trial, chunks| on_cpu.measure(&Artifact::open(&trial.job.destination).unwrap(), chunks).kld;
    let found = kld(&on_gpu, None);
    let expected = kld(&on_cpu, None);
    let recorded = Manifest::read(&on_gpu.job.destination).unwrap().quality.unwrap().kld;
    println!("KLD {found:.5} on the GPU and {expected:.5} on the processor");
    assert!((found / expected - 1.0).abs() < 0.1);
    assert!((recorded / kld(&on_gpu, Some(1)) - 1.0).abs() < 0.02, "the GPU's own evaluation gives {recorded}");
    on_gpu
}

#[test]
#[ignore = "needs NVRTC"]
fn a_dense_model_reaches_the_processors_kld_on_a_gpu() {
    emulated("86:128").or_real(|gpus| {
        let layers = vec![LayerKind::DeltaNet];
        let feed_forward = FeedForward::Dense { width: 256 };
        let source = narrow(Architecture { layers, feed_forward, tied_embeddings: true, ..tiny_moe() });
        reaches_the_processors_kld(&source, Target::Bits(5.0), &devices(gpus));
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn a_mixture_reaches_the_processors_kld_on_two_gpus_with_the_bytes_of_one() {
    emulated("70:128,70:128").or_real(|gpus| {
        let feed_forward = FeedForward::Experts { count: 4, active: 2, width: 64, shared_width: 64 };
        let source = narrow(Architecture { layers: vec![LayerKind::Attention], feed_forward, mtp: None, ..tiny_moe() });
        let gpus = devices(gpus);
        let mut trial = reaches_the_processors_kld(&source, Target::Type(DType::Q4_0), &gpus);
        assert!(gpus[1].memory().unwrap().peak > 2 * 4 * 128 * 128, "the second GPU holds statistics of its own");
        assert_eq!(trial.checksums(), trial.run_on(&gpus[..1]));
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn the_trellis_search_reaches_the_processors_kld_on_a_gpu() {
    emulated("86:128").or_real(|gpus| {
        let source = random(Architecture {
            hidden_size: 64,
            vocab_size: 272,
            layers: vec![LayerKind::DeltaNet],
            delta_net: Some(DeltaNet { key_heads: 1, value_heads: 1, head_size: 128, conv_kernel: 4 }),
            feed_forward: FeedForward::Dense { width: 320 },
            tied_embeddings: true,
            mtp: None,
            ..tiny_moe()
        });
        reaches_the_processors_kld(&source, Target::Type(DType::Trellis4), &devices(gpus));
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn a_mixture_in_both_kinds_of_types_has_the_same_bytes_on_two_gpus_and_on_the_host_after_kills() {
    emulated("70:128,70:128").or_real(|gpus| {
        let source = random(Architecture {
            hidden_size: 64,
            vocab_size: 272,
            layers: vec![LayerKind::Attention],
            attention: Attention { heads: 1, kv_heads: 1, head_size: 64, ..tiny_moe().attention },
            feed_forward: FeedForward::Experts { count: 2, active: 1, width: 64, shared_width: 64 },
            tied_embeddings: true,
            mtp: None,
            ..tiny_moe()
        });
        let gpus = devices(gpus);
        let [mut whole, mut stopped] = [(); 2].map(|()| {
            let mut trial = trellis::trial(source.clone(), Target::Bits(4.0));
            trial.job.recipe.set = vec!["ffn_up_exps|token_embd=q4_0".parse().unwrap()];
            trial
        });
        // Until a GPU has a reservation, the activations stay on the host.
        stopped.job.device = gpus[0].clone();
        for _ in 0..2 {
            assert!(interrupt(&stopped, 4, |event| matches!(event, Event::Advanced { .. })));
        }
        assert!(type_of(&stopped.run(), "blk.0.ffn_gate_exps.weight").is_trellis());
        run_within_estimate(&mut whole, &gpus, &gpus);
        assert_eq!(stopped.checksums(), whole.checksums());
    });
}

/// One layer stands for all, and a small vocabulary still fills the head's slabs. The dense model's peak comes from its
/// Hessians, and the mixture's from measuring sensitivity.
#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn the_estimate_of_gpu_memory_holds_at_real_widths() {
    for (name, layer, target) in [
        ("Qwen3.6-27B", LayerKind::Attention, Target::Type(DType::Q4K)),
        ("Qwen3.6-35B-A3B", LayerKind::DeltaNet, Target::Bits(6.0)),
    ] {
        emulated("86:8192,86:8192").with("EMULATED_EXECUTE", "0").run(|gpus| {
            let real = Outline::open(configs().join(name)).unwrap().architecture().clone();
            let mut architecture =
                Architecture { layers: vec![layer], vocab_size: 8192, mtp: None, vision: None, ..real };
            // All 256 take a minute and a half on the host.
            let experts = 32;
            if let FeedForward::Experts { count, .. } = &mut architecture.feed_forward {
                *count = experts;
            }
            let mut trial = Trial::new(Arc::new(Flat(Synthetic::new(architecture, 1))), target, Effort::Normal);
            (trial.job.recipe.calibration_tokens, trial.job.recipe.sequence_length) = (Some(4096), Some(2048));
            let gpus = devices(gpus);
            let idle = devices(gpus.iter().map(|gpu| Idle { gpu: gpu.clone(), experts }).collect());
            let shares = run_within_estimate(&mut trial, &gpus, &idle);
            assert!(shares[0] > 2.0 / 3.0, "the estimate would refuse GPUs that are half as large again as needed");
        });
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_gpu_that_runs_out_says_what_was_needed_and_what_was_free() {
    emulated("86:3").run(|gpus| {
        let mut trial = Trial::new(everything(), Target::Type(DType::Q8_0), Effort::Normal);
        trial.job.device = devices(gpus).remove(0);
        let error = trial.error();
        assert!(error.contains("1 MiB more are needed for") && error.contains("0 MiB are free"), "{error}");
    });
}

pub fn configs() -> PathBuf {
    PathBuf::from(std::env::var_os("QCONV_SHARED").expect("set QCONV_SHARED")).join("reference/qwen35")
}

fn real_configs() -> Vec<Outline> {
    let folders = configs().read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    folders.map(|folder| Outline::open(folder).unwrap()).collect()
}

/// Whole matrices and the longest batch, which bound the slabs and batches that a job uses.
#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn every_solver_launch_of_every_real_config_is_within_the_drivers_limits() {
    emulated("60:65536,120:65536").with("EMULATED_EXECUTE", "0").run(|gpus| {
        let specs = real_configs().into_iter().flat_map(|source| source.architecture().tensors());
        let shapes = specs.filter(|spec| spec.role.is_quantizable()).map(|spec| spec.weight_shape());
        let shapes: BTreeSet<_> = shapes.map(|shape| (shape.columns, shape.rows)).collect();
        assert!(shapes.contains(&(17_408, 5120)) && shapes.contains(&(5120, 248_320)));
        for gpu in devices(gpus) {
            shapes.iter().for_each(|&(columns, rows)| launch_everything(&*gpu, rows, columns));
        }
    });
}

fn launch_everything(gpu: &dyn Device, rows: usize, columns: usize) {
    gpu.reserve(48 << 30).unwrap();
    let mut inputs = gpu.zeros(32_768, columns);
    let mut weights = gpu.zeros(rows, columns);
    let mut hessian = gpu.zeros(columns, columns);
    let mut squares = gpu.zeros(1, columns);
    gpu.scale_rows(&mut inputs, &[1.0; 32_768]);
    gpu.add_column_squares(&mut squares, &inputs);
    gpu.add_hessian(&mut hessian, &inputs);
    gpu.add_cross(&mut hessian, &inputs, &inputs);
    gpu.row_rms(&gpu.product(&gpu.zeros(384, columns), &weights));
    gpu.scale_columns(&mut weights, &vec![1.0; columns]);
    let factor = gpu.factorize(&hessian, &[DType::Q2K], Regularization::default()).unwrap();
    let solved = gpu.solve(&weights, &factor);
    gpu.add_scaled(&mut weights, 1.0, &solved);
    gpu.round_gptq(&weights, DType::Q2K, &factor, Search::Thorough).unwrap();
    gpu.round(&weights, DType::Q2K, Some(&squares), Search::Quick).unwrap();
    gpu.sum_of_squares(&weights, Some(&gpu.diagonal(&hessian))).unwrap();
}

#[test]
#[ignore = "needs QCONV_SHARED"]
fn the_35b_mixture_and_the_27b_are_quantized_in_8_gib() {
    let mut checked = 0;
    for source in real_configs() {
        let weights: usize = source.architecture().tensors().iter().map(TensorSpec::elements).sum();
        for effort in [Effort::Fast, Effort::Normal, Effort::Max] {
            let bytes = GpuBytes::to_quantize(&source, &Recipe { effort, ..Recipe::default() }).unwrap();
            let [lead, helper] = [bytes.lead, bytes.helper].map(|bytes| bytes as f64 / f64::from(1 << 30));
            println!("{:.1}B at {effort}: {lead:.2} GiB, and {helper:.2} GiB on a helper", weights as f64 / 1e9);
            if (20..40).contains(&(weights / 1_000_000_000)) {
                // The driver keeps half a GiB.
                assert!(lead < 7.5 && helper < lead);
                checked += 1;
            }
        }
    }
    assert!(checked >= 3 * 5);
}
