//! Adapters against checkpoints that the tests merge by hand. `model/tests/forward/peft.rs` holds them to PEFT itself.

use std::fs;

use anyhow::Result;
use qconv_convert::{Adapter, Checkpoint, parse_config};
use qconv_format::TensorSource;
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::saved::{EXPERT_WIDTH, EXPERTS, HIDDEN, Saved, TEXT, Tensor};
use super::{assert_ranges_agree, assert_refused, values};

const PREFIX: &str = "base_model.model.";
const QUERY: &str = "model.language_model.layers.1.self_attn.q_proj";

/// Of rank 2, with a scale of 2, and without tensors.
fn adapter(options: Value) -> Saved {
    let mut adapter = Saved::decoder("llama").with(|saved| saved.tensors.clear());
    adapter.config = json!({"peft_type": "LORA", "r": 2, "lora_alpha": 4, "peft_version": "0.22.0"});
    options.as_object().unwrap().iter().for_each(|(key, value)| adapter.config[key] = value.clone());
    adapter
}

fn add(adapter: &mut Saved, name: &str, shape: &[usize]) -> Vec<f32> {
    adapter.add(format!("{PREFIX}{name}"), shape);
    adapter.tensors[&format!("{PREFIX}{name}")].values.clone()
}

/// Adds a LoRA for a module's matrix, and merges it into `model`. With these values every sum is exact in f32.
fn tune(model: &mut Saved, adapter: &mut Saved, module: &str, rank: usize, scale: f32) {
    let matrix = model.tensors.get_mut(&format!("{module}.weight")).unwrap();
    let (rows, inputs) = (matrix.shape[0], &matrix.shape[1..]);
    let a = add(adapter, &format!("{module}.lora_A.weight"), &[&[rank], inputs].concat());
    let b = add(adapter, &format!("{module}.lora_B.weight"), &[vec![rows, rank], vec![1; inputs.len() - 1]].concat());
    let columns = a.len() / rank;
    for (at, value) in matrix.values.iter_mut().enumerate() {
        *value += scale * (0..rank).map(|k| b[at / columns * rank + k] * a[k * columns + at % columns]).sum::<f32>();
    }
}

fn on_query(options: Value) -> Saved {
    adapter(options).with(|adapter| tune(&mut Saved::qwen35(false), adapter, QUERY, 2, 2.0))
}

fn write(adapter: &Saved) -> TempDir {
    let dir = adapter.write();
    for name in ["config.json", "model.safetensors"] {
        fs::rename(dir.path().join(name), dir.path().join(format!("adapter_{name}"))).unwrap();
    }
    dir
}

fn merge(base: &Saved, adapter: &Saved) -> Result<Checkpoint> {
    Checkpoint::open_with(base.write(), Some(Adapter::open(write(adapter))?.into()))
}

#[track_caller]
fn assert_same(merged: &Checkpoint, expected: &Saved) {
    let expected = expected.open().unwrap();
    assert_eq!(merged.architecture(), expected.architecture());
    for spec in expected.architecture().tensors() {
        assert!(merged.read(&spec).unwrap() == expected.read(&spec).unwrap(), "{}", spec.name);
    }
    assert_ranges_agree(merged);
}

#[test]
fn every_matrix_is_merged_before_it_is_reordered() {
    for base in [Saved::qwen35(false), Saved::qwen35(true), Saved::decoder("llama")] {
        let (mut tuned, mut lora) = (base.clone(), adapter(json!({})));
        let matrices = base.tensors.iter().filter(|(_, tensor)| [2, 5].contains(&tensor.shape.len()));
        matrices.for_each(|(name, _)| tune(&mut tuned, &mut lora, name.trim_end_matches(".weight"), 2, 2.0));
        assert_same(&merge(&base, &lora).unwrap(), &tuned);
    }
}

