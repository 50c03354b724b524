//! Everything about a job that is settled before any weight is read.

use qconv_convert::Imatrix;
use qconv_error::{Error, Result, bail, ensure, error, invalid};
use qconv_format::{
    Architecture, Artifact, Calibration, FeedForward, Manifest, Provenance, Section, TensorSource, check_destination,
    hash_bytes, verify_artifact,
};
use serde::Serialize;
use serde_json::json;

use crate::allocation::{Budget, long_probe_tokens, probe_tokens};
use crate::eval::check_chunks;
use crate::imatrix::{check_imatrix, stray_entries};
use crate::text::Corpus;
use crate::{Effort, Job, Recipe, Target, TextSource};

/// With fewer tokens, even the importance of columns is unsteady.
const FEW_TOKENS: usize = 2048;
const MIN_TOKENS: usize = 2;
const MAX_SEQUENCE_LENGTH: usize = 32_768;

pub(crate) struct Setup {
    pub budget: Budget,
    pub imatrix: Option<Imatrix>,
    /// Empty when an imatrix is all that rounding needs.
    pub sequences: Vec<Vec<u32>>,
    /// A small part of the text, for activation-aware scaling and sensitivity.
    pub survey: Vec<Vec<u32>>,
    /// The one long sequence on which sensitivity is also measured, unless there is little text.
    pub long_survey: Vec<Vec<u32>>,
    pub calibration: Calibration,
    pub provenance: Provenance,
    pub warnings: Vec<String>,
}

pub(crate) fn count(sequences: &[Vec<u32>]) -> usize {
    sequences.iter().map(Vec::len).sum()
}

impl Setup {
    pub fn new(job: &Job) -> Result<Self> {
        let recipe = &job.recipe;
        let architecture = job.source.architecture();
        let budget = checked_budget(&*job.source, recipe)?;
        let imatrix = read_imatrix(recipe, architecture)?;
        let amount = recipe.tokens_wanted(architecture, job.is_on_gpu());
        let corpus = Corpus::load(&*job.source, &recipe.calibration, amount)?;
        let mut warnings = [budget.warnings.clone(), corpus.warnings.clone()].concat();
        warnings.extend(imatrix.as_ref().and_then(|(imatrix, _)| stray_entries(imatrix, architecture)));

        let (sequences, sha256, tokens) = match &imatrix {
            Some((imatrix, sha256)) if recipe.effort == Effort::Fast => {
                let tokens = imatrix.entries.values().map(|entry| entry.counts[0] as usize).max();
                (Vec::new(), sha256.clone(), tokens.unwrap_or(0))
            }
            _ => {
                let sequences = corpus.sequences(amount, recipe.sequence_length);
                let tokens = count(&sequences);
                warnings.extend(too_little(recipe, architecture, tokens, amount));
                (sequences, corpus.sha256.clone(), tokens)
            }
        };
        let tokens_per_column = tokens as f64 / widest(architecture) as f64;
        let probed = probe_tokens(recipe.effort);
        let survey = corpus.sequences(amount.min(2 * probed), Some(probed / 4));
        let long_survey = long_probe_tokens(recipe.effort, tokens).map(|length| corpus.long_sequence(length));

        let calibrated = [
            ("calibration_tokens", json!(amount)),
            ("sequence_length", json!(recipe.sequence_length)),
            ("imatrix_sha256", json!(imatrix.as_ref().map(|(_, sha256)| sha256))),
        ];
        let provenance = recipe.record(&job.provenance, &[&corpus.recorded[..], &calibrated].concat());
        let sequences_sha256 = hash_bytes(&serde_json::to_vec(&(&sequences, &survey))?);
        let sequences_sha256 = (!corpus.is_unwritten).then_some(sequences_sha256);
        let calibration = Calibration { sha256, sequences_sha256, tokens, tokens_per_column, ..Calibration::default() };
        Ok(Self {
            budget,
            imatrix: imatrix.map(|(imatrix, _)| imatrix),
            sequences,
            survey,
            long_survey: Vec::from_iter(long_survey),
            calibration,
            provenance,
            warnings,
        })
    }

