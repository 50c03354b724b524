//! Recording what a model answers to a fixed input, and checking a loaded model against the record.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use qconv_format::{Architecture, FeedForward, Fingerprint, LayerSummary, Section, TensorSource, TopLogits};
use qconv_kernels::{Device, KvType, Matrix, PAGE_TOKENS, Precision, Routing};

use crate::batch::Batch;
use crate::{CacheSize, Layer, Model, Segment, Sequences, Tokenizer, streaming};

/// Ordinary text, because a model is steadier on it than on random ids.
const TEXT: &str = "A river leaves the hills, crosses the plain and reaches the sea, where its fresh water mixes with \
                    the tide.";
/// More than a page, so that paging is exercised.
const TOKENS: usize = 20;
/// The last tokens, whose logits are kept.
const SCORED: usize = 4;
const TOP_LOGITS: usize = 32;
const BUCKETS: usize = 4;

/// Largest relative distance from the record. Rounding on another device or cache type moves a few percent; a wrong
/// kernel or weight moves about 100%.
const TOLERANCE: f32 = 0.25;

/// Holds one layer at a time, and tells `progress` how many are done.
pub fn record(device: Arc<dyn Device>, source: &dyn TensorSource, progress: impl Fn(usize)) -> Result<Fingerprint> {
    let (architecture, tokens) = (source.architecture(), fixed_tokens(source));
    let load = |section| Layer::load(device.clone(), source, section, Precision::Reduced);
    let device = device.as_ref();
    let summarize_finite = |section: Section, residual: &Matrix, routing| {
        let summary = summarize(device, residual, routing)?;
        ensure!(summary.rms.iter().all(|rms| rms.is_finite()), "the output of {} is not finite", describe(section));
        Ok(summary)
    };
    let best_logits = |states: &Matrix| -> Result<Vec<TopLogits>> {
        let logits = streaming::logits(device, source, &last_rows(device, states))?;
        ensure!(logits.iter().all(|logit| logit.is_finite()), "the output head gives logits that are not finite");
        Ok(logits.chunks(architecture.vocab_size).map(best).collect())
    };

    let sequences = Sequences::new(device, architecture, &[tokens.len()]);
    let (mut residual, mut layers) = (streaming::embed(device, source, &tokens)?, Vec::new());
    for section in (0..architecture.layers.len()).map(Section::Layer) {
        let routing = load(section)?.forward(&mut residual, &sequences, None)?;
        layers.push(summarize_finite(section, &residual, routing)?);
        progress(layers.len());
    }
    let states = streaming::final_norm(device, source, &residual)?;
    let (mut mtp_layer, mut mtp_logits) = (None, Vec::new());
    if architecture.mtp.is_some() {
        let (head, embeddings) = (load(Section::Mtp)?, streaming::embed(device, source, &tokens[1..])?);
        let mut residual = head.mtp_residual(&head.mtp_input(&embeddings, &all_but_last_row(device, &states)));
        let routing = head.forward(&mut residual, &Sequences::for_mtp(device, architecture, &[tokens.len()]), None)?;
        mtp_layer = Some(summarize_finite(Section::Mtp, &residual, routing)?);
        mtp_logits = best_logits(&head.mtp_output(&residual))?;
    }
    Ok(Fingerprint { logits: best_logits(&states)?, tokens, layers, mtp_layer, mtp_logits })
}

/// Fails with the first layer whose output is far from the record. Recorded expert choices are replayed, since
/// rounding flips close routes.
pub fn check(model: &Model, kv_type: KvType, recorded: &Fingerprint) -> Result<()> {
    ensure!(
        fits(recorded, model.architecture()),
        "the manifest's fingerprint does not fit its architecture\nhint: {REMAKE}"
    );
    let (device, tokens) = (model.device(), recorded.tokens.as_slice());
    let pages: Vec<u32> = (0..).take(tokens.len().div_ceil(PAGE_TOKENS)).collect();
    let mut cache = model.new_cache(CacheSize { pages: pages.len(), slots: 1, kv_type })?;
    let mut check_layer =
        |index: usize, layer: &Layer, residual: &mut Matrix, batch: &Batch, recorded: &LayerSummary| {
            let forced = Some(recorded.experts.as_slice()).filter(|experts| !experts.is_empty());
            layer.step(residual, batch, &mut cache.layers[index], forced);
            let found = summarize(device, residual, None)?;
            let distance = [distance(&found.sketch, &recorded.sketch), distance(&found.rms, &recorded.rms)];
            let section = if index < model.layers.len() { Section::Layer(index) } else { Section::Mtp };
            distance.into_iter().try_for_each(|distance| judge(device, &describe(section), distance))
        };

    let segment = Segment { tokens, start: 0, pages: &pages, slot: 0, tentative: 0 };
    let (mut residual, rotary) = model.begin(&[segment]);
    let batch = Batch { spans: vec![segment.span()], rotary: &rotary };
    for (index, (layer, recorded)) in model.layers.iter().zip(&recorded.layers).enumerate() {
        check_layer(index, layer, &mut residual, &batch, recorded)?;
    }
    let states = model.final_norm(&residual);
    judge(device, "the output head", logit_distance(model, &states, &recorded.logits)?)?;
    if let Some((head, recorded_layer)) = model.mtp.as_ref().zip(recorded.mtp_layer.as_ref()) {
        let segment = Segment { tokens: &tokens[1..], start: 1, ..segment };
        let (embeddings, rotary) = model.begin(&[segment]);
        let mut residual = head.mtp_residual(&head.mtp_input(&embeddings, &all_but_last_row(device, &states)));
        let batch = Batch { spans: vec![segment.span()], rotary: &rotary };
        check_layer(model.layers.len(), head, &mut residual, &batch, recorded_layer)?;
        judge(
            device,
            "the MTP head's logits",
            logit_distance(model, &head.mtp_output(&residual), &recorded.mtp_logits)?,
        )?;
    }
    Ok(())
}

