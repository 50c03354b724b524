//! What the kernels launch and load, as the emulator counts it. `docs/gpus.md` has the figures that these print.

use qconv_cuda::{Cuda, Program};
use qconv_kernels::{
    AttentionInputs, AttentionShape, DType, Inference, KvType, PAGE_TOKENS, Precision, Span, WeightShape, Weights,
};
use qconv_test_gpus::{compiler, emulated, events};
use serde_json::Value;

/// Those of the kernels whose names start with one of `starts`.
fn launches<T>(gpu: &Cuda, starts: &[&str], run: impl FnOnce() -> T) -> Vec<Value> {
    gpu.download_all(&[]).unwrap();
    let before = events().len();
    run();
    gpu.download_all(&[]).unwrap();
    let is_wanted = |name: &str| starts.iter().any(|start| name.starts_with(start));
    events().split_off(before).into_iter().filter(|event| event["kernel"].as_str().is_some_and(is_wanted)).collect()
}

const PRODUCTS: &[&str] = &["matvec", "skinny", "matmul", "narrow"];

/// Sectors are counted for each load, so a scattered load or a second reading would show.
fn weight_bytes<T>(gpu: &Cuda, run: impl FnOnce() -> T) -> f64 {
    launches(gpu, PRODUCTS, run).iter().map(|event| event["largest_allocation"]["sector_bytes"].as_f64().unwrap()).sum()
}

fn zeros(gpu: &Cuda, shape: WeightShape, dtype: DType) -> Weights {
    gpu.load(shape, dtype, Precision::Reduced, &vec![0; shape.experts * shape.rows * dtype.row_bytes(shape.columns)])
        .unwrap()
}

