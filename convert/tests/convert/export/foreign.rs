//! Other tools' GGUF files as sources of tensors.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use qconv_convert::gguf::{Gguf, Metadata, TensorInfo, Value, Writer};
use qconv_convert::synthetic::{tiny, tiny_moe};
use qconv_convert::{ExportOptions, GgufModel, export_gguf};
use qconv_format::{Family, RopeScaling, Section, TensorSource};
use qconv_kernels::DType;

use super::{Model, gguf_types, refused};

type Tensors = BTreeMap<String, (Vec<usize>, DType, Vec<u8>)>;

fn source() -> Model {
    Model::new(tiny_moe()).with_types(&[DType::Q4K])
}

/// Our export, changed before it is written and then as bytes.
fn open(edit: impl FnOnce(&mut Metadata, &mut Tensors), damage: impl FnOnce(&mut Vec<u8>)) -> Result<GgufModel> {
    let folder = tempfile::tempdir()?;
    let bytes = source().export(ExportOptions::default())?.remove(0);
    let Gguf { mut metadata, tensors, .. } = Gguf::parse(&bytes)?;
    let owned = tensors.into_iter().map(|(name, tensor)| {
        (name, (tensor.shape.clone(), tensor.data().unwrap().0, tensor.data().unwrap().1.into()))
    });
    let mut tensors: Tensors = owned.collect();
    let path = folder.path().join("other.gguf");
    edit(&mut metadata, &mut tensors);
    let infos = tensors.iter().map(|(name, (shape, dtype, _))| TensorInfo {
        name: name.clone(),
        shape: shape.clone(),
        dtype: *dtype,
    });
    let mut writer = Writer::create(&path, &metadata, infos.collect(), false)?;
    tensors.values().try_for_each(|(.., bytes)| writer.write(bytes))?;
    writer.finish()?;
    let mut bytes = fs::read(&path)?;
    damage(&mut bytes);
    fs::write(&path, bytes)?;
    let model = GgufModel::open(&path, &Default::default())?;
    model.check_made_from(&Model::new(tiny_moe()))?;
    Ok(model)
}

fn merge(tensors: &mut Tensors, layer: usize, names: &[&str], merged: &str) {
    let parts: Vec<_> =
        names.iter().map(|name| tensors.remove(&format!("blk.{layer}.{name}.weight")).unwrap()).collect();
    let mut shape = parts[0].0.clone();
    let axis = parts[0].0.len() - 2;
    shape[axis] = parts.iter().map(|(shape, ..)| shape[axis]).sum();
    let experts = if axis == 1 { shape[0] } else { 1 };
    let of_expert =
        |expert| parts.iter().flat_map(move |(.., bytes)| bytes.chunks(bytes.len() / experts).nth(expert).unwrap());
    tensors.insert(
        format!("blk.{layer}.{merged}.weight"),
        (shape, parts[0].1, (0..experts).flat_map(of_expert).copied().collect()),
    );
}

fn set(metadata: &mut Metadata, key: &str, value: Value) {
    metadata.retain(|(name, _)| name != key);
    metadata.push((key.into(), value));
}

#[test]
fn every_family_and_block_type_comes_back_from_its_files_alone() {
    let block_types = Vec::from_iter(gguf_types().into_iter().filter(|dtype| dtype.is_quantized()));
    let mut stretched = tiny(Family::Qwen2);
    stretched.scale_rope(stretched.yarn(4.0));
    assert!(matches!(stretched.rope.scaling, Some(RopeScaling::Yarn { .. })));
    for architecture in [tiny_moe(), tiny(Family::Qwen35), tiny(Family::Qwen3), tiny(Family::Llama), stretched] {
        let source = Model::new(architecture).with_types(&block_types);
        let folder = tempfile::tempdir().unwrap();
        let files = export_gguf(&source, folder.path().join("a.gguf"), ExportOptions::default()).unwrap();
        let model = GgufModel::open(&files[0].path, &Default::default()).unwrap();
        assert_eq!(model.architecture(), source.architecture());
        for spec in source.architecture().tensors() {
            let is_same = match spec.role.is_quantizable() {
                true => {
                    model.dtype(&spec) == source.dtype(&spec)
                        && model.read(&spec).unwrap() == source.read(&spec).unwrap()
                }
                false => model.read_f32(&spec).unwrap() == source.read_f32(&spec).unwrap(),
            };
            assert!(is_same, "{}", spec.name);
        }
    }
}