const REMAKE: &str = "make the artifact again from its source";

fn fixed_tokens(source: &dyn TensorSource) -> Vec<u32> {
    let mut tokens =
        Tokenizer::from_source(source).and_then(|tokenizer| tokenizer.encode_prompt(TEXT)).unwrap_or_default();
    tokens.extend(1..=TOKENS as u32);
    tokens[..TOKENS].iter().map(|token| token % source.architecture().vocab_size as u32).collect()
}

/// Whether running the record is safe: it comes from a file.
fn fits(recorded: &Fingerprint, architecture: &Architecture) -> bool {
    let length = recorded.tokens.len();
    let known = |tokens: &[u32]| tokens.iter().all(|&token| (token as usize) < architecture.vocab_size);
    let layer_fits = |layer: &LayerSummary, rows: usize| match architecture.feed_forward {
        FeedForward::Dense { .. } => layer.experts.is_empty(),
        FeedForward::Experts { count, active, .. } => {
            layer.experts.len() == rows * active && layer.experts.iter().all(|&expert| (expert as usize) < count)
        }
    };
    (SCORED + 1..=1024).contains(&length)
        && known(&recorded.tokens)
        && recorded.layers.len() == architecture.layers.len()
        && recorded.layers.iter().all(|layer| layer_fits(layer, length))
        && recorded.mtp_layer.as_ref().map_or(architecture.mtp.is_none(), |layer| layer_fits(layer, length - 1))
        && recorded.logits.iter().chain(&recorded.mtp_logits).all(|top| known(&top.tokens))
}

fn describe(section: Section) -> String {
    if let Section::Layer(index) = section { format!("layer {index}") } else { "the MTP layer".to_owned() }
}

fn judge(device: &dyn Device, part: &str, distance: f32) -> Result<()> {
    if distance <= TOLERANCE {
        return Ok(());
    }
    bail!(
        "on {}, {part} does not give the answer recorded with the model: it is {:.0}% off, and {:.0}% is allowed\n\
         hint: the hardware or this build computes wrongly; `--skip-check` runs the model anyway",
        device.name(),
        100.0 * distance,
        100.0 * TOLERANCE
    )
}

fn distance(found: &[f32], recorded: &[f32]) -> f32 {
    if found.len() != recorded.len() || found.is_empty() {
        return f32::INFINITY;
    }
    let error: f32 = found.iter().zip(recorded).map(|(found, recorded)| (found - recorded).powi(2)).sum();
    (error / recorded.iter().map(|value| value * value).sum::<f32>().max(f32::MIN_POSITIVE)).sqrt()
}

fn logit_distance(model: &Model, states: &Matrix, recorded: &[TopLogits]) -> Result<f32> {
    let logits = model.device().download(&model.logits(&last_rows(model.device(), states)))?;
    let rows = logits.chunks(model.architecture().vocab_size).zip(recorded);
    let found: Vec<f32> =
        rows.flat_map(|(logits, top)| top.tokens.iter().map(|&token| logits[token as usize])).collect();
    Ok(distance(&found, &recorded.iter().flat_map(|top| &top.logits).copied().collect::<Vec<_>>()))
}

/// The sketch is part of the format: column `c` goes to bucket `c % 4`, negated where `c * 0x9e3779b1` has bit 31 set.
fn summarize(device: &dyn Device, residual: &Matrix, routing: Option<Routing>) -> Result<LayerSummary> {
    let experts = routing.map(|routing| device.routes(&routing)).transpose()?.map(|routes| routes.experts);
    let mut summary = LayerSummary { rms: Vec::new(), sketch: Vec::new(), experts: experts.unwrap_or_default() };
    for row in device.download(residual)?.chunks(residual.columns()) {
        let rms = (row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / row.len() as f64).sqrt() as f32;
        let mut buckets = [0.0; BUCKETS];
        for (column, value) in row.iter().enumerate() {
            let negated = (column as u32).wrapping_mul(0x9e37_79b1) >> 31 == 1;
            buckets[column % BUCKETS] += if negated { -value } else { *value } / rms.max(f32::MIN_POSITIVE);
        }
        summary.rms.push(rms);
        summary.sketch.extend(buckets);
    }
    Ok(summary)
}

fn best(logits: &[f32]) -> TopLogits {
    let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
    tokens.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    tokens.truncate(TOP_LOGITS);
    TopLogits { logits: tokens.iter().map(|&token| logits[token as usize]).collect(), tokens }
}

fn last_rows(device: &dyn Device, states: &Matrix) -> Matrix {
    device.gather(&(states.rows() - SCORED..states.rows()).map(|row| (states, row)).collect::<Vec<_>>())
}

fn all_but_last_row(device: &dyn Device, states: &Matrix) -> Matrix {
    device.gather(&(0..states.rows() - 1).map(|row| (states, row)).collect::<Vec<_>>())
}
