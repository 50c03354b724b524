//! The vision tower of an mmproj file.

use qconv_error::{Result, bail, ensure};
use qconv_format::{Architecture, Family, Vision};
use serde_json::{Value, json};

use super::keys::Keys;

const HINT: &str = "give --mmproj the mmproj file that was published with this model";

/// The tower's sizes, and its `preprocessor_config.json`.
pub(super) fn read(keys: &Keys, model: &Architecture) -> Result<(Vision, Value)> {
    ensure!(keys.text("general.architecture")? == Some("clip"), "it is not an mmproj file", hint = HINT);
    let kind = keys.text("clip.vision.projector_type")?.or(keys.text("clip.projector_type")?).unwrap_or("unnamed");
    if kind != "qwen3vl_merger" || model.family != Family::Qwen35 {
        bail!("its projector is `{}`, which a {} model cannot use", kind.escape_debug(), model.family, hint = HINT);
    }
    let key = |suffix: &str| format!("clip.vision.{suffix}");
    let required = |suffix: &str| keys.required_count(&key(suffix));
    let outputs = required("projection_dim")?;
    let width = model.hidden_size;
    ensure!(outputs == width, "it is for a model {outputs} wide, and this one is {width}", hint = HINT);
    keys.only("clip.use_gelu", &[1.0])?;
    keys.only("clip.use_silu", &[0.0])?;
    keys.only(&key("attention.layer_norm_epsilon"), &[1e-6])?;
    if keys.numbers(&key("is_deepstack_layers"))?.is_some_and(|flags| flags.contains(&1.0)) {
        return Err(keys.unsupported(&key("is_deepstack_layers")));
    }
    let patch_size = required("patch_size")?;
    let vision = Vision {
        depth: required("block_count")?,
        width: required("embedding_length")?,
        heads: required("attention.head_count")?,
        ffn_width: required("feed_forward_length")?,
        channels: 3,
        patch_size,
        temporal_patch_size: 2,
        merge_size: keys.count(&key("spatial_merge_size"))?.unwrap_or(2),
        positions: (required("image_size")? / patch_size.max(1)).saturating_pow(2),
    };
    let processor = json!({
        "image_mean": keys.numbers(&key("image_mean"))?,
        "image_std": keys.numbers(&key("image_std"))?,
        "size": {
            "shortest_edge": keys.count(&key("image_min_pixels"))?,
            "longest_edge": keys.count(&key("image_max_pixels"))?,
        },
    });
    Ok((vision, processor))
}
