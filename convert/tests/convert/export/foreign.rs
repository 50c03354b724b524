//! Other tools' GGUF files as sources of tensors.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use qconv_convert::gguf::{Gguf, Metadata, TensorInfo, Value, Writer};
use qconv_convert::synthetic::tiny_moe;
use qconv_convert::{ExportOptions, GgufModel};
use qconv_format::TensorSource;
use qconv_kernels::DType;

use super::{Model, refused};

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
    for spec in source.architecture().tensors() {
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
        for (name, number) in [("blk.0.attn_qkv.weight", 16), ("blk.1.attn_qkv.weight", 16), ("token_embd.weight", 99)]
        {
            let entry = bytes.windows(name.len()).position(|window| window == name.as_bytes()).unwrap();
            // After the name come the number of axes and two lengths.
            bytes[entry + name.len() + 20] = number;
        }
    };
    refused(
        open(|_, _| {}, retype),
        "iq2_xxs in 2 of its tensors, such as \"blk.0.attn_qkv.weight\"\n  type number 99 in 1",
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
