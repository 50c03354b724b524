//! Checkpoints that must be refused, by name.

use std::fs;

use qconv_convert::Checkpoint;
use qconv_format::TensorSource;
use safetensors::Dtype;
use serde_json::json;

use super::saved::{HIDDEN, INDEX, Saved, TEXT, Tensor, edit};
use super::{assert_refused, spec};

const SHARDS: [&str; 2] = ["first.safetensors", "second.safetensors"];

#[test]
fn every_tensor_is_needed() {
    let whole = Saved::qwen35(true);
    for name in whole.tensors.keys() {
        let lacking = whole.clone().with(|saved| drop(saved.tensors.remove(name)));
        let short = name.trim_start_matches(TEXT).trim_start_matches("model.");
        assert_refused(lacking.open(), &["no tensor", short]);
    }
    assert_refused(whole.unfused("mtp.").without("experts.10.").open(), &["mtp.layers.0.mlp.experts.10.gate_proj"]);
}

#[test]
fn a_tensor_without_a_place_is_named() {
    for (saved, name) in [
        (Saved::decoder("llama"), "model.layers.0.self_attn.o_proj.bias"),
        (Saved::decoder("llama"), "model.layers.1.input_layernorm.weight"),
        (Saved::decoder("qwen3"), "mtp.fc.weight"),
        (Saved::decoder("qwen2"), "model.visual.pos_embed.weight"),
        (Saved::qwen35(false), "mtp.layers.1.input_layernorm.weight"),
        (Saved::qwen35(true).unfused("mtp."), "mtp.layers.0.mlp.experts.12.up_proj.weight"),
        (Saved::qwen35(true).unfused("mtp."), "mtp.layers.0.mlp.experts.down_proj"),
    ] {
        assert_refused(saved.with(|saved| saved.add(name, &[HIDDEN])).open(), &[name]);
    }
    let twice = Saved::qwen35(false).with(|saved| saved.add("model.norm.weight", &[HIDDEN]));
    assert_refused(twice.open(), &["twice", "`model.norm.weight`", "`model.language_model.norm.weight`"]);
    let wrapped = Saved::decoder("llama").renamed("model.", "_orig_mod.model.");
    assert_refused(wrapped.open(), &["_orig_mod.model.embed_tokens.weight", "prefix"]);
}

#[test]
fn a_wrong_shape_is_named() {
    let transposed = Saved::qwen35(true).with(|saved| saved.get_mut("1.mlp.experts.gate_up_proj").shape.swap(1, 2));
    assert_refused(transposed.open(), &["layers.1.mlp.experts.gate_up_proj", "[12, 40, 24]", "[12, 24, 40]"]);
}

#[test]
fn quantized_tensors() {
    for suffix in ["qweight", "qzeros", "scales", "biases", "weight_packed", "weight_scale"] {
        let name = format!("q_proj.{suffix}");
        assert_refused(Saved::decoder("llama").renamed("q_proj.weight", &name).open(), &["quantized", &name]);
    }
    for (dtype, words) in [(Dtype::I8, "integers"), (Dtype::I32, "integers"), (Dtype::F8_E5M2, "F8_E5M2")] {
        let saved = Saved::decoder("llama").with(|saved| saved.get_mut("up_proj.weight").dtype = dtype);
        assert_refused(saved.open(), &["up_proj.weight", words, "bf16 original"]);
    }
    let dir = Saved::decoder("llama").write();
    fs::write(dir.path().join("hf_quant_config.json"), "{}").unwrap();
    assert_refused(Checkpoint::open(&dir), &["quantized", "hf_quant_config.json"]);
}

#[test]
fn mlx_even_unquantized() {
    for saved in [
        Saved::qwen35(false).with(|saved| saved.get_mut("conv1d.weight").shape.swap(1, 2)),
        Saved::qwen35(true).renamed(".experts.", ".switch_mlp."),
        Saved::qwen35(false).renamed("model.visual.", "vision_tower."),
        Saved::qwen35(false).with(|saved| saved.config["quantization"] = json!({"bits": 4})),
    ] {
        assert_refused(saved.open(), &["MLX", "bf16 original"]);
    }
}

#[test]
fn a_value_that_is_not_finite_is_found_anywhere() {
    let mut random = fastrand::Rng::with_seed(11);
    let tensors = [
        ("embed_tokens.weight", "token_embd.weight"),
        ("in_proj_z.weight", "blk.0.attn_gate.weight"),
        ("out_proj.weight", "blk.0.ssm_out.weight"),
        ("A_log", "blk.0.ssm_a"),
        ("mtp.norm.weight", "blk.2.nextn.shared_head_norm.weight"),
    ];
    let whole = Saved::qwen35(false);
    for dtype in [Dtype::BF16, Dtype::F16, Dtype::F32] {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut saved = whole.clone();
            let rows = tensors.map(|(stored, _)| {
                let tensor = saved.get_mut(stored);
                let at = random.usize(..tensor.values.len());
                (tensor.dtype, tensor.values[at]) = (dtype, bad);
                format!("row {}\n", at / tensor.shape.last().unwrap())
            });
            let checkpoint = saved.open().unwrap();
            for ((stored, canonical), row) in tensors.iter().zip(rows) {
                assert_refused(checkpoint.read(&spec(&checkpoint, canonical)), &[stored, "NaN or infinite", &row]);
            }
        }
    }
}

