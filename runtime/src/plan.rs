//! Which GPUs a model gets, and what goes on each.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::sync::Arc;

use qconv_convert::{GgufModel, Outline};
use qconv_error::{Result, bail, ensure, invalid};
use qconv_format::{Architecture, Artifact, Section, TensorSource, size};
use qconv_model::plan::{self, Gpu, MemoryPlan, Saving, ServingNeeds, Sizes, Split};
use qconv_quantize::{Codec, Recipe, default_bits, possible_bits, trellis_advice};
use serde::Serialize;

use crate::backend::OpenDevice;
use crate::devices::{because, free_host_memory};
use crate::fetch::{Download, fetch, is_gguf};
use crate::location::Location;
use crate::observer::Observer;
use crate::options::ModelOptions;
use crate::prequantized::advise_on_folder;
use crate::source::{Companions, OpenedModel, is_adapter};

pub struct PlannedModel {
    pub architecture: Architecture,
    /// The bits per weight that were assumed, or `None` for the model's own types.
    pub bits: Option<f64>,
    pub plan: MemoryPlan,
    /// On the codec, for a model that is yet to be quantized.
    pub advice: Option<String>,
}

pub struct ModelOutline {
    pub tensors: Arc<dyn TensorSource>,
    /// A checkpoint's types are not: it is yet to be quantized.
    pub has_final_types: bool,
    /// What no output may replace.
    pub paths: Vec<PathBuf>,
}

/// A model's shapes and types, from its config, its manifest or its GGUF headers alone.
pub fn outline(location: &Location, companions: &Companions, observer: &dyn Observer) -> Result<ModelOutline> {
    let opened = || {
        let model = OpenedModel::open_for_planning(location.clone(), companions, observer)?;
        model.gguf().map_or(Ok(()), GgufModel::check_tokenizer)?;
        let has_final_types = model.gguf().is_some() || model.manifest().is_some();
        Ok(ModelOutline { has_final_types, paths: model.paths(), tensors: model.tensors })
    };
    if is_gguf(location, observer)? || *companions != Companions::default() {
        return opened();
    }
    let (folder, snapshot) = fetch(location, Download::Outline, observer)?;
    if is_adapter(&folder, snapshot.as_ref()) {
        return opened();
    }
    let tensors = Outline::open_any(&folder).map_err(|error| advise_on_folder(error, &folder))?;
    Ok(ModelOutline {
        tensors: Arc::new(tensors),
        has_final_types: Artifact::is_artifact(&folder),
        paths: vec![folder],
    })
}

/// Plans from the [`outline`].
pub fn plan(
    location: &Location,
    bits: Option<f64>,
    codec: Option<Codec>,
    options: &ModelOptions,
    observer: &dyn Observer,
) -> Result<PlannedModel> {
    let ModelOutline { tensors, has_final_types, .. } = outline(location, &options.companions, observer)?;
    let architecture = options.architecture(tensors.architecture());
    let least_with = |codec| possible_bits(&*tensors, codec, &[]).map(|bits| *bits.start());
    let least = least_with(codec.unwrap_or_default())?;
    if let Some(bits) = bits.filter(|&bits| bits < least) {
        let other = if bits >= least_with(Codec::Trellis)? { ", or add --codec trellis" } else { "" };
        bail!(invalid!(
            "--bits {bits} is below the smallest size that this model can have",
            hint = "ask for at least --bits {least}{other}"
        ));
    }
    let bits = bits.or((!has_final_types || codec.is_some()).then(|| default_bits(&architecture).max(least)));
    let codec = codec.unwrap_or_default();
    let advice = bits.filter(|_| codec == Codec::Gguf).and_then(|bits| trellis_advice(&architecture, bits));
    options.engine_config(tensors.architecture())?;
    let sizes = bits.map_or(Sizes::Stored(&*tensors), |bits| codec.sizes()(bits));
    let plan = plan::plan(&architecture, sizes, &gpus_to_plan_for(options, observer)?, &options.needs(&architecture))?;
    Ok(PlannedModel { architecture, bits, plan, advice })
}

/// The most bits per weight with which `source` would be served wholly from the GPUs.
pub fn fitting_bits(
    source: &dyn TensorSource,
    Recipe { codec, set, .. }: &Recipe,
    options: &ModelOptions,
    observer: &dyn Observer,
) -> Result<f64> {
    let architecture = &options.architecture(source.architecture());
    let gpus = gpus_to_plan_for(options, observer)?;
    let (least, most) = possible_bits(source, *codec, set)?.into_inner();
    options.engine_config(source.architecture())?;
    let fitting = plan::largest_fit(architecture, codec.sizes(), &gpus, &options.needs(architecture))?;
    if let Some(bits) = fitting.filter(|&bits| bits >= least) {
        return Ok(bits.min(most));
    }
    let trellis_fits = *codec == Codec::Gguf && fitting >= Some(*possible_bits(source, Codec::Trellis, set)?.start());
    let other = if trellis_fits { "try --codec trellis, " } else { "" };
    bail!(
        "no size of this model fits in {}: the smallest{} has {least} bits per weight, and there is room for {}",
        size(gpus.iter().map(|gpu| gpu.memory as u64).sum()),
        if set.is_empty() { "" } else { " with these --set rules" },
        fitting.map_or("less than 1".into(), |bits| bits.to_string()),
        hint = "{other}lower --context or --parallel, or leave out --fit and let the CPU take a part"
    )
}

