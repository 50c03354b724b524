//! Drafts from the model's multi-token prediction (MTP) head, as in DeepSeek-V3 (DeepSeek-AI, 2024, arXiv:2412.19437).
//! The head makes one draft at a time, and takes it as its next input. It samples with the request's own noise.
//!
//! The head's row at index `i` joins token `i` with the main model's hidden state at `i - 1`. Those states wait in
//! [`Sequence::unread_states`], so rows that a draft wrote from guessed states are rewritten from the true ones.

use qconv_error::Result;
use qconv_kernels::sampling::{Draws, Sampling};
use qconv_kernels::{Matrix, ROW_GROUP, Recycled};
use qconv_model::vision::Layout;
use qconv_model::{Cache, Inputs, Model, Segment};

use super::images;
use super::sequence::Sequence;
use super::verify::{BatchEntry, rows_of};
use crate::sampling::Columns;

/// BPE numbers tokens by frequency, and added tokens come last.
const COMMON_IDS: usize = 32 * 1024;
const LAST_IDS: usize = 512;
/// How many of a sequence's latest tokens can be drafted whatever their ids.
const RECENT_TOKENS: usize = 2048;
/// Each language has its own ranges of the vocabulary, so a band of ids is taken whole once it holds one in
/// `BAND_SHARE` of the recent tokens.
const BAND_IDS: usize = 8 * 1024;
const BAND_SHARE: usize = 64;
/// A GPU replays a step only if its sizes repeat, so there the groups of ids come in multiples of this.
const STEADY_GROUPS: usize = 256;

pub(super) struct MtpDrafter<'a> {
    pub model: &'a Model,
    pub cache: &'a mut Cache,
}

/// [`Model::draft`], or its cheaper form.
type Pass<T> = fn(&Model, &mut Cache, &[Segment], &Inputs, &Matrix) -> T;

pub(super) fn unread_rows(model: &Model, sequence: &Sequence) -> usize {
    sequence.unread_states.len() / model.architecture().hidden_size
}

/// The part of the vocabulary that is worth drafting from, filled up to a `multiple` of groups. It extends FR-Spec's
/// frequent tokens (Zhao et al., 2025, arXiv:2502.14856) with those of the context.
fn likely_columns<'a>(vocabulary: usize, multiple: usize, contexts: impl Iterator<Item = &'a [u32]>) -> Columns {
    let mut wanted: Recycled<bool> = (0..vocabulary)
        .step_by(ROW_GROUP)
        .map(|first| first < COMMON_IDS || first + ROW_GROUP + LAST_IDS > vocabulary)
        .collect();
    for tokens in contexts {
        let recent = &tokens[tokens.len().saturating_sub(RECENT_TOKENS)..];
        let mut counts = Recycled::filled(vocabulary.div_ceil(BAND_IDS), 0);
        for token in recent.iter().map(|&token| token as usize).filter(|token| token + LAST_IDS < vocabulary) {
            wanted[token / ROW_GROUP] = true;
            counts[token / BAND_IDS] += 1;
        }
        let bands = wanted.chunks_mut(BAND_IDS / ROW_GROUP).zip(counts);
        bands.filter(|(_, count)| count * BAND_SHARE >= recent.len().max(1)).for_each(|(band, _)| band.fill(true));
    }
    let count = wanted.iter().filter(|&&wanted| wanted).count();
    let padding = count.next_multiple_of(multiple) - count;
    wanted.iter_mut().filter(|wanted| !**wanted).take(padding).for_each(|wanted| *wanted = true);
    let mut groups = Recycled::with_capacity(wanted.len());
    groups.extend((0..).zip(&wanted).filter_map(|(group, wanted)| wanted.then_some(group)));
    Columns::of_groups(vocabulary, groups)
}

