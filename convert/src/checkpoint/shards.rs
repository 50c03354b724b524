//! The safetensors files of a checkpoint folder, checked against the index.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Component, Path};
use std::sync::Arc;
use std::{fs, io};

use qconv_error::{Context, Result, bail, ensure, error};
use qconv_format::{ADAPTER_CONFIG, InputFile, SafetensorsHeader, busy, is_file_name};
use safetensors::{Dtype, SafeTensorError};

use crate::config::{RESTORE_HINT, parse_object, refuse_lfs_pointer};

const INDEX: &str = "model.safetensors.index.json";
const SINGLE_FILE: &str = "model.safetensors";
const DOWNLOAD_HINT: &str = "download it again; `qconv pull` checks every file";
const COMPARED_AT_ONCE: usize = 1 << 22;

/// The tensors that each shard should hold, by the shard's name.
type Listing = BTreeMap<String, Vec<String>>;

/// A tensor as the checkpoint has it.
#[derive(Clone)]
pub(super) struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub shard: Arc<InputFile>,
    range: Range<usize>,
}

impl Stored {
    /// A range of its bytes.
    pub fn read(&self, bytes: Range<usize>) -> Result<Vec<u8>> {
        self.shard.read(self.range.start + bytes.start..self.range.start + bytes.end)
    }

