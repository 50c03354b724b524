//! Writes a model as GGUF for llama.cpp. Blocks are copied, never quantized again.

mod keys;
mod split;
mod tokenizer;

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use qconv_error::{Result, bail, error};
use qconv_format::{Architecture, ByteProgress, Free, Outcome, Role, Section, TensorSource, TensorSpec, embedding};
use qconv_kernels::{DType, blocks};

use crate::config::without_bom;
use crate::gguf::{self, Metadata, TensorInfo, Value};
pub use keys::Credits;
pub(crate) use keys::{LAST_TOKEN_POOLING, SAMPLING_FIELDS, language_model as language_model_keys, rope_factors};
pub(crate) use tokenizer::{LLAMA3_WORDS, TokenType, WELL_KNOWN_STOPS};

#[derive(Clone)]
pub struct ExportOptions<'a> {
    /// Whether to write the MTP head, which older readers reject.
    pub mtp: bool,
    /// Whether to write the vision tower, as `mmproj-FILE` beside the model.
    pub vision: bool,
    /// The model's `general.name`.
    pub name: Option<String>,
    pub credits: Credits,
    /// A larger model is split into parts, `NAME-00001-of-00002.gguf` and so on.
    pub max_file_bytes: Option<u64>,
    /// The token with which the chat template ends a turn, which the model's configs may not name as a stop.
    pub end_of_turn: Option<u32>,
    /// Whether to replace a different file that is in the way.
    pub force: bool,
    pub progress: ByteProgress<'a>,
}

