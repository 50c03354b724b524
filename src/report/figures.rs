//! A model's size and quality, each figure with what it means.

use qconv_format::{Manifest, Quality, size};

use super::{percent, small_number};

/// A name, a value and its meaning.
type Figure = (&'static str, String, String);

pub fn tiles(manifest: &Manifest) -> String {
    let mut figures = vec![
        figure("Size", size(manifest.language_bytes()), "The language model. A GiB is 1024 MiB, or 1.07 GB."),
        figure("Bits per weight", format!("{:.2}", manifest.bits_per_weight()), "The mean. Most checkpoints have 16."),
    ];
    if manifest.architecture.vision.is_some() {
        figures.push(figure("Vision tower", size(manifest.vision_bytes()), "Reads images. Not part of the size."));
    }
    match &manifest.quality {
        Some(quality) => figures.extend(of_quality(quality)),
        None => figures.push(figure("Quality", "not measured".into(), "<code>qconv eval</code> measures it.")),
    }
    let tile =
        |(name, value, meaning): Figure| format!("<div><dt>{name}</dt><dd>{value}</dd><dd>{meaning}</dd></div>\n");
    let damage = manifest.quality.as_ref().and_then(Quality::damage_report);
    let damage = damage.map(|report| format!("<p><strong>This model is damaged.</strong> {report}</p>\n"));
    let tiles = String::from_iter(figures.into_iter().map(tile));
    format!("{}<dl class=\"tiles\">\n{tiles}</dl>\n", damage.unwrap_or_default())
}

fn figure(name: &'static str, value: String, meaning: impl Into<String>) -> Figure {
    (name, value, meaning.into())
}

fn of_quality(quality: &Quality) -> Vec<Figure> {
    let nats = |kld: f64| format!("{} nats", small_number(kld));
    let divergence = format!(
        "How far its predictions are from the source's, over {} tokens. 0 is no change, and usual sizes stay below 0.1.",
        quality.tokens
    );
    let perplexity =
        format!("How unsure it is of a text. Lower is better; the source has {:.2}.", quality.base_perplexity);
    let mut figures = vec![
        figure("Mean KL divergence", nats(quality.kld), divergence),
        figure("99th percentile", nats(quality.kld_p99), "One token in a hundred diverges more than this."),
    ];
    figures.extend(quality.long_context.as_ref().map(|long| {
        let meaning = format!("The mean divergence towards the end of {} tokens.", long.context);
        figure("At a long context", nats(long.kld), meaning)
    }));
    figures.push(figure("Same best token", percent(quality.top1), "How often it and the source pick the same token."));
    figures.push(figure("Perplexity", format!("{:.2}", quality.perplexity), perplexity));
    figures.extend(quality.mtp_acceptance.map(|share| {
        let base = quality.base_mtp_acceptance.map(|base| format!(" The source has {}.", percent(base)));
        let meaning = "How often a drafted token is kept, which changes only speed.";
        figure("MTP acceptance", percent(share), format!("{meaning}{}", base.unwrap_or_default()))
    }));
    figures
}
