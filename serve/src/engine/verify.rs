//! Samples from the main model's logits, and verifies the drafts against those samples.
//!
//! This is speculative decoding (Leviathan et al., 2022, arXiv:2211.17192) in its drafter-invariant form (Daliri et
//! al., 2024, arXiv:2408.07978): in place of rejection sampling, the drafter and the model share their Gumbel noise.

use std::ops::Range;

use qconv_error::Result;
use qconv_kernels::sampling::{Draws, MAX_VOCABULARY, Sampling};
use qconv_kernels::{Matrix, Recycled};
use qconv_model::Model;

use super::sequence::Sequence;

/// One sequence's rows in a pass: some of its tokens, and then its drafts.
pub(super) struct BatchEntry<'a> {
    pub sequence: &'a mut Sequence,
    /// Tokens to compute: a chunk of the prompt in prefill, or the newest token in decode.
    pub rows: usize,
    /// The most drafts to make.
    pub depth: usize,
    /// Zeros while the drafts are still on the device.
    pub drafts: Recycled<u32>,
}

impl BatchEntry<'_> {
    pub(super) fn len(&self) -> usize {
        self.rows + self.drafts.len()
    }

    /// How many of its last rows give a token.
    fn outputs(&self) -> usize {
        if self.sequence.computed + self.rows == self.sequence.tokens.len() { 1 + self.drafts.len() } else { 0 }
    }
}

pub(super) fn device_sampling(model: &Model) -> Option<&dyn Sampling> {
    model.device().sampling().filter(|_| model.architecture().vocab_size <= MAX_VOCABULARY)
}

/// What the main model gave for one sequence: a row after its last token, and one after each draft. There are none in
/// the middle of a prompt.
pub(super) enum Prediction<'a> {
    /// Token ids as the device sampled them, carried as `f32`. NaN where it met a logit that is not finite.
    Tokens(&'a mut [f32]),
    Logits(&'a mut [f32]),
}

/// A batch's [`Prediction`]s, side by side.
pub(super) struct Predictions {
    tokens: Recycled<f32>,
    logits: Recycled<f32>,
    /// For each entry, whether it has tokens and not logits, and how many values that is.
    parts: Recycled<(bool, usize)>,
}

impl Predictions {
    pub(super) fn each(&mut self) -> impl Iterator<Item = Prediction<'_>> {
        let (mut tokens, mut logits) = (&mut self.tokens[..], &mut self.logits[..]);
        self.parts.iter().map(move |&(has_tokens, length)| match has_tokens {
            true => Prediction::Tokens(tokens.split_off_mut(..length).expect("a token per output")),
            false => Prediction::Logits(logits.split_off_mut(..length).expect("a row per output")),
        })
    }
}

/// Appends the tokens that a step gives to the sequence, and returns how many that is.
///
/// The acceptance rule: a draft is accepted if it equals the token that is sampled from the main model at its position.
/// The next row was computed as if the draft were true, so it counts only after an accepted one. The reply gets the
/// sampled token either way, never the draft, and so is what decoding one token at a time would give.
pub(super) fn verify_drafts(sequence: &mut Sequence, mut prediction: Prediction, drafts: &[u32]) -> usize {
    let before = sequence.tokens.len();
    let (Prediction::Tokens(values) | Prediction::Logits(values)) = &prediction;
    let rows = if values.is_empty() { 0 } else { drafts.len() + 1 };
    let width = values.len() / (drafts.len() + 1);
    for row in 0..rows {
        let sampled = match &mut prediction {
            Prediction::Tokens(tokens) => tokens[row].is_finite().then(|| (tokens[row] as u32, None)),
            Prediction::Logits(logits) => sequence.output.choose(&mut logits[row * width..][..width], &sequence.tokens),
        };
        let Some((token, logprobs)) = sampled else {
            sequence.fail_as_non_finite(sequence.tokens.len() - 1);
            break;
        };
        sequence.output.emit(token, logprobs, &drafts[row..]);
        sequence.tokens.push(token);
        sequence.cache_ids.push(token);
        let is_accepted = drafts.get(row) == Some(&token);
        if !is_accepted || sequence.output.ending.is_some() {
            break;
        }
    }
    sequence.tokens.len() - before
}

/// Downloads the hidden `states` and each entry's prediction, waiting for the device once.
///
/// `device_drafts` has all the entries' drafts in order, if those were made on the device. The entries get them too.
pub(super) fn predict(
    model: &Model,
    batch: &mut [BatchEntry],
    states: Matrix,
    device_drafts: Option<Matrix>,
) -> Result<(Recycled<f32>, Predictions)> {
    let device = model.device();
    let vocabulary = model.architecture().vocab_size;
    let sampling = device_sampling(model);
    let mut device_rows = Recycled::new();
    let mut host_rows = Recycled::new();
    let mut parts = Recycled::new();
    let mut rules = Vec::new();
    let mut draws = Vec::new();
    let mut end = 0;
    let mut first_draft = 0;
    for entry in batch.iter() {
        // The request alone decides, since the two ways could round a close call differently.
        let samples_on_device = sampling.is_some() && entry.sequence.output.needs_only_tokens();
        let (rows, width) = if samples_on_device { (&mut device_rows, 1) } else { (&mut host_rows, vocabulary) };
        end += entry.len();
        rows.extend(end - entry.outputs()..end);
        parts.push((samples_on_device, entry.outputs() * width));
        if samples_on_device && entry.outputs() > 0 {
            let sampler = &entry.sequence.output.sampler;
            let context = entry.sequence.tokens.len();
            draws.extend(
                (0..entry.outputs()).map(|row| sampler.draw(rules.len(), context, first_draft..first_draft + row)),
            );
            rules.push(sampler.rule());
        }
        first_draft += entry.drafts.len();
    }
    let known = || batch.iter().flat_map(|entry| &entry.drafts).map(|&draft| draft as f32).collect();
    let device_drafts = device_drafts
        .or_else(|| (first_draft > 0 && !draws.is_empty()).then(|| device.upload(first_draft, 1, known())));

    // The output head is read once for all rows.
    let count = device_rows.len() + host_rows.len();
    let rows = device_rows.iter().chain(&host_rows).copied();
    let all = (count > 0).then(|| model.logits(&rows_of(model, &states, rows)));
    let (to_sample, logits) = match all {
        Some(all) if !device_rows.is_empty() && !host_rows.is_empty() => {
            let select = |rows: Range<usize>| Some(rows_of(model, &all, rows));
            (select(0..device_rows.len()), select(device_rows.len()..count))
        }
        all if device_rows.is_empty() => (None, all),
        all => (all, None),
    };
    let draws = Draws { rows: &draws, rules: &rules, guesses: device_drafts.as_ref(), vocabulary, groups: None };
    let tokens = sampling.zip(to_sample).map(|(sampling, logits)| sampling.choose(logits, &draws));

    let [states, tokens, logits, device_drafts] = model.take([Some(states), tokens, logits, device_drafts])?;
    batch
        .iter_mut()
        .flat_map(|entry| entry.drafts.iter_mut())
        .zip(device_drafts)
        .for_each(|(draft, guess)| *draft = guess as u32);
    Ok((states, Predictions { tokens, logits, parts }))
}

/// Some rows of a matrix on the main device.
pub(super) fn rows_of(model: &Model, matrix: &Matrix, rows: impl Iterator<Item = usize>) -> Matrix {
    model.device().gather(&Recycled::from_iter(rows.map(|row| (matrix, row))))
}
