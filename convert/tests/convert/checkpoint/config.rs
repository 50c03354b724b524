//! `config.json` alone.

use anyhow::Result;
use qconv_convert::parse_config;
use qconv_format::{Architecture, Family, LayerKind, RopeScaling};
use serde_json::{Value, json};

use super::assert_refused;
use super::saved::Saved;

/// A small model's config, with `changes` made to its text part.
fn parse(model_type: &str, changes: Value) -> Result<Architecture> {
    let hybrid = model_type.starts_with("qwen3_5");
    let mut config =
        if hybrid { Saved::qwen35(model_type.ends_with("moe")) } else { Saved::decoder(model_type) }.config;
    let text = if hybrid { &mut config["text_config"] } else { &mut config };
    text.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    parse_config(config.to_string().as_bytes())
}

#[test]
fn absent_keys_take_the_family_defaults() {
    let bare = json!({"hidden_size": 256, "head_dim": null, "num_key_value_heads": null, "rope_theta": null});
    for (model_type, family, head_size) in
        [("llama", Family::Llama, 64), ("qwen2", Family::Qwen2, 64), ("qwen3", Family::Qwen3, 128)]
    {
        let Architecture { family: parsed, attention, rope, .. } = parse(model_type, bare.clone()).unwrap();
        assert_eq!((parsed, attention.head_size, attention.kv_heads), (family, head_size, 4));
        assert_eq!((rope.dims, rope.theta, rope.sections), (head_size, 10_000.0, None));
    }
    let hybrid = parse("qwen3_5", json!({"layer_types": null, "num_hidden_layers": 6.0, "head_dim": null})).unwrap();
    assert_eq!(
        hybrid.layers.iter().map(|&kind| kind == LayerKind::Attention).collect::<Vec<_>>(),
        [0, 0, 0, 1, 0, 0].map(|bit| bit == 1)
    );
    assert_eq!((hybrid.rope.dims, hybrid.rope.theta, hybrid.rope.sections), (64, 1e7, Some([11, 11, 10])));
}

#[test]
fn rotary_scaling_in_old_and_new_spelling() {
    let llama3 = json!({
        "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 512,
    });
    let yarn = json!({"type": "yarn", "factor": 4, "beta_fast": 32, "attention_factor": 1.138_629_436});
    let cases = [
        (json!({"type": "linear", "factor": 2.0}), RopeScaling::Linear { factor: 2.0 }, 4096),
        (yarn, RopeScaling::Yarn { factor: 4.0, original_context: 4096 }, 16_384),
        (
            llama3,
            RopeScaling::Llama3 {
                factor: 32.0,
                original_context: 512,
                low_frequency_factor: 1.0,
                high_frequency_factor: 4.0,
            },
            4096,
        ),
    ];
    for (mut settings, scaling, context) in cases {
        let old = parse("llama", json!({"rope_scaling": settings})).unwrap();
        assert_eq!((old.rope.scaling, old.rope.theta, old.context_length), (Some(scaling), 5e5, context));
        let added = parse("qwen3_5", json!({"rope_scaling": settings})).unwrap();
        assert_eq!((added.rope.scaling, added.rope.theta), (Some(scaling), 1e7));
        settings["rope_theta"] = json!(5e5);
        assert_eq!(parse("llama", json!({"rope_theta": null, "rope_parameters": settings})).unwrap(), old);
    }
}

#[test]
fn names_are_read_in_any_letter_case() {
    let config = |kind, activation| json!({"rope_scaling": {"type": kind, "factor": 4}, "hidden_act": activation});
    assert_eq!(parse("llama", config("YaRN", "SiLU ")).unwrap(), parse("llama", config("yarn", "silu")).unwrap());
}

#[test]
fn a_sliding_window_is_fine_while_unused() {
    for changes in [
        json!({"use_sliding_window": false, "sliding_window": 64, "max_window_layers": 0}),
        json!({"use_sliding_window": true, "sliding_window": 64, "max_window_layers": 1}),
        json!({"use_sliding_window": true, "sliding_window": 4096, "max_window_layers": 0}),
    ] {
        assert_eq!(parse("qwen2", changes).unwrap().layers, [LayerKind::Attention]);
    }
}