#[test]
fn the_first_pattern_that_matches_whole_parts_of_the_trained_name_counts() {
    let base = Saved::qwen35(false);
    let mut tuned = base.clone().renamed(TEXT, "model.");
    let mut lora = adapter(json!({
        "r": 4, "use_rslora": true,
        "rank_pattern": {"proj": 3, "[kv]_proj": 16, "v_proj": 5, r"^model\.layers\.0\..*": 1},
        "alpha_pattern": {r"layers\.(?!0)\d\.self_attn\.v_proj": 1},
    }));
    for (module, rank, scale) in [("q", 4, 2.0), ("k", 16, 1.0), ("v", 16, 0.25)] {
        tune(&mut tuned, &mut lora, &format!("model.layers.1.self_attn.{module}_proj"), rank, scale);
    }
    tune(&mut tuned, &mut lora, "model.layers.0.linear_attn.out_proj", 1, 4.0);
    assert_same(&merge(&base, &lora).unwrap(), &tuned);
}

#[test]
fn dora_gives_each_row_its_trained_length() {
    let (base, mut tuned) = (Saved::qwen35(false), Saved::qwen35(false));
    let mut lora = adapter(json!({"use_dora": true}));
    tune(&mut tuned, &mut lora, QUERY, 2, 2.0);
    assert_refused(merge(&base, &lora), &["not those of a DoRA", QUERY]);
    let lengths = add(&mut lora, &format!("{QUERY}.lora_magnitude_vector"), &[128]);
    let merged = values(&merge(&base, &lora).unwrap(), "blk.1.attn_q.weight");
    let directions = tuned.tensors[&format!("{QUERY}.weight")].values.chunks(HIDDEN);
    for ((row, direction), length) in merged.chunks(HIDDEN).zip(directions).zip(lengths) {
        let factor = length / direction.iter().map(|value| value * value).sum::<f32>().sqrt();
        assert!(row.iter().zip(direction).all(|(found, value)| (found - factor * value).abs() <= found.abs() / 250.0));
    }
}

#[test]
fn experts_are_merged_however_the_base_stores_them() {
    let base = Saved::qwen35(true);
    let (mut tuned, mut lora) = (base.clone(), adapter(json!({"alpha_pattern": {"experts.down_proj": 1}})));
    let experts = format!("{TEXT}layers.0.mlp.experts");
    for (matrix, wrapper, rows, columns, scale) in
        [("gate_up_proj", ".base_layer", 2 * EXPERT_WIDTH, HIDDEN, 2.0), ("down_proj", "", HIDDEN, EXPERT_WIDTH, 0.5)]
    {
        let a = add(&mut lora, &format!("{experts}{wrapper}.lora_A.weight"), &[2 * EXPERTS, columns]);
        let b = add(&mut lora, &format!("{experts}{wrapper}.lora_B.weight"), &[rows, 2 * EXPERTS]);
        for (at, value) in tuned.get_mut(&format!("{experts}.{matrix}")).values.iter_mut().enumerate() {
            let (expert, row, column) = (at / columns / rows, at / columns % rows, at % columns);
            let term = |k: usize| b[(2 * row + k) * EXPERTS + expert] * a[(2 * expert + k) * columns + column];
            *value += scale * (term(0) + term(1));
        }
    }
    let whole = format!("{TEXT}layers.1.mlp.experts.gate_up_proj");
    tuned.get_mut(&whole).values = add(&mut lora, &whole, &[EXPERTS, 2 * EXPERT_WIDTH, HIDDEN]);
    assert_same(&merge(&base, &lora).unwrap(), &tuned);
    assert_same(&merge(&base.clone().unfused(TEXT), &lora).unwrap(), &tuned);
    lora.config["peft_version"] = "0.18.1".into();
    assert_refused(merge(&base, &lora), &["PEFT 0.18.1", "experts"]);
}

fn tied() -> Saved {
    Saved::qwen35(false).without("lm_head").with(|saved| saved.config["tie_word_embeddings"] = true.into())
}

