//! Runs on the model the step that the scheduler has planned: draft, forward, verify, record.

use std::sync::Arc;
use std::time::{Duration, Instant};

use qconv_error::{Context, Result};
use qconv_kernels::{Matrix, Recycled};
use qconv_model::vision::Layout;
use qconv_model::{Cache, Model};

use super::draft_count::DraftOutcome;
use super::image_scaling::BackgroundScaler;
use super::memory::{Memory, Restore};
use super::mtp::{MtpDrafter, unread_rows};
use super::prompt_cache::SavePoint;
use super::scheduler::Scheduled;
use super::sequence::Sequence;
use super::verify::{BatchEntry, Predictions, device_sampling, predict, verify_drafts};
use super::{MAX_DRAFTS, Readout, images, lookup, scoring};
use crate::sampling::all_finite;

/// While nothing is drafted, the MTP head reads this many states at once, for about the price of a few.
const MTP_BATCH: usize = 64;

pub(super) struct Runner {
    pub model: Arc<Model>,
    pub cache: Cache,
    /// Whether drafts come from the MTP head, and not from prompt lookup.
    pub uses_mtp: bool,
    pub full_draft_vocabulary: bool,
    pub background: BackgroundScaler,
}

impl Runner {
    fn mtp(&mut self) -> MtpDrafter<'_> {
        MtpDrafter { model: &self.model, cache: &mut self.cache }
    }

    pub(super) fn restore(&mut self, sequence: &Sequence, restore: &Restore) {
        sequence.record_prefill(sequence.computed);
        if let Some((from, to)) = restore.page {
            self.cache.copy_page(from, to);
        }
        if let Some(from) = restore.slot {
            self.cache.copy_slot(from, sequence.lease.slot);
        }
    }

    /// Puts what a sequence has computed in the prompt cache.
    pub(super) fn save(&mut self, sequence: &mut Sequence, memory: &mut Memory, place: SavePoint) {
        self.mtp().catch_up([&mut *sequence].into_iter(), 1);
        if let Some(to) = memory.save(sequence.prefix(), place) {
            self.cache.copy_slot(sequence.lease.slot, to);
        }
    }

    /// Works on the image that a sequence waits for.
    pub(super) fn encode_image(&mut self, sequence: &mut Sequence, patience: Duration) -> Result<()> {
        let tower = self.model.tower().context("the model has no vision tower")?;
        sequence.pending_images.advance(tower, sequence.computed, &mut self.background, patience)
    }

    pub(super) fn step(&mut self, running: &mut [Sequence], plan: &[Scheduled]) -> Result<DraftOutcome> {
        let planned = running.iter_mut().enumerate().filter_map(|(index, sequence)| {
            let work = plan.iter().find(|work| work.index == index)?;
            Some(BatchEntry { sequence, rows: work.rows, depth: work.depth, drafts: Recycled::new() })
        });
        let mut batch: Recycled<BatchEntry> = planned.collect();
        let sequences = batch.iter().filter(|entry| entry.sequence.is_decoding()).count();
        // A long backlog is no part of what drafting costs each step, so it is read before the clock starts.
        let drafting = batch.iter_mut().filter(|entry| entry.depth > 0);
        self.mtp().catch_up(drafting.map(|entry| &mut *entry.sequence), MAX_DRAFTS + 1);

        let started = Instant::now();
        let guesses = self.draft(&mut batch)?;
        let states = self.forward(&batch, guesses.as_ref())?;
        let mut first = 0;
        for entry in batch.iter_mut() {
            scoring::score(&self.model, entry.sequence, &states, first, entry.rows)?;
            first += entry.len();
        }
        let (states, predictions) = predict(&self.model, &mut batch, states, guesses)?;
        let mut outcome = self.verify_and_record(&mut batch, &states, predictions);
        outcome.sequences = sequences;
        outcome.seconds = (sequences == batch.len()).then(|| started.elapsed().as_secs_f64());

        let sound = batch.into_iter().map(|entry| entry.sequence).filter(|sequence| !sequence.tainted);
        self.mtp().catch_up(sound, MTP_BATCH);
        Ok(outcome)
    }

    /// Gives the entries their drafts. Those that stay on the device are returned, in order.
    fn draft(&mut self, batch: &mut [BatchEntry]) -> Result<Option<Matrix>> {
        let mut batch: Recycled<_> = batch.iter_mut().filter(|entry| entry.depth > 0).collect();
        if batch.is_empty() || !self.uses_mtp {
            for entry in batch {
                entry.drafts = lookup::continuation(&entry.sequence.tokens, entry.depth);
            }
            return Ok(None);
        }
        let mut head = MtpDrafter { model: &self.model, cache: &mut self.cache };
        let fits_device = batch.iter().all(|entry| entry.sequence.output.sampler.fits_device());
        match device_sampling(&self.model).filter(|_| fits_device) {
            Some(sampling) => Ok(Some(head.draft_on_device(sampling, &mut batch, self.full_draft_vocabulary))),
            None => head.draft(&mut batch, self.full_draft_vocabulary).map(|()| None),
        }
    }

    fn forward(&mut self, batch: &[BatchEntry], guesses: Option<&Matrix>) -> Result<Matrix> {
        let mut tokens = Recycled::new();
        for BatchEntry { sequence, rows, drafts, .. } in batch {
            tokens.extend_from_slice(&sequence.tokens[sequence.computed..][..*rows]);
            tokens.extend_from_slice(drafts);
        }
        let mut rest = &tokens[..];
        let segments = Recycled::from_iter(batch.iter().map(|entry| {
            let tokens = rest.split_off(..entry.len()).expect("a token per row");
            entry.sequence.segment(tokens, entry.sequence.computed, entry.drafts.len())
        }));
        let embeddings = match guesses.zip(device_sampling(&self.model)) {
            None => self.model.embed(&segments),
            Some((guesses, sampling)) => {
                let device = self.model.device();
                let known = device.upload(tokens.len(), 1, tokens.iter().map(|&token| token as f32).collect());
                let mut rows = Vec::new();
                let mut guessed = (0..).map(|row| (guesses, row));
                for entry in batch {
                    rows.extend((rows.len()..).take(entry.rows).map(|row| (&known, row)));
                    rows.extend(guessed.by_ref().take(entry.drafts.len()));
                }
                sampling.embed_chosen(self.model.embedding(), &device.gather(&rows))
            }
        };
        let pending = batch.iter().map(|entry| &entry.sequence.pending_images);
        let inputs = images::inputs(self.model.device(), embeddings, &segments, pending, Layout::position);
        Ok(self.model.forward(&mut self.cache, &segments, inputs)?)
    }

    /// Counts the tokens and the accepted drafts as computed. The keys and values of rejected drafts stay in the pages
    /// beyond `computed`, where the next step overwrites them, and never enter the recurrent state.
    fn verify_and_record(
        &mut self,
        batch: &mut [BatchEntry],
        mut states: &[f32],
        mut predictions: Predictions,
    ) -> DraftOutcome {
        let width = self.model.architecture().hidden_size;
        let mut outcome = DraftOutcome::default();
        for (entry, prediction) in batch.iter_mut().zip(predictions.each()) {
            let states = states.split_off(..entry.len() * width).expect("a row per token");
            let BatchEntry { sequence, rows, drafts, .. } = entry;
            outcome.drafts += drafts.len();
            // Most of a prompt's rows give no logits, yet must not reach the cache broken.
            if let Some(row) = states.chunks(width).take(*rows).position(|state| !all_finite(state)) {
                sequence.fail_as_non_finite(sequence.computed + row);
                continue;
            }
            if sequence.output.ending.is_some() {
                continue;
            }
            sequence.record_prefill(sequence.computed + *rows);
            if sequence.output.readout == Readout::LastState
                && sequence.computed + *rows == sequence.output.usage.prompt
            {
                sequence.output.record.lock().last_state = states[(*rows - 1) * width..][..width].to_vec();
            }
            let before = sequence.output.usage;
            let kept_drafts = verify_drafts(sequence, prediction, drafts).saturating_sub(1);
            if !drafts.is_empty() {
                self.cache.accept(sequence.lease.slot, kept_drafts);
            }
            sequence.computed += *rows + kept_drafts;
            if self.uses_mtp {
                let unread = &mut sequence.unread_states;
                // Room for the most that decoding leaves unread, so that no later step allocates.
                unread.reserve(((MTP_BATCH + 1 + MAX_DRAFTS) * width).saturating_sub(unread.len()));
                unread.extend_from_slice(&states[..(*rows + kept_drafts) * width]);
            }
            sequence.pending_images.forget_before(sequence.computed - unread_rows(&self.model, sequence));
            outcome.hits += sequence.output.usage.accepted - before.accepted;
            outcome.misses += usize::from(sequence.output.usage.rejected > before.rejected);
        }
        outcome
    }
}
