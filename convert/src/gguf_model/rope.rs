//! Rotary settings, from keys and from the tensor in which llama.cpp keeps Llama 3's scaling.

use std::f64::consts::TAU;

use qconv_error::{Result, bail, ensure};
use qconv_format::{Architecture, Rope, RopeScaling};
use qconv_kernels::blocks;

use super::files::Files;
use super::keys::Keys;
use crate::export::rope_factors;

pub(super) const FACTORS: &str = "rope_freqs.weight";
/// In every release of Llama 3.
const LLAMA3_CONTEXT: usize = 8192;

/// Without any scaling.
pub(super) fn read(keys: &Keys, name: &str, has_sections: bool, head_size: usize) -> Result<Rope> {
    let key = |suffix: &str| format!("{name}.rope.{suffix}");
    let mut sections = None;
    if has_sections {
        keys.only_text(&key("section_order"), &["tyxz"])?;
        sections = match keys.numbers(&key("dimension_sections"))?.as_deref() {
            Some(&[time, row, column] | &[time, row, column, 0.0]) => Some([time, row, column].map(|it| it as usize)),
            Some(_) => return Err(keys.unsupported(&key("dimension_sections"))),
            None => bail!("it has no `{}`", key("dimension_sections")),
        };
    }
    let dims = keys.count(&key("dimension_count"))?.unwrap_or(head_size);
    Ok(Rope { dims, theta: keys.number(&key("freq_base"))?.unwrap_or(10_000.0), sections, scaling: None })
}

pub(super) fn scaling(files: &Files, name: &str, unscaled: &Architecture) -> Result<Option<RopeScaling>> {
    let keys = &files.keys;
    let key = |suffix: &str| format!("{name}.rope.scaling.{suffix}");
    let older_factor = keys.number(&format!("{name}.rope.scale_linear"))?;
    let factor = keys.number(&key("factor"))?.or(older_factor).filter(|factor| ![0.0, 1.0].contains(factor));
    let original_context = keys.count(&key("original_context_length"))?.unwrap_or(unscaled.context_length);
    let by_keys = match keys.text(&key("type"))?.unwrap_or("linear") {
        "none" => None,
        "linear" => factor.map(|factor| RopeScaling::Linear { factor }),
        "yarn" => factor.map(|factor| RopeScaling::Yarn { factor, original_context }),
        _ => return Err(keys.unsupported(&key("type"))),
    };
    let amplitude = 1.0 + 0.1 * factor.unwrap_or(1.0).ln();
    let defaults: [(&str, &[f64]); 7] = [
        ("attn_factor", &[1.0]),
        ("yarn_attn_factor", &[amplitude]),
        ("yarn_ext_factor", &[-1.0, 1.0]),
        ("yarn_beta_fast", &[32.0]),
        ("yarn_beta_slow", &[1.0]),
        ("yarn_log_multiplier", &[0.0]),
        ("yarn_truncate", &[1.0]),
    ];
    defaults.into_iter().try_for_each(|(suffix, neutral)| keys.only(&key(suffix), neutral))?;

    // They change nothing that a plan shows.
    let Some(stored) = files.tensors.get(FACTORS).filter(|stored| stored.is_fetched()) else { return Ok(by_keys) };
    let pairs = unscaled.rope.dims / 2;
    ensure!(stored.shape == [pairs] && by_keys.is_none(), "its `{FACTORS}` does not suit its other rotary settings");
    match llama3(&unscaled.rope, &blocks::decode(stored.dtype, &stored.read(0..pairs)?)) {
        Some(scaling) => Ok(Some(scaling)),
        None => bail!(
            "its `{FACTORS}` scales positions otherwise than Llama 3 does, which qconv does not apply",
            hint = "take a file without this setting"
        ),
    }
}

/// The scaling that divides the frequencies by these.
fn llama3(rope: &Rope, divisors: &[f32]) -> Option<RopeScaling> {
    let factor = f64::from(divisors.iter().copied().fold(1.0, f32::max));
    // Between the ends, the share that stays unscaled is a straight line in the turns over the original context.
    let point = |(pair, &divisor): (usize, &f32)| {
        let turns = LLAMA3_CONTEXT as f64 * rope.theta.powf(-2.0 * pair as f64 / rope.dims as f64) / TAU;
        let share = (factor / f64::from(divisor) - 1.0) / (factor - 1.0);
        (share > 0.0 && share < 1.0).then_some((turns, share))
    };
    let between: Vec<_> = divisors.iter().enumerate().filter_map(point).collect();
    let fitted = between.first().zip(between.last()).map(|(first, last)| {
        let span = (first.0 - last.0) / (first.1 - last.1);
        (last.0 - last.1 * span, last.0 + (1.0 - last.1) * span)
    });
    let scaling = |(low_frequency_factor, high_frequency_factor)| RopeScaling::Llama3 {
        factor,
        original_context: LLAMA3_CONTEXT,
        low_frequency_factor,
        high_frequency_factor,
    };
    [(1.0, 4.0)].into_iter().chain(fitted).map(scaling).find(|&scaling| {
        let expected = rope_factors(&Rope { scaling: Some(scaling), ..rope.clone() }).unwrap_or_default();
        expected.iter().zip(divisors).all(|(expected, found)| (found / expected - 1.0).abs() < 1e-4)
    })
}
