//! Which of a repository's files a model needs.

use std::collections::{BTreeMap, BTreeSet};

use qconv_error::{Result, bail, ensure, error};
use qconv_format::embedding::{MODULES_FILE, PIPELINE_FILE, POOLING_FILE};
use qconv_format::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHECKSUMS_FILE, MANIFEST_FILE, SIGNATURE_FILE};
use serde::Deserialize;

use crate::RepoId;
use crate::file::is_contained;

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_WEIGHTS: &str = "model.safetensors";
/// Some quantized checkpoints declare themselves only here, and would pass for plain ones without it.
const QUANTIZATION_CONFIG: &str = "hf_quant_config.json";

/// An artifact's files that come first, and say whether the rest is worth fetching.
pub(crate) const INDEX_FILES: [&str; 3] = [MANIFEST_FILE, CHECKSUMS_FILE, SIGNATURE_FILE];

/// The small files to take where they exist, besides the config and the index.
pub(crate) fn optional_files<'a>(model_files: &[&'a str]) -> BTreeSet<&'a str> {
    let pooling = [MODULES_FILE, POOLING_FILE].into_iter().filter(|_| model_files.contains(&PIPELINE_FILE));
    let all = model_files.iter().copied().chain([QUANTIZATION_CONFIG]).chain(pooling);
    all.filter(|name| ![CONFIG, INDEX, SINGLE_WEIGHTS].contains(name)).collect()
}

/// The weight files of a repository that has [`SINGLE_WEIGHTS`], which transformers prefers to any index. An index
/// that names this file is its own, and may add others, such as an MTP head.
pub(crate) fn beside_single_file(index: Option<&[u8]>, exists: impl Fn(&str) -> bool) -> BTreeSet<String> {
    let own = index.and_then(|index| shards(index, |_| true).ok()).filter(|names| names.contains(SINGLE_WEIGHTS));
    own.into_iter().flatten().filter(|name| exists(name)).chain([SINGLE_WEIGHTS.to_owned()]).collect()
}

/// The files that an index names for the tensors that are wanted, each safe to join to a folder.
pub(crate) fn shards(index: &[u8], is_wanted: impl Fn(&str) -> bool) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    const HINT: &str = "the repository is broken; try another revision, or tell its owner";

    let index: Index =
        serde_json::from_slice(index).map_err(|error| error!("`{INDEX}` is invalid: {error}", hint = HINT))?;
    ensure!(!index.weight_map.is_empty(), "`{INDEX}` names no tensors", hint = HINT);
    let wanted = index.weight_map.into_iter().filter(|(tensor, _)| is_wanted(tensor));
    let shards: BTreeSet<String> = wanted.map(|(_, shard)| shard).collect();
    for shard in &shards {
        let broken = |what| error!("`{INDEX}` names `{}`, which is not {what}", shard.escape_debug(), hint = HINT);
        ensure!(is_contained(shard), broken("a path inside the repository"));
        ensure!(shard.ends_with(".safetensors"), broken("a safetensors file"));
    }
    Ok(shards)
}

/// Whether a repository holds a PEFT adapter, and no whole model beside it.
pub(crate) fn is_only_an_adapter(exists: impl Fn(&str) -> bool) -> bool {
    exists(ADAPTER_CONFIG) && ![INDEX, SINGLE_WEIGHTS, MANIFEST_FILE].into_iter().any(exists)
}

/// Refuses a repository that holds no adapter which can be read.
pub(crate) fn ensure_adapter(repo: &RepoId, exists: impl Fn(&str) -> bool) -> Result<()> {
    ensure!(
        exists(ADAPTER_CONFIG),
        "`{repo}` is not a PEFT adapter: it has no `{ADAPTER_CONFIG}`",
        hint = "if the adapter is in a folder of the repository, download that folder and give its path"
    );
    ensure!(
        exists(ADAPTER_WEIGHTS),
        "`{repo}` has no `{ADAPTER_WEIGHTS}`, and qconv does not read pickled PyTorch files",
        hint = "load the adapter with PEFT and save it again, which writes that file"
    );
    Ok(())
}

/// Refuses a repository that holds no checkpoint, saying what it holds instead.
pub(crate) fn ensure_checkpoint<'a>(repo: &RepoId, names: impl Iterator<Item = &'a str>) -> Result<()> {
    const HINT: &str = "pull the original model's repository, which the model card usually names as its base";
    const OTHER_WEIGHTS: [&str; 6] = [".safetensors", ".gguf", ".bin", ".pt", ".pth", ".onnx"];

    let names: Vec<&str> = names.collect();
    if !names.contains(&INDEX) && !names.contains(&SINGLE_WEIGHTS) {
        let other = OTHER_WEIGHTS.iter().find_map(|ending| names.iter().find(|name| name.ends_with(ending)));
        let other = other.map(|name| format!(", only files such as `{}`", name.escape_debug())).unwrap_or_default();
        bail!("`{repo}` has no safetensors checkpoint: no `{SINGLE_WEIGHTS}` and no `{INDEX}`{other}", hint = HINT);
    }
    ensure!(names.contains(&CONFIG), "`{repo}` has no `{CONFIG}`", hint = HINT);
    Ok(())
}
