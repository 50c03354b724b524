//! Brings a model onto its devices, and checks it there.

use std::sync::Arc;

use qconv_convert::GgufModel;
use qconv_error::{Error, Kind, Result, bail, ensure, error};
use qconv_format::{Family, Fingerprint, Section, TensorSource, size};
use qconv_kernels::Inference;
use qconv_model::plan::{MemoryPlan, ServingNeeds};
use qconv_model::{LoadOptions, Model, Placement, fingerprint};
use qconv_serve::Service;
use qconv_serve::bench::Cost;
use qconv_serve::engine::{Draft, EngineConfig, FreeMemory, SHORT_CONTEXT};

use crate::devices::{connect, free_host_memory};
use crate::location::Location;
use crate::observer::Observer;
use crate::options::{ModelOptions, default_image_tokens};
use crate::plan::place;
use crate::source::OpenedModel;

pub struct LoadedModel {
    pub source: OpenedModel,
    model: Model,
    config: EngineConfig,
    image_tokens: Option<usize>,
    chat_template: Option<String>,
}

/// Fetches a model if need be, hashes its files, loads it, and compares what its devices compute with its fingerprint.
pub fn load(location: Location, options: &ModelOptions, observer: &dyn Observer) -> Result<LoadedModel> {
    // Before a download that can take an hour.
    options.cache_folder()?;
    let source = OpenedModel::open(location, options.key.as_ref(), &options.companions, observer)?;
    load_opened(source, options, observer)
}

/// [`load`] for a model that is already fetched and hashed.
pub fn load_opened(source: OpenedModel, options: &ModelOptions, observer: &dyn Observer) -> Result<LoadedModel> {
    source.gguf().map_or(Ok(()), GgufModel::check_tokenizer)?;
    let tensors = &*source.tensors;
    let stored = tensors.architecture();
    let mut config = options.engine_config(stored)?;
    config.disk_cache = options.disk_cache(&source, observer)?;
    let (mut model, plan, recorded) =
        load_named(tensors, &source.location.to_string(), Some(&source), options, observer)?;
    if source.gguf().is_some()
        && stored.family == Family::Qwen35
        && stored.mtp.is_none()
        && options.draft != Draft::Fixed(0)
    {
        observer.note(&"the file has no MTP head to draft with; --mtp-from takes that of its base model");
    }
    let image_tokens = options.needs(stored).image_tokens;
    if image_tokens > 0 && stored.vision.is_some() {
        let free = free_host_memory().filter(|_| plan.is_none());
        let room = check_host_memory(weight_bytes(tensors, |section| section == Section::Vision), 0, 0, free);
        // Text is still worth serving.
        if let Err(error) = room.and_then(|()| model.load_tower(tensors, image_tokens)) {
            observer.warn(&Error::from(error).context("images are refused, because the vision tower cannot be loaded"));
        }
        if let Some((tower, recorded)) = model.tower().zip(recorded) {
            fingerprint::check_tower(tower, &recorded.vision)?;
        }
    }
    if let Some((plan, room)) = plan.zip(model.room()) {
        config.parallel = plan.parallel;
        config.prefill_chunk = room.prefill_rows;
        // A limit on the KV cache may shorten the context further.
        config.context = config.context.or(config.kv_memory.is_none().then_some(plan.context));
    }
    // Only now, since the fingerprint is of the model as it is stored.
    options.yarn.map_or(Ok(()), |factor| model.scale_rope(stored.yarn(factor)))?;
    let chat_template = options.chat_template.clone();
    Ok(LoadedModel { source, model, config, image_tokens: options.image_tokens, chat_template })
}

impl LoadedModel {
    /// Starts the engine. On the CPU, its default context follows the memory that is free now.
    pub fn into_service(mut self) -> Result<Service> {
        // It is measured once, so that the engine comes to the same context as the limit on images.
        self.config.host_memory = FreeMemory::now().map(|free| free.resident as usize);
        let context = self.config.context_for(&self.model)?;
        self.model.limit_image_tokens(self.image_tokens.unwrap_or(default_image_tokens(context)));
        let template = self.chat_template.as_deref();
        Service::with_template(self.source.name(), Arc::new(self.model), &*self.source.tensors, self.config, template)
    }
}

/// The language model alone, from any tensors, and its plan if it is on GPUs. It is checked if they are a `source`'s.
pub fn load_weights(
    tensors: &dyn TensorSource,
    source: Option<&OpenedModel>,
    options: &ModelOptions,
    observer: &dyn Observer,
) -> Result<(Model, Option<MemoryPlan>)> {
    let name = source.map_or("random weights".into(), |source| source.location.to_string());
    load_named(tensors, &name, source, options, observer).map(|(model, plan, _)| (model, plan))
}

