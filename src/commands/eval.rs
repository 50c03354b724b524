//! `qconv eval`.

use qconv_convert::WithTextOf;
use qconv_error::{Result, ensure, invalid};
use qconv_format::{Manifest, Provenance, Quality, TensorSource};
use qconv_quantize::{EvaluationText, GpuBytes, Recipe, evaluate, require_room_to_evaluate};
use qconv_runtime::{Companions, Location, OpenedModel, evaluation_text, free_host_memory};

use super::{Common, summary};
use crate::arguments::Eval;
use crate::output::{Table, note};
use crate::{progress, settings};

pub(super) fn eval(common: &Common, arguments: Eval) -> Result<()> {
    let location = settings::model(arguments.model.as_deref())?;
    if qconv_runtime::fetch::is_gguf(&location, common)? {
        return eval_gguf(common, location, arguments);
    }
    let model = OpenedModel::open(location, None, &arguments.companions.read(), common)?;
    let base = match &arguments.base {
        Some(base) => Some(open(common, Location::parse(base)?)?),
        None => model.own_source(settings::default_source, common)?,
    };
    let base = base.as_ref().unwrap_or(&model);
    let quality = compare(common, &*model.tensors, base, &arguments)?;
    settings::remember(&model);
    let mut table = Table::default();
    summary::add_quality(&mut table, &quality);
    common.print(&quality, table)
}

fn open(common: &Common, location: Location) -> Result<OpenedModel> {
    OpenedModel::open(location, None, &Companions::default(), common)
}

fn eval_gguf(common: &Common, location: Location, arguments: Eval) -> Result<()> {
    let missing = invalid!("a GGUF file does not say what it was made from", hint = "name that model with --base");
    let base = match &arguments.base {
        Some(base) => Location::parse(base)?,
        None => settings::default_source()?
            .filter(|source| source.to_string() != location.to_string())
            .ok_or(missing.clone())?,
    };
    let model = OpenedModel::open(location, None, &arguments.companions.read(), common)?;
    let base = open(common, base)?;
    // The previous command's file may be just another quant.
    ensure!(arguments.base.is_some() || Recipe::default().check(&*base.tensors_to_quantize()).is_ok(), missing);
    model.gguf().map_or(Ok(()), |gguf| gguf.check_made_from(&*base.tensors))?;
    // The base's tokenizer serves for both, so that a file is measured even if its own cannot be rebuilt.
    let quality = compare(common, &WithTextOf { weights: &*model.tensors, text: &*base.tensors }, &base, &arguments)?;
    settings::remember_model(&model.location);
    let outline = Manifest::outline(&*model.tensors, Provenance::default());
    let bytes = outline.language_bytes();
    let bits = outline.bits_per_weight();
    let mut fields = serde_json::to_value(&quality)?;
    fields["language_bytes"] = bytes.into();
    fields["bits_per_weight"] = bits.into();
    let mut table = Table::default();
    summary::add_sizes(&mut table, bytes, bits, 0);
    summary::add_quality(&mut table, &quality);
    common.print(fields, table)
}

fn compare(common: &Common, model: &dyn TensorSource, base: &OpenedModel, arguments: &Eval) -> Result<Quality> {
    let file = arguments.text.clone().map(|name| evaluation_text(name, arguments.chunks, common)).transpose()?;
    let text = EvaluationText { file, chunks: arguments.chunks };
    let device = common.hardware.for_job(GpuBytes::to_evaluate(model, &*base.tensors), false, common)?.remove(0);
    require_room_to_evaluate(&*device, &*base.tensors, free_host_memory())?;
    note(format_args!("comparing with {} on {}", base.location, device.name()));
    let quality = evaluate(&device, model, &*base.tensors, &text, &progress::job())?;
    if quality.is_damaged() && arguments.base.is_some() {
        note(format_args!("what follows holds only if {} is the model's source", base.location));
    }
    summary::warn_of_damage(Some(&quality));
    Ok(quality)
}
