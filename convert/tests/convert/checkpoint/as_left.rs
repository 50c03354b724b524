//! Checkpoints as people edit them and as pruning tools leave them.

use std::sync::Arc;

use qconv_convert::{WithMtpFrom, parse_config};
use qconv_format::{RopeScaling, Section, TensorSource};
use serde_json::{Value, json};

use super::saved::{EXPERTS, Saved, TEXT};
use super::{assert_refused, values};

/// Keeps the first experts of the layers under `prefix`.
fn keep_experts(saved: &mut Saved, prefix: &str, count: usize) {
    for (name, tensor) in &mut saved.tensors {
        if name.starts_with(prefix) && (name.contains(".experts.") || name.ends_with("mlp.gate.weight")) {
            tensor.values.truncate(tensor.values.len() / EXPERTS * count);
            tensor.shape[0] = count;
        }
    }
}

fn pruned() -> Saved {
    Saved::qwen35(true).with(|saved| {
        keep_experts(saved, TEXT, 8);
        saved.config["text_config"]["num_experts"] = json!(8);
    })
}

#[test]
fn the_head_of_a_pruned_mixture_keeps_its_own_experts() {
    let whole = Arc::new(Saved::qwen35(true).open().unwrap());
    let headless = Arc::new(pruned().without("mtp.").open().unwrap());
    let sources: [Box<dyn TensorSource>; 3] = [
        Box::new(pruned().open().unwrap()),
        Box::new(pruned().unfused("mtp.").open().unwrap()),
        Box::new(WithMtpFrom::new(headless, whole.clone()).unwrap()),
    ];
    for source in sources {
        let experts = |section| source.architecture().feed_forward_in(section).experts();
        assert_eq!([Section::Layer(0), Section::Mtp].map(experts), [Some(8), Some(EXPERTS)]);
        for spec in whole.architecture().section_tensors(Section::Mtp) {
            assert!(values(&*source, &spec.name) == values(&*whole, &spec.name), "{}", spec.name);
        }
    }
    assert_eq!(whole.architecture().mtp.unwrap().experts, None);
}

#[test]
fn a_head_whose_experts_do_not_add_up_is_refused() {
    assert_refused(pruned().with(|saved| keep_experts(saved, "mtp.", 1)).open(), &["MTP head", "active experts"]);
    let router_alone = pruned().with(|saved| keep_experts(saved, "mtp.layers.0.mlp.gate", 8));
    assert_refused(router_alone.open(), &["mtp.layers.0.mlp.experts.gate_up_proj", "shape"]);
}

#[test]
fn yarn_counts_at_the_top_of_the_config_too() {
    let yarn = |factor: f64| json!({"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096});
    let parse = |key: &str, outside: Value, inside: Value| {
        let mut config = Saved::qwen35(false).config;
        config[key] = outside;
        config["text_config"]["rope_scaling"] = inside;
        parse_config(config.to_string().as_bytes())
    };
    let expected = parse("rope_scaling", Value::Null, yarn(4.0)).unwrap();
    assert_eq!(expected.rope.scaling, Some(RopeScaling::Yarn { factor: 4.0, original_context: 4096 }));
    for key in ["rope_scaling", "rope_parameters"] {
        assert_eq!(parse(key, yarn(4.0), Value::Null).unwrap(), expected);
        assert_eq!(parse(key, yarn(4.0), yarn(4.0)).unwrap(), expected);
        assert_eq!(parse(key, json!({"rope_type": "default"}), yarn(4.0)).unwrap(), expected);
        assert_refused(parse(key, yarn(2.0), yarn(4.0)), &["differs", "`text_config`"]);
        assert_refused(parse(key, json!({"type": "dynamic", "factor": 2}), Value::Null), &[key, "dynamic"]);
    }
}
