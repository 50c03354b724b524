//! Measures models against their base, with one layer of one of them in memory at a time: KL divergence, agreement on
//! the top token, perplexity, and how often the MTP head's draft would be accepted. The base runs once for them all.

mod damage;
pub(crate) mod logits;
mod scores;

use std::ops::Range;
use std::sync::Arc;

use qconv_error::{Error, Result, ensure, invalid};
use qconv_format::{Quality, Section, TensorSource};
use qconv_kernels::{Device, KvType};
use qconv_model::streaming::language_sections;

use crate::forward::{ActivationStore, Batches, MAX_BYTES_IN_MEMORY, Snapshots};
use crate::text::{LONGEST_CHAT, ScoredText, same_tokens};
use crate::work::Work;
use crate::{Event, Progress, Recipe, Stage, TextSource};
use logits::{Predictor, compare};
use scores::{Score, summarize, summarize_long};

/// The usual length of the long sequence, and what each chunk that is asked for allows of that.
const LONG_CONTEXT: usize = 4096;
const LONG_PER_CHUNK: usize = 512;

/// The text that [`evaluate`] scores.
#[derive(Clone, Debug, Default)]
pub struct EvaluationText {
    /// Scored as `llama-perplexity` does, or for chats on the assistant's tokens. With none, the built-in text that
    /// calibration never sees is used.
    pub file: Option<TextSource>,
    /// At most this many chunks or chats. The default is all of a file, and 8 of the built-in text.
    pub chunks: Option<usize>,
    /// The most tokens of the one long sequence, whose second half is scored. It is left out unless it would be longer
    /// than a chunk.
    pub long_context: Option<usize>,
    /// Each model is measured with each of these caches, and the base with the server's default. With none, all keep
    /// their keys and values exactly.
    pub kv_types: Vec<KvType>,
}

impl Recipe {
    /// What the closing evaluation scores.
    pub(crate) fn evaluation(&self) -> EvaluationText {
        EvaluationText { chunks: self.evaluation_chunks, ..EvaluationText::default() }
    }
}

impl EvaluationText {
    fn long_context(&self) -> usize {
        let by_chunks = self.chunks.map_or(usize::MAX, |chunks| chunks.saturating_mul(LONG_PER_CHUNK));
        self.long_context.unwrap_or(LONG_CONTEXT.min(by_chunks))
    }

    /// At least the length of its longest sequence.
    pub(crate) fn longest(&self) -> usize {
        self.long_context().max(if self.file.is_some() { LONGEST_CHAT } else { LONG_PER_CHUNK })
    }

    pub(crate) fn tokenize(&self, model: &dyn TensorSource) -> Result<Passages> {
        check_chunks(self.chunks)?;
        let mut text = match &self.file {
            Some(file) => ScoredText::from_file(model, file, self.chunks)?,
            None => ScoredText::held_out(model, self.chunks)?,
        };
        let is_long = |length: usize| length > LONG_PER_CHUNK;
        let long =
            is_long(self.long_context()).then(|| ScoredText::long(model, self.file.as_ref(), self.long_context()));
        let long = long.transpose()?.filter(|long| is_long(long.sequences[0].len()));
        let has_long = long.is_some();
        if let Some(long) = long {
            text.sequences.extend(long.sequences);
            text.scored.extend(long.scored);
        }
        Ok(Passages { text, has_long })
    }
}

/// An [`EvaluationText`] in one model's tokens.
pub(crate) struct Passages {
    pub text: ScoredText,
    /// Whether the last sequence is the long one.
    has_long: bool,
}

pub(crate) fn check_chunks(chunks: Option<usize>) -> Result<(), Error> {
    match chunks {
        Some(0) => Err(invalid!("0 chunks leave nothing to score", hint = "ask for at least one")),
        _ => Ok(()),
    }
}

/// Fails unless the two can be compared token by token.
pub fn check_comparable(model: &dyn TensorSource, base: &dyn TensorSource) -> Result<()> {
    let sizes = [model, base].map(|source| source.architecture().vocab_size);
    let hint = "give the model's own source as the base";
    ensure!(sizes[0] == sizes[1], "the model has {} tokens and the base has {}", sizes[0], sizes[1], hint = hint);
    ensure!(same_tokens(model, base)?, "the model and the base have different tokenizers", hint = hint);
    Ok(())
}

