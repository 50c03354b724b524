//! Brings a model onto its device for `run`, `serve` and `bench`.

use std::sync::Arc;

use anyhow::Result;
use qconv_format::RopeScaling;
use qconv_model::{LoadOptions, Model, fingerprint};
use qconv_serve::Service;
use qconv_serve::engine::{Draft, EngineConfig};

use super::Common;
use crate::arguments::{ContextLength, Decoding};
use crate::output::note;
use crate::settings;
use crate::source::Source;

pub(super) fn model(common: &Common, decoding: &Decoding, mtp: bool) -> Result<(Source, Model)> {
    let (source, device) = (Source::open(settings::model(decoding.model.as_deref())?)?, common.device());
    note(format_args!("loading {} on {}", source.name(), device.name()));
    let model = Model::load(device, &*source.tensors(), LoadOptions { mtp, ..LoadOptions::default() })?;
    if let Some(manifest) = source.manifest().filter(|_| !decoding.skip_check) {
        fingerprint::check(&model, decoding.kv_cache, &manifest.fingerprint)?;
    }
    settings::remember_model(&source.location);
    Ok((source, model))
}

pub(super) fn service(
    common: &Common,
    decoding: &Decoding,
    length: &ContextLength,
    config: EngineConfig,
) -> Result<Service> {
    let (source, mut model) = model(common, decoding, decoding.draft != Draft::Fixed(0))?;
    if let Some(factor) = length.yarn {
        let original_context = match model.architecture().rope.scaling {
            Some(RopeScaling::Yarn { original_context, .. }) => original_context,
            _ => model.architecture().context_length,
        };
        model.scale_rope(RopeScaling::Yarn { factor, original_context })?;
    }
    let config = EngineConfig { context: length.context, draft: decoding.draft, kv_type: decoding.kv_cache, ..config };
    Service::new(source.name(), Arc::new(model), &*source.tensors(), config)
}