    /// Fails if the text is only fit for an estimate.
    pub fn require_text(&self) -> Result<()> {
        let is_written = self.calibration.sequences_sha256.is_some();
        ensure!(is_written, "the model has not written its calibration text", hint = "repeat the command");
        Ok(())
    }

    /// What saved work must have been done for. The same text can give other tokens after an upgrade.
    pub fn identity<'a>(&'a self, job: &'a Job) -> impl Serialize + 'a {
        (&self.provenance, job.source.architecture(), &self.calibration.sequences_sha256)
    }

    /// The tokens on which importance is measured, if it has to be.
    pub fn importance_text(&self, effort: Effort) -> Option<&[Vec<u32>]> {
        match (effort, &self.imatrix) {
            (Effort::Fast, None) => Some(&self.sequences),
            (Effort::Fast, Some(_)) if self.budget.open.is_empty() => None,
            _ => Some(&self.survey),
        }
    }
}

pub(crate) fn checked_budget(source: &dyn TensorSource, recipe: &Recipe) -> Result<Budget> {
    // A vision tower is copied as it is.
    check_source(source, |section| section != Section::Vision)?;
    check_numbers(recipe)?;
    Ok(Budget::new(source, recipe)?)
}

impl Recipe {
    /// How many calibration tokens a job takes, if the text has them.
    pub fn tokens_wanted(&self, architecture: &Architecture, is_on_gpu: bool) -> usize {
        self.calibration_tokens.unwrap_or_else(|| default_tokens(architecture, self.effort, is_on_gpu))
    }

    /// Finds at once, without reading any file, whether the types and the size suit this source.
    pub fn check(&self, source: &dyn TensorSource) -> Result<()> {
        checked_budget(source, self).map(drop)
    }
}

pub(crate) fn check_source(source: &dyn TensorSource, must_be_exact: impl Fn(Section) -> bool) -> Result<()> {
    let specs = source.architecture().tensors();
    match specs.iter().find(|spec| must_be_exact(spec.section) && source.dtype(spec).is_quantized()) {
        Some(spec) if spec.section == Section::Mtp => bail!(
            "the MTP head is already quantized: `{}` is {}",
            spec.name,
            source.dtype(spec),
            hint = "give --mtp-from the checkpoint that the head was made from"
        ),
        Some(spec) => bail!(
            "the source is already quantized: `{}` is {}",
            spec.name,
            source.dtype(spec),
            hint = "start from the checkpoint that it was made from, or from a GGUF file in BF16, F16 or Q8_0"
        ),
        None => Ok(()),
    }
}

fn check_numbers(recipe: &Recipe) -> Result<(), Error> {
    match (recipe.target, recipe.calibration_tokens, recipe.sequence_length) {
        (Target::Bits(bits), ..) if !bits.is_finite() => {
            Err(invalid!("--bits {bits} is no size", hint = "try --bits 4.5"))
        }
        (_, Some(tokens @ ..MIN_TOKENS), _) => {
            Err(invalid!("{tokens} calibration tokens are too few", hint = "try 16384"))
        }
        (.., Some(length)) if !(2..=MAX_SEQUENCE_LENGTH).contains(&length) => Err(invalid!(
            "calibration sequences cannot be {length} tokens long",
            hint = "use from 2 to {MAX_SEQUENCE_LENGTH}"
        )),
        _ => check_chunks(recipe.evaluation_chunks),
    }
}

/// The file, and its hash.
fn read_imatrix(recipe: &Recipe, architecture: &Architecture) -> Result<Option<(Imatrix, String)>> {
    let Some(path) = &recipe.imatrix else { return Ok(None) };
    let (imatrix, sha256) = Imatrix::read_with_hash(path)?;
    check_imatrix(&imatrix, architecture).map_err(|error| {
        error!("`{}` is for another model: {error}", path.display(), hint = "make one with `qconv calibrate`")
    })?;
    Ok(Some((imatrix, sha256)))
}