#[test]
#[ignore = "needs NVRTC"]
fn a_few_tokens_load_each_weight_that_they_need_once() {
    emulated("86:64,70:64").traced(|gpus| {
        for gpu in &gpus {
            let types = DType::ALL.into_iter().filter(|&dtype| crate::cuda::is_tried(dtype, gpu.info().capability));
            for (dtype, tokens) in types.flat_map(|dtype| [(dtype, 1), (dtype, 4)]) {
                let dense = zeros(gpu, WeightShape::dense(64, 5120), dtype);
                let experts = zeros(gpu, WeightShape { experts: 8, rows: 128, columns: 512 }, dtype);
                let dense_bytes = weight_bytes(gpu, || gpu.linear(&gpu.zeros(tokens, 5120), &[&dense]));
                let chosen = &[5, 1, 1, 2, 5, 2, 7, 1][..2 * tokens];
                let routing = gpu.route(&gpu.zeros(tokens, 8), 2, Some(chosen));
                let expert_bytes =
                    weight_bytes(gpu, || gpu.expert_linear(&gpu.zeros(tokens, 512), &routing, &[&experts]));
                let needed =
                    [64 * 5120, if tokens == 1 { 2 } else { 4 } * 128 * 512].map(|count| dtype.row_bytes(count) as f64);
                let ratios = [dense_bytes / needed[0], expert_bytes / needed[1]];
                println!("{dtype} x {tokens} on {}: {ratios:?}", gpu.name());
                // The 16 exponents of a block fill half a sector, so every other block starts in the middle of one.
                let allowed = if dtype == DType::Mxfp4 { 1.117..=1.118 } else { 1.0..=1.1 };
                assert!(ratios.iter().all(|ratio| allowed.contains(ratio)), "{dtype} x {tokens}: {ratios:?}");
            }
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn gpus_without_tensor_cores_read_each_weight_at_most_eight_times_for_512_tokens() {
    emulated("60:64,70:64").traced(|gpus| {
        for gpu in &gpus {
            // More bytes than its input has, so that it is the allocation that gets counted.
            let shape = WeightShape::dense(1280, 256);
            let dtype = DType::Q4K;
            let weights = zeros(gpu, shape, dtype);
            let times =
                weight_bytes(gpu, || gpu.linear(&gpu.zeros(512, 256), &[&weights])) / shape.padded_bytes(dtype) as f64;
            println!("{}: {times}", gpu.name());
            assert!((1.0..=8.0).contains(&times), "{times}");
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn a_prompts_attention_loads_its_keys_once_for_many_tokens() {
    const EARLIER: usize = 8192;
    const TOKENS: usize = 512;
    emulated("86:64").traced(|gpus| {
        // One of Qwen3.6-27B's four heads of keys.
        let gpu = &gpus[0];
        let shape = AttentionShape { heads: 6, kv_heads: 1, head_size: 256, gated: false };
        let own = (TOKENS / PAGE_TOKENS) as u32;
        let pages: Vec<u32> = (0..own).cycle().take((EARLIER + TOKENS) / PAGE_TOKENS).collect();
        let mut cache = gpu.kv_cache(shape, KvType::Bf16, own as usize).unwrap();
        let [query, key, rotary] = &[6 * 256, 256, 64].map(|columns| gpu.zeros(TOKENS, columns));
        let inputs = AttentionInputs {
            query,
            key,
            value: key,
            norms: None,
            eps: 0.0,
            rotary,
            adjacent_pairs: false,
            first_key: 0,
        };
        let span = Span { rows: TOKENS, start: EARLIER, pages: &pages, slot: 0, tentative: 0 };
        let all = launches(gpu, &[""], || gpu.attention(&inputs, &mut cache, &[span]));
        let loaded: f64 = all.iter().map(|event| event["bytes_loaded"].as_f64().unwrap()).sum();
        let token_by_token = TOKENS * (EARLIER + TOKENS / 2) * shape.page_bytes(KvType::Bf16) / PAGE_TOKENS;
        println!("{loaded} bytes, where reading the keys for each token takes {token_by_token}");
        assert!(loaded > 0.0 && loaded <= token_by_token as f64 / 8.0);
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn small_batches_launch_two_blocks_for_each_multiprocessor_of_an_h100() {
    emulated("90:512").with("EMULATED_EXECUTE", "0").traced(|gpus| {
        let gpu = &gpus[0];
        // Qwen3.6-27B's matrices, with those that share an input side by side.
        let layers: [(&[usize], usize); 5] = [
            (&[10_240, 6144], 5120),
            (&[12_288, 1024, 1024], 5120),
            (&[5120], 6144),
            (&[17_408, 17_408], 5120),
            (&[5120], 17_408),
        ];
        for (rows, columns) in layers {
            let weights: Vec<_> =
                rows.iter().map(|&rows| zeros(gpu, WeightShape::dense(rows, columns), DType::Q4K)).collect();
            let blocks = |tokens| {
                let all =
                    launches(gpu, PRODUCTS, || gpu.linear(&gpu.zeros(tokens, columns), &Vec::from_iter(&weights)));
                all[0]["grid"].as_array().unwrap().iter().map(|size| size.as_u64().unwrap()).product::<u64>()
            };
            let blocks = [9, 16, 17, 32, 33, 64].map(blocks);
            println!("{rows:?} x {columns}: {blocks:?}");
            assert!(blocks.iter().all(|&blocks| blocks >= 2 * 132), "{rows:?} x {columns}: {blocks:?}");
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn each_generation_gets_the_tensor_cores_and_asynchronous_copies_that_it_has() {
    let attention = Program::Attention { head_size: 256, queries: 6, kv_type: KvType::Bf16 };
    for program in [attention, Program::Linear(DType::Q4K)] {
        for capability in [70, 75, 86, 120] {
            let ptx = compiler().get(program, capability).unwrap().ptx;
            let found = ["mma.sync", "cp.async.cg.shared"].map(|instruction| ptx.contains(instruction));
            assert_eq!(found, [capability >= 75, capability >= 80], "{program} for sm_{capability}");
        }
    }
}