#[test]
fn the_scan_reaches_the_last_value_and_passes_the_largest() {
    let mut saved = Saved::qwen35(false);
    saved.config["vision_config"]["intermediate_size"] = json!(5);
    for (name, shape) in [("fc1.weight", &[5, 8][..]), ("fc1.bias", &[5]), ("fc2.weight", &[8, 5])] {
        *saved.get_mut(&format!("mlp.linear_{name}")) = Tensor::zeros(Dtype::BF16, shape);
    }
    saved.get_mut("mlp.linear_fc1.bias").values[4] = f32::NAN;
    saved.get_mut("mlp.linear_fc1.weight").values.fill(half::bf16::MIN.to_f32());
    let checkpoint = saved.open().unwrap();
    assert_refused(checkpoint.read(&spec(&checkpoint, "v.blk.0.ffn_up.bias")), &["linear_fc1.bias"]);
    assert!(checkpoint.read(&spec(&checkpoint, "v.blk.0.ffn_up.weight")).is_ok());
}

#[test]
fn truncated_and_missing_shards() {
    let dir = Saved::decoder("llama").write_shards(&SHARDS);
    let shard = dir.path().join(SHARDS[1]);
    let whole = fs::read(&shard).unwrap();
    for length in [0, 5, 100, whole.len() / 2, whole.len() - 1] {
        fs::write(&shard, &whole[..length]).unwrap();
        assert_refused(Checkpoint::open(&dir), &[SHARDS[1], "truncated"]);
    }
    fs::write(&shard, "<!DOCTYPE html><title>Sign in</title>").unwrap();
    assert_refused(Checkpoint::open(&dir), &[SHARDS[1], "not a safetensors file"]);
    fs::copy(dir.path().join(SHARDS[0]), &shard).unwrap();
    assert_refused(Checkpoint::open(&dir), &[SHARDS[1], "the index says"]);
    fs::remove_file(&shard).unwrap();
    assert_refused(Checkpoint::open(&dir), &[SHARDS[1], "missing"]);
    fs::remove_file(dir.path().join(INDEX)).unwrap();
    assert_refused(Checkpoint::open(&dir), &["download the index"]);
}

#[test]
fn damaged_headers_and_configs_never_panic() {
    let dir = Saved::qwen35(true).write_shards(&SHARDS);
    let mut random = fastrand::Rng::with_seed(13);
    let mut refused = 0;
    for file in ["config.json", INDEX, SHARDS[0]].map(|name| dir.path().join(name)) {
        let whole = fs::read(&file).unwrap();
        for _ in 0..60 {
            edit(&file, |bytes| bytes[random.usize(..whole.len().min(4000))] = random.u8(b'+'..=b'9'));
            match Checkpoint::open(&dir) {
                Ok(source) => source.architecture().tensors().iter().for_each(|spec| drop(source.read(spec).unwrap())),
                error => {
                    assert_refused(error, &[]);
                    refused += 1;
                }
            }
            fs::write(&file, &whole).unwrap();
        }
    }
    assert!(refused > 100);
}

#[test]
fn git_lfs_pointers() {
    for name in [SHARDS[0], INDEX, "config.json", "tokenizer.json"] {
        let dir = Saved::decoder("llama").write_shards(&SHARDS);
        fs::write(dir.path().join(name), "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
            .unwrap();
        assert_refused(Checkpoint::open(&dir), &[name, "git lfs pull"]);
    }
}

#[test]
fn an_index_cannot_lead_outside_its_folder() {
    let outer = Saved::decoder("llama").write();
    let inner = outer.path().join("inner");
    fs::create_dir_all(inner.join("sub")).unwrap();
    fs::copy(outer.path().join("config.json"), inner.join("config.json")).unwrap();
    let absolute = outer.path().join("model.safetensors");
    for path in
        ["../model.safetensors", "sub/../../model.safetensors", "..\\model.safetensors", "", absolute.to_str().unwrap()]
    {
        fs::write(inner.join(INDEX), json!({"weight_map": {"lm_head.weight": path}}).to_string()).unwrap();
        assert_refused(Checkpoint::open(&inner), &[INDEX, "lm_head.weight", "not a file inside"]);
    }
}

#[test]
fn folders_that_are_no_checkpoint() {
    let dir = Saved::decoder("llama").write();
    let path = |name: &str| dir.path().join(name);
    assert_refused(Checkpoint::open(path("absent")), &["absent"]);
    assert_refused(Checkpoint::open(path("model.safetensors")), &["not a checkpoint folder"]);
    fs::rename(path("model.safetensors"), path("pytorch_model.bin")).unwrap();
    assert_refused(Checkpoint::open(&dir), &["save the model as safetensors"]);
    fs::rename(path("config.json"), path("adapter_config.json")).unwrap();
    assert_refused(Checkpoint::open(&dir), &["adapter", "merge"]);
    fs::remove_file(path("adapter_config.json")).unwrap();
    assert_refused(Checkpoint::open(&dir), &["no config.json"]);
}
