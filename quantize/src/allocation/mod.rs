//! Mixed precision: which type each matrix gets, so that a budget of bytes loses the least.
//!
//! [`Budget`] settles what the recipe fixes. `sensitivity` measures what rounding each other matrix costs, and
//! `knapsack` spends the remaining bytes by those costs. `survey` then tries the result against a rule of thumb.

mod budget;
mod depth;
mod knapsack;
mod sensitivity;
mod survey;
mod trial;

use qconv_error::Result;
use qconv_format::TensorSpec;

use crate::Codec;
use crate::run::Run;
use crate::types::Types;
use crate::work::Work;
pub(crate) use budget::Budget;
pub use budget::{default_bits, possible_bits};
use sensitivity::Sensitivities;
use survey::Survey;
pub(crate) use survey::{long_probe_tokens, probe_tokens};

/// The check sees few tokens and has no error feedback, so the baseline has to win by this factor.
const CLEAR_WIN: f64 = 1.1;

/// For budgets that differ only in their size.
pub(crate) fn choose_types(
    run: &Run,
    budgets: &[&Budget],
    short: &[Vec<u32>],
    long: &[Vec<u32>],
) -> Result<Vec<Types>> {
    let Some(first_open) = budgets.iter().find(|budget| !budget.open.is_empty()) else {
        return Ok(budgets.iter().map(|budget| budget.settled.clone()).collect());
    };
    let survey = Survey::new(run, short, long);
    let sensitivities = Sensitivities::measure(&survey, first_open)?;
    let cost = |spec: &TensorSpec, dtype| sensitivities.cost(spec, dtype);
    let reason =
        |spec: &TensorSpec, dtype| format!("by measured sensitivity, for about {:.1e} nats", cost(spec, dtype));
    let mut chosen = Vec::from_iter(budgets.iter().map(|budget| budget.allocated(cost, reason)));
    // With stand-ins for the trellis types, two choices would look alike.
    if first_open.codec == Codec::Trellis {
        return Ok(chosen);
    }

    let same = |one: &Types, other: &Types| one.values().zip(other.values()).all(|(a, b)| a.dtype == b.dtype);
    let baselines = budgets.iter().map(|budget| budget.baseline(run.architecture())).enumerate();
    let rivals = Vec::from_iter(baselines.filter(|(index, baseline)| !same(baseline, &chosen[*index])));
    if !rivals.is_empty() {
        let choices = Vec::from_iter(rivals.iter().flat_map(|(index, baseline)| [&chosen[*index], baseline]));
        let klds = survey.try_out(&Work::name(&choices)?, &choices, &sensitivities.states)?;
        for ((index, baseline), pair) in rivals.into_iter().zip(klds.chunks(2)) {
            if pair[0] > CLEAR_WIN * pair[1] {
                chosen[index] = baseline;
            }
        }
    }
    Ok(chosen)
}
