//! A model's metadata as an [`Architecture`]. Whatever else would change the arithmetic is refused.

use qconv_error::{Context, Result, bail, ensure};
use qconv_format::{Architecture, Attention, DeltaNet, Family, FeedForward, LayerKind};

use super::files::Files;
use super::keys::Keys;
use super::rope;
use crate::config::MAX_LAYERS;
use crate::export::LAST_TOKEN_POOLING;

/// Under the architecture's name: keys that say nothing which the others and the tensors do not.
const REDUNDANT: [&str; 5] =
    ["vocab_size", "feed_forward_length", "full_attention_interval", "rope.scaling.finetuned", "tensor_data_layout"];

/// Likewise, keys that change nothing at these values.
const NEUTRAL: [(&str, &[f64]); 10] = [
    ("attention.causal", &[1.0]),
    // Pooling by the last token only chooses among the outputs.
    ("pooling_type", &[0.0, LAST_TOKEN_POOLING as f64]),
    ("expert_count", &[0.0]),
    ("expert_used_count", &[0.0]),
    ("expert_shared_count", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_group_used_count", &[0.0, 1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("expert_weights_norm", &[1.0]),
    // Softmax.
    ("expert_gating_func", &[1.0]),
];

/// The family, and whether it is a mixture of experts.
pub(super) fn family(keys: &Keys) -> Result<(&str, Family, bool)> {
    let name = keys.text("general.architecture")?.filter(|&name| name != "clip");
    let is_model = keys.text("general.type")?.is_none_or(|kind| kind == "model");
    let Some(name) = name.filter(|_| is_model) else {
        bail!("it is not a language model", hint = "name the model's own file, not its mmproj, imatrix or adapter");
    };
    Ok(match name {
        "qwen35" => (name, Family::Qwen35, false),
        "qwen35moe" => (name, Family::Qwen35, true),
        "qwen3" => (name, Family::Qwen3, false),
        "qwen2" => (name, Family::Qwen2, false),
        "llama" => (name, Family::Llama, false),
        other => bail!(
            "the architecture `{}` is not supported",
            other.escape_debug(),
            hint = "qconv reads Qwen3.5, 3.6 and 3.8 (qwen35, qwen35moe), and qwen3, qwen2 and llama models"
        ),
    })
}

/// With an MTP head if the tensors have one, and without a vision tower.
pub(super) fn read(files: &Files) -> Result<Architecture> {
    let keys = &files.keys;
    let (name, family, has_experts) = family(keys)?;
    files.require_readable_types()?;
    let key = |suffix: &str| format!("{name}.{suffix}");
    let required = |suffix: &str| keys.required_count(&key(suffix));
    let rows = |tensor: &str| files.tensors.get(tensor)?.shape.first().copied();

    let blocks = required("block_count")?;
    ensure!(blocks <= MAX_LAYERS, "its `{name}.block_count` is {blocks}, more than any model has");
    let declared_heads = keys.count(&key("nextn_predict_layers"))?.unwrap_or(0);
    // Tools that strip or add a head do not always correct the keys.
    let head = (0..=blocks).find(|block| rows(&format!("blk.{block}.nextn.eh_proj.weight")).is_some());
    let layers = head.unwrap_or(blocks.saturating_sub(declared_heads));

    let hidden_size = required("embedding_length")?;
    let heads = required("attention.head_count")?;
    let head_size = keys.count(&key("attention.key_length"))?.unwrap_or(hidden_size / heads.max(1));
    keys.only(&key("attention.value_length"), &[head_size as f64])?;
    let is_hybrid = family == Family::Qwen35;
    let context_length = required("context_length")?;
    let epsilon = key("attention.layer_norm_rms_epsilon");
    let tokens = keys.texts("tokenizer.ggml.tokens")?.map(<[String]>::len);
    let mut architecture = Architecture {
        family,
        hidden_size,
        vocab_size: rows("token_embd.weight").or(tokens).context("it has no tensor `token_embd.weight`")?,
        context_length,
        norm_eps: keys.number(&epsilon)?.with_context(|| format!("it has no `{epsilon}`"))? as f32,
        tied_embeddings: rows("output.weight").is_none(),
        layers: if is_hybrid { layer_kinds(keys, name, layers)? } else { vec![LayerKind::Attention; layers] },
        attention: Attention {
            heads,
            kv_heads: keys.count(&key("attention.head_count_kv"))?.unwrap_or(heads),
            head_size,
            gated: is_hybrid,
            qk_norm: matches!(family, Family::Qwen35 | Family::Qwen3),
            qkv_bias: family == Family::Qwen2,
        },
        rope: rope::read(keys, name, is_hybrid, head_size)?,
        delta_net: is_hybrid.then(|| delta_net(keys, name)).transpose()?,
        feed_forward: match has_experts {
            false => FeedForward::Dense { width: required("feed_forward_length")? },
            true => FeedForward::Experts {
                count: required("expert_count")?,
                active: required("expert_used_count")?,
                width: required("expert_feed_forward_length")?,
                shared_width: required("expert_shared_feed_forward_length")?,
            },
        },
        mtp: None,
        vision: None,
    };
    if head.is_some() && is_hybrid {
        architecture = architecture.with_mtp(rows(&format!("blk.{layers}.ffn_gate_inp.weight")));
    }
    // The factors in a tensor are read only once their number is known to be sane.
    architecture.validate()?;
    if let Some(scaling) = rope::scaling(files, name, &architecture)? {
        architecture.scale_rope(scaling);
    }
    architecture.validate()?;
    refuse_the_rest(keys, name, architecture.context_length)?;
    Ok(architecture)
}

pub(super) fn is_for_embeddings(keys: &Keys) -> Result<bool> {
    let (name, ..) = family(keys)?;
    Ok(keys.number(&format!("{name}.pooling_type"))? == Some(LAST_TOKEN_POOLING.into()))
}

fn layer_kinds(keys: &Keys, name: &str, count: usize) -> Result<Vec<LayerKind>> {
    let kind = |is_recurrent| if is_recurrent { LayerKind::DeltaNet } else { LayerKind::Attention };
    if let Some(flags) = keys.numbers(&format!("{name}.attention.recurrent_layers"))? {
        let flags = flags.get(..count).context("its list of recurrent layers is too short")?;
        return Ok(flags.iter().map(|&flag| kind(flag != 0.0)).collect());
    }
    let interval = keys.count(&format!("{name}.full_attention_interval"))?.unwrap_or(4);
    ensure!(interval > 0, "its `{name}.full_attention_interval` is 0");
    Ok((1..=count).map(|number| kind(!number.is_multiple_of(interval))).collect())
}

fn delta_net(keys: &Keys, name: &str) -> Result<DeltaNet> {
    let required = |suffix: &str| keys.required_count(&format!("{name}.ssm.{suffix}"));
    let value_heads = required("time_step_rank")?;
    let head_size = required("state_size")?;
    keys.only(&format!("{name}.ssm.inner_size"), &[value_heads as f64 * head_size as f64])?;
    Ok(DeltaNet { key_heads: required("group_count")?, value_heads, head_size, conv_kernel: required("conv_kernel")? })
}

/// llama.cpp keeps what changes a model's arithmetic under its architecture's name, so an unknown key there is refused.
/// Publishers add keys of their own elsewhere, which are mostly notes.
fn refuse_the_rest(keys: &Keys, name: &str, context: usize) -> Result<()> {
    let prefix = format!("{name}.");
    keys.only_text(&format!("{prefix}hidden_activation"), &["silu", "swish", "swiglu"])?;
    while let Some(key) = keys.first_unread(|key| key.starts_with(&prefix) || is_transform(key)) {
        let suffix = key.strip_prefix(&prefix).unwrap_or_default();
        match NEUTRAL.iter().find(|(known, _)| *known == suffix) {
            Some((_, values)) => keys.only(key, values)?,
            None if REDUNDANT.contains(&suffix) => drop(keys.get(key)),
            None if suffix == "attention.sliding_window"
                && keys.count(key)?.is_some_and(|it| it == 0 || it >= context) => {}
            None => return Err(keys.unsupported(key)),
        }
    }
    Ok(())
}

/// Whether a key belongs to a rotation that was folded into the weights.
fn is_transform(key: &str) -> bool {
    key.starts_with("prism.") || key.split('.').any(|word| word.contains("hadamard"))
}