#[test]
fn what_cannot_be_run_is_refused_by_name() {
    let yarn = |key: &str, value: Value| json!({"rope_scaling": {"type": "yarn", "factor": 4.0, key: value}});
    for (model_type, changes, named) in [
        ("qwen3_next", json!({}), "`qwen3_next`"),
        ("qwen4_exp", json!({}), "`qwen4_exp`"),
        ("qwen3_moe", json!({}), "`qwen3_moe`"),
        ("llama", json!({"hidden_act": "gelu"}), "`hidden_act` is \"gelu\""),
        ("llama", json!({"mlp_bias": true}), "mlp_bias"),
        ("qwen3", json!({"attention_bias": true}), "attention_bias"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama", json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}), "dynamic"),
        ("llama", json!({"rope_scaling": {"factor": 2.0}}), "rope_scaling.rope_type"),
        ("qwen3", json!({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}), "full_attention"),
        ("qwen3", yarn("beta_fast", json!(16)), "rope_scaling.beta_fast"),
        ("qwen3", yarn("beta_slow", json!(2)), "beta_slow"),
        ("qwen3", yarn("truncate", json!(false)), "truncate"),
        ("qwen3", yarn("attention_factor", json!(1.0)), "attention_factor"),
        ("qwen3", yarn("mscale_all_dim", json!(1.0)), "mscale_all_dim"),
        ("qwen2", json!({"use_sliding_window": true, "sliding_window": 64, "max_window_layers": 0}), "sliding"),
        ("qwen3", json!({"layer_types": ["sliding_attention"]}), "sliding"),
        ("qwen3", json!({"layer_types": ["linear_attention"]}), "linear_attention"),
        ("qwen3_5", json!({"output_gate_type": "sigmoid"}), "text_config.output_gate_type"),
        ("qwen3_5", json!({"attn_output_gate": false}), "attn_output_gate"),
        ("qwen3_5", json!({"linear_value_head_dim": 64}), "linear_value_head_dim"),
        ("qwen3_5_moe", json!({"norm_topk_prob": false}), "norm_topk_prob"),
        ("qwen3_5_moe", json!({"mlp_only_layers": [0]}), "mlp_only_layers"),
        ("llama", json!({"quantization_config": {"quant_method": "gptq"}}), "quantized, with gptq"),
        ("qwen3_5", json!({"quantization_config": {"quant_method": "awq"}}), "quantized, with awq"),
        ("llama", json!({"quantization_config": {"quant_method": "fp8"}}), "weight_block_size"),
    ] {
        assert_refused(parse(model_type, changes), &[named]);
    }
    let deepstack =
        Saved::qwen35(false).with(|saved| saved.config["vision_config"]["deepstack_visual_indexes"] = json!([8]));
    assert_refused(deepstack.open(), &["config.json", "vision_config.deepstack_visual_indexes"]);
}

#[test]
fn mistakes_are_named() {
    for (changes, named) in [
        (json!({"hidden_size": null}), "`text_config.hidden_size` is missing"),
        (json!({"hidden_size": "40"}), "whole number"),
        (json!({"hidden_size": -1}), "whole number"),
        (json!({"num_attention_heads": 0}), "attention heads"),
        (json!({"num_hidden_layers": 3}), "2 entries"),
        (json!({"num_hidden_layers": 4_000_000_000u32, "layer_types": null}), "num_hidden_layers"),
        (json!({"full_attention_interval": 0, "layer_types": null}), "full_attention_interval"),
    ] {
        assert_refused(parse("qwen3_5", changes), &[named]);
    }
    for (bytes, named) in [(&b""[..], "not valid JSON"), (b"[]", "not a JSON object"), (b"\xff\xfe{\0}\0", "UTF-16")] {
        assert_refused(parse_config(bytes), &[named]);
    }
}
