//! Readies a job's calibration text: fetches its datasets, and has the model write what it should.

use qconv_error::{Result, ensure};
use qconv_format::{Artifact, Manifest};
use qconv_quantize::{
    Draft, Effort, Generated, GpuBytes, Job, KeptText, TextAmount, TextSource, available_tokens, is_finished,
};

use crate::devices::Hardware;
use crate::observer::{Observer, Silent};
use crate::text::fetch_text;
use crate::writer::{fits_on_gpus, write};

/// The built-in text has more tokens than this with any tokenizer.
const SURELY_BUILT_IN: usize = 1 << 15;

/// What is kept on disk for the jobs until they are finished.
#[must_use]
pub struct PreparedText(Option<KeptText>);

impl PreparedText {
    pub fn discard(self) -> Result<()> {
        self.0.map_or(Ok(()), |kept| kept.discard())
    }
}

/// Completes the recipes of jobs that differ only in their targets and destinations, and so share one text.
///
/// It may load the whole source on the GPUs, so it comes before the jobs' devices are chosen with `bytes`. A dry run
/// writes no text, and leaves the recipes fit only for an estimate.
pub fn prepare_text(
    jobs: &mut [Job],
    hardware: &Hardware,
    bytes: GpuBytes,
    is_dry_run: bool,
    observer: &dyn Observer,
) -> Result<PreparedText> {
    let Some(job) = jobs.first().cloned() else { return Ok(PreparedText(None)) };
    let mut sources = job.recipe.calibration.clone();
    let is_costly = |source: &TextSource| matches!(source, TextSource::Generated(_) | TextSource::Dataset { .. });
    if job.recipe.effort == Effort::Fast && job.recipe.imatrix.is_some() && sources.iter().any(is_costly) {
        observer.note(&"with --effort fast the imatrix takes the place of the text, so none is fetched or written");
        jobs.iter_mut().for_each(|job| job.recipe.calibration.retain(|source| !is_costly(source)));
        return Ok(PreparedText(None));
    }
    let amount_on = |is_gpu| job.recipe.tokens_wanted(job.source.architecture(), is_gpu);
    let is_asked_for = sources.iter().any(|source| matches!(source, TextSource::Generated(_)));
    let may_top_up = sources.is_empty()
        && job.recipe.effort != Effort::Fast
        && !job.recipe.rounds_to_nearest()
        && amount_on(true) > SURELY_BUILT_IN;
    if !may_top_up && !sources.iter().any(is_costly) {
        return Ok(PreparedText(None));
    }
    // The choice of devices that follows warns of whatever is wrong with them.
    let is_on_gpu = hardware.for_job(bytes, true, &Silent)?[0].memory().is_some();
    if may_top_up && !is_on_gpu {
        return Ok(PreparedText(None));
    }
    let tokens = amount_on(is_on_gpu);
    for source in &mut sources {
        fetch_text(source, &["train"], TextAmount::to_calibrate(tokens), observer)?;
    }
    let amount = match (is_asked_for, may_top_up) {
        (true, _) => share_to_write(&available_tokens(&*job.source, &sources, tokens)?, tokens),
        (_, true) => match top_up(jobs, tokens, hardware, observer)? {
            None => return Ok(PreparedText(None)),
            Some(0) => return keep_choice(&job, is_dry_run),
            Some(amount) => {
                sources = vec![TextSource::BuiltIn, TextSource::Generated(Generated::default())];
                amount
            }
        },
        _ => 0,
    };
    let mut hand_in = |jobs: &mut [Job], text: Generated| {
        for source in sources.iter_mut().filter(|source| matches!(source, TextSource::Generated(_))) {
            *source = TextSource::Generated(text.clone());
        }
        for job in jobs {
            job.recipe.calibration = sources.clone();
            job.recipe.calibration_tokens = Some(tokens);
        }
    };
    hand_in(jobs, Generated { amount, tokens: None });
    if amount == 0 || is_dry_run {
        if amount > 0 {
            observer.note(&format_args!("the model will first write {amount} of the calibration tokens"));
        }
        return Ok(PreparedText(None));
    }
    let kept = KeptText::new(&job, amount);
    let finished = jobs.iter().map(is_finished).collect::<Result<Vec<_>>>()?;
    if kept.exists()? || finished.contains(&false) {
        let mut draft = Draft::open(&job, amount)?;
        if draft.missing_tokens() > 0 {
            write(&job, &mut draft, hardware, observer)?;
        }
        let tokens = draft.into_tokens();
        ensure!(tokens.is_some(), "the model's calibration text is unfinished", hint = "repeat the command");
        hand_in(jobs, Generated { amount, tokens });
    }
    Ok(PreparedText(Some(kept)))
}

/// An equal share of `tokens`, and more where the other sources have too few for theirs.
fn share_to_write(available: &[usize], tokens: usize) -> usize {
    let mut available = available.to_vec();
    available.sort_unstable();
    let mut left = tokens;
    for (index, &supply) in available.iter().enumerate() {
        left -= supply.min(left / (available.len() + 1 - index));
    }
    left
}

/// How many tokens the model adds to the built-in text on a GPU, or `None` if that is enough.
fn top_up(jobs: &[Job], tokens: usize, hardware: &Hardware, observer: &dyn Observer) -> Result<Option<usize>> {
    let job = &jobs[0];
    let built_in = available_tokens(&*job.source, &[TextSource::BuiltIn], tokens)?;
    if built_in[0] == tokens {
        return Ok(None);
    }
    let amount = share_to_write(&built_in, tokens);
    // Free memory comes and goes, so a job stays with what its first run chose.
    let made = jobs.iter().filter(|job| !job.force).find_map(|job| Manifest::read(&job.destination).ok());
    let (is_topped_up, cause) = match made {
        _ if KeptText::new(job, amount).exists()? => (true, ""),
        _ if KeptText::new(job, 0).exists()? => (false, "this job began without more"),
        Some(made) => (made.provenance.recipe.contains_key("calibration_generated"), "this job began without more"),
        None => (fits_on_gpus(job, hardware), "the source does not fit on the GPUs to write more"),
    };
    if !is_topped_up {
        observer.note(&format_args!(
            "the built-in text has {} of the {tokens} tokens wanted, and {cause}; --calibration can add files, or `generated` text",
            built_in[0]
        ));
    }
    Ok(Some(if is_topped_up { amount } else { 0 }))
}

fn keep_choice(job: &Job, is_dry_run: bool) -> Result<PreparedText> {
    // A finished job's choice is in its artifact.
    let will_run = !is_dry_run && (job.force || !Artifact::is_artifact(&job.destination));
    let kept = will_run.then(|| KeptText::new(job, 0));
    kept.iter().try_for_each(KeptText::mark).map(|()| PreparedText(kept))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_model_writes_its_share_and_what_the_others_lack() {
        let shares = [&[][..], &[900], &[100], &[900, 100], &[200, 100]].map(|others| share_to_write(others, 900));
        assert_eq!(shares, [900, 450, 800, 400, 600]);
    }
}
