//! Runs the recorded tokens through a loaded model, on the devices and kernels that serving will use.

use std::ops::Range;
use std::sync::Arc;

use qconv_error::{Error, Result, ensure};
use qconv_format::{Architecture, FeedForward, Fingerprint, LayerSummary, Section, TopLogits};
use qconv_kernels::{Inference, KvType, Matrix, PAGE_TOKENS};

use super::{SCORED, last_rows, summarize_rows};
use crate::batch::{on_each, rows_of, stack, text_positions};
use crate::model::Observer;
use crate::sharded_layer::ShardedLayer;
use crate::{CacheSize, Inputs, Model, Segment};

/// The relative size of a nudge: about that of rounding to 8 bits.
const NUDGE: f32 = 1.0 / 128.0;

/// The recorded choices of experts are replayed, since rounding flips close routes.
pub(super) struct Replay<'a> {
    pub model: &'a Model,
    pub recorded: &'a Fingerprint,
    /// The tokens as a server meets them: a prompt, a step with drafts, and a plain step.
    pub steps: [Range<usize>; 3],
    size: CacheSize,
    pages: Vec<u32>,
}

/// Replays the recorded experts of some rows, and keeps the residual stream after each layer.
struct Watch<'a> {
    recorded: &'a Fingerprint,
    rows: Range<usize>,
    residuals: Vec<Result<Vec<f32>, Error>>,
}

impl Observer for Watch<'_> {
    fn forced(&self, section: Section) -> Option<&[u32]> {
        match section {
            Section::Layer(index) => recorded_experts(&self.recorded.layers[index], &self.rows),
            _ => recorded_experts(self.recorded.mtp_layer.as_ref()?, &self.rows),
        }
    }

    fn after_layer(&mut self, device: &dyn Inference, residual: &Matrix) {
        self.residuals.push(device.download(residual));
    }
}

/// `None` for a dense layer.
fn recorded_experts<'a>(layer: &'a LayerSummary, rows: &Range<usize>) -> Option<&'a [u32]> {
    let active = layer.experts.len() / layer.rms.len();
    (active > 0).then(|| &layer.experts[rows.start * active..rows.end * active])
}

pub(super) struct Replayed {
    /// Its logits are those of the recorded tokens, and it has no experts.
    pub answers: Fingerprint,
    /// The residual stream before each layer, and after the last.
    pub residuals: Vec<Vec<f32>>,
}

impl<'a> Replay<'a> {
    pub(super) fn new(model: &'a Model, kv_type: KvType, recorded: &'a Fingerprint) -> Result<Self> {
        ensure!(
            fits(recorded, model.architecture()),
            "the manifest's fingerprint does not fit its architecture",
            hint = "make the artifact again from its source"
        );
        let length = recorded.tokens.len();
        let pages = length.div_ceil(PAGE_TOKENS);
        let size = CacheSize { pages, slots: 1, kv_type };
        let steps = [0..length - 4, length - 4..length - 1, length - 1..length];
        Ok(Self { model, recorded, steps, size, pages: (0..).take(pages).collect() })
    }

    /// With a seed, each value of the embeddings is nudged up or down.
    pub(super) fn run(&self, nudge_seed: Option<u64>) -> Result<Replayed> {
        let Self { model, recorded, .. } = *self;
        let main = model.device();
        let length = recorded.tokens.len();
        let mut embeddings = main.download(&model.embed(&[self.segment(&(0..length))]))?;
        nudge_seed.into_iter().for_each(|seed| nudge(&mut embeddings, seed));
        let mut cache = model.new_cache(self.size)?;
        let mut residuals = vec![Vec::new(); model.layers.len()];
        let mut states = Vec::new();
        for (rows, embeddings) in self.steps.iter().zip(self.upload(main, &embeddings)) {
            let segments = [self.segment(rows)];
            let inputs = Inputs { embeddings, positions: text_positions(&segments) };
            let mut watch = Watch { recorded, rows: rows.clone(), residuals: Vec::new() };
            states.push(model.forward_observed(&mut cache, &segments, inputs, &mut watch)?);
            if let drafts @ 1.. = segments[0].tentative {
                cache.accept(0, drafts);
            }
            residuals.iter_mut().zip(watch.residuals).try_for_each(|(all, more)| more.map(|more| all.extend(more)))?;
        }
        let states = stack(main, &states);
        let summarize = |residual: &Vec<f32>| summarize_rows(residual, states.columns());
        let mut answers = Fingerprint {
            tokens: recorded.tokens.clone(),
            layers: residuals.iter().map(summarize).collect(),
            logits: self.logits(&states, &recorded.logits)?,
            ..Fingerprint::default()
        };
        if model.has_mtp() {
            let segments = [self.segment(&(1..length))];
            let previous = rows_of(main, &states, 0..length - 1);
            let mut watch = Watch { recorded, rows: 0..length - 1, residuals: Vec::new() };
            let drafts = model.draft_observed(&mut cache, &segments, &model.inputs(&segments), &previous, &mut watch);
            answers.mtp_layer = watch.residuals.pop().transpose()?.as_ref().map(summarize);
            answers.mtp_logits = self.logits(&drafts, &recorded.mtp_logits)?;
        }
        residuals.insert(0, embeddings);
        Ok(Replayed { answers, residuals })
    }

