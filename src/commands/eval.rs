//! `qconv eval`.

use qconv_convert::WithTextOf;
use qconv_error::{Context, Result, bail, ensure, invalid};
use qconv_format::{ADAPTER, Artifact, Manifest, Provenance, Quality, TensorSource, ladder_sizes};
use qconv_hub::Measured;
use qconv_quantize::{EvaluationText, GpuBytes, Recipe, check_comparable, evaluate, require_room_to_evaluate};
use qconv_runtime::{Companions, Location, OpenedModel, destination, evaluation_text, fetch, free_host_memory};
use serde_json::{Value, json};

use super::{Common, summary};
use crate::arguments::Eval;
use crate::output::{Table, note};
use crate::{comparison, progress, report, settings};

pub(super) fn eval(common: &Common, arguments: Eval) -> Result<()> {
    let given = match &arguments.models[..] {
        [] => vec![settings::model(None)?],
        names => names.iter().map(|name| settings::model(Some(name))).collect::<Result<_>>()?,
    };
    let (names, locations): (Vec<_>, Vec<_>) = with_ladders_unfolded(&given, &arguments.models)?.into_iter().unzip();
    let kv_types = &arguments.caches.kv_cache;
    let is_one_model = given.len() == 1 && locations[0].to_string() == given[0].to_string() && kv_types.len() <= 1;
    let mut companions = arguments.companions.read();
    // Nothing is merged into an artifact or a GGUF model, so with those the adapter is the base's.
    let are_ggufs = locations.iter().map(|model| fetch::is_gguf(model, common)).collect::<Result<Vec<_>>>()?;
    let is_artifact = |model: &Location| matches!(model, Location::Folder(folder) if Artifact::is_artifact(folder));
    let are_finished = locations.iter().zip(&are_ggufs).all(|(model, &is_gguf)| is_gguf || is_artifact(model));
    let base_adapter = companions.adapter.take_if(|_| are_finished && arguments.base.is_some());
    let for_one =
        invalid!("parts from other files are for one model", hint = "convert each model with its parts first");
    ensure!(locations.len() == 1 || companions == Companions::default(), for_one);
    let base = named_base(&locations, !are_ggufs.contains(&false), base_adapter, &arguments)?;
    let open = |location| OpenedModel::open(location, None, &companions, common);
    let models = locations.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    let base = open_base(common, base, &models, &arguments)?;
    let base = base.as_ref().unwrap_or(&models[0]);

    let inputs = Vec::from_iter(models.iter().chain([base]).flat_map(OpenedModel::paths).chain(arguments.text.clone()));
    arguments.html.iter().try_for_each(|path| destination::check(path, &inputs, Some(arguments.force)))?;
    let qualities = compare(common, &models, base, &arguments)?;
    let measure = |((name, model), quality): ((String, &OpenedModel), Quality)| {
        let outline = Manifest::outline(&*model.tensors, Provenance::default());
        Measured { quality: Some(quality), ..Measured::of(name, &outline) }
    };
    let runs = names.iter().zip(&models).flat_map(|(name, model)| {
        let with_cache = |kv_type| format!("{name}, {} cache", format!("{kv_type:?}").to_lowercase());
        let names = if kv_types.is_empty() { vec![name.clone()] } else { kv_types.iter().map(with_cache).collect() };
        names.into_iter().map(move |name| (name, model))
    });
    let measured = Vec::from_iter(runs.zip(qualities).map(measure));
    if is_one_model {
        print_one(common, &models[0], &measured[0])?;
    } else {
        let all = Vec::from_iter(measured.iter().map(|model| fields(model, json!({"name": model.name}))));
        common.print(json!({"base": base.location.to_string(), "models": all}), comparison::table(&measured))?;
    }
    // After the figures, so that a file in the way does not cost them.
    let save = |path: &std::path::PathBuf| {
        report::save(path, &comparison::page(&base.name(), &measured), &inputs, arguments.force)
    };
    arguments.html.iter().try_for_each(save)
}

/// Each model's name in the table, and its place. A ladder stands for its sizes.
fn with_ladders_unfolded(given: &[Location], typed: &[String]) -> Result<Vec<(String, Location)>> {
    let mut models = Vec::new();
    for (index, location) in given.iter().enumerate() {
        let name = match (typed.get(index), location) {
            (Some(name), _) => name.trim_end_matches(std::path::is_separator).into(),
            // The page may be published, and a whole path is nobody else's business.
            (_, Location::Folder(path) | Location::File(path)) => {
                path.file_name().unwrap_or_default().to_string_lossy().into_owned()
            }
            _ => location.to_string(),
        };
        let sizes = if let Location::Folder(folder) = location { ladder_sizes(folder)? } else { Vec::new() };
        if sizes.is_empty() {
            models.push((name.clone(), location.clone()));
        }
        for (label, folder) in sizes {
            let name = if given.len() == 1 { label } else { format!("{name}/{label}") };
            models.push((name, Location::folder(&folder)?));
        }
    }
    Ok(models)
}

fn no_base() -> qconv_error::Error {
    invalid!("a GGUF file does not say what it was made from", hint = "name that model with --base")
}