#[test]
fn a_head_is_found_or_missed_whatever_the_keys_say() {
    let layers = tiny_moe().layers.len();
    let of_head = format!("blk.{layers}.");
    let stripped = open(|_, tensors| tensors.retain(|name, _| !name.starts_with(&of_head)), |_| {}).unwrap();
    assert_eq!((stripped.architecture().layers.len(), stripped.architecture().mtp), (layers, None));
    let undeclared = |metadata: &mut Metadata, tensors: &mut Tensors| {
        metadata.retain(|(key, _)| !key.ends_with("nextn_predict_layers"));
        set(metadata, "qwen35moe.block_count", Value::U32(layers as u32));
        tensors.insert(format!("{of_head}nextn.embed_tokens.weight"), tensors["token_embd.weight"].clone());
    };
    let grafted = open(undeclared, |_| {}).unwrap();
    assert_eq!(grafted.architecture().section_tensors(Section::Mtp), tiny_moe().section_tensors(Section::Mtp));
    refused(open(|_, tensors| tensors.retain(|name, _| name.starts_with(&of_head)), |_| {}), "only an MTP head");
}

#[test]
fn what_would_change_the_answers_is_refused_by_name() {
    for (key, value, cause) in [
        ("general.architecture", Value::String("gemma3".into()), "`gemma3`"),
        ("tokenizer.ggml.pre", Value::String("tekken".into()), "pre-tokenizer `tekken`"),
        ("tokenizer.ggml.model", Value::String("llama".into()), "tokenizer is `llama`"),
        ("prism.hadamard.block_size", Value::U32(128), "prism.hadamard.block_size"),
        ("qwen35moe.final_logit_softcapping", Value::F32(30.0), "final_logit_softcapping"),
        ("qwen35moe.expert_weights_scale", Value::F32(2.5), "expert_weights_scale"),
        ("split.count", Value::U32(3), "part 1 of 3"),
    ] {
        refused(open(|metadata, _| set(metadata, key, value), |_| {}).and_then(|model| model.check_tokenizer()), cause);
    }
    refused(open(|_, _| {}, |bytes| bytes.truncate(bytes.len() - 100)), "truncated");
    open(|metadata, _| set(metadata, "publisher.note", Value::U32(1)), |_| {}).unwrap().check_tokenizer().unwrap();
}

#[test]
fn merged_matrices_are_taken_apart() {
    let edit = |_: &mut Metadata, tensors: &mut Tensors| {
        merge(tensors, 0, &["attn_qkv", "attn_gate"], "attn_qkv_gate");
        merge(tensors, 1, &["ssm_beta", "ssm_alpha"], "ssm_beta_alpha");
        merge(tensors, 2, &["attn_q", "attn_k", "attn_v"], "attn_qkv");
        merge(tensors, 3, &["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps");
    };
    let model = open(edit, |_| {}).unwrap();
    let source = source();
    let mut random = fastrand::Rng::with_seed(4);
    assert_eq!(model.architecture(), source.architecture());
    for spec in model.architecture().tensors() {
        let start = random.usize(..=spec.rows());
        for rows in [0..spec.rows(), start..random.usize(start..=spec.rows())] {
            let same = match spec.role.is_quantizable() {
                true => model.read_rows(&spec, rows.clone()).unwrap() == source.read_rows(&spec, rows).unwrap(),
                false => {
                    model.read_rows_f32(&spec, rows.clone()).unwrap() == source.read_rows_f32(&spec, rows).unwrap()
                }
            };
            assert!(same, "{}", spec.name);
        }
    }
}

#[test]
fn every_unreadable_type_is_named() {
    let retype = |bytes: &mut Vec<u8>| {
        for (name, number) in [("blk.0.attn_qkv.weight", 35), ("blk.1.attn_qkv.weight", 35), ("token_embd.weight", 99)]
        {
            let entry = bytes.windows(name.len()).position(|window| window == name.as_bytes()).unwrap();
            // After the name come the number of axes and two lengths.
            bytes[entry + name.len() + 20] = number;
        }
    };
    refused(
        open(|_, _| {}, retype),
        "tq2_0 in 2 of its tensors, such as \"blk.0.attn_qkv.weight\"\n  type number 99 in 1",
    );
}

#[test]
fn a_file_of_another_model_is_refused() {
    let with_key = |key: &str, change: fn(&mut Value)| {
        open(|metadata, _| change(&mut metadata.iter_mut().find(|(name, _)| name == key).unwrap().1), |_| {})
    };
    refused(with_key("qwen35moe.rope.freq_base", |value| *value = Value::F32(5.0)), "is 5, and the base's is 10000");
    let swap = |value: &mut Value| {
        if let Value::Strings(tokens) = value {
            tokens.swap(65, 66);
        }
    };
    refused(with_key("tokenizer.ggml.tokens", swap), "its token 65 is \"B\"");
    refused(open(|_, tensors| drop(tensors.remove("blk.1.ssm_a")), |_| {}), "no tensor `blk.1.ssm_a`");
    refused(
        open(|_, tensors| tensors.get_mut("output.weight").unwrap().0.reverse(), |_| {}),
        "has the shape [256, 512]",
    );
    let add = |_: &mut Metadata, tensors: &mut Tensors| {
        drop(tensors.insert("blk.9.ssm_a".into(), tensors["blk.1.ssm_a"].clone()))
    };
    refused(open(add, |_| {}), "\"blk.9.ssm_a\" has no place");
}