    pub fn equals(&self, other: &Self) -> Result<bool> {
        let length = self.range.len();
        if self.dtype != other.dtype || length != other.range.len() {
            return Ok(false);
        }
        for start in (0..length).step_by(COMPARED_AT_ONCE) {
            let piece = start..length.min(start + COMPARED_AT_ONCE);
            if self.read(piece.clone())? != other.read(piece)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

pub(super) struct Shards {
    pub tensors: Vec<Stored>,
    /// The index, if one is used, and the shards.
    pub files: Vec<Arc<InputFile>>,
}

impl Shards {
    /// Opens only the shards that the index lists for a tensor that `is_wanted`.
    pub fn open(dir: &Path, is_wanted: impl Fn(&str) -> bool, warnings: &mut Vec<String>) -> Result<Self> {
        let (index, listing) = list(dir)?;
        let ignored = |name: &String| match name.as_str() {
            INDEX => index.is_none(),
            _ => name.ends_with(".safetensors") && !listing.contains_key(name),
        };
        let cause = match index {
            Some(_) => format!("{INDEX} does not list it"),
            None => format!("the weights are in {SINGLE_FILE}"),
        };
        let ignored = file_names(dir).into_iter().filter(ignored);
        warnings.extend(ignored.map(|name| format!("`{name}` is ignored, because {cause}")));

        let mut shards = Self { tensors: Vec::new(), files: Vec::from_iter(index.map(Arc::new)) };
        let is_needed = |listed: &[String]| listed.is_empty() || listed.iter().any(|tensor| is_wanted(tensor));
        for (name, listed) in listing.iter().filter(|(_, listed)| is_needed(listed)) {
            let shard = Arc::new(open_file(&dir.join(name))?);
            shards.tensors.extend(read_header(&shard, listed).with_context(|| cannot_use(shard.path()))?);
            shards.files.push(shard);
        }
        shards.tensors.retain(|tensor| is_wanted(&tensor.name));
        Ok(shards)
    }
}

/// The shards, and the index if they come from it. As in transformers, [`SINGLE_FILE`] comes first: saving a model
/// in one piece leaves the old index behind. An index that names that file is its own, and may add an MTP head.
fn list(dir: &Path) -> Result<(Option<InputFile>, Listing)> {
    let read_index = || -> Result<_> {
        let index = open_file(&dir.join(INDEX))?;
        let listing = parse_index(&index.read_all()?).with_context(|| cannot_use(index.path()))?;
        Ok((Some(index), listing))
    };
    if is_present(&dir.join(SINGLE_FILE)) {
        let own = read_index().ok().filter(|(_, listing)| listing.contains_key(SINGLE_FILE));
        let (index, mut listing) = own.unwrap_or_default();
        listing.retain(|name, _| is_present(&dir.join(name)));
        listing.insert(SINGLE_FILE.to_owned(), Vec::new());
        return Ok((index, listing));
    }
    if is_present(&dir.join(INDEX)) {
        return read_index();
    }
    refuse_adapter(dir)?;
    Err(no_weights(dir))
}

pub(super) fn has_weights(dir: &Path) -> bool {
    [SINGLE_FILE, INDEX].iter().any(|name| is_present(&dir.join(name)))
}

pub(super) fn cannot_use(path: &Path) -> String {
    format!("cannot use {}", path.display())
}

/// True also for a link whose target is gone, so that it is reported and not passed over.
pub(super) fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Follows links, since a Hugging Face cache is made of them.
pub(crate) fn open_file(path: &Path) -> Result<InputFile> {
    let shown = path.display();
    Ok(InputFile::open(path).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidInput => error!("{shown} is not a regular file", hint = DOWNLOAD_HINT),
        _ if path.is_symlink() && !path.exists() => error!(
            "{shown} is a link to a file that is missing",
            hint = "download it again, or copy the folder with `cp -rL` so that links are followed"
        ),
        io::ErrorKind::NotFound => error!("{shown} is missing", hint = DOWNLOAD_HINT),
        _ => error!("cannot read {shown}: {error}", hint = busy::hint(&error, "check the file's permissions")),
    })?)
}

/// A pointer is short, so the start of a file tells.
pub(super) fn refuse_pointer(file: &InputFile) -> Result<()> {
    refuse_lfs_pointer(&file.head(1024)?)
}

/// Nothing else in the index is needed, so nothing else can be wrong.
fn parse_index(bytes: &[u8]) -> Result<Listing> {
    let index = parse_object(bytes)?;
    let weight_map = index.get("weight_map").and_then(|map| map.as_object()).filter(|map| !map.is_empty());
    let mut listing = Listing::new();
    for (tensor, file) in
        weight_map.ok_or_else(|| error!("it lists no tensors in `weight_map`", hint = RESTORE_HINT))?
    {
        let Some(inside) = file.as_str().and_then(path_inside_folder) else {
            bail!(
                "it puts `{tensor}` in {file}, which is not a file inside the checkpoint's folder",
                hint = RESTORE_HINT
            )
        };
        listing.entry(inside).or_default().push(tensor.clone());
    }
    Ok(listing)
}

fn path_inside_folder(path: &str) -> Option<String> {
    let parts = Path::new(path).components().filter(|part| *part != Component::CurDir).map(|part| match part {
        Component::Normal(name) => name.to_str().filter(|name| !name.contains(['\\', '\0']) && is_file_name(name)),
        _ => None,
    });
    Some(parts.collect::<Option<Vec<_>>>()?.join("/")).filter(|path| !path.is_empty())
}

pub(super) fn read_header(shard: &Arc<InputFile>, listed: &[String]) -> Result<Vec<Stored>> {
    refuse_pointer(shard)?;
    let SafetensorsHeader { data_start: data, tensors: header } = shard.safetensors_header()?.map_err(|error| {
        use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
        let size = shard.size();
        match error {
            HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
                error!("it is truncated or damaged: its header describes another size than {size} bytes")
            }
            _ => error!("it is damaged, or not a safetensors file: {error}"),
        }
        .with_hint(DOWNLOAD_HINT)
    })?;
    if let Some(absent) = listed.iter().find(|name| header.info(name).is_none()) {
        bail!(
            "it has no tensor `{absent}`, though the index says so",
            hint = "download the index and its shards again"
        );
    }
    let sorted: BTreeMap<_, _> = header.tensors().into_iter().collect();
    let stored = sorted.into_iter().map(|(name, info)| Stored {
        name,
        dtype: info.dtype,
        shape: info.shape.clone(),
        shard: shard.clone(),
        range: data + info.data_offsets.0..data + info.data_offsets.1,
    });
    Ok(stored.collect())
}

fn file_names(dir: &Path) -> BTreeSet<String> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name().to_string_lossy().into()).collect()
}

pub(super) fn refuse_adapter(dir: &Path) -> Result<()> {
    ensure!(
        !is_present(&dir.join(ADAPTER_CONFIG)),
        "{} holds an adapter, not a whole model",
        dir.display(),
        hint = "give its base model here, and merge the adapter with `--adapter`"
    );
    Ok(())
}

fn no_weights(dir: &Path) -> anyhow::Error {
    let names = file_names(dir);
    let has = |suffix: &str| names.iter().any(|name| name.ends_with(suffix));
    let hint = if has(".safetensors") {
        "download the index too: it says which shards belong to the model"
    } else if has(".bin") || has(".pth") || has(".pt") {
        "qconv does not read pickled PyTorch files; save the model as safetensors"
    } else {
        "download the weights, for example with `qconv pull`"
    };
    error!("{} has neither {SINGLE_FILE} nor {INDEX}", dir.display(), hint = hint).into()
}
