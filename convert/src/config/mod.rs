//! A Hugging Face `config.json` as an [`Architecture`].

mod fields;
mod rope;

use qconv_error::{Error, Result, bail, ensure};
use qconv_format::{Architecture, Attention, DeltaNet, Family, FeedForward, LayerKind, Mtp, RopeScaling, Vision};
use serde_json::Value;

pub use fields::parse_object;
pub(crate) use fields::{Fields, RESTORE_HINT, refuse_lfs_pointer, without_bom};

/// Comes with every refusal of a checkpoint that another tool has quantized.
pub const ORIGINAL_HINT: &str = "use the bf16 original that this model was made from";

/// Rows and columns of FP8 weights that share one scale, unless the config says otherwise.
const FP8_BLOCK: [usize; 2] = [128, 128];

/// Keeps a wrong layer count from allocating before the architecture is validated.
pub(crate) const MAX_LAYERS: usize = 1 << 16;

/// The architecture that a `config.json` declares. Refuses what qconv cannot run, and quantized models.
///
/// A checkpoint's tensors can overrule the MTP head, the vision tower and the tied embedding.
pub fn parse_config(bytes: &[u8]) -> Result<Architecture> {
    Ok(Config::parse(bytes)?.architecture)
}

pub(crate) struct Config {
    pub architecture: Architecture,
    pub fp8_block: [usize; 2],
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut object = parse_object(bytes)?;
        object.values_mut().for_each(tidy_names);
        let top = Fields::new(&object);
        let (family, has_experts) = family(&top)?;
        let text = top.object("text_config")?.unwrap_or_else(|| top.clone());
        let fp8_block = fp8_block(&top.or(&text))?;
        let architecture = architecture(&top, &text, family, has_experts)?;
        architecture.validate().map_err(|error| Error::from(error).with_hint(RESTORE_HINT))?;
        Ok(Self { architecture, fp8_block })
    }
}

/// Every string that is read is a name in lower case, which a hand may have typed otherwise.
fn tidy_names(value: &mut Value) {
    match value {
        Value::String(name) => *name = name.trim().to_lowercase(),
        Value::Array(items) => items.iter_mut().for_each(tidy_names),
        Value::Object(fields) => fields.values_mut().for_each(tidy_names),
        _ => {}
    }
}

/// The family, and whether its feed-forward networks are mixtures of experts.
fn family(top: &Fields) -> Result<(Family, bool)> {
    Ok(match top.required("model_type")? {
        "qwen3_5" | "qwen3_5_text" => (Family::Qwen35, false),
        "qwen3_5_moe" | "qwen3_5_moe_text" => (Family::Qwen35, true),
        "qwen3" => (Family::Qwen3, false),
        "qwen2" => (Family::Qwen2, false),
        "llama" => (Family::Llama, false),
        other => bail!(
            "the architecture `{}` is not supported",
            other.escape_debug(),
            hint = "qconv reads Qwen3.5, 3.6 and 3.8 (qwen3_5, qwen3_5_moe), and qwen3, qwen2 and llama models"
        ),
    })
}

/// Block-scaled FP8 is the one quantization that is read: it is how Qwen releases some models.
fn fp8_block(config: &Fields) -> Result<[usize; 2]> {
    ensure!(
        !config.has("quantization"),
        "this is an MLX checkpoint: it has a `quantization` key",
        hint = ORIGINAL_HINT
    );
    let Some(quantization) = config.object("quantization_config")? else { return Ok(FP8_BLOCK) };
    let method = quantization.optional("quant_method")?.unwrap_or("an unnamed method");
    ensure!(method == "fp8", "the model is already quantized, with {}", method.escape_debug(), hint = ORIGINAL_HINT);
    match quantization.optional::<Vec<usize>>("weight_block_size")?.as_deref() {
        Some(&[rows, columns]) if rows > 0 && columns > 0 => Ok([rows, columns]),
        _ => bail!(
            "the model is already quantized, with fp8 that has no usable `weight_block_size`",
            hint = ORIGINAL_HINT
        ),
    }
}

fn architecture(top: &Fields, text: &Fields, family: Family, has_experts: bool) -> Result<Architecture> {
    text.only("hidden_act", &["silu", "swish"])?;
    text.only("mlp_bias", &[false])?;
    let hybrid = family == Family::Qwen35;
    let hidden_size = text.required("hidden_size")?;
    let attention = attention(text, family, hidden_size)?;
    let declared_context = text.required("max_position_embeddings")?;
    let rope = rope::parse(top, text, family, attention.head_size, declared_context)?;
    let context_length = match rope.scaling {
        // Model cards switch YaRN on without raising `max_position_embeddings`.
        Some(RopeScaling::Yarn { factor, original_context }) => {
            declared_context.max((factor * original_context as f64) as usize)
        }
        _ => declared_context,
    };
    let has_mtp = hybrid && text.or(top).optional("mtp_num_hidden_layers")?.unwrap_or(0) > 0usize;
    let vision_config = top.object("vision_config")?.filter(|_| hybrid);
    Ok(Architecture {
        family,
        hidden_size,
        vocab_size: text.required("vocab_size")?,
        context_length,
        norm_eps: text.optional("rms_norm_eps")?.unwrap_or(1e-6f64) as f32,
        tied_embeddings: top.or(text).optional("tie_word_embeddings")?.unwrap_or(false),
        layers: layers(text, family, context_length)?,
        attention,
        rope,
        delta_net: hybrid.then(|| delta_net(text)).transpose()?,
        feed_forward: feed_forward(text, has_experts)?,
        mtp: has_mtp.then_some(Mtp { layer: LayerKind::Attention, experts: None }),
        vision: vision_config.as_ref().map(vision).transpose()?,
    })
}

