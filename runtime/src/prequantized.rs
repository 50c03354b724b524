//! The next move for a checkpoint that another tool has quantized, as EXL2, EXL3, GPTQ and AWQ folders are.

use std::fs;
use std::path::Path;

use qconv_convert::{ORIGINAL_HINT, parse_config, parse_object};
use qconv_error::Error;
use qconv_format::{CARD_FILE, Section, size};
use qconv_hub::{HubConfig, Progress, RepoId, Weights, base_model_of};
use qconv_kernels::DType;
use serde_json::{Map, Value};

use crate::location::safetensors_bytes;

fn is_such_a_refusal(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Error>().is_some_and(|error| error.hint.as_deref() == Some(ORIGINAL_HINT))
}

/// Any other error passes unchanged.
pub(crate) fn advise_on_folder(error: anyhow::Error, folder: &Path) -> anyhow::Error {
    if is_such_a_refusal(&error) { with_command(error, folder, 0) } else { error }
}

/// Fetches the model card, and no weights.
pub(crate) fn advise_on_repository(
    error: anyhow::Error,
    config: &HubConfig,
    repo: &RepoId,
    progress: &dyn Progress,
) -> anyhow::Error {
    let outline = || qconv_hub::pull(config, repo, &[CARD_FILE], Weights::Unfetched, &|_| Ok(()), progress).ok();
    match is_such_a_refusal(&error).then(outline).flatten() {
        Some(snapshot) => with_command(error, &snapshot.folder, snapshot.missing_bytes),
        None => error,
    }
}

fn with_command(error: anyhow::Error, folder: &Path, missing_bytes: u64) -> anyhow::Error {
    let config = parse_object(&fs::read(folder.join("config.json")).unwrap_or_default()).unwrap_or_default();
    let on_card = fs::read_to_string(folder.join(CARD_FILE)).ok().and_then(|card| base_model_of(&card));
    let base = on_card.or_else(|| config.get("_name_or_path")?.as_str()?.parse().ok());
    let weights = safetensors_bytes(folder).unwrap_or(0).saturating_add(missing_bytes);
    let is_exl3 = config.get("quantization_config").is_some_and(|fields| fields["quant_method"] == "exl3");
    let mut target = match weights.saturating_sub(tower_bytes(config)) {
        0 => String::new(),
        bytes => format!(" --size {}", size(bytes).replace(' ', "")),
    };
    target += if is_exl3 { " --codec trellis" } else { "" };
    let hint = match base {
        Some(base) => format!("it was made from {base}; for a model of its size, run `qconv quantize {base}{target}`"),
        None => format!("for a model of its size, run `qconv quantize BASE{target}`, where BASE is its bf16 original"),
    };
    Error::from(error).with_hint(hint).into()
}

/// `--size` leaves out the vision tower, which those tools keep in 16 bits too.
fn tower_bytes(mut config: Map<String, Value>) -> u64 {
    config.retain(|key, _| !key.starts_with("quantization"));
    let architecture = parse_config(Value::Object(config).to_string().as_bytes());
    let tower = architecture.iter().flat_map(|architecture| architecture.section_tensors(Section::Vision));
    tower.map(|spec| spec.bytes(DType::Bf16) as u64).sum()
}