impl Default for ExportOptions<'_> {
    fn default() -> Self {
        Self {
            mtp: true,
            vision: true,
            name: None,
            credits: Credits::default(),
            max_file_bytes: None,
            end_of_turn: None,
            force: false,
            progress: &|_, _| {},
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExportedFile {
    pub path: PathBuf,
    pub outcome: Outcome,
}

/// Gives the model's file or its parts, then the mmproj file if there is one. Each appears by rename.
pub fn export_gguf(
    source: &dyn TensorSource,
    path: impl AsRef<Path>,
    options: ExportOptions,
) -> Result<Vec<ExportedFile>> {
    let mut plans = plan(source, path.as_ref(), &options)?;
    if let Some(limit) = options.max_file_bytes {
        let parts = split::into_parts(plans.remove(0), source, limit)?;
        plans.splice(..0, parts);
    }
    write(source, plans, path.as_ref(), &options)
}

/// Writes the MTP head as a draft model of its own, to go with an export that lacks it. llama.cpp then needs the
/// embedding and the output head in this file too.
pub fn export_mtp_head(source: &dyn TensorSource, path: &Path, options: ExportOptions) -> Result<Vec<ExportedFile>> {
    let options = ExportOptions { mtp: true, vision: false, ..options };
    let mut plans = plan(source, path, &options)?;
    plans[0].specs.retain(|spec| !matches!(spec.section, Section::Layer(_)));
    write(source, plans, path, &options)
}

fn write(
    source: &dyn TensorSource,
    plans: Vec<FilePlan>,
    path: &Path,
    options: &ExportOptions,
) -> Result<Vec<ExportedFile>> {
    // All files are opened first, so that one in the way is found before the long part.
    let open = |plan: &FilePlan| gguf::Writer::create(&plan.path, &plan.metadata, plan.infos(source), options.force);
    let writers = plans.iter().map(open).collect::<Result<Vec<_>>>()?;
    let total = plans.iter().flat_map(|plan| plan.infos(source)).map(|info| info.bytes() as u64).sum();
    Free::disk_at(path).require_disk(total, path)?;
    let mut files = Vec::new();
    let mut done = 0;
    for (plan, mut writer) in plans.into_iter().zip(writers) {
        plan.stream(source, |bytes| {
            writer.write(bytes)?;
            done += bytes.len() as u64;
            (options.progress)(done, total);
            Ok(())
        })?;
        files.push(ExportedFile { path: plan.path, outcome: writer.finish()? });
    }
    Ok(files)
}

/// Where the vision tower of the model at `path` goes.
pub fn mmproj_path(path: &Path) -> PathBuf {
    path.with_file_name(OsString::from_iter(["mmproj-".as_ref(), path.file_name().unwrap_or_default()]))
}

fn plan(source: &dyn TensorSource, path: &Path, options: &ExportOptions) -> Result<Vec<FilePlan>> {
    let mut architecture = source.architecture().clone();
    architecture.mtp = architecture.mtp.filter(|_| options.mtp);
    refuse_head_with_own_experts(&architecture, "GGUF")?;
    refuse_trellis(source, &architecture, "GGUF")?;
    let (vision_specs, specs): (Vec<_>, Vec<_>) =
        architecture.tensors().into_iter().partition(|spec| spec.section == Section::Vision);
    let general =
        |specs: &[TensorSpec]| keys::general(options.name.as_deref(), &options.credits, source.main_type(specs));
    let sampling = keys::sampling(&json_file(source, "generation_config.json")?);
    let metadata = [
        keys::language_model(&architecture, embedding::pooling(source)?)?,
        general(&specs),
        sampling,
        tokenizer::keys(source, options.end_of_turn)?,
    ];
    let rope_factors = keys::rope_factors(&architecture.rope);
    let metadata = metadata.into_iter().flatten().collect();
    let mut plans = vec![FilePlan { path: path.to_owned(), metadata, rope_factors, specs }];
    if let Some(vision) = architecture.vision.filter(|_| options.vision) {
        let processor = match json_file(source, "preprocessor_config.json")? {
            serde_json::Value::Null => json_file(source, "processor_config.json")?["image_processor"].clone(),
            processor => processor,
        };
        plans.push(FilePlan {
            path: mmproj_path(path),
            metadata: [keys::vision_tower(&vision, architecture.hidden_size, &processor)?, general(&vision_specs)]
                .concat(),
            rope_factors: None,
            specs: vision_specs,
        });
    }
    Ok(plans)
}

/// The other engines build the MTP head with as many experts as the model's layers have.
pub(crate) fn refuse_head_with_own_experts(architecture: &Architecture, format: &str) -> Result<()> {
    let Some(count) = architecture.mtp.and_then(|mtp| mtp.experts) else { return Ok(()) };
    bail!(
        "this model cannot be exported to {format}: its MTP head has {count} experts and its layers another number, \
         which only qconv can run",
        hint = "`qconv export --no-mtp` leaves the head out"
    )
}

pub(crate) fn refuse_trellis(source: &dyn TensorSource, architecture: &Architecture, format: &str) -> Result<()> {
    let Some(spec) = architecture.tensors().into_iter().find(|spec| source.dtype(spec).is_trellis()) else {
        return Ok(());
    };
    let hint = match spec.section {
        Section::Mtp => "`qconv export --no-mtp` leaves its MTP head out, and --dequantize writes the model in bf16",
        _ => "`qconv export --dequantize` writes it in bf16; a small export needs a model without trellis types",
    };
    bail!(
        "this model cannot be exported to {format}, which has no trellis-coded types: `{}` is {}",
        spec.name,
        source.dtype(&spec),
        hint = hint
    )
}

struct FilePlan {
    path: PathBuf,
    metadata: Metadata,
    /// The one tensor that llama.cpp wants and the model does not have.
    rope_factors: Option<Vec<f32>>,
    specs: Vec<TensorSpec>,
}

impl FilePlan {
    fn infos(&self, source: &dyn TensorSource) -> Vec<TensorInfo> {
        let info = |name: &str, shape: &[usize], dtype| TensorInfo { name: name.into(), shape: shape.into(), dtype };
        let factors = self.rope_factors.iter().map(|factors| info("rope_freqs.weight", &[factors.len()], DType::F32));
        factors
            .chain(self.specs.iter().map(|spec| info(&spec.name, &spec.shape, exported_type(source, spec))))
            .collect()
    }

    fn stream(&self, source: &dyn TensorSource, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        if let Some(factors) = &self.rope_factors {
            write(&blocks::encode_f32(factors))?;
        }
        for spec in &self.specs {
            for rows in spec.slabs() {
                let bytes = if exported_type(source, spec) == source.dtype(spec) {
                    source.read_rows(spec, rows)?
                } else {
                    Cow::Owned(blocks::encode_f32(&source.read_rows_f32(spec, rows)?))
                };
                write(&bytes)?;
            }
        }
        Ok(())
    }
}

/// llama.cpp takes some small tensors only as `f32`, to which widening is exact.
fn exported_type(source: &dyn TensorSource, spec: &TensorSpec) -> DType {
    let needs_f32 = spec.shape.len() == 1
        || matches!(spec.role, Role::DeltaConv | Role::Router)
        || ["v.patch_embd.", "v.position_embd."].iter().any(|prefix| spec.name.starts_with(prefix));
    if needs_f32 { DType::F32 } else { source.dtype(spec) }
}

/// Null where the model has no such file.
pub(crate) fn json_file(source: &dyn TensorSource, name: &str) -> Result<serde_json::Value> {
    let Some(bytes) = source.file(name)? else { return Ok(serde_json::Value::Null) };
    Ok(serde_json::from_slice(without_bom(&bytes)).map_err(|error| {
        error!("the model's `{name}` is not JSON: {error}", hint = "restore it from the model's source")
    })?)
}

fn prefixed<'a>(prefix: &str, keys: impl IntoIterator<Item = (&'a str, Value)>) -> Metadata {
    keys.into_iter().map(|(key, value)| (format!("{prefix}.{key}"), value)).collect()
}

fn unsupported(cause: impl std::fmt::Display) -> anyhow::Error {
    error!("this model cannot be exported to GGUF: {cause}", hint = "run it with `qconv serve`, which needs no export")
        .into()
}