impl MtpDrafter<'_> {
    /// Has `run` take the head over each sequence's unread states but the last `keep`. There must be some.
    fn read<T>(&mut self, sequences: &mut [&mut Sequence], keep: usize, run: Pass<T>) -> T {
        let width = self.model.architecture().hidden_size;
        let mut states = Recycled::new();
        let mut ranges = Recycled::new();
        for sequence in sequences.iter_mut() {
            let rows = unread_rows(self.model, sequence);
            let end = sequence.computed + 1;
            states.extend(sequence.unread_states.drain(..(rows - keep) * width));
            ranges.push(end - rows..end - keep);
        }
        let segments = sequences.iter().zip(ranges);
        let segments: Recycled<_> = segments
            .map(|(sequence, range)| sequence.segment(&sequence.tokens[range.clone()], range.start, 0))
            .collect();
        let states = self.model.device().upload(states.len() / width, width, states.into());
        self.pass(run, sequences.iter().map(|sequence| &**sequence), &segments, self.model.embed(&segments), &states)
    }

    /// Each of the segments is of one of the sequences, whose images the head sees as the main model does.
    fn pass<'a, T>(
        &mut self,
        run: Pass<T>,
        sequences: impl Iterator<Item = &'a Sequence>,
        segments: &[Segment],
        embeddings: Matrix,
        previous: &Matrix,
    ) -> T {
        let pending = sequences.map(|sequence| &sequence.pending_images);
        let inputs = images::inputs(self.model.device(), embeddings, segments, pending, Layout::draft_position);
        run(self.model, self.cache, segments, &inputs, previous)
    }

    /// Fills the head's keys and values for all computed tokens, in the sequences that have `backlog` rows to do.
    pub(super) fn catch_up<'a>(&mut self, sequences: impl Iterator<Item = &'a mut Sequence>, backlog: usize) {
        let mut behind: Recycled<_> =
            sequences.filter(|sequence| unread_rows(self.model, sequence) > backlog).collect();
        if !behind.is_empty() {
            self.read(&mut behind, 1, Model::store_draft_keys);
        }
    }

    /// Gives each entry up to its depth of drafts, and at least one.
    pub(super) fn draft(&mut self, batch: &mut [&mut BatchEntry], full_vocabulary: bool) -> Result<()> {
        let (columns, mut states) = self.begin(batch, (!full_vocabulary).then_some(1));
        // The entries that are still drafting, each with its row of `states`.
        let mut active: Recycled<_> = batch.iter_mut().enumerate().collect();
        loop {
            let logits = self.logits(&states, &columns);
            let width = logits.columns();
            let [mut logits] = self.model.take([Some(logits)])?;
            for (row, ((state_row, entry), logits)) in active.iter_mut().zip(logits.chunks_mut(width)).enumerate() {
                let Sequence { tokens, output, computed, .. } = &*entry.sequence;
                // A head that gives no numbers makes a poor guess, not a failed request.
                let guess = output.sampler.choose(logits, &columns, tokens, &entry.drafts);
                entry.drafts.push(guess.unwrap_or(tokens[*computed]));
                *state_row = row;
            }
            active.retain(|(_, BatchEntry { sequence, depth, drafts, .. })| {
                drafts.len() < *depth && !sequence.output.is_stop(drafts[drafts.len() - 1])
            });
            if active.is_empty() {
                return Ok(());
            }
            let segments = active.iter().map(|(_, BatchEntry { sequence, drafts, .. })| {
                sequence.segment(&drafts[drafts.len() - 1..], sequence.computed + drafts.len(), 0)
            });
            let segments = segments.collect::<Recycled<_>>();
            let drafting = active.iter().map(|(_, entry)| &*entry.sequence);
            let previous = rows_of(self.model, &states, active.iter().map(|&(row, _)| row));
            states = self.pass(Model::draft, drafting, &segments, self.model.embed(&segments), &previous);
        }
    }

    /// Makes exactly each entry's depth of drafts, without waiting for the device. Gives a row per draft, in order.
    pub(super) fn draft_on_device(
        &mut self,
        sampling: &dyn Sampling,
        batch: &mut [&mut BatchEntry],
        full_vocabulary: bool,
    ) -> Matrix {
        let (columns, mut states) = self.begin(batch, (!full_vocabulary).then_some(STEADY_GROUPS));
        batch.iter_mut().for_each(|entry| entry.drafts = Recycled::filled(entry.depth, 0));
        let sequences: Vec<&Sequence> = batch.iter().map(|entry| &*entry.sequence).collect();
        let device = self.model.device();
        let vocabulary = self.model.architecture().vocab_size;
        let rules: Vec<_> = sequences.iter().map(|sequence| sequence.output.sampler.rule()).collect();
        // Each sequence's rows of `guesses`, which is built afresh in that order at every depth.
        let mut guesses: Option<Matrix> = None;
        let mut places = vec![0..0; sequences.len()];
        let mut active: Vec<usize> = (0..sequences.len()).collect();
        loop {
            let draw = |&index: &usize| {
                sequences[index].output.sampler.draw(index, sequences[index].tokens.len(), places[index].clone())
            };
            let rows: Vec<_> = active.iter().map(draw).collect();
            let groups = columns.groups.as_deref();
            let draws = Draws { rows: &rows, rules: &rules, guesses: guesses.as_ref(), vocabulary, groups };
            let chosen = sampling.choose(self.logits(&states, &columns), &draws);
            let mut rows = Vec::new();
            for (index, place) in places.iter_mut().enumerate() {
                let first = rows.len();
                rows.extend(guesses.iter().flat_map(|guesses| place.clone().map(move |row| (guesses, row))));
                rows.extend(active.binary_search(&index).map(|row| (&chosen, row)));
                *place = first..rows.len();
            }
            let all = device.gather(&rows);
            let going_on: Vec<usize> =
                (0..active.len()).filter(|&row| places[active[row]].len() < batch[active[row]].depth).collect();
            if going_on.is_empty() {
                return all;
            }
            guesses = Some(all);
            active = going_on.iter().map(|&row| active[row]).collect();
            let segment =
                |&index: &usize| sequences[index].segment(&[0], sequences[index].computed + places[index].len(), 0);
            let [tokens, previous] =
                [&chosen, &states].map(|matrix| rows_of(self.model, matrix, going_on.iter().copied()));
            let embeddings = sampling.embed_chosen(self.model.embedding(), &tokens);
            let segments: Vec<_> = active.iter().map(segment).collect();
            let drafting = active.iter().map(|&index| sequences[index]);
            states = self.pass(Model::draft, drafting, &segments, embeddings, &previous);
        }
    }

    /// The ids to draft from, in a multiple of groups or else all; and the state behind each sequence's first draft.
    fn begin(&mut self, batch: &mut [&mut BatchEntry], multiple: Option<usize>) -> (Columns, Matrix) {
        let vocabulary = self.model.architecture().vocab_size;
        let mut sequences: Recycled<_> = batch.iter_mut().map(|entry| &mut *entry.sequence).collect();
        let contexts = sequences.iter().map(|sequence| &sequence.tokens[..]);
        let columns = multiple.map_or(Columns::all(vocabulary), |groups| likely_columns(vocabulary, groups, contexts));
        let mut rows = 0;
        let last_row = |sequence: &&mut Sequence| {
            rows += unread_rows(self.model, sequence);
            rows - 1
        };
        let last_rows: Recycled<usize> = sequences.iter().map(last_row).collect();
        let output = self.read(&mut sequences, 0, Model::draft);
        (columns, rows_of(self.model, &output, last_rows.into_iter()))
    }

    fn logits(&self, states: &Matrix, columns: &Columns) -> Matrix {
        let groups = columns.groups.as_deref();
        groups.map_or_else(|| self.model.logits(states), |groups| self.model.logits_of_groups(states, groups))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_from_common_added_and_recent_tokens_and_the_bands_in_use() {
        let english = [vec![5; 200], vec![100_000], vec![248_045; 20]].concat();
        let columns = likely_columns(248_320, 1, [&english[..], &[5, 200_000]].into_iter());
        let groups = columns.groups.unwrap();
        let has = |id: u32| groups.contains(&(id / ROW_GROUP as u32));
        assert!([0, 32_767, 100_000, 196_608, 204_799, 248_044, 248_069].into_iter().all(has));
        assert_eq!(groups.len(), 2048 + 1 + 512 + 32);
        assert_eq!(likely_columns(248_320, 256, [&english[..]].into_iter()).groups.unwrap().len(), 2304);
        assert!(likely_columns(2048, 1, [].into_iter()).groups.is_none());
    }
}
