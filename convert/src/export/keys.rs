//! The metadata that describes a model to llama.cpp.

use std::f64::consts::TAU;

use qconv_error::{Result, ensure};
use qconv_format::embedding::Pooling;
use qconv_format::{Architecture, Family, FeedForward, LayerKind, Rope, RopeScaling, Vision};
use qconv_kernels::DType;
use serde_json::Value as Json;

use super::{prefixed, unsupported};
use crate::gguf::{Metadata, Value};

type Keys = Vec<(&'static str, Value)>;

fn count(value: usize) -> Value {
    Value::U32(value.try_into().unwrap_or(u32::MAX))
}

/// Whose work a model is, and on what terms.
#[derive(Clone, Debug, Default)]
pub struct Credits {
    /// The hub's identifier, such as `apache-2.0`.
    pub licence: Option<String>,
    pub licence_name: Option<String>,
    pub licence_link: Option<String>,
    /// A hub repository, as `owner/name`.
    pub base_model: Option<String>,
}

pub fn general(name: Option<&str>, credits: &Credits, main_type: DType) -> Metadata {
    let texts = [
        ("name", name),
        ("license", credits.licence.as_deref()),
        ("license.name", credits.licence_name.as_deref()),
        ("license.link", credits.licence_link.as_deref()),
    ];
    let mut keys: Keys = texts.into_iter().filter_map(|(key, text)| Some((key, text?.into()))).collect();
    if let Some((owner, name)) = credits.base_model.as_deref().and_then(|repo| repo.split_once('/')) {
        keys.extend([
            ("base_model.count", count(1)),
            ("base_model.0.name", name.into()),
            ("base_model.0.organization", owner.into()),
            ("base_model.0.repo_url", Value::String(format!("https://huggingface.co/{owner}/{name}"))),
        ]);
    }
    // Only a label: llama.cpp reads each tensor's own type.
    keys.extend(main_type.gguf().map(|ids| ("file_type", Value::U32(ids.file))));
    keys.push(("quantization_version", count(2)));
    prefixed("general", keys)
}

/// The keys under `general.sampling` that are floats, and their fields in a generation config.
pub const SAMPLING_FIELDS: [(&str, &str); 4] =
    [("temp", "temperature"), ("top_p", "top_p"), ("min_p", "min_p"), ("penalty_repeat", "repetition_penalty")];

pub fn sampling(generation_config: &Json) -> Metadata {
    let float = |(key, field): (_, &str)| Some((key, Value::F32(generation_config.get(field)?.as_f64()? as f32)));
    let top_k = generation_config["top_k"].as_i64().and_then(|k| Some(("top_k", Value::I32(k.try_into().ok()?))));
    prefixed("general.sampling", SAMPLING_FIELDS.into_iter().filter_map(float).chain(top_k))
}

/// llama.cpp's number for [`Pooling::LastToken`].
pub const LAST_TOKEN_POOLING: u32 = 3;

pub fn language_model(architecture: &Architecture, pooling: Option<Pooling>) -> Result<Metadata> {
    let Architecture { family, attention, rope, .. } = architecture;
    let has_experts = matches!(architecture.feed_forward, FeedForward::Experts { .. });
    let name = match family {
        Family::Qwen35 if has_experts => "qwen35moe",
        Family::Qwen35 => "qwen35",
        Family::Qwen3 => "qwen3",
        Family::Qwen2 => "qwen2",
        Family::Llama => "llama",
    };
    let mut keys = vec![
        ("block_count", count(architecture.layers.len() + usize::from(architecture.mtp.is_some()))),
        ("context_length", count(architecture.context_length)),
        ("embedding_length", count(architecture.hidden_size)),
        ("vocab_size", count(architecture.vocab_size)),
        ("attention.head_count", count(attention.heads)),
        ("attention.head_count_kv", count(attention.kv_heads)),
        ("attention.key_length", count(attention.head_size)),
        ("attention.value_length", count(attention.head_size)),
        ("attention.layer_norm_rms_epsilon", Value::F32(architecture.norm_eps)),
    ];
    keys.extend(pooling.map(|Pooling::LastToken| ("pooling_type", Value::U32(LAST_TOKEN_POOLING))));
    keys.extend(feed_forward(architecture.feed_forward));
    keys.extend(rotary(rope, *family)?);
    if *family == Family::Qwen35 {
        keys.extend(hybrid(architecture)?);
    } else {
        let is_plain = !has_experts && architecture.mtp.is_none() && architecture.delta_net.is_none();
        ensure!(is_plain, unsupported(format!("llama.cpp's `{name}` has no experts, DeltaNet layers or MTP head")));
    }
    Ok([prefixed("general", [("architecture", name.into()), ("type", "model".into())]), prefixed(name, keys)].concat())
}

fn feed_forward(feed_forward: FeedForward) -> Keys {
    match feed_forward {
        FeedForward::Dense { width } => vec![("feed_forward_length", count(width))],
        FeedForward::Experts { count: experts, active, width, shared_width } => vec![
            ("expert_count", count(experts)),
            ("expert_used_count", count(active)),
            ("expert_feed_forward_length", count(width)),
            ("expert_shared_feed_forward_length", count(shared_width)),
        ],
    }
}

fn rotary(rope: &Rope, family: Family) -> Result<Keys> {
    let mut keys = vec![("rope.dimension_count", count(rope.dims)), ("rope.freq_base", Value::F32(rope.theta as f32))];
    let scaling = |kind: &str, factor: f64| {
        [("rope.scaling.type", kind.into()), ("rope.scaling.factor", Value::F32(factor as f32))]
    };
    match rope.scaling {
        None => {}
        Some(RopeScaling::Linear { factor }) => keys.extend(scaling("linear", factor)),
        Some(RopeScaling::Yarn { factor, original_context }) => {
            keys.extend(scaling("yarn", factor));
            keys.push(("rope.scaling.original_context_length", count(original_context)));
        }
        Some(RopeScaling::Llama3 { .. }) => {
            ensure!(family == Family::Llama, unsupported("llama.cpp has Llama 3's rotary scaling only for Llama"));
        }
    }
    Ok(keys)
}

/// Llama 3's scaling is a tensor: what each rotary frequency is divided by.
pub fn rope_factors(rope: &Rope) -> Option<Vec<f32>> {
    let RopeScaling::Llama3 { factor, original_context, low_frequency_factor: low, high_frequency_factor: high } =
        rope.scaling?
    else {
        return None;
    };
    let divisor = |pair: usize| {
        let wavelength = TAU * rope.theta.powf(2.0 * pair as f64 / rope.dims as f64);
        let unscaled = ((original_context as f64 / wavelength - low) / (high - low)).clamp(0.0, 1.0);
        ((1.0 - unscaled) / factor + unscaled).recip() as f32
    };
    Some((0..rope.dims / 2).map(divisor).collect())
}

fn hybrid(architecture: &Architecture) -> Result<Keys> {
    let Architecture { layers, rope, .. } = architecture;
    let delta = architecture.delta_net.ok_or_else(|| unsupported("llama.cpp's Qwen3.5 needs DeltaNet layers"))?;
    let interval = 1 + layers.iter().take_while(|&&kind| kind == LayerKind::DeltaNet).count();
    let is_regular = layers.iter().zip(1..).all(|(&kind, n)| (kind == LayerKind::Attention) == (n % interval == 0));
    ensure!(is_regular, unsupported("its attention layers do not come at a fixed interval"));
    let [time, row, column] = rope.sections.unwrap_or([rope.dims / 2, 0, 0]);
    let mut keys = vec![
        ("rope.dimension_sections", Value::I32s([time, row, column, 0].map(|pairs| pairs as i32).into())),
        ("full_attention_interval", count(interval)),
        ("ssm.conv_kernel", count(delta.conv_kernel)),
        ("ssm.state_size", count(delta.head_size)),
        ("ssm.group_count", count(delta.key_heads)),
        ("ssm.time_step_rank", count(delta.value_heads)),
        ("ssm.inner_size", count(delta.value_heads * delta.head_size)),
    ];
    keys.extend(architecture.mtp.map(|_| ("nextn_predict_layers", count(1))));
    Ok(keys)
}

pub fn vision_tower(vision: &Vision, hidden_size: usize, processor: &Json) -> Result<Metadata> {
    ensure!(
        (vision.channels, vision.temporal_patch_size, vision.merge_size) == (3, 2, 2),
        unsupported("llama.cpp's vision tower takes 3 channels, 2 frames a patch and patches merged 2 by 2")
    );
    // Every release of the family scales pixels to [-1, 1].
    let per_channel = |field: &str| match &processor[field] {
        Json::Null => Ok(Value::F32s(vec![0.5; 3])),
        values => serde_json::from_value::<[f32; 3]>(values.clone())
            .map(|values| Value::F32s(values.into()))
            .map_err(|_| unsupported(format!("its image processor's `{field}` is not three numbers"))),
    };
    let mut keys = vec![
        ("has_vision_encoder", Value::Bool(true)),
        ("projector_type", "qwen3vl_merger".into()),
        ("use_gelu", Value::Bool(true)),
        ("vision.image_size", count(vision.positions.isqrt() * vision.patch_size)),
        ("vision.patch_size", count(vision.patch_size)),
        ("vision.embedding_length", count(vision.width)),
        ("vision.feed_forward_length", count(vision.ffn_width)),
        ("vision.projection_dim", count(hidden_size)),
        ("vision.block_count", count(vision.depth)),
        ("vision.attention.head_count", count(vision.heads)),
        ("vision.attention.layer_norm_epsilon", Value::F32(1e-6)),
        ("vision.spatial_merge_size", count(vision.merge_size)),
        ("vision.image_mean", per_channel("image_mean")?),
        ("vision.image_std", per_channel("image_std")?),
        ("vision.is_deepstack_layers", Value::Bools(vec![false; vision.depth])),
    ];
    // An area, despite the first name.
    let min_pixels = processor["size"]["shortest_edge"].as_u64().or(processor["size"]["min_pixels"].as_u64());
    keys.extend(min_pixels.map(|pixels| ("vision.image_min_pixels", count(pixels as usize))));
    Ok([prefixed("general", [("architecture", "clip".into()), ("type", "mmproj".into())]), prefixed("clip", keys)]
        .concat())
}