/// Measures how far each model's predictions are from `base`'s, such as those of the checkpoint it was made from. The
/// text goes through the first model's chat template. A model gets a result for each of the text's KV types in turn.
pub fn evaluate(
    device: &Arc<dyn Device>,
    models: &[&dyn TensorSource],
    base: &dyn TensorSource,
    text: &EvaluationText,
    progress: &Progress,
) -> Result<Vec<Quality>> {
    models.iter().try_for_each(|&model| check_comparable(model, base))?;
    let passages = text.tokenize(models.first().copied().unwrap_or(base))?;
    passages.text.warnings.iter().for_each(|warning| progress(Event::Warning(warning.clone())));
    let runs = text.kv_types.len().max(1);
    let models = &Vec::from_iter(models.iter().flat_map(|&model| std::iter::repeat_n(model, runs)));
    Evaluation { device, models, base, kv_types: &text.kv_types, work: None, progress }.measure(&passages)
}

pub(crate) struct Evaluation<'a> {
    pub device: &'a Arc<dyn Device>,
    pub models: &'a [&'a dyn TensorSource],
    pub base: &'a dyn TensorSource,
    /// The models take them in turn.
    pub kv_types: &'a [KvType],
    /// Where it saves its place, and a name for these models there.
    pub work: Option<(&'a Work, &'a str)>,
    pub progress: &'a Progress,
}

