//! Recording what a model answers to a fixed input, and checking a loaded model against the record.

mod check;
mod coarse_cache;
mod replay;
mod tower;

use std::sync::Arc;

pub use check::check;
use qconv_error::{Result, ensure};
use qconv_format::{Fingerprint, LayerSummary, Section, TensorSource, TopLogits};
use qconv_kernels::{Inference, Matrix, Precision};
pub use tower::check_tower;

use crate::Tokenizer;
use crate::batch::{rows_of, stack};
use crate::streaming::{self, LoadedSection, Trace};

/// Ordinary text, because a model is steadier on it than on random ids.
const TEXT: &str = "A river leaves the hills, crosses the plain and reaches the sea, where its fresh water mixes with \
                    the tide.";
/// More than a page, so that paging is exercised.
const TOKENS: usize = 20;
/// The last tokens, whose logits are kept.
const SCORED: usize = 4;
const TOP_LOGITS: usize = 32;
const BUCKETS: usize = 4;

/// Holds one layer at a time, and tells `progress` how many are done.
pub fn record(device: Arc<dyn Inference>, source: &dyn TensorSource, progress: impl Fn(usize)) -> Result<Fingerprint> {
    let architecture = source.architecture();
    let sequences = [fixed_tokens(source)];
    let mut record = Fingerprint { tokens: sequences[0].clone(), ..Fingerprint::default() };
    let mut stream = None;
    for section in streaming::language_sections(architecture) {
        let loaded = LoadedSection::load(device.clone(), source, section, Precision::Reduced)?;
        let trace = loaded.forward(&sequences, stream)?;
        match section {
            Section::Layer(index) => {
                record.layers.push(summarize(&*device, section, &trace)?);
                progress(index + 1);
            }
            Section::Output => record.logits = top_logits(&*device, source, trace.output())?,
            Section::Mtp => {
                record.mtp_layer = Some(summarize(&*device, section, &trace)?);
                record.mtp_logits = top_logits(&*device, source, trace.output())?;
            }
            Section::Embedding | Section::Vision => {}
        }
        stream = Some(stack(&*device, [trace.output()]));
    }
    drop(stream);
    Ok(Fingerprint { vision: tower::record(device, source)?, ..record })
}

fn top_logits(device: &dyn Inference, source: &dyn TensorSource, states: &Matrix) -> Result<Vec<TopLogits>> {
    let logits = streaming::logits(device, source, &last_rows(device, states))?;
    ensure!(logits.iter().all(|logit| logit.is_finite()), "the output head gives logits that are not finite");
    Ok(logits.chunks(source.architecture().vocab_size).map(best).collect())
}

fn fixed_tokens(source: &dyn TensorSource) -> Vec<u32> {
    let mut tokens =
        Tokenizer::from_source(source).and_then(|tokenizer| tokenizer.encode_prompt(TEXT, None)).unwrap_or_default();
    tokens.extend(1..=TOKENS as u32);
    tokens[..TOKENS].iter().map(|token| token % source.architecture().vocab_size as u32).collect()
}

fn describe(section: Section) -> String {
    if let Section::Layer(index) = section { format!("layer {index}") } else { "the MTP layer".to_owned() }
}

fn summarize(device: &dyn Inference, section: Section, trace: &Trace) -> Result<LayerSummary> {
    let residual = trace.last_residual();
    let mut summary = summarize_rows(&device.download(residual)?, residual.columns());
    ensure!(summary.rms.iter().all(|rms| rms.is_finite()), "the output of {} is not finite", describe(section));
    for experts in trace.sublayers.iter().flat_map(|sublayer| &sublayer.hidden.experts) {
        summary.experts = device.routes(&experts.router.routing)?.experts;
    }
    Ok(summary)
}

/// The sketch is part of the format: column `c` goes to bucket `c % 4`, negated where `c * 0x9e3779b1` has bit 31 set.
fn summarize_rows(values: &[f32], width: usize) -> LayerSummary {
    let mut summary = LayerSummary { rms: Vec::new(), sketch: Vec::new(), experts: Vec::new() };
    for row in values.chunks(width) {
        let rms = (row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / row.len() as f64).sqrt() as f32;
        let mut buckets = [0.0; BUCKETS];
        for (column, value) in row.iter().enumerate() {
            let negated = (column as u32).wrapping_mul(0x9e37_79b1) >> 31 == 1;
            buckets[column % BUCKETS] += if negated { -value } else { *value } / rms.max(f32::MIN_POSITIVE);
        }
        summary.rms.push(rms);
        summary.sketch.extend(buckets);
    }
    summary
}

fn best(logits: &[f32]) -> TopLogits {
    let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
    tokens.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    tokens.truncate(TOP_LOGITS);
    TopLogits { logits: tokens.iter().map(|&token| logits[token as usize]).collect(), tokens }
}

fn last_rows(device: &dyn Inference, states: &Matrix) -> Matrix {
    rows_of(device, states, states.rows() - SCORED..states.rows())
}