#[test]
fn a_trained_head_unties_and_resizes_the_model_and_its_config() {
    let base = tied();
    let mut lora = adapter(json!({"modules_to_save": ["lm_head"]}));
    let head = add(&mut lora, "lm_head.weight", &[47, HIDDEN]);
    let merged = merge(&base, &lora).unwrap();
    assert_eq!(values(&merged, "output.weight"), head);
    assert_eq!(values(&merged, "token_embd.weight"), base.get("embed_tokens.weight").values[..47 * HIDDEN]);
    assert_eq!(parse_config(&merged.file("config.json").unwrap().unwrap()).unwrap(), *merged.architecture());

    add(&mut lora, "lm_head.weight", &[53, HIDDEN]);
    assert_refused(merge(&base, &lora), &["from 50 to 53", "row 50 of `embed_tokens.weight`"]);
    // Saved only because it was resized, it is still the embedding too.
    lora.config["modules_to_save"] = Value::Null;
    let merged = merge(&base, &lora).unwrap();
    assert!(merged.architecture().tied_embeddings && merged.warnings().is_empty());
    assert_eq!(values(&merged, "token_embd.weight"), lora.get("lm_head.weight").values);
}

#[test]
fn trainable_tokens_replace_rows_and_add_them() {
    let mut lora = adapter(json!({"trainable_token_indices": [51, 3, 50]}));
    let rows = add(&mut lora, "model.embed_tokens.token_adapter.trainable_tokens_delta", &[3, HIDDEN]);
    let tuned = tied().with(|tuned| {
        tuned.config["text_config"]["vocab_size"] = 52.into();
        let Tensor { shape, values, .. } = tuned.get_mut("embed_tokens.weight");
        shape[0] = 52;
        values[3 * HIDDEN..][..HIDDEN].copy_from_slice(&rows[HIDDEN..2 * HIDDEN]);
        values.extend(rows[2 * HIDDEN..].iter().chain(&rows[..HIDDEN]));
    });
    assert_same(&merge(&tied(), &lora).unwrap(), &tuned);
    assert_refused(merge(&Saved::qwen35(false), &lora), &["row 50 of `lm_head.weight`"]);
    lora.config["trainable_token_indices"] = json!([4_000_000_000u32, 3, 50]);
    assert_refused(merge(&tied(), &lora), &["vocabulary size"]);
}

#[test]
fn a_lora_on_a_tied_matrix_is_pointed_out() {
    let lora = adapter(json!({})).with(|lora| tune(&mut Saved::qwen35(false), lora, "lm_head", 2, 2.0));
    assert!(merge(&tied(), &lora).unwrap().warnings()[0].contains("one matrix"));
    assert!(merge(&Saved::qwen35(false), &lora).unwrap().warnings().is_empty());
}

#[test]
fn an_adapter_for_another_base_is_refused_by_the_first_tensor_that_differs() {
    let base = Saved::qwen35(false);
    let mut lora = on_query(json!({}));
    for layer in [10, 2] {
        add(&mut lora, &format!("{TEXT}layers.{layer}.mlp.up_proj.lora_A.weight"), &[2, HIDDEN]);
        add(&mut lora, &format!("{TEXT}layers.{layer}.mlp.up_proj.lora_B.weight"), &[24, 2]);
    }
    assert_refused(merge(&base, &lora), &["layers.2.mlp.up_proj.lora_A.weight` has no place"]);
    add(&mut lora, &format!("{QUERY}.lora_B.weight"), &[256, 2]);
    assert_refused(merge(&base, &lora), &["q_proj.lora_B.weight` has the shape [256, 2]", "needs [128, 2]"]);

    let mut shallow = adapter(json!({"target_modules": ["up_proj"]}));
    tune(&mut base.clone(), &mut shallow, &format!("{TEXT}layers.0.mlp.up_proj"), 2, 2.0);
    assert_refused(merge(&base, &shallow), &["end at layer 0", "`layers.1.mlp.up_proj.weight`"]);
    shallow.config["layers_to_transform"] = 0.into();
    merge(&base, &shallow).unwrap();
    tune(&mut base.clone(), &mut shallow, "model.visual.blocks.0.attn.qkv", 2, 2.0);
    assert_refused(merge(&base.without("visual"), &shallow), &["attn.qkv", "has its vision tower"]);
}