/// Where a model would be served from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fit {
    Gpus,
    GpusAndCpu,
    Cpu,
    Nowhere,
}

/// For files of these sizes, which hold the same model as `example`. It takes their bits to be evenly spread.
pub fn fits_of(example: &Location, sizes: &[u64], options: &ModelOptions, observer: &dyn Observer) -> Result<Vec<Fit>> {
    let tensors = outline(example, &options.companions, observer)?.tensors;
    let architecture = options.architecture(tensors.architecture());
    let language = architecture.tensors().into_iter().filter(|spec| spec.section != Section::Vision);
    let weights: usize = language.map(|spec| spec.elements()).sum();
    let imagines = !options.gpu_memory.is_empty();
    let gpus = if imagines {
        gpus_to_plan_for(options, observer)?
    } else {
        describe(&options.hardware.open_gpus(observer)?, &[])
    };
    let free = free_host_memory();
    let needs = ServingNeeds {
        host_memory: free.filter(|_| !imagines).map(|bytes| bytes as usize),
        ..options.needs(&architecture)
    };
    let fit = |&bytes: &u64| {
        let bits = 8.0 * bytes as f64 / weights as f64;
        match (!gpus.is_empty()).then(|| plan::plan(&architecture, Sizes::Bits(bits), &gpus, &needs)) {
            Some(Ok(plan)) if plan.devices.len() > gpus.len() => Fit::GpusAndCpu,
            Some(Ok(_)) => Fit::Gpus,
            _ if free.is_none_or(|free| bytes < free) => Fit::Cpu,
            _ => Fit::Nowhere,
        }
    };
    Ok(sizes.iter().map(fit).collect())
}

/// Here `gpu_memory` stands for GPUs that need not be in this machine.
fn gpus_to_plan_for(options: &ModelOptions, observer: &dyn Observer) -> Result<Vec<Gpu>> {
    if !options.gpu_memory.is_empty() {
        let imagine = |(index, &bytes): (usize, &u64)| Gpu { name: format!("cuda:{index}"), memory: bytes as usize };
        return Ok(options.gpu_memory.iter().enumerate().map(imagine).collect());
    }
    let gpus = options.hardware.open_gpus(observer)?;
    let none = invalid!("there is no GPU to plan for", hint = "describe the GPUs, as in --gpu-memory 16GiB,12GiB");
    ensure!(!gpus.is_empty(), none);
    Ok(describe(&gpus, &[]))
}

/// Each GPU with what is free on it, or its entry of `limits` if that is less.
fn describe(gpus: &[OpenDevice], limits: &[u64]) -> Vec<Gpu> {
    let limit = |index| limits.get(index).map_or(usize::MAX, |&bytes: &u64| bytes as usize);
    let describe =
        |(index, gpu): (usize, &OpenDevice)| Gpu { name: gpu.id(), memory: gpu.free_bytes().min(limit(index)) };
    gpus.iter().enumerate().map(describe).collect()
}

/// Opens the GPUs to load a model on and plans for them, or gives `None` for the CPU alone.
pub(crate) fn place(
    tensors: &dyn TensorSource,
    architecture: &Architecture,
    needs: &ServingNeeds,
    ModelOptions { hardware, gpu_memory: limits, .. }: &ModelOptions,
    observer: &dyn Observer,
) -> Result<Option<(Vec<OpenDevice>, MemoryPlan)>> {
    let mut gpus = hardware.open_gpus(observer)?;
    let sizes = limits.len();
    let count = gpus.len();
    if sizes > count || hardware.lists_gpus() && (1..count).contains(&sizes) {
        bail!(invalid!(
            "--gpu-memory gives {sizes} sizes for {count} GPUs",
            hint = "give one for each GPU of --device"
        ));
    }
    if gpus.is_empty() {
        return Ok(None);
    }
    let plan_for =
        |gpus: &[OpenDevice]| plan::plan(architecture, Sizes::Stored(tensors), &describe(gpus, limits), needs);
    if !limits.is_empty() {
        gpus.truncate(sizes);
    } else if hardware.is_auto() && needs.split == Split::Layer {
        // One GPU is faster than several, as long as it holds everything.
        gpus.sort_by_cached_key(|gpu| Reverse(gpu.free_bytes()));
        let wanted = needs.context.unwrap_or(architecture.context_length);
        if plan_for(&gpus[..1]).is_ok_and(|plan| {
            let is_ample = plan.savings.iter().all(|&saving| saving == Saving::HostEmbedding);
            plan.devices.len() == 1 && plan.context == wanted && is_ample
        }) {
            gpus.truncate(1);
        }
        let plan = plan_for(&gpus).map_err(|cause| observer.fell_back_to_cpu(because("using the CPU", cause.into())));
        return Ok(plan.ok().map(|plan| (gpus, plan)));
    }
    plan_for(&gpus).map(|plan| Some((gpus, plan)))
}