pub(crate) fn widest(architecture: &Architecture) -> usize {
    let matrices = architecture.tensors().into_iter().filter(|spec| spec.role.is_quantizable());
    matrices.map(|spec| spec.columns()).max().unwrap_or(1)
}

pub(crate) fn default_tokens(architecture: &Architecture, effort: Effort, is_on_gpu: bool) -> usize {
    // An expert sees only its share of the tokens, though the pooled estimate makes up for some of that.
    let columns = match architecture.feed_forward {
        FeedForward::Dense { .. } => widest(architecture),
        FeedForward::Experts { count, active, width, .. } => widest(architecture).max(width * count / active),
    };
    let (per_column, most) = if is_on_gpu { (32, 1 << 18) } else { (4, 1 << 16) };
    let factor = if effort == Effort::Max { 4 } else { 1 };
    factor * (per_column * columns).next_multiple_of(4096).clamp(1 << 14, most)
}

fn too_little(recipe: &Recipe, architecture: &Architecture, tokens: usize, wanted: usize) -> Option<String> {
    let columns = widest(architecture);
    let enough = if recipe.effort == Effort::Fast { FEW_TOKENS } else { FEW_TOKENS.max(2 * columns) };
    if tokens < enough {
        return Some(format!(
            "{tokens} calibration tokens are too few for rows of {columns} weights; at least {enough} give a better result"
        ));
    }
    // The built-in text runs out before the default amount for a large model, which is nothing that the user did.
    let was_asked_for =
        recipe.calibration_tokens.is_some() || recipe.calibration.iter().any(|source| *source != TextSource::BuiltIn);
    (was_asked_for && tokens + tokens / 100 < wanted)
        .then(|| format!("the calibration text has only {tokens} of the {wanted} tokens wanted"))
}

/// Whether the destination holds this calibrated job's artifact, whole. It takes no generated text to tell.
pub fn is_finished(job: &Job) -> Result<bool> {
    if !Artifact::is_artifact(&job.destination) {
        return Ok(false);
    }
    let setup = Setup::new(job)?;
    let found = existing(job, &setup.provenance, Some(&setup.calibration))?;
    Ok(found.is_some() && verify_artifact(&job.destination, &|_, _| {}).is_ok())
}

/// The manifest at the destination, if it is this job's. Anything else in the way is an error, unless forced.
/// One that does not record its calibration tokens counts as this job's, unless forced.
pub(crate) fn existing(
    job: &Job,
    provenance: &Provenance,
    calibration: Option<&Calibration>,
) -> Result<Option<Manifest>> {
    check_destination(&job.destination)?;
    if !Artifact::is_artifact(&job.destination) {
        return Ok(None);
    }
    let inputs = |provenance: &Provenance| Provenance { calibration: None, ..provenance.clone() };
    let has_same_tokens = |found: &Manifest| match found.provenance.calibration.as_ref().zip(calibration) {
        Some((Calibration { sequences_sha256: None, .. }, _)) => !job.force,
        Some((theirs, ours)) => ours.sequences_sha256.is_none() || theirs.sequences_sha256 == ours.sequences_sha256,
        None => true,
    };
    let cause = match Manifest::read(&job.destination) {
        Ok(found)
            if inputs(&found.provenance) == inputs(provenance)
                && found.architecture == *job.source.architecture()
                && has_same_tokens(&found) =>
        {
            return Ok(Some(found));
        }
        _ if job.force => return Ok(None),
        Ok(_) => "a different artifact",
        Err(_) => "an artifact that cannot be read",
    };
    bail!(
        "`{}` holds {cause}",
        job.destination.display(),
        hint = "add --force to replace it, or choose another output folder"
    )
}