#[test]
fn what_cannot_be_merged_exactly_is_refused() {
    let base = Saved::qwen35(false);
    for (options, cause) in [
        (json!({"peft_type": "IA3"}), "IA3"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "path_initial_model_for_weight_conversion"),
        (json!({"init_lora_weights": "OLoRA"}), "changed the base"),
        (json!({"alora_invocation_tokens": [1]}), "alora_invocation_tokens"),
        (json!({"layer_replication": [[0, 1]]}), "layer_replication"),
        (json!({"use_something_new": true}), "use_something_new"),
        (json!({"r": 3}), "rank 3"),
        (json!({"r": 0}), "rank 0"),
        (json!({"lora_alpha": "8"}), "lora_alpha"),
        (json!({"rank_pattern": {"(": 2}}), "rank_pattern"),
    ] {
        assert_refused(merge(&base, &on_query(options)), &[cause]);
    }
    let lora = on_query(json!({"use_qalora": false, "arrow_config": null, "loftq_config": {}, "lorap_emb_lr": 1e-6}));
    merge(&base, &lora).unwrap();
    assert_refused(merge(&base, &adapter(json!({}))), &["no tensors"]);
    assert_refused(merge(&base, &lora.clone().without("lora_B")), &["not those of a LoRA"]);
    let unknown = lora.clone().with(|lora| drop(add(lora, &format!("{QUERY}.lora_E"), &[2, 1])));
    assert_refused(merge(&base, &unknown), &["lora_E` has no place"]);
    let integers = lora.clone().with(|lora| lora.get_mut("lora_A.weight").dtype = Dtype::I32);
    assert_refused(merge(&base, &integers), &["lora_A.weight` is stored as I32"]);
    let diverged = merge(&base, &lora.clone().with(|lora| lora.get_mut("lora_A.weight").values[5] = f32::NAN)).unwrap();
    assert_refused(diverged.read(&super::spec(&diverged, "blk.1.attn_q.weight")), &["lora_A.weight", "NaN"]);

    let dir = write(&lora);
    fs::rename(dir.path().join("adapter_model.safetensors"), dir.path().join("adapter_model.bin")).unwrap();
    assert_refused(Adapter::open(&dir), &["pickled"]);
    assert_refused(Adapter::open(base.write()), &["no adapter_config.json"]);
}

#[test]
fn the_adapter_s_small_files_win_wherever_each_side_keeps_its_template() {
    let merged = |of_base: &[(&str, &str)], of_adapter: &[(&str, &str)], name: &str| {
        let (base, lora) = (Saved::qwen35(false).write(), write(&on_query(json!({}))));
        for (dir, files) in [(&base, of_base), (&lora, of_adapter)] {
            files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
        }
        let merged = Checkpoint::open_with(&base, Some(Adapter::open(&lora).unwrap().into())).unwrap();
        merged.file(name).unwrap().map(|bytes| String::from_utf8(bytes).unwrap())
    };
    let [file, config] = ["chat_template.jinja", "tokenizer_config.json"];
    let inline = (config, r#"{"chat_template": "inline"}"#);
    assert_eq!(merged(&[(file, "base")], &[(file, "own")], file).unwrap(), "own");
    assert_eq!(merged(&[(file, "base")], &[(config, "{}")], file).unwrap(), "base");
    assert_eq!(merged(&[(file, "base")], &[inline], file), None);
    let joined = merged(&[inline], &[(config, r#"{"eos_token": "own"}"#)], config).unwrap();
    assert!(joined.contains("inline") && joined.contains("own"));
    assert_eq!(merged(&[("LICENSE", "base")], &[("LICENSE", "own")], "LICENSE").unwrap(), "base");
    assert!(merged(&[], &[("config.json", "{}")], "config.json").unwrap().contains("qwen3_5"));
}
