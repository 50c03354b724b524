//! Penalties on what has already occurred: OpenAI's presence and frequency penalties, the repetition penalty (Keskar et
//! al., 2019, arXiv:1909.05858), and DRY for phrases.

use std::collections::HashMap;

use super::{Columns, Dry, SamplingParams};

/// Keeps a long repeat's penalty finite, so that some token is always left.
const MAX_PENALTY: f32 = 1e30;
/// Few replies have more different tokens, so their counts seldom move to a larger table.
const USUAL_TOKENS: usize = 1024;

/// How often each token is in the reply; 0 for one that is only in the prompt. `None` when no penalty needs it.
pub(super) struct Occurrences(Option<HashMap<u32, u32>>);

impl Occurrences {
    pub(super) fn new(params: &SamplingParams, prompt: &[u32]) -> Self {
        let sees_prompt = params.repetition_penalty != 1.0;
        Self((sees_prompt || params.presence_penalty != 0.0 || params.frequency_penalty != 0.0).then(|| {
            let mut counts: HashMap<_, _> =
                prompt.iter().take_while(|_| sees_prompt).map(|&token| (token, 0)).collect();
            counts.reserve(USUAL_TOKENS);
            counts
        }))
    }

    pub(super) fn record(&mut self, token: u32) {
        if let Some(counts) = &mut self.0 {
            *counts.entry(token).or_default() += 1;
        }
    }

    pub(super) fn counts(&self) -> impl Iterator<Item = (u32, u32)> {
        self.0.iter().flatten().map(|(&token, &count)| (token, count))
    }

    /// Applies the repetition, frequency and presence penalties as if `drafts` had been recorded too.
    pub(super) fn penalize(&self, params: &SamplingParams, logits: &mut [f32], columns: &Columns, drafts: &[u32]) {
        let Some(counts) = &self.0 else { return };
        let is_new = |&(at, token): &(usize, &u32)| !counts.contains_key(token) && !drafts[..at].contains(token);
        let only_drafted = drafts.iter().enumerate().filter(is_new).map(|(_, token)| (token, &0));
        for (&token, &recorded) in counts.iter().chain(only_drafted) {
            let count = recorded as usize + drafts.iter().filter(|&&draft| draft == token).count();
            let presence = if count > 0 { params.presence_penalty } else { 0.0 };
            columns.update(logits, token, |logit| {
                let factor = params.repetition_penalty;
                let scaled = if logit > 0.0 { logit / factor } else { logit * factor };
                scaled - params.frequency_penalty * count as f32 - presence
            });
        }
    }
}

/// Applies DRY. The breakers must be sorted.
pub(super) fn penalize_repeats(dry: &Dry, logits: &mut [f32], columns: &Columns, context: &[u32], drafts: &[u32]) {
    if dry.multiplier == 0.0 {
        return;
    }
    let is_breaker = |token: &u32| dry.breakers.binary_search(token).is_ok();
    let backwards: Vec<u32> =
        context.iter().chain(drafts).rev().take(dry.window.unwrap_or(usize::MAX)).copied().collect();
    let unbroken = backwards.iter().position(is_breaker).unwrap_or(backwards.len());
    let mut longest = HashMap::new();
    for (distance, length) in prefix_matches(&backwards).into_iter().enumerate().skip(1) {
        let length = length.min(unbroken);
        let follower = backwards[distance - 1];
        if length >= dry.allowed_length.max(1) && !is_breaker(&follower) {
            longest.entry(follower).and_modify(|known: &mut usize| *known = length.max(*known)).or_insert(length);
        }
    }
    for (token, length) in longest {
        let penalty = dry.multiplier * dry.base.powf((length - dry.allowed_length) as f32);
        columns.update(logits, token, |logit| logit - penalty.min(MAX_PENALTY));
    }
}

/// For each offset but 0, how many tokens from there on equal those from the start (the Z algorithm).
fn prefix_matches(tokens: &[u32]) -> Vec<usize> {
    let mut lengths = vec![0; tokens.len()];
    let (mut start, mut end) = (0, 0);
    for offset in 1..tokens.len() {
        let mut length = if offset < end { lengths[offset - start].min(end - offset) } else { 0 };
        while tokens.get(offset + length) == Some(&tokens[length]) {
            length += 1;
        }
        lengths[offset] = length;
        if offset + length > end {
            (start, end) = (offset, offset + length);
        }
    }
    lengths
}
