//! The embedding and the output head, which an adapter can resize and untie.

use std::collections::HashSet;
use std::sync::Arc;

use qconv_error::{Result, bail};
use qconv_format::Architecture;

use super::config::AdapterConfig;
use super::entries::{Entry, Kind};
use crate::checkpoint::matrix::StoredMatrix;
use crate::checkpoint::names::{EMBEDDING, HEAD, short_name};
use crate::checkpoint::update::{Edit, Update};

const SHARED_LORA: &str = "the adapter has a LoRA on the embedding or the output head, which are one matrix in this \
                           base. As in PEFT's own merge, both get it, so the model differs a little from the one in \
                           training";

/// The rows of the matrices that the adapter holds whole, or else those of the base with any new trained tokens.
pub(super) fn size(config: &AdapterConfig, entries: &[Entry], base: &Architecture) -> usize {
    let is_end = |tensor: &str| [EMBEDDING, HEAD].contains(&&*short_name(tensor));
    let saved = entries.iter().find(|entry| entry.is_whole() && is_end(&entry.owner));
    let trained = entries.iter().filter(|entry| entry.kind == Kind::Tokens);
    let trained = trained.filter(|entry| is_end(&format!("{}.weight", entry.module())));
    let ids = trained.flat_map(|entry| config.token_ids(entry.module()).unwrap_or_default());
    match saved.map(Entry::shape) {
        Some(&[rows, _]) => rows,
        _ => ids.map(|id| id + 1).fold(base.vocab_size, usize::max),
    }
}

/// What the adapter has for one of the two matrices.
pub(super) struct End {
    /// The copy that `modules_to_save` trained, which is tied to nothing.
    copy: Option<StoredMatrix>,
    /// To the base's own matrix.
    edit: Edit,
}

impl End {
    pub fn new(name: &str, edit: Option<Edit>, config: &AdapterConfig, entries: &[Entry]) -> Self {
        let mut edit = edit.unwrap_or_default();
        let whole = Vec::from_iter(entries.iter().filter(|entry| entry.is_whole() && short_name(&entry.owner) == name));
        let is_copy = |entry: &&Entry| {
            entry.kind != Kind::Wrapped && config.trains_whole(entry.owner.trim_end_matches(".weight"))
        };
        let mut copy = None;
        if whole.first().is_some_and(is_copy) {
            let original = whole.iter().find(|entry| entry.kind == Kind::Wrapped);
            copy = std::mem::replace(&mut edit.replacement, original.map(|entry| entry.matrix.clone()));
        }
        Self { copy, edit }
    }
}

/// The edits of the merged model's embedding, and of its head unless that stays tied.
pub(super) fn settle(
    [mut embedding, mut head]: [End; 2],
    config: &AdapterConfig,
    base: &Architecture,
    merged: &mut Architecture,
    warnings: &mut Vec<String>,
) -> Result<Vec<(String, Arc<Edit>)>> {
    if base.tied_embeddings {
        // PEFT loads and merges into the one matrix, first for the embedding and then for the head.
        embedding.edit.replacement = head.edit.replacement.take().or(embedding.edit.replacement);
        embedding.edit.updates.append(&mut head.edit.updates);
        head.edit = embedding.edit.clone();
        if config.ensures_tying && embedding.copy.is_some() {
            head.copy.clone_from(&embedding.copy);
        }
        merged.tied_embeddings = match (&embedding.copy, &head.copy) {
            (Some(ours), Some(theirs)) => ours.stored.equals(&theirs.stored)?,
            (ours, theirs) => ours.is_none() && theirs.is_none(),
        };
        let has_lora = head.edit.updates.iter().any(|update| matches!(**update, Update::LowRank { .. }));
        warnings.extend((merged.tied_embeddings && has_lora).then(|| SHARED_LORA.into()));
    }
    let ends = [(EMBEDDING, embedding), (HEAD, head)].into_iter().take(if merged.tied_embeddings { 1 } else { 2 });
    let finish = |(name, End { copy, edit }): (&str, End)| {
        let edit = copy.map_or(edit, |copy| Edit { replacement: Some(copy), updates: Vec::new() });
        require_new_rows(name, &edit, base.vocab_size, merged.vocab_size)?;
        Ok((name.to_owned(), Arc::new(edit)))
    };
    ends.map(finish).collect()
}

/// Resizing fills new rows at random, so they cannot be made again.
fn require_new_rows(name: &str, edit: &Edit, old_size: usize, size: usize) -> Result<()> {
    let trained: HashSet<_> = edit.updates.iter().flat_map(|update| update.replaced_rows()).collect();
    let Some(row) = (old_size..size).find(|row| edit.replacement.is_none() && !trained.contains(row)) else {
        return Ok(());
    };
    bail!(
        "it grows the vocabulary from {old_size} to {size} tokens, but does not hold row {row} of `{name}`",
        hint = "merge it in the program that trained it, or train with `embed_tokens` and `lm_head` in \
                `modules_to_save`"
    )
}
