//! An artifact and its quality, in words.

use std::collections::BTreeMap;

use qconv_error::error;
use qconv_format::{FeedForward, Manifest, Quality, Section, size};
use qconv_kernels::DType;

use crate::comparison::{kld, with_error};
use crate::output::{Table, warn};
use crate::report::percent;

pub fn of_artifact(path: &str, manifest: &Manifest) -> Table {
    let provenance = &manifest.provenance;
    let mut table = Table::default();
    table.add("path", path);
    if let (Some(repository), Some(commit)) = (&provenance.repository, &provenance.commit) {
        table.add("source", format_args!("{repository}@{commit}"));
    }
    if provenance.recipe.contains_key(qconv_format::ADAPTER) {
        let pulled = provenance.adapter_repository().map(|(repository, commit)| format!("{repository}@{commit}"));
        table.add("adapter", pulled.unwrap_or("a local folder".into()));
    }
    if let Some((file, dtype)) = provenance.source_gguf() {
        table.add("source file", format_args!("{file}, mostly {dtype}"));
    }
    table.add("model", traits(manifest));
    add_sizes(&mut table, manifest.language_bytes(), manifest.bits_per_weight(), manifest.vision_bytes());

    let mut types = BTreeMap::new();
    for tensor in
        manifest.tensors.iter().filter(|tensor| tensor.role.is_quantizable() && tensor.section != Section::Vision)
    {
        *types.entry(tensor.dtype).or_default() += 1;
    }
    table.add("types", type_counts(&types));
    if let Some(calibration) = &provenance.calibration {
        table.add("calibration", calibration_amount(calibration.tokens, calibration.tokens_per_column));
        if calibration.pooled_experts > 0 {
            table.add("rare experts", format_args!("{} got a pooled estimate", calibration.pooled_experts));
        }
        if !calibration.uncalibrated.is_empty() {
            table.add("uncalibrated", calibration.uncalibrated.join(", "));
        }
    }
    if let Some(quality) = &manifest.quality {
        add_quality(&mut table, quality);
    }
    table
}

pub fn traits(manifest: &Manifest) -> String {
    let architecture = &manifest.architecture;
    let mut traits = vec![
        architecture.family.to_string(),
        format!("{:.1}M weights", manifest.language_weights() as f64 / 1e6),
        format!("{} layers", architecture.layers.len()),
    ];
    if let FeedForward::Experts { count, active, .. } = architecture.feed_forward {
        traits.push(format!("{active} of {count} experts"));
    }
    traits.extend(architecture.mtp.map(|_| "MTP head".into()));
    traits.join(", ")
}

pub fn add_sizes(table: &mut Table, language_bytes: u64, bits_per_weight: f64, vision_bytes: u64) {
    table.add("size", format_args!("{}, {bits_per_weight:.2} bits per weight", size(language_bytes)));
    if vision_bytes > 0 {
        table.add("vision tower", size(vision_bytes));
    }
}

pub fn type_counts(types: &BTreeMap<DType, usize>) -> String {
    types.iter().map(|(dtype, count)| format!("{count} {dtype}")).collect::<Vec<_>>().join(", ")
}

pub fn calibration_amount(tokens: usize, per_column: f64) -> String {
    format!("{tokens} tokens, {per_column:.1} per column of the widest matrix")
}

pub fn add_quality(table: &mut Table, quality: &Quality) {
    let Quality { kld_p99, perplexity, base_perplexity, tokens, .. } = quality;
    let verdict = if quality.is_damaged() { ": the model is damaged" } else { "" };
    let mean = kld(quality.kld, quality.kld_error);
    table.add(
        "KL divergence",
        format_args!("{mean} over {tokens} tokens, {kld_p99:.4} at the 99th percentile{verdict}"),
    );
    if let Some(long) = &quality.long_context {
        let mean = kld(long.kld, long.kld_error);
        table.add("at long context", format_args!("{mean} over the last {} of {} tokens", long.tokens, long.context));
    }
    table
        .add("same best token", with_error(quality.top1, quality.top1_error, percent))
        .add("perplexity", format_args!("{perplexity:.3}; the source has {base_perplexity:.3}"));
    if let Some(share) = quality.mtp_acceptance {
        let base = quality.base_mtp_acceptance.map(|base| format!("; the source has {:.1}%", 100.0 * base));
        table.add("MTP acceptance", format_args!("{:.1}%{}", 100.0 * share, base.unwrap_or_default()));
    }
}

pub fn warn_of_damage(quality: Option<&Quality>) {
    let Some((quality, report)) = quality.zip(quality.and_then(Quality::damage_report)) else { return };
    let pattern = quality.damaged_section().and_then(|section| match section {
        Section::Embedding => Some("^token_embd".to_owned()),
        Section::Layer(index) => Some(format!("^blk\\.{index}\\.")),
        // A tied head is the embedding.
        Section::Output => Some("^output|^token_embd".to_owned()),
        Section::Mtp | Section::Vision => None,
    });
    let wider = pattern.map(|pattern| format!(", or keep the worst part wider with --set '{pattern}=q8_0'"));
    let wider = wider.unwrap_or_default();
    warn(error!("this model is damaged. {report}", hint = "quantize it with more --bits{wider}"));
}