fn attention(text: &Fields, family: Family, hidden_size: usize) -> Result<Attention> {
    // Qwen2 always has its three biases. In the others this key also puts one on the output.
    if family != Family::Qwen2 {
        text.only("attention_bias", &[false])?;
    }
    let gated = family == Family::Qwen35;
    text.only("attn_output_gate", &[gated])?;
    let heads: usize = text.required("num_attention_heads")?;
    let default_head_size = match family {
        Family::Qwen35 => 256,
        Family::Qwen3 => 128,
        Family::Qwen2 | Family::Llama => hidden_size / heads.max(1),
    };
    Ok(Attention {
        heads,
        kv_heads: text.optional("num_key_value_heads")?.unwrap_or(heads),
        head_size: text.optional("head_dim")?.unwrap_or(default_head_size),
        gated,
        qk_norm: matches!(family, Family::Qwen35 | Family::Qwen3),
        qkv_bias: family == Family::Qwen2,
    })
}

fn layers(text: &Fields, family: Family, context: usize) -> Result<Vec<LayerKind>> {
    let count: usize = text.required("num_hidden_layers")?;
    ensure!(count <= MAX_LAYERS, "`num_hidden_layers` is {count}, more than any model has", hint = RESTORE_HINT);
    let names = match text.optional::<Vec<&str>>("layer_types")? {
        Some(names) => names,
        None => implied_layer_types(text, family, count)?,
    };
    ensure!(
        names.len() == count,
        "`layer_types` has {} entries, but `num_hidden_layers` is {count}",
        names.len(),
        hint = RESTORE_HINT
    );
    let window_is_whole_context = text.optional("sliding_window")?.is_some_and(|window: usize| window >= context);
    let kind = |(index, name): (usize, &str)| match name {
        "full_attention" => Ok(LayerKind::Attention),
        "sliding_attention" if window_is_whole_context => Ok(LayerKind::Attention),
        "linear_attention" if family == Family::Qwen35 => Ok(LayerKind::DeltaNet),
        _ => bail!(
            "layer {index} uses `{}`, which qconv does not support",
            name.escape_debug(),
            hint = "use a model without such layers"
        ),
    };
    names.into_iter().enumerate().map(kind).collect()
}

/// The `layer_types` that transformers derives for a config without them.
fn implied_layer_types(text: &Fields, family: Family, count: usize) -> Result<Vec<&'static str>> {
    let mut names = vec!["full_attention"; count];
    if family == Family::Qwen35 {
        let interval = text.optional("full_attention_interval")?.unwrap_or(4);
        ensure!(interval > 0, text.unsupported("full_attention_interval"));
        names.chunks_mut(interval).for_each(|group| {
            group.iter_mut().take(interval - 1).for_each(|name| *name = "linear_attention");
        });
    } else if family != Family::Llama && text.optional("use_sliding_window")? == Some(true) {
        let first = text.optional("max_window_layers")?.unwrap_or(28);
        names.iter_mut().skip(first).for_each(|name| *name = "sliding_attention");
    }
    Ok(names)
}

fn delta_net(text: &Fields) -> Result<DeltaNet> {
    text.only("output_gate_type", &["swish", "silu"])?;
    let head_size = text.required("linear_key_head_dim")?;
    text.only("linear_value_head_dim", &[head_size])?;
    Ok(DeltaNet {
        key_heads: text.required("linear_num_key_heads")?,
        value_heads: text.required("linear_num_value_heads")?,
        head_size,
        conv_kernel: text.required("linear_conv_kernel_dim")?,
    })
}

fn feed_forward(text: &Fields, has_experts: bool) -> Result<FeedForward> {
    if !has_experts {
        return Ok(FeedForward::Dense { width: text.required("intermediate_size")? });
    }
    text.only("norm_topk_prob", &[true])?;
    text.only("mlp_only_layers", &[&Value::Array(Vec::new())])?;
    Ok(FeedForward::Experts {
        count: text.required("num_experts")?,
        active: text.required("num_experts_per_tok")?,
        width: text.required("moe_intermediate_size")?,
        shared_width: text.required("shared_expert_intermediate_size")?,
    })
}

fn vision(config: &Fields) -> Result<Vision> {
    config.only("hidden_act", &["gelu_pytorch_tanh"])?;
    config.only("deepstack_visual_indexes", &[&Value::Array(Vec::new())])?;
    Ok(Vision {
        depth: config.required("depth")?,
        width: config.required("hidden_size")?,
        heads: config.required("num_heads")?,
        ffn_width: config.required("intermediate_size")?,
        channels: config.optional("in_channels")?.unwrap_or(3),
        patch_size: config.required("patch_size")?,
        temporal_patch_size: config.required("temporal_patch_size")?,
        merge_size: config.required("spatial_merge_size")?,
        positions: config.required("num_position_embeddings")?,
    })
}
