//! Judges a loaded model's answers.
//!
//! The distance from the record builds up over the layers. A deep layer is a small part of it, and some models blow
//! plain rounding up to any size. So the record only says where to look, and two experiments settle the doubtful cases:
//! the CPU computes a layer from the same input as the GPUs, and nudged inputs show how far rounding can move this
//! model.

use std::ops::Range;
use std::sync::Arc;

use qconv_error::{Error, Result, error};
use qconv_format::{Fingerprint, LayerSummary, Section, TensorSource, TopLogits};
use qconv_kernels::{Cpu, Inference, KvType, Precision};

use super::replay::{Replay, Replayed, pick};
use super::{BUCKETS, coarse_cache, describe, last_rows};
use crate::sharded_layer::ShardedLayer;
use crate::{Model, streaming};

/// Largest relative distance. Rounding on another device or cache type moves a trained model a few percent; a wrong
/// kernel or weight moves its result about 100%.
pub(super) const TOLERANCE: f32 = 0.25;
/// A layer that adds this much to the distance is computed again.
const JUMP: f32 = 0.05;
/// Rounding explains a distance if a nudge moves the model at least this share of it.
pub(super) const EXPLAINED_SHARE: f32 = 0.5;
pub(super) const MOST_NUDGES: u64 = 8;

/// Fails if an output is farther from the record than rounding explains, and names the layer that moved it most and
/// that layer's devices.
///
/// With a `source`, the CPU also computes the GPUs' doubtful layers from it. That finds smaller faults, and tells which
/// of a layer's devices is wrong.
///
/// A 4-bit cache is checked apart, and the model then with an 8-bit one, so that no bound has to be wider for it.
pub fn check(model: &Model, kv_type: KvType, recorded: &Fingerprint, source: Option<&dyn TensorSource>) -> Result<()> {
    if kv_type == KvType::Q4 {
        coarse_cache::check(model, kv_type)?;
        return check(model, KvType::Q8, recorded, source);
    }
    let replay = Replay::new(model, kv_type, recorded)?;
    Check { trace: replay.run(None)?, replay, source, nudges: Vec::new() }.run()
}

/// Its stages are the layers, the output head, and then the MTP layer and its logits if they are loaded.
struct Check<'a> {
    replay: Replay<'a>,
    source: Option<&'a dyn TensorSource>,
    trace: Replayed,
    /// For each nudge so far, how far it moved each stage.
    nudges: Vec<Vec<f32>>,
}

impl<'a> Check<'a> {
    fn run(mut self) -> Result<()> {
        let distances = self.distances_from(self.replay.recorded);
        let layers = self.replay.model.layers.len();
        let added = |stage: usize| distances[stage] - stage.checked_sub(1).map_or(0.0, |before| distances[before]);
        for (stage, &off) in distances.iter().enumerate() {
            if off > TOLERANCE || added(stage) > JUMP {
                self.compare_with_cpu(stage)?;
            }
            if off > TOLERANCE && !self.is_rounding(stage, off)? {
                let worst = (0..=stage).max_by(|&a, &b| added(a).total_cmp(&added(b)));
                let suspect = worst.filter(|_| stage < layers).unwrap_or(stage);
                let names: Vec<String> = self.devices(suspect).iter().map(|device| device.name()).collect();
                return Err(self.mismatch(&names.join(" + "), suspect, "recorded with the model", off).into());
            }
        }
        Ok(())
    }

    fn distances_from(&self, expected: &Fingerprint) -> Vec<f32> {
        let found = &self.trace.answers;
        let of_layer = |(found, expected)| {
            self.replay.steps.iter().map(|rows| layer_distance(found, expected, rows)).fold(0.0, f32::max)
        };
        let mut distances: Vec<f32> = found.layers.iter().zip(&expected.layers).map(of_layer).collect();
        distances.push(logit_distance(&found.logits, &expected.logits));
        if let Some((layer, expected_layer)) = found.mtp_layer.as_ref().zip(expected.mtp_layer.as_ref()) {
            distances.push(layer_distance(layer, expected_layer, &(0..layer.rms.len())));
            distances.push(logit_distance(&found.mtp_logits, &expected.mtp_logits));
        }
        distances
    }

    /// A wrong model is as steady under a nudge as a right one.
    fn is_rounding(&mut self, stage: usize, off: f32) -> Result<bool> {
        let explains =
            |moves: &Vec<f32>| moves[..=stage].iter().any(|&moved| moved.is_finite() && moved >= EXPLAINED_SHARE * off);
        while !self.nudges.iter().any(explains) {
            let seed = self.nudges.len() as u64;
            // Rounding repeats itself. A fault that comes and goes would look like a nudge's work.
            if seed == MOST_NUDGES || seed == 0 && self.replay.run(None)?.residuals != self.trace.residuals {
                return Ok(false);
            }
            self.nudges.push(self.distances_from(&self.replay.run(Some(seed))?.answers));
        }
        Ok(true)
    }

