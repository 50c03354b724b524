//! Measures a model against its base, with one layer of one of them in memory at a time: KL divergence,
//! agreement on the top token, perplexity, and how often the MTP head's draft would be accepted.

mod damage;
pub(crate) mod logits;

use std::path::Path;
use std::sync::Arc;

use qconv_error::{Error, Result, ensure, invalid};
use qconv_format::{Quality, Section, TensorSource};
use qconv_kernels::Device;
use qconv_model::streaming::language_sections;

use crate::forward::{ActivationStore, Batches, MAX_BYTES_IN_MEMORY};
use crate::tensors::mean;
use crate::text::{ScoredText, same_tokens};
use crate::{Event, Progress, Stage, TextSource};
use logits::{Comparison, Predictor, compare};

/// The text that [`evaluate`] scores.
#[derive(Clone, Debug, Default)]
pub struct EvaluationText {
    /// Scored as `llama-perplexity` does, or for chats on the assistant's tokens. With none, the built-in text that
    /// calibration never sees is used.
    pub file: Option<TextSource>,
    /// At most this many chunks or chats. The default is all of a file, and 8 of the built-in text.
    pub chunks: Option<usize>,
}

pub(crate) fn check_chunks(chunks: Option<usize>) -> Result<(), Error> {
    match chunks {
        Some(0) => Err(invalid!("0 chunks leave nothing to score", hint = "ask for at least one")),
        _ => Ok(()),
    }
}

/// Measures how far `model`'s predictions are from `base`'s, such as those of the checkpoint it was made from.
pub fn evaluate(
    device: &Arc<dyn Device>,
    model: &dyn TensorSource,
    base: &dyn TensorSource,
    text: &EvaluationText,
    progress: &Progress,
) -> Result<Quality> {
    check_chunks(text.chunks)?;
    let sizes = [model, base].map(|source| source.architecture().vocab_size);
    let hint = "give the model's own source as the base";
    ensure!(sizes[0] == sizes[1], "the model has {} tokens and the base has {}", sizes[0], sizes[1], hint = hint);
    ensure!(same_tokens(model, base)?, "the model and the base have different tokenizers", hint = hint);
    let scored = match &text.file {
        Some(path) => ScoredText::from_file(model, path, text.chunks)?,
        None => ScoredText::held_out(model, text.chunks)?,
    };
    scored.warnings.iter().for_each(|warning| progress(Event::Warning(warning.clone())));
    measure(device, model, base, &scored, &std::env::temp_dir(), progress)
}

/// The final states at the scored positions.
struct States {
    main: ActivationStore,
    /// The MTP head's, whose row predicts the same token as the main model's from the state one position earlier.
    drafts: Option<ActivationStore>,
}

pub(crate) fn measure(
    device: &Arc<dyn Device>,
    model: &dyn TensorSource,
    base: &dyn TensorSource,
    text: &ScoredText,
    folder: &Path,
    progress: &Progress,
) -> Result<Quality> {
    let stage = Stage::Evaluation;
    // So many sequences at a time that the streams of both models stay in memory.
    let hidden = model.architecture().hidden_size.max(base.architecture().hidden_size);
    let length = text.sequences.iter().map(Vec::len).max().unwrap_or(1);
    let at_once = (MAX_BYTES_IN_MEMORY / (8 * hidden * length)).max(1);
    let groups = text.sequences.chunks(at_once).zip(text.scored.chunks(at_once));
    let sections: usize = [model, base].iter().map(|source| language_sections(source.architecture()).len()).sum();
    let mut done = 0;
    let total = groups.len() * (sections + 1);
    progress(Event::Started { stage, done, total });
    let mut advance = || {
        done += 1;
        progress(Event::Advanced { stage, done, total });
    };
    let mut main = Vec::new();
    let mut drafts = Vec::new();
    for (sequences, scored) in groups {
        let batches = Batches::new(device, sequences, folder);
        let base_states = final_states(&batches, base, scored, &mut advance)?;
        let model_states = final_states(&batches, model, scored, &mut advance)?;

        let labels = sequences.iter().zip(scored).flat_map(|(tokens, scored)| scored.iter().map(|at| tokens[at + 1]));
        let labels: Vec<u32> = labels.collect();
        let of_base = Predictor { source: base, states: &base_states.main };
        main.extend(compare(&**device, of_base, Predictor { source: model, states: &model_states.main }, &labels)?);
        let base_drafts = base_states.drafts.as_ref().map(|states| Predictor { source: base, states });
        let model_drafts = model_states.drafts.as_ref().map(|states| Predictor { source: model, states });
        if let Some(either) = model_drafts.or(base_drafts) {
            drafts.extend(compare(&**device, base_drafts.unwrap_or(either), either, &[])?);
        }
        advance();
    }
    let share =
        |best: fn(&Comparison) -> u32| mean(drafts.iter().zip(&main).map(|(a, b)| f64::from(best(a) == best(b))));
    let mut quality = Quality {
        mtp_acceptance: model.architecture().mtp.map(|_| share(|both| both.model.best)),
        base_mtp_acceptance: base.architecture().mtp.map(|_| share(|both| both.base.best)),
        ..summarize(&main)
    };
    if quality.is_damaged() {
        quality.damage = damage::locate(&Batches::new(device, &text.sequences[..1], folder), model, base)?;
    }
    Ok(quality)
}

fn final_states(
    batches: &Batches,
    source: &dyn TensorSource,
    scored: &[Vec<usize>],
    advance: &mut impl FnMut(),
) -> Result<States> {
    let mut stream = batches.store(0, 0)?;
    let mut states = Vec::new();
    for section in language_sections(source.architecture()) {
        batches.advance(&batches.load(source, section)?, &mut stream)?;
        if matches!(section, Section::Output | Section::Mtp) {
            states.push(select(batches, section, &stream, scored)?);
        }
        advance();
    }
    Ok(States { main: states.remove(0), drafts: states.pop() })
}

/// The rows of a stream at each sequence's scored positions.
fn select(
    batches: &Batches,
    section: Section,
    stream: &ActivationStore,
    scored: &[Vec<usize>],
) -> Result<ActivationStore> {
    // The MTP head has no row for a sequence's first token.
    let skipped = usize::from(section == Section::Mtp);
    let mut selected = batches.store(scored.iter().map(Vec::len).sum(), stream.columns())?;
    let mut start = 0;
    let mut filled = 0;
    for (tokens, positions) in batches.sequences.iter().zip(scored) {
        selected.write(filled, &stream.gather(positions.iter().map(|position| start + position - skipped))?)?;
        filled += positions.len();
        start += tokens.len() - skipped;
    }
    Ok(selected)
}

fn summarize(comparisons: &[Comparison]) -> Quality {
    let mut klds: Vec<f64> = comparisons.iter().map(Comparison::kld).collect();
    klds.sort_by(f64::total_cmp);
    let rank = 0.99 * (klds.len() - 1) as f64;
    let below = klds[rank.floor() as usize];
    let above = klds[rank.ceil() as usize];
    // JSON has no infinity.
    let perplexity = |surprise: fn(&Comparison) -> f64| mean(comparisons.iter().map(surprise)).exp().min(f64::MAX);
    Quality {
        kld: mean(klds.iter().copied()),
        kld_p99: below + rank.fract() * (above - below),
        top1: mean(comparisons.iter().map(|both| f64::from(both.base.best == both.model.best))),
        perplexity: perplexity(|both| both.model.surprise()),
        base_perplexity: perplexity(|both| both.base.surprise()),
        mtp_acceptance: None,
        base_mtp_acceptance: None,
        tokens: comparisons.len(),
        ..Quality::default()
    }
}
