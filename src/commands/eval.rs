//! `qconv eval`.

use anyhow::{Result, bail};
use qconv_quantize::{EvaluationText, WrongCall, evaluate};

use super::{Common, summary};
use crate::arguments::Eval;
use crate::location::Location;
use crate::output::{Table, note, print_json};
use crate::source::Source;
use crate::{progress, settings};

pub(super) fn eval(common: &Common, arguments: Eval) -> Result<()> {
    let model = Source::open(settings::model(arguments.model.as_deref())?)?;
    let base = match &arguments.base {
        Some(base) => Some(Source::open(Location::parse(base)?)?),
        None => own_source(&model)?,
    };
    let (base, device) = (base.as_ref().unwrap_or(&model), common.device()?);
    note(format_args!("comparing with {} on {}", base.location, device.name()));
    let text = EvaluationText { file: arguments.text, chunks: arguments.chunks };
    let quality = evaluate(&device, &*model.tensors(), &*base.tensors(), &text, &progress::job())?;
    model.remember();
    if common.json {
        return print_json(&quality);
    }
    let mut table = Table::default();
    summary::add_quality(&mut table, &quality);
    table.print()
}

/// What an artifact was made from. A checkpoint is its own base.
fn own_source(model: &Source) -> Result<Option<Source>> {
    let Some(provenance) = model.manifest().map(|manifest| &manifest.provenance) else { return Ok(None) };
    if let Some(name) = provenance.repository.clone() {
        return Source::open(Location::Repository { name, commit: provenance.commit.clone() }).map(Some);
    }
    // An artifact records no path, but it can recognize its source.
    if let Some(location @ Location::Folder(_)) = settings::default_source()?
        && let Ok(source) = Source::open(location)
        && source.provenance()?.source_files == provenance.source_files
    {
        return Ok(Some(source));
    }
    bail!(WrongCall(format!("`{}` was made from a local folder\nhint: name that folder with --base", model.location)))
}
