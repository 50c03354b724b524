//! The answer to a ladder or a repository of GGUF files of which none was picked: its models, and which of them fit.

use qconv_error::{Result, bail, invalid};
use qconv_format::size;
use qconv_hub::QuantNeeded;
use qconv_runtime::{Fit, Hardware, Location, ModelOptions, fits_of};
use serde_json::json;

use super::Common;
use crate::arguments::{Command, Run, Serve};
use crate::output::warn;

/// The server that a command describes, or else the default one.
pub(super) fn server_of(command: &Command, hardware: &Hardware) -> ModelOptions {
    match command {
        Command::Plan(plan) => plan.server.options(hardware),
        Command::Run(Run { flags, limits, .. }) | Command::Serve(Serve { flags, limits, .. }) => {
            limits.apply(ModelOptions { draft: flags.draft, ..flags.layout.options(hardware) })
        }
        _ => ModelOptions { hardware: hardware.clone(), ..ModelOptions::default() },
    }
}

/// Prints the list, and always fails.
pub(super) fn offer(common: &Common, needed: &QuantNeeded, server: &ModelOptions) -> Result<()> {
    let QuantNeeded { repo, quants, .. } = needed;
    let sizes = Vec::from_iter(quants.iter().map(|(_, bytes)| *bytes));
    // A middling file is the likeliest to have only types that can be read.
    let middle = &quants[quants.len() / 2].0;
    let example = Location::Repository { name: repo.with_quant(Some(middle)).to_string(), commit: None };
    let fits = fits_of(&example, &sizes, server, common)
        .inspect_err(|error| warn(format_args!("what fits is unknown: {error:#}")));
    let fits = fits.unwrap_or_default();

    let width = quants.iter().map(|(quant, _)| quant.len()).max().unwrap_or(0);
    let mut text = String::new();
    let mut rows = Vec::new();
    for (index, (quant, bytes)) in quants.iter().enumerate() {
        let place = fits.get(index).map_or("", |fit| match fit {
            Fit::Gpus => "  fits in GPU memory",
            Fit::GpusAndCpu => "  needs the CPU for a part",
            Fit::Cpu => "  fits in main memory",
            Fit::Nowhere => "  too large",
        });
        text += &format!("{quant:width$}  {:>10}{place}\n", size(*bytes));
        rows.push(json!({"quant": quant, "bytes": bytes, "fit": fits.get(index)}));
    }
    common.print(json!({"repository": repo.full_name(), "quants": rows}), text)?;
    let largest_on_gpus = fits.iter().rposition(|fit| *fit == Fit::Gpus).map(|index| &quants[index].0);
    let example = repo.with_quant(Some(largest_on_gpus.unwrap_or(middle)));
    bail!(invalid!("{needed}", hint = "add one of those after a colon, as in `{example}`"))
}
