use std::collections::BTreeMap;

use qconv_convert::ExportOptions;
use qconv_convert::gguf::{Gguf, Value};
use qconv_convert::synthetic::{tiny, tiny_moe};
use qconv_format::{Architecture, Family, LayerKind, Role, RopeScaling, Section, TensorSource, Vision};
use qconv_kernels::{DType, blocks};
use serde_json::json;

use super::{Model, refused};

const VISION: Vision = Vision {
    depth: 1,
    width: 16,
    heads: 2,
    ffn_width: 24,
    channels: 3,
    patch_size: 4,
    temporal_patch_size: 2,
    merge_size: 2,
    positions: 9,
};

#[test]
fn blocks_are_copied_and_small_tensors_widened_exactly() {
    let families = [Family::Qwen35, Family::Qwen3, Family::Qwen2, Family::Llama].map(tiny);
    for architecture in families.into_iter().chain([Architecture { vision: Some(VISION), ..tiny_moe() }]) {
        let model = Model::new(architecture).with_types(&super::gguf_types());
        let files = model.export(ExportOptions::default()).unwrap();
        let mut files: Vec<_> = files.iter().map(|bytes| Gguf::parse(bytes).unwrap()).collect();
        for spec in model.architecture().tensors() {
            let tensor = files[usize::from(spec.section == Section::Vision)].tensors.remove(&spec.name).unwrap();
            let (dtype, bytes) = tensor.data().unwrap();
            assert_eq!(tensor.shape, spec.shape);
            if spec.role.is_quantizable() {
                assert!(dtype == model.dtype(&spec) && *bytes == *model.read(&spec).unwrap(), "{}", spec.name);
            } else {
                assert!(blocks::decode(dtype, bytes) == model.read_f32(&spec).unwrap(), "{}", spec.name);
            }
            if spec.shape.len() == 1 || matches!(spec.role, Role::DeltaConv | Role::Router) {
                assert_eq!(dtype, DType::F32, "{}", spec.name);
            }
        }
        assert!(files.iter().all(|file| file.tensors.is_empty()));
    }
}

#[test]
fn the_mtp_head_is_counted_only_when_written() {
    let model = Model::new(tiny(Family::Qwen35)).with_types(&[DType::Q2K]);
    for mtp in [true, false] {
        let files = model.export(ExportOptions { mtp, ..ExportOptions::default() }).unwrap();
        let gguf = Gguf::parse(&files[0]).unwrap();
        assert_eq!(gguf.get("qwen35.block_count"), Some(&Value::U32(if mtp { 4 } else { 3 })));
        assert_eq!(gguf.get("qwen35.nextn_predict_layers"), mtp.then_some(&Value::U32(1)));
        assert_eq!(gguf.tensors.keys().any(|name| name.starts_with("blk.3.")), mtp);
        assert_eq!(gguf.get("qwen35.full_attention_interval"), Some(&Value::U32(3)));
    }
}

#[test]
fn the_vision_tower_takes_the_processors_constants_or_is_left_out() {
    let model = Model::new(Architecture { vision: Some(VISION), ..tiny(Family::Qwen35) }).with_types(&[DType::Q2K]);
    let model =
        model.with_json("processor_config.json", |json| json["image_processor"]["image_std"] = json!([1, 2, 3]));
    let files = model.export(ExportOptions::default()).unwrap();
    let tower = Gguf::parse(&files[1]).unwrap();
    assert_eq!(tower.get("clip.vision.image_std"), Some(&Value::F32s(vec![1.0, 2.0, 3.0])));
    assert_eq!(tower.get("clip.vision.image_size"), Some(&Value::U32(12)));
    assert!(model.export(ExportOptions { vision: false, ..ExportOptions::default() }).unwrap() == files[..1]);
}

#[test]
fn what_llama_cpp_cannot_run_is_refused() {
    let hybrid = tiny(Family::Qwen35);
    let layers = vec![LayerKind::Attention, LayerKind::DeltaNet];
    let mut scaled = tiny(Family::Qwen3);
    scaled.rope.scaling = Some(RopeScaling::Llama3 {
        factor: 8.0,
        original_context: 64,
        low_frequency_factor: 1.0,
        high_frequency_factor: 4.0,
    });
    for (architecture, cause) in [
        (Architecture { layers, ..hybrid.clone() }, "fixed interval"),
        (Architecture { vision: Some(Vision { merge_size: 3, ..VISION }), ..hybrid.clone() }, "vision tower"),
        (Architecture { mtp: hybrid.mtp, ..tiny(Family::Llama) }, "MTP head"),
        (scaled, "rotary scaling"),
    ] {
        refused(Model::new(architecture).keys(), cause);
    }
}

#[test]
fn split_parts_keep_to_any_limit_and_hold_the_whole_files_tensors() {
    let model = Model::new(tiny(Family::Qwen35)).with_types(&super::gguf_types());
    let options = ExportOptions { vision: false, ..ExportOptions::default() };
    let whole = model.export(options.clone()).unwrap().remove(0);
    let tensors = |files: &[Vec<u8>]| {
        let all = files.iter().flat_map(|file| Gguf::parse(file).unwrap().tensors);
        BTreeMap::from_iter(all.map(|(name, tensor)| (name, tensor.bytes.map(<[u8]>::to_vec))))
    };
    let expected = tensors(std::slice::from_ref(&whole));
    let mut random = fastrand::Rng::with_seed(2);
    for limit in (0..8).map(|_| random.usize(whole.len() / 3..whole.len())).chain([whole.len() - 1]) {
        let parts = model.export(ExportOptions { max_file_bytes: Some(limit as u64), ..options.clone() }).unwrap();
        assert!(parts.len() > 1 && parts.iter().all(|part| part.len() <= limit) && tensors(&parts) == expected);
    }
    let roomy = ExportOptions { max_file_bytes: Some(whole.len() as u64 + 32), ..options.clone() };
    assert!(model.export(roomy).unwrap() == [whole]);
    refused(model.export(ExportOptions { max_file_bytes: Some(500), ..options }), "needs a file of");
}