    /// Passes a stage that is on the CPU anyway, and the MTP head, which cannot change a reply.
    fn compare_with_cpu(&self, stage: usize) -> Result<()> {
        let Replay { model, recorded, .. } = &self.replay;
        let devices = self.devices(stage);
        let is_on_gpus = stage <= model.layers.len() && devices.iter().any(|device| device.memory().is_some());
        let Some(source) = self.source.filter(|_| is_on_gpus) else { return Ok(()) };
        let cpu: Arc<dyn Inference> = Arc::new(Cpu::new(1));
        let input = &self.trace.residuals[stage];
        let distances = match model.layers.get(stage) {
            Some(layer) => {
                let cpus = vec![cpu; model.devices.len()];
                let shares: Vec<_> = layer.0.iter().map(|part| part.layer.share.clone()).collect();
                let twin = ShardedLayer::load(&cpus, source, Section::Layer(stage), &shares, Precision::Reduced)?;
                let found = self.replay.contributions(stage, layer, &model.devices, input)?;
                let pairs = found.into_iter().zip(self.replay.contributions(stage, &twin, &cpus, input)?);
                pairs.map(|((part, found), (_, expected))| (part, distance(&found, &expected, &expected))).collect()
            }
            None => {
                let residual = cpu.upload(recorded.tokens.len(), model.architecture().hidden_size, input.clone());
                let states = streaming::final_norm(&*cpu, source, &last_rows(&*cpu, &residual))?;
                let expected = pick(&streaming::logits(&*cpu, source, &states)?, &recorded.logits);
                vec![(0, logit_distance(&self.trace.answers.logits, &expected))]
            }
        };
        match distances.into_iter().find(|&(_, off)| off > TOLERANCE) {
            Some((part, off)) => Err(self.mismatch(&devices[part].name(), stage, "that the CPU gives", off).into()),
            None => Ok(()),
        }
    }

    fn devices(&self, stage: usize) -> Vec<&'a dyn Inference> {
        let model = self.replay.model;
        let of_parts = |layer: &'a ShardedLayer| layer.0.iter().map(|part| part.layer.device()).collect();
        model.layers.get(stage).map_or_else(|| vec![model.device()], of_parts)
    }

    fn mismatch(&self, devices: &str, stage: usize, answer: &str, off: f32) -> Error {
        let part = match stage.checked_sub(self.replay.model.layers.len()) {
            None => describe(Section::Layer(stage)),
            Some(0) => "the output head".into(),
            Some(1) => describe(Section::Mtp),
            Some(_) => "the MTP head's output".into(),
        };
        mismatch(devices, &part, answer, off)
    }
}

pub(super) fn mismatch(devices: &str, part: &str, answer: &str, off: f32) -> Error {
    error!(
        "on {devices}, {part} does not give the answer {answer}: it is {:.0}% off, and {:.0}% is allowed",
        100.0 * off,
        100.0 * TOLERANCE,
        hint = "the hardware or this build computes wrongly; `qconv doctor` tests it, and `--skip-check` runs the model anyway"
    )
}

/// One row's sketch can be near zero by chance, so its error is set against the sketches of all rows.
pub(super) fn layer_distance(found: &LayerSummary, expected: &LayerSummary, rows: &Range<usize>) -> f32 {
    let [(found_rms, found_sketch), (rms, sketch)] = [found, expected].map(|summary| {
        let sketch = summary.sketch.get(BUCKETS * rows.start..BUCKETS * rows.end);
        (summary.rms.get(rows.clone()).unwrap_or_default(), sketch.unwrap_or_default())
    });
    distance(found_rms, rms, rms).max(distance(found_sketch, sketch, &expected.sketch))
}

fn logit_distance(found: &[TopLogits], expected: &[TopLogits]) -> f32 {
    let [found, expected]: [Vec<f32>; 2] =
        [found, expected].map(|rows| rows.iter().flat_map(|top| &top.logits).copied().collect());
    distance(&found, &expected, &expected)
}

/// The root mean square of the error over that of `scale`. Infinite if either is not a number.
pub(super) fn distance(found: &[f32], expected: &[f32], scale: &[f32]) -> f32 {
    let error: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    let size = scale.iter().map(|value| value * value).sum::<f32>().max(f32::MIN_POSITIVE) / scale.len() as f32;
    let distance = (error / found.len() as f32 / size).sqrt();
    if found.len() == expected.len() && !distance.is_nan() { distance } else { f32::INFINITY }
}
