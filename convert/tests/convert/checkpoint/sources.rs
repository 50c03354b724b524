//! The sources that are not a folder: random models, and a model with a borrowed MTP head.

use std::sync::Arc;

use qconv_convert::WithMtpFrom;
use qconv_convert::synthetic::{Synthetic, tiny, tiny_moe};
use qconv_format::{Architecture, Attention, Family, FeedForward, LayerKind, Section, TensorSource};
use serde_json::Value;

use super::saved::Saved;
use super::{assert_ranges_agree, assert_refused, values};

#[test]
fn presets_are_valid_and_suit_every_block_type() {
    let families = [Family::Qwen35, Family::Qwen3, Family::Qwen2, Family::Llama];
    for architecture in families.map(tiny).into_iter().chain([tiny_moe()]) {
        architecture.validate().unwrap();
        assert!(architecture.tensors().iter().all(|spec| !spec.role.is_quantizable() || spec.columns() % 256 == 0));
    }
}

#[test]
fn synthetic_rows_depend_on_seed_tensor_and_row_alone() {
    assert_ranges_agree(&Synthetic::new(Saved::qwen35(true).open().unwrap().architecture().clone(), 1));
    let read = |seed, name| values(&Synthetic::new(tiny_moe(), seed), name);
    let key = read(1, "blk.2.attn_k.weight");
    assert!(key == read(1, "blk.2.attn_k.weight"));
    assert!(key != read(2, "blk.2.attn_k.weight") && key != read(1, "blk.2.attn_v.weight"));
    assert!(key[..256] != key[256..512]);
    let gain = key.iter().map(|value| value * value).sum::<f32>() / 128.0;
    assert!((0.95..1.05).contains(&gain), "rows have squared length {gain}");
    assert!(read(1, "blk.0.ssm_a").iter().all(|&rate| rate < 0.0));
}

#[test]
fn the_synthetic_tokenizer_numbers_bytes_by_value() {
    let bytes = Synthetic::new(tiny(Family::Llama), 0).file("tokenizer.json").unwrap().unwrap();
    let tokenizer: Value = serde_json::from_slice(&bytes).unwrap();
    let vocab = tokenizer["model"]["vocab"].as_object().unwrap();
    assert_eq!(vocab.len(), 260);
    for (token, id) in [("Ċ", 10), ("Ġ", 32), ("A", 65), ("Ń", 0xad), ("ÿ", 255), ("<|im_end|>", 258)] {
        assert_eq!(vocab[token], id);
    }
}

fn synthetic(architecture: Architecture, seed: u64) -> Arc<dyn TensorSource> {
    Arc::new(Synthetic::new(architecture, seed))
}

#[test]
fn only_the_head_comes_from_the_donor() {
    let donor = synthetic(tiny(Family::Qwen35), 2);
    // With one layer more, the model's last layer has the names of the donor's head.
    let layers = [&donor.architecture().layers[..], &[LayerKind::Attention]].concat();
    let model = synthetic(Architecture { mtp: None, layers, ..tiny(Family::Qwen35) }, 1);
    let joined = WithMtpFrom::new(model.clone(), donor.clone()).unwrap();
    let head = joined.architecture().section_tensors(Section::Mtp);
    assert_eq!(joined.architecture().tensors().len(), model.architecture().tensors().len() + 15);
    for (spec, theirs) in head.iter().zip(donor.architecture().section_tensors(Section::Mtp)) {
        assert_eq!(joined.read_rows_f32(spec, 0..1).unwrap(), donor.read_rows_f32(&theirs, 0..1).unwrap());
    }
    for spec in model.architecture().tensors() {
        assert_eq!(joined.read_rows_f32(&spec, 0..1).unwrap(), model.read_rows_f32(&spec, 0..1).unwrap());
    }
}

#[test]
fn a_head_that_does_not_fit_is_refused() {
    let base = || tiny(Family::Qwen35);
    for (model, donor, named) in [
        (base(), Architecture { mtp: None, ..base() }, "has none"),
        (tiny(Family::Llama), base(), "family is Qwen3.5, but the model's is Llama"),
        (base(), Architecture { hidden_size: 512, ..base() }, "hidden size is 512"),
        (base(), Architecture { feed_forward: FeedForward::Dense { width: 768 }, ..base() }, "is dense and 768 wide"),
        (base(), tiny_moe(), " experts, each "),
        (base(), Architecture { attention: Attention { kv_heads: 7, ..base().attention }, ..base() }, "KV heads is 7,"),
    ] {
        assert_refused(WithMtpFrom::new(synthetic(model, 1), synthetic(donor, 2)), &[named]);
    }
}
