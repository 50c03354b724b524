//! Brings a model onto its device for `run`, `serve` and `bench`.

use std::sync::Arc;

use anyhow::{Result, bail};
use qconv_format::{RopeScaling, Section, TensorSpec};
use qconv_model::{LoadOptions, Model, fingerprint};
use qconv_quantize::WrongCall;
use qconv_serve::Service;
use qconv_serve::engine::{Draft, EngineConfig};

use super::Common;
use crate::arguments::{ContextLength, Decoding};
use crate::output::note;
use crate::source::Source;
use crate::{machine, settings, units};

pub(super) fn source(decoding: &Decoding) -> Result<Source> {
    Source::open_signed(settings::model(decoding.model.as_deref())?, decoding.trust.read()?.as_ref())
}

pub(super) fn model(common: &Common, source: &Source, decoding: &Decoding, mtp: bool) -> Result<Model> {
    let (tensors, device) = (source.tensors(), common.device());
    let is_loaded = |spec: &&TensorSpec| spec.section != Section::Vision && (mtp || spec.section != Section::Mtp);
    let specs = tensors.architecture().tensors();
    let bytes = specs.iter().filter(is_loaded).map(|spec| spec.bytes(tensors.dtype(spec)) as u64).sum();
    if let Some(free) = machine::free_memory().filter(|&free| free < bytes) {
        bail!(
            "the weights take {} of memory, and {} is free\nhint: make a smaller model with `qconv quantize --size`",
            units::size(bytes),
            units::size(free)
        );
    }
    note(format_args!("loading {} on {}", source.name(), device.name()));
    let model = Model::load(device, &*tensors, LoadOptions { mtp, ..LoadOptions::default() })?;
    if let Some(manifest) = source.manifest().filter(|_| !decoding.skip_check) {
        fingerprint::check(&model, decoding.kv_cache, &manifest.fingerprint)?;
    }
    source.remember();
    Ok(model)
}

pub(super) fn service(
    common: &Common,
    decoding: &Decoding,
    length: &ContextLength,
    config: EngineConfig,
) -> Result<Service> {
    let source = source(decoding)?;
    let tensors = source.tensors();
    let mut architecture = tensors.architecture().clone();
    let original_context = match architecture.rope.scaling {
        Some(RopeScaling::Yarn { original_context, .. }) => original_context,
        _ => architecture.context_length,
    };
    let scaling = length.yarn.map(|factor| RopeScaling::Yarn { factor, original_context });
    scaling.into_iter().for_each(|scaling| architecture.scale_rope(scaling));
    let config = EngineConfig { context: length.context, draft: decoding.draft, kv_type: decoding.kv_cache, ..config };
    config.check(architecture.context_length).map_err(|error| WrongCall(error.to_string()))?;

    let mut model = model(common, &source, decoding, decoding.draft != Draft::Fixed(0))?;
    scaling.map_or(Ok(()), |scaling| model.scale_rope(scaling))?;
    Service::new(source.name(), Arc::new(model), &*tensors, config)
}