/// The base, if it can be told before any model is opened: from `--base`, or for GGUF models the usual SOURCE.
fn named_base(
    models: &[Location],
    are_ggufs: bool,
    adapter: Option<String>,
    arguments: &Eval,
) -> Result<Option<(Location, Companions)>> {
    let (base, adapter) = match &arguments.base {
        Some(base) => (Location::parse(base)?, adapter),
        None if are_ggufs => {
            let is_other = |source: &Location| models.iter().all(|model| model.to_string() != source.to_string());
            (settings::default_source()?.filter(is_other).ok_or_else(no_base)?, settings::default_adapter()?)
        }
        None => return Ok(None),
    };
    Ok(Some((base, Companions { adapter, ..Companions::default() })))
}

/// `None` for a lone checkpoint, which is its own base.
fn open_base(
    common: &Common,
    named: Option<(Location, Companions)>,
    models: &[OpenedModel],
    arguments: &Eval,
) -> Result<Option<OpenedModel>> {
    if let Some((location, companions)) = named {
        let base = OpenedModel::open(location, None, &companions, common)?;
        // The previous command's file may be just another quant.
        ensure!(arguments.base.is_some() || Recipe::default().check(&*base.tensors_to_quantize()).is_ok(), no_base());
        return Ok(Some(base));
    }
    let origin = |model: &OpenedModel| {
        let Provenance { repository, commit, source_files, recipe, .. } = model.manifest()?.provenance.clone();
        Some((repository, commit, source_files, recipe.get(ADAPTER).cloned()))
    };
    let hint = "name what to compare them with by --base";
    let mut artifacts = models.iter().filter(|model| model.manifest().is_some());
    let Some(first) = artifacts.next() else {
        ensure!(models.len() == 1, invalid!("none of these models says what it was made from", hint = hint));
        return Ok(None);
    };
    if let Some(other) = artifacts.find(|other| origin(other) != origin(first)) {
        bail!(invalid!("`{}` and `{}` were made from different sources", first.location, other.location, hint = hint));
    }
    first.own_source(settings::default_source, common)
}

fn compare(common: &Common, models: &[OpenedModel], base: &OpenedModel, arguments: &Eval) -> Result<Vec<Quality>> {
    // The base's tokenizer serves for a GGUF model, so that it is measured even if its own cannot be rebuilt.
    let borrowing =
        Vec::from_iter(models.iter().map(|model| WithTextOf { weights: &*model.tensors, text: &*base.tensors }));
    let mut sources: Vec<&dyn TensorSource> = Vec::new();
    for (model, borrowing) in models.iter().zip(&borrowing) {
        let source: &dyn TensorSource = if model.gguf().is_some() { borrowing } else { &*model.tensors };
        let checked = model.gguf().map_or(Ok(()), |gguf| gguf.check_made_from(&*base.tensors));
        let checked = checked.and_then(|()| check_comparable(source, &*base.tensors));
        if models.len() == 1 { checked } else { checked.with_context(|| format!("`{}`", model.location)) }?;
        sources.push(source);
    }
    let text = EvaluationText {
        file: arguments.text.clone().map(|name| evaluation_text(name, arguments.chunks, common)).transpose()?,
        chunks: arguments.chunks,
        long_context: arguments.long_context.map(|tokens| tokens as usize),
        kv_types: arguments.caches.kv_cache.clone(),
    };
    let runs = text.kv_types.len().max(1);
    let bytes = GpuBytes::to_evaluate(&[&sources.repeat(runs)[..], &[&*base.tensors]].concat(), &text);
    let device = common.hardware.for_job(bytes, false, common)?.remove(0);
    require_room_to_evaluate(&*device, &*base.tensors, free_host_memory())?;
    note(format_args!("comparing with {} on {}", base.location, device.name()));
    let qualities = evaluate(&device, &sources, &*base.tensors, &text, &progress::job())?;
    let of_runs = models.iter().flat_map(|model| std::iter::repeat_n(model, runs));
    for (model, quality) in of_runs.zip(&qualities).filter(|(_, quality)| quality.is_damaged()) {
        if arguments.base.is_some() || models.len() > 1 {
            let owner = if models.len() == 1 { "the model".into() } else { model.location.to_string() };
            note(format_args!("what follows holds only if {} is {owner}'s source", base.location));
        }
        summary::warn_of_damage(Some(quality));
    }
    Ok(qualities)
}

/// Adds a model's size and quality to a JSON object.
fn fields(model: &Measured, mut object: Value) -> Value {
    object["language_bytes"] = model.bytes.into();
    object["bits_per_weight"] = model.bits_per_weight.into();
    json!(model.quality).as_object().into_iter().flatten().for_each(|(key, value)| object[key] = value.clone());
    object
}

fn print_one(common: &Common, model: &OpenedModel, measured: &Measured) -> Result<()> {
    let mut table = Table::default();
    // Of an artifact, the size is known from its making.
    let object = if model.gguf().is_some() {
        settings::remember_model(&model.location);
        summary::add_sizes(&mut table, measured.bytes, measured.bits_per_weight, 0);
        fields(measured, json!({}))
    } else {
        settings::remember(model);
        json!(measured.quality)
    };
    measured.quality.iter().for_each(|quality| summary::add_quality(&mut table, quality));
    common.print(object, table)
}