impl Evaluation<'_> {
    /// The base, and then the models.
    fn sources(&self) -> impl Iterator<Item = &dyn TensorSource> {
        [self.base].into_iter().chain(self.models.iter().copied())
    }

    /// Of one of the [`sources`](Self::sources).
    fn kv_type(&self, source: usize) -> KvType {
        match (self.kv_types, source) {
            ([], _) => KvType::F32,
            (_, 0) => KvType::default(),
            (types, _) => types[(source - 1) % types.len()],
        }
    }

    /// So many sequences at a time that all streams stay in memory.
    fn groups(&self, sequences: &[Vec<u32>]) -> Vec<Range<usize>> {
        let token_bytes: usize = self.sources().map(|source| 4 * source.architecture().hidden_size).sum();
        let mut groups: Vec<Range<usize>> = Vec::new();
        let mut bytes = 0;
        for (index, sequence) in sequences.iter().enumerate() {
            bytes += sequence.len() * token_bytes;
            match groups.last_mut() {
                Some(group) if bytes <= MAX_BYTES_IN_MEMORY => group.end += 1,
                _ => {
                    groups.push(index..index + 1);
                    bytes = sequence.len() * token_bytes;
                }
            }
        }
        groups
    }

    pub fn measure(&self, Passages { text, has_long }: &Passages) -> Result<Vec<Quality>> {
        let temporary = std::env::temp_dir();
        let folder = self.work.map_or(&*temporary, |(work, _)| work.folder());
        let groups = self.groups(&text.sequences);
        let steps = self.sources().map(|source| language_sections(source.architecture()).len()).max().unwrap_or(0);
        let mut reporter = Reporter { progress: self.progress, total: groups.len() * (steps + 1), has_started: false };
        let mut all = vec![Vec::new(); self.models.len()];
        for (index, group) in groups.into_iter().enumerate() {
            let name = self.work.map(|(work, name)| (work, format!("evaluation {name}, part {index}")));
            let batches = Batches::new(self.device, &text.sequences[group.clone()], folder);
            let mut score = || {
                let snapshots = name.clone().map(|(work, name)| Snapshots::new(work, self.device, name));
                let mut report = |done| reporter.report(index * (steps + 1) + done);
                let states = self.final_states(&batches, &text.scored[group.clone()], steps, snapshots, &mut report)?;
                let scores = self.score(&batches, &text.scored[group.clone()], &states)?;
                report(steps + 1);
                Ok(scores)
            };
            let scores = match &name {
                Some((work, name)) => work.remember(name, score)?,
                None => score()?,
            };
            all.iter_mut().zip(scores).for_each(|(all, scores)| all.extend(scores));
        }
        let long = text.sequences.last().zip(text.scored.last()).filter(|_| *has_long);
        let quality = |(&model, scores): (&&dyn TensorSource, Vec<Score>)| {
            let (short, far) = scores.split_at(scores.len() - long.map_or(0, |(_, scored)| scored.len()));
            let mut quality = summarize(short, [model, self.base].map(|source| source.architecture().mtp.is_some()));
            quality.long_context = long.map(|(tokens, _)| summarize_long(far, tokens.len()));
            if quality.is_damaged() {
                quality.damage =
                    damage::locate(&Batches::new(self.device, &text.sequences[..1], folder), model, self.base)?;
            }
            Ok(quality)
        };
        self.models.iter().zip(all).map(quality).collect()
    }

    /// Two stores for each source, at the scored positions: the main model's final states, and the MTP head's, whose row
    /// predicts the same token from the state one position earlier. Until then the second is the source's stream.
    fn final_states(
        &self,
        batches: &Batches,
        scored: &[Vec<usize>],
        steps: usize,
        mut snapshots: Option<Snapshots>,
        report: &mut dyn FnMut(usize),
    ) -> Result<Vec<ActivationStore>> {
        let (start, mut stores) = snapshots.as_mut().map_or(Ok((0, Vec::new())), |saved| saved.restore(steps))?;
        while stores.len() < 2 * self.sources().count() {
            stores.push(batches.store(0, 0)?);
        }
        report(start);
        for step in start..steps {
            for (index, (source, [main, stream])) in self.sources().zip(stores.as_chunks_mut().0).enumerate() {
                let Some(&section) = language_sections(source.architecture()).get(step) else { continue };
                let mut loaded = batches.load(source, section)?;
                loaded.layer.iter_mut().for_each(|layer| layer.kv_type = self.kv_type(index));
                batches.advance(&loaded, stream)?;
                drop(loaded);
                match section {
                    Section::Output => *main = batches.select(section, stream, scored)?,
                    Section::Mtp => *stream = batches.select(section, stream, scored)?,
                    _ => {}
                }
            }
            snapshots.as_mut().map_or(Ok(()), |saved| saved.save_if_due(step + 1, &stores))?;
            report(step + 1);
        }
        Ok(stores)
    }

    fn score(&self, batches: &Batches, scored: &[Vec<usize>], states: &[ActivationStore]) -> Result<Vec<Vec<Score>>> {
        let device = &**self.device;
        let sequences = batches.sequences.iter().zip(scored);
        let labels = Vec::from_iter(sequences.flat_map(|(tokens, scored)| scored.iter().map(|at| tokens[at + 1])));
        let mut mains = Vec::new();
        let mut heads = Vec::new();
        for (source, [main, drafts]) in self.sources().zip(states.as_chunks().0) {
            mains.push(Predictor { source, states: main });
            heads.push(source.architecture().mtp.map(|_| Predictor { source, states: drafts }));
        }
        let main = compare(device, mains[0], &mains[1..], &labels)?;
        // Any head can stand in for a missing one, whose drafts are not reported.
        let drafts = heads.iter().flatten().next().map(|&any| {
            let heads = Vec::from_iter(heads.iter().map(|head| head.unwrap_or(any)));
            compare(device, heads[0], &heads[1..], &[])
        });
        let drafts = drafts.transpose()?;
        let of_model = |(model, main): (usize, &Vec<_>)| {
            let draft = |position: usize| drafts.as_ref().map(|drafts| &drafts[model][position]);
            main.iter().enumerate().map(|(position, main)| Score::new(main, draft(position))).collect()
        };
        Ok(main.iter().enumerate().map(of_model).collect())
    }
}

/// The stage starts at the first step that an interrupted run has left.
struct Reporter<'a> {
    progress: &'a Progress,
    total: usize,
    has_started: bool,
}

impl Reporter<'_> {
    fn report(&mut self, done: usize) {
        let stage = Stage::Evaluation;
        let total = self.total;
        (self.progress)(match std::mem::replace(&mut self.has_started, true) {
            false => Event::Started { stage, done, total },
            true => Event::Advanced { stage, done, total },
        });
    }
}
