//! Runs the recorded tokens through a loaded model, on the devices and kernels that serving will use.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow, ensure};
use qconv_format::{Architecture, FeedForward, Fingerprint, LayerSummary, Section, TensorSource, TopLogits};
use qconv_kernels::{Cpu, Device, KvType, Matrix, PAGE_TOKENS, Precision};

use super::{BUCKETS, SCORED, describe, last_rows, summarize};
use crate::batch::{on_each, text_positions};
use crate::cache::LayerCache;
use crate::model::{Stream, rows_of};
use crate::shared_layer::{Observer, SharedLayer};
use crate::{CacheSize, Model, Segment};

/// Largest relative distance from the record. Rounding on another device or cache type moves a few percent; a wrong
/// kernel or weight moves about 100%.
const TOLERANCE: f32 = 0.25;

/// Fails if an output is far from the record, and names the layer that moved it most and that layer's devices.
/// Recorded expert choices are replayed, since rounding flips close routes.
pub fn check(model: &Model, kv_type: KvType, recorded: &Fingerprint) -> Result<()> {
    Check::new(model, kv_type, recorded, None)?.run()
}

/// [`check`] that can also tell which of a layer's devices is wrong, by computing its share from `source` on the CPU.
pub fn check_against(model: &Model, kv_type: KvType, recorded: &Fingerprint, source: &dyn TensorSource) -> Result<()> {
    Check::new(model, kv_type, recorded, Some(source))?.run()
}

struct Check<'a> {
    model: &'a Model,
    recorded: &'a Fingerprint,
    source: Option<&'a dyn TensorSource>,
    size: CacheSize,
    pages: Vec<u32>,
    /// The tokens as a server meets them: a prompt, a step with drafts, and a plain step.
    steps: [Range<usize>; 3],
}

/// The layer that has added the most distance so far.
struct Suspect {
    index: usize,
    added: f32,
    /// Its input in each step, if several devices share it.
    inputs: Vec<Vec<f32>>,
}

impl<'a> Check<'a> {
    fn new(
        model: &'a Model,
        kv_type: KvType,
        recorded: &'a Fingerprint,
        source: Option<&'a dyn TensorSource>,
    ) -> Result<Self> {
        ensure!(
            fits(recorded, model.architecture()),
            "the manifest's fingerprint does not fit its architecture\nhint: make the artifact again from its source"
        );
        let (length, pages) = (recorded.tokens.len(), recorded.tokens.len().div_ceil(PAGE_TOKENS));
        let (size, steps) =
            (CacheSize { pages, slots: 1, kv_type }, [0..length - 4, length - 4..length - 1, length - 1..length]);
        Ok(Self { model, recorded, source, size, pages: (0..).take(pages).collect(), steps })
    }

