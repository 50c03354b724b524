//! The log-probabilities of a prompt's own tokens.

use qconv_error::Result;
use qconv_kernels::Matrix;
use qconv_model::Model;

use super::MAX_DRAFTS;
use super::request::Readout;
use super::sequence::Sequence;
use crate::sampling::all_finite;

/// Memory is planned for the logits of as many rows as a step verifies.
const SCORED_AT_ONCE: usize = 1 + MAX_DRAFTS;

/// Scores the prompt's tokens that follow the `rows` that a sequence has just computed, which begin at the row `first`
/// of `states`.
pub(super) fn score(model: &Model, sequence: &mut Sequence, states: &Matrix, first: usize, rows: usize) -> Result<()> {
    let Sequence { output, tokens, computed, .. } = sequence;
    let Readout::Logprobs(top) = output.readout else { return Ok(()) };
    // After a preemption, some have been scored already.
    let scored = output.record.lock().prompt_logprobs.get_or_insert_default().len();
    let positions = Vec::from_iter(scored.max(*computed)..(*computed + rows).min(output.usage.prompt - 1));
    for positions in positions.chunks(SCORED_AT_ONCE) {
        let rows = Vec::from_iter(positions.iter().map(|position| (states, first + position - *computed)));
        let mut logits = model.download(&[&model.logits(&model.device().gather(&rows))])?.remove(0);
        for (&position, logits) in positions.iter().zip(logits.chunks_mut(model.architecture().vocab_size)) {
            if !all_finite(logits) {
                sequence.fail_as_non_finite(position);
                return Ok(());
            }
            let logprobs = output.sampler.logprobs(logits, tokens[position + 1], top);
            output.record.lock().prompt_logprobs.get_or_insert_default().push(logprobs);
        }
    }
    Ok(())
}
