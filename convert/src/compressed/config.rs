//! The export's `config.json`: the source's, corrected to describe the tensors that are written.

use anyhow::{Context, Result};
use qconv_format::{Architecture, Family, FeedForward, TensorSource};
use serde_json::{Value, json};

use super::unsupported;
use crate::export::json_file;

pub(super) fn rewrite(
    source: &dyn TensorSource,
    architecture: &Architecture,
    quantization: Option<Value>,
) -> Result<Value> {
    let mut config = Some(json_file(source, "config.json")?)
        .filter(Value::is_object)
        .with_context(|| unsupported("it has no config.json", "make the artifact again from its checkpoint"))?;
    // The engines refuse a config with a vision tower whose tensors are missing.
    if architecture.vision.is_none() && config["text_config"].is_object() {
        config = config["text_config"].take();
        let (model_type, class) = match architecture.feed_forward {
            FeedForward::Dense { .. } => ("qwen3_5_text", "Qwen3_5ForCausalLM"),
            FeedForward::Experts { .. } => ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
        };
        if architecture.family == Family::Qwen35 {
            (config["model_type"], config["architectures"]) = (model_type.into(), json!([class]));
        }
    }
    let correct = |config: &mut Value, is_text: bool| {
        config["tie_word_embeddings"] = architecture.tied_embeddings.into();
        if architecture.family == Family::Qwen35 && (is_text || config.get("mtp_num_hidden_layers").is_some()) {
            config["mtp_num_hidden_layers"] = usize::from(architecture.mtp.is_some()).into();
        }
        // An FP8 source has one.
        config.as_object_mut().map(|fields| fields.shift_remove("quantization_config"));
    };
    let is_nested = config["text_config"].is_object();
    if is_nested {
        correct(&mut config["text_config"], true);
    }
    correct(&mut config, !is_nested);
    if let Some(quantization) = quantization {
        config["quantization_config"] = quantization;
    }
    Ok(config)
}