    fn segment(&self, rows: &Range<usize>) -> Segment<'_> {
        let tentative = if *rows == self.steps[1] { rows.len() - 1 } else { 0 };
        Segment {
            tokens: &self.recorded.tokens[rows.clone()],
            start: rows.start,
            pages: &self.pages,
            slot: 0,
            tentative,
        }
    }

    fn run(&self) -> Result<()> {
        let (model, home) = (self.model, self.model.device());
        let embed = |rows| Stream { residual: model.embed(&[self.segment(rows)]), device: 0 };
        let mut streams: Vec<Stream> = self.steps.iter().map(embed).collect();
        let (mut suspect, mut before) = (Suspect { index: 0, added: f32::MIN, inputs: Vec::new() }, 0.0);
        for (index, layer) in model.layers.iter().enumerate() {
            streams = streams.into_iter().map(|stream| model.moved(stream, layer.lead())).collect::<Result<_, _>>()?;
            let (lead, mut residuals) =
                (&*model.devices[layer.lead()], streams.iter_mut().map(|it| &mut it.residual).collect::<Vec<_>>());
            let inputs = residuals.iter().filter(|_| layer.0.len() > 1).map(|residual| lead.download(residual));
            let inputs = inputs.collect::<Result<_, _>>()?;
            self.run_layer(index, layer, &model.devices, &mut residuals, &mut |_, _| {})?;
            let mut off = 0f32;
            for (residual, rows) in residuals.iter().zip(&self.steps) {
                off = off.max(layer_distance(&summarize(lead, residual, None)?, &self.recorded.layers[index], rows));
            }
            if off - before > suspect.added {
                suspect = Suspect { index, added: off - before, inputs };
            }
            if off > TOLERANCE {
                return Err(mismatch(&self.blame(&suspect)?, &describe(Section::Layer(suspect.index)), off));
            }
            before = off;
        }
        let streams = streams.into_iter().map(|stream| model.moved(stream, 0)).collect::<Result<Vec<_>, _>>()?;
        let rows =
            streams.iter().flat_map(|Stream { residual, .. }| (0..residual.rows()).map(move |row| (residual, row)));
        let states = model.final_norm(&home.gather(&rows.collect::<Vec<_>>()));
        self.judge("the output head", self.logit_distance(&states, &self.recorded.logits)?)?;
        self.run_mtp(&states)
    }

    fn run_layer(
        &self,
        index: usize,
        layer: &SharedLayer,
        devices: &[Arc<dyn Device>],
        residuals: &mut [&mut Matrix],
        observe: &mut Observer,
    ) -> Result<()> {
        let (mut caches, experts) = (layer.new_caches(self.size)?, &self.recorded.layers[index].experts);
        let active = experts.len() / self.recorded.tokens.len();
        for (residual, rows) in residuals.iter_mut().zip(&self.steps) {
            let (segments, forced) = ([self.segment(rows)], &experts[rows.start * active..rows.end * active]);
            let rotaries = self.model.rotaries(devices, &text_positions(&segments));
            layer.step(
                residual,
                &on_each(&segments, &rotaries),
                &mut caches,
                (active > 0).then_some(forced),
                observe,
            )?;
            if let drafts @ 1.. = segments[0].tentative {
                caches.iter_mut().for_each(|cache| cache.accept(0, drafts));
            }
        }
        Ok(())
    }

    fn run_mtp(&self, states: &Matrix) -> Result<()> {
        let Some(recorded) = self.recorded.mtp_layer.as_ref().filter(|_| self.model.has_mtp()) else { return Ok(()) };
        let (model, rows) = (self.model, states.rows() - 1);
        let (segments, previous) = ([self.segment(&(1..rows + 1))], rows_of(model.device(), states, 0..rows));
        let (head, mut residual, rotary) =
            model.begin_draft(&segments, &model.embed(&segments), &text_positions(&segments), &previous);
        let cache = &mut LayerCache::new(&model.devices[0], head.mixer, self.size)?;
        let forced = Some(&recorded.experts[..]).filter(|experts| !experts.is_empty());
        head.step(&mut residual, &on_each(&segments, &rotary)[0], cache, forced);
        let found = summarize(model.device(), &residual, None)?;
        self.judge(&describe(Section::Mtp), layer_distance(&found, recorded, &(0..rows)))?;
        self.judge(
            "the MTP head's logits",
            self.logit_distance(&head.mtp_output(&residual), &self.recorded.mtp_logits)?,
        )
    }

    /// The name of the first device whose share differs from the CPU's, or else those of all the layer's devices.
    fn blame(&self, Suspect { index, inputs, .. }: &Suspect) -> Result<String> {
        let (layer, devices) = (&self.model.layers[*index], &self.model.devices);
        let names: Vec<String> = layer.0.iter().map(|part| part.layer.device().name()).collect();
        let Some(source) = self.source.filter(|_| names.len() > 1) else { return Ok(names.join(" + ")) };
        let outputs = |layer: &SharedLayer, devices: &[Arc<dyn Device>]| -> Result<Vec<(usize, Vec<f32>)>> {
            let width = self.model.architecture().hidden_size;
            let upload = |values: &Vec<f32>| devices[layer.lead()].upload(values.len() / width, width, values.clone());
            let (mut residuals, mut outputs): (Vec<_>, _) = (inputs.iter().map(upload).collect(), Vec::new());
            let observe = &mut |part: usize, output: &Matrix| {
                outputs.push((part, layer.0[part].layer.device().download(output).unwrap_or_default()));
            };
            self.run_layer(*index, layer, devices, &mut residuals.iter_mut().collect::<Vec<_>>(), observe)?;
            Ok(outputs)
        };
        let cpus = vec![Arc::new(Cpu::new(1)) as Arc<dyn Device>; devices.len()];
        let shares: Vec<_> = layer.0.iter().map(|part| part.share.clone()).collect();
        let twin = SharedLayer::load(&cpus, source, Section::Layer(*index), &shares, Precision::Reduced)?;
        let mut pairs = outputs(layer, devices)?.into_iter().zip(outputs(&twin, &cpus)?);
        let wrong = pairs.find(|((_, found), (_, expected))| distance(found, expected, expected) > TOLERANCE);
        Ok(wrong.map_or_else(|| names.join(" + "), |((part, _), _)| names[part].clone()))
    }

    fn judge(&self, part: &str, off: f32) -> Result<()> {
        if off <= TOLERANCE { Ok(()) } else { Err(mismatch(&self.model.device().name(), part, off)) }
    }

    fn logit_distance(&self, states: &Matrix, recorded: &[TopLogits]) -> Result<f32> {
        let (model, home) = (self.model, self.model.device());
        let logits = home.download(&model.logits(&last_rows(home, states)))?;
        let rows = logits.chunks(model.architecture().vocab_size).zip(recorded);
        let found: Vec<f32> =
            rows.flat_map(|(logits, top)| top.tokens.iter().map(|&token| logits[token as usize])).collect();
        let expected: Vec<f32> = recorded.iter().flat_map(|top| &top.logits).copied().collect();
        Ok(distance(&found, &expected, &expected))
    }
}

fn mismatch(devices: &str, part: &str, off: f32) -> Error {
    anyhow!(
        "on {devices}, {part} does not give the answer recorded with the model: it is {:.0}% off, and {:.0}% is allowed\n\
         hint: the hardware or this build computes wrongly; `qconv doctor` tests it, and `--skip-check` runs the model anyway",
        100.0 * off,
        100.0 * TOLERANCE
    )
}

/// One row's sketch can be near zero by chance, so its error is set against the sketches of all rows.
fn layer_distance(found: &LayerSummary, recorded: &LayerSummary, rows: &Range<usize>) -> f32 {
    let rms = recorded.rms.get(rows.clone()).unwrap_or_default();
    let sketch = recorded.sketch.get(BUCKETS * rows.start..BUCKETS * rows.end).unwrap_or_default();
    distance(&found.rms, rms, rms).max(distance(&found.sketch, sketch, &recorded.sketch))
}

/// The root mean square of the error over that of `scale`. Infinite if either is not a number.
fn distance(found: &[f32], expected: &[f32], scale: &[f32]) -> f32 {
    let error: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    let size = scale.iter().map(|value| value * value).sum::<f32>().max(f32::MIN_POSITIVE) / scale.len() as f32;
    let distance = (error / found.len() as f32 / size).sqrt();
    if found.len() == expected.len() && !distance.is_nan() { distance } else { f32::INFINITY }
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