/// Also gives the fingerprint that the model was held to.
pub(crate) fn load_named(
    tensors: &dyn TensorSource,
    name: &str,
    source: Option<&OpenedModel>,
    options: &ModelOptions,
    observer: &dyn Observer,
) -> Result<(Model, Option<MemoryPlan>, Option<Fingerprint>)> {
    let architecture = &options.architecture(tensors.architecture());
    let needs =
        ServingNeeds { host_memory: free_host_memory().map(|bytes| bytes as usize), ..options.needs(architecture) };
    let (gpus, plan) = place(tensors, architecture, &needs, options, observer)?.unzip();
    let gpus = gpus.unwrap_or_default();
    let mut devices: Vec<Arc<dyn Inference>> = gpus.iter().map(|gpu| gpu.clone() as _).collect();
    if plan.as_ref().is_none_or(|plan| plan.devices.len() > gpus.len()) {
        devices.push(options.hardware.cpu());
    }
    let names: Vec<String> = devices.iter().map(|device| device.name()).collect();
    observer.note(&format_args!("loading {name} on {}", names.join(" + ")));
    let placement = if let Some(plan) = &plan {
        observer.planned(architecture, plan);
        connect(&gpus, observer).try_for_each(|links| links.map(drop))?;
        gpus.iter().zip(&plan.devices).try_for_each(|(gpu, planned)| gpu.reserve(planned.total()))?;
        plan.placement.clone()
    } else {
        let is_loaded = |section| section != Section::Vision && (needs.mtp || section != Section::Mtp);
        let context = needs.context.unwrap_or(SHORT_CONTEXT.min(architecture.context_length));
        let token_bytes = Cost::of(tensors, needs.kv_type).kv_bytes;
        check_host_memory(weight_bytes(tensors, is_loaded), context, token_bytes, free_host_memory())?;
        Placement::by_layer(architecture, |_| 0)
    };
    // Before the weights take their memory.
    let record = |source: &OpenedModel| source.fingerprint(&options.hardware, !gpus.is_empty(), observer);
    let recorded = source.filter(|_| !options.skip_check).map_or(Ok(None), record)?;
    let model = Model::load_placed(devices, &placement, tensors, LoadOptions { mtp: needs.mtp, ..Default::default() })?;
    if let Some(recorded) = &recorded {
        fingerprint::check(&model, options.kv_type, recorded, Some(tensors))?;
    }
    Ok((model, plan, recorded))
}

fn weight_bytes(tensors: &dyn TensorSource, is_loaded: impl Fn(Section) -> bool) -> u64 {
    let specs = tensors.architecture().tensors();
    specs.iter().filter(|spec| is_loaded(spec.section)).map(|spec| spec.bytes(tensors.dtype(spec)) as u64).sum()
}

/// Keys and values take their memory only as a context fills, so the system would kill the process much later.
fn check_host_memory(weights: u64, context: usize, token_bytes: usize, free: Option<u64>) -> Result<()> {
    let Some(free) = free else { return Ok(()) };
    let Some(left) = free.checked_sub(weights) else {
        let error = error!(
            "the weights take {} of memory, and {} is free",
            size(weights),
            size(free),
            hint = "make a smaller model with `qconv quantize --size`"
        );
        bail!(error.with_kind(Kind::OutOfMemory));
    };
    let needed = context as u64 * token_bytes as u64;
    ensure!(
        needed <= left,
        error!(
            "a context of {context} tokens takes {} of memory, and the weights leave {}",
            size(needed),
            size(left),
            hint = format!(
                "keep the context below {} tokens; `--kv-cache q8` holds about twice as many as bf16, and `q4` over three times",
                left / token_bytes as u64
            )
        )
        .with_kind(Kind::OutOfMemory)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_that_memory_cannot_hold_is_refused_with_the_figures() {
        let check = |context, free| check_host_memory(16 << 30, context, 64 << 10, free).map_err(|it| it.to_string());
        assert_eq!([check(65_536, Some(20 << 30)), check(262_144, None)], [Ok(()), Ok(())]);
        let message = check(262_144, Some(20 << 30)).unwrap_err();
        assert!(
            ["takes 16.00 GiB", "leave 4.00 GiB", "below 65536"].iter().all(|it| message.contains(it)),
            "{message}"
        );
        assert!(check(2, Some(15 << 30)).unwrap_err().starts_with("the weights take 16.00 GiB"));
    }
}