    /// What one layer adds to `input`, piece by piece, each with the index of the part that computed it.
    pub(super) fn contributions(
        &self,
        index: usize,
        layer: &ShardedLayer,
        devices: &[Arc<dyn Inference>],
        input: &[f32],
    ) -> Result<Vec<(usize, Vec<f32>)>> {
        let lead = &*devices[layer.lead()];
        let mut caches = layer.new_caches(self.size)?;
        let mut pieces = Vec::new();
        let mut changes = Vec::new();
        for (mut residual, rows) in self.upload(lead, input).into_iter().zip(&self.steps) {
            let segments = [self.segment(rows)];
            let rotaries = self.model.rotaries(devices, &text_positions(&segments));
            let forced = recorded_experts(&self.recorded.layers[index], rows);
            let observe = &mut |part: usize, output: &Matrix| {
                pieces.push(layer.0[part].layer.device().download(output).map(|values| (part, values)));
            };
            layer.step(&mut residual, &mut Vec::new(), &on_each(&segments, &rotaries), &mut caches, forced, observe)?;
            if let drafts @ 1.. = segments[0].tentative {
                caches.iter_mut().for_each(|cache| cache.accept(0, drafts));
            }
            let pairs = lead.download(&residual)?.into_iter().zip(&input[rows.start * residual.columns()..]);
            changes.push(Ok((0, pairs.map(|(after, before)| after - before).collect())));
        }
        Ok(pieces.into_iter().chain(changes).collect::<Result<_, _>>()?)
    }

    /// A matrix for each step.
    fn upload(&self, device: &dyn Inference, values: &[f32]) -> [Matrix; 3] {
        let width = self.model.architecture().hidden_size;
        let of_step = |rows: &Range<usize>| values[rows.start * width..rows.end * width].to_vec();
        self.steps.each_ref().map(|rows| device.upload(rows.len(), width, of_step(rows)))
    }

    fn segment(&self, rows: &Range<usize>) -> Segment<'_> {
        let tentative = if *rows == self.steps[1] { rows.len() - 1 } else { 0 };
        let tokens = &self.recorded.tokens[rows.clone()];
        Segment { tokens, start: rows.start, pages: &self.pages, slot: 0, tentative }
    }

    fn logits(&self, states: &Matrix, recorded: &[TopLogits]) -> Result<Vec<TopLogits>> {
        let main = self.model.device();
        Ok(pick(&main.download(&self.model.logits(&last_rows(main, states)))?, recorded))
    }
}

/// From the last rows' logits, those of the recorded tokens.
pub(super) fn pick(logits: &[f32], recorded: &[TopLogits]) -> Vec<TopLogits> {
    let of_row = |(row, TopLogits { tokens, .. }): (&[f32], &TopLogits)| TopLogits {
        logits: tokens.iter().map(|&token| row[token as usize]).collect(),
        tokens: tokens.clone(),
    };
    logits.chunks(logits.len() / SCORED).zip(recorded).map(of_row).collect()
}

fn nudge(values: &mut [f32], seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    values.iter_mut().for_each(|value| *value *= if random.bool() { 1.0 + NUDGE } else { 1.0 - NUDGE });
}

/// Whether running the record is safe: it comes from a file.
fn fits(recorded: &Fingerprint, architecture: &Architecture) -> bool {
    let length = recorded.tokens.len();
    let known = |tokens: &[u32]| tokens.iter().all(|&token| (token as usize) < architecture.vocab_size);
    let layer_fits = |layer: &LayerSummary, network, rows: usize| match network {
        _ if layer.rms.len() != rows => false,
        FeedForward::Dense { .. } => layer.experts.is_empty(),
        FeedForward::Experts { count, active, .. } => {
            layer.experts.len() == rows * active && layer.experts.iter().all(|&expert| (expert as usize) < count)
        }
    };
    let head_fits = |layer| layer_fits(layer, architecture.feed_forward_in(Section::Mtp), length - 1);
    (SCORED + 1..=1024).contains(&length)
        && known(&recorded.tokens)
        && recorded.layers.len() == architecture.layers.len()
        && recorded.layers.iter().all(|layer| layer_fits(layer, architecture.feed_forward, length))
        // A head that is not loaded is not replayed, and one from another model has no record.
        && (architecture.mtp.is_none() || recorded.mtp_layer.as_ref().is_none_or(head_fits))
        && recorded.logits.iter().chain(&recorded.mtp_logits).all(|top| known(&top.tokens))
}
