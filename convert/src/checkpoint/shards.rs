//! The safetensors files of a checkpoint folder, mapped and checked against the index.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::config::{RESTORE_HINT, parse_object, refuse_lfs_pointer};

const INDEX: &str = "model.safetensors.index.json";
const SINGLE_FILE: &str = "model.safetensors";
const DOWNLOAD_HINT: &str = "hint: download it again; `qconv pull` checks every file";

pub(super) struct Shard {
    pub path: PathBuf,
    map: Mmap,
}

/// A tensor as the checkpoint has it.
#[derive(Clone)]
pub(super) struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub shard: Arc<Shard>,
    range: Range<usize>,
}

impl Stored {
    pub fn bytes(&self) -> &[u8] {
        &self.shard.map[self.range.clone()]
    }
}

pub(super) struct Shards {
    pub tensors: Vec<Stored>,
    /// The index, if there is one, and the shards.
    pub files: Vec<PathBuf>,
}

impl Shards {
    /// Opens only the shards that the index lists for a tensor that `is_wanted`.
    pub fn open(dir: &Path, is_wanted: impl Fn(&str) -> bool, warnings: &mut Vec<String>) -> Result<Self> {
        let index_path = dir.join(INDEX);
        let mut files = Vec::new();
        let listing = if is_present(&index_path) {
            files.push(index_path.clone());
            parse_index(&map_file(&index_path)?).with_context(|| cannot_use(&index_path))?
        } else if is_present(&dir.join(SINGLE_FILE)) {
            BTreeMap::from([(SINGLE_FILE.to_owned(), Vec::new())])
        } else {
            refuse_adapter(dir)?;
            return Err(no_weights(dir));
        };
        let mut tensors = Vec::new();
        let is_needed = |listed: &[String]| listed.is_empty() || listed.iter().any(|tensor| is_wanted(tensor));
        for (file, listed) in listing.iter().filter(|(_, listed)| is_needed(listed)) {
            let path = dir.join(file);
            let map = map_file(&path)?;
            let shard = Arc::new(Shard { path: path.clone(), map });
            tensors.extend(read_header(&shard, listed).with_context(|| cannot_use(&path))?);
            files.push(path);
        }
        tensors.retain(|tensor| is_wanted(&tensor.name));
        let unused = |name: &String| name.ends_with(".safetensors") && !listing.contains_key(name);
        for name in file_names(dir).into_iter().filter(unused) {
            warnings.push(format!("`{name}` is ignored, because no {INDEX} lists it"));
        }
        Ok(Self { tensors, files })
    }
}

pub(super) fn cannot_use(path: &Path) -> String {
    format!("cannot use {}", path.display())
}

/// True also for a link whose target is gone, so that it is reported and not passed over.
pub(super) fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Follows links, since a Hugging Face cache is made of them.
pub(crate) fn map_file(path: &Path) -> Result<Mmap> {
    let shown = path.display();
    map_ordinary_file(path).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidInput => anyhow!("{shown} is not a regular file\n{DOWNLOAD_HINT}"),
        _ if path.is_symlink() && !path.exists() => anyhow!(
            "{shown} is a link to a file that is missing\n\
             hint: download it again, or copy the folder with `cp -rL` so that links are followed"
        ),
        io::ErrorKind::NotFound => anyhow!("{shown} is missing\n{DOWNLOAD_HINT}"),
        _ => anyhow!("cannot read {shown}: {error}\nhint: check the file's permissions"),
    })
}

pub(crate) fn map_ordinary_file(path: &Path) -> io::Result<Mmap> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not an ordinary file"));
    }
    // SAFETY: the map is only read. As with any reader of mapped weights, the file must not be changed in place
    // while it is open; downloads and qconv's own outputs appear by rename.
    unsafe { Mmap::map(&File::open(path)?) }
}

/// The tensors that each shard should hold. Nothing else in the index is needed, so nothing else can be wrong.
fn parse_index(bytes: &[u8]) -> Result<BTreeMap<String, Vec<String>>> {
    let index = parse_object(bytes)?;
    let weight_map = index.get("weight_map").and_then(|map| map.as_object()).filter(|map| !map.is_empty());
    let mut listing = BTreeMap::<String, Vec<String>>::new();
    for (tensor, file) in weight_map.ok_or_else(|| anyhow!("it lists no tensors in `weight_map`\n{RESTORE_HINT}"))? {
        let Some(inside) = file.as_str().and_then(path_inside_folder) else {
            bail!("it puts `{tensor}` in {file}, which is not a file inside the checkpoint's folder\n{RESTORE_HINT}")
        };
        listing.entry(inside).or_default().push(tensor.clone());
    }
    Ok(listing)
}

fn path_inside_folder(path: &str) -> Option<String> {
    let parts = Path::new(path).components().filter(|part| *part != Component::CurDir).map(|part| match part {
        Component::Normal(name) => name.to_str().filter(|name| !name.contains(['\\', '\0'])),
        _ => None,
    });
    Some(parts.collect::<Option<Vec<_>>>()?.join("/")).filter(|path| !path.is_empty())
}

fn read_header(shard: &Arc<Shard>, listed: &[String]) -> Result<Vec<Stored>> {
    refuse_lfs_pointer(&shard.map)?;
    let (header_len, header) = SafeTensors::read_metadata(&shard.map).map_err(|error| {
        use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
        let size = shard.map.len();
        match error {
            HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
                anyhow!(
                    "it is truncated or damaged: its header describes another size than {size} bytes\n{DOWNLOAD_HINT}"
                )
            }
            _ => anyhow!("it is damaged, or not a safetensors file: {error}\n{DOWNLOAD_HINT}"),
        }
    })?;
    if let Some(absent) = listed.iter().find(|name| header.info(name).is_none()) {
        bail!("it has no tensor `{absent}`, though the index says so\nhint: download the index and its shards again");
    }
    let data = size_of::<u64>() + header_len;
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
        !is_present(&dir.join("adapter_config.json")),
        "{} holds an adapter, not a whole model\nhint: merge it into its base model first",
        dir.display()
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
    anyhow!("{} has neither {SINGLE_FILE} nor {INDEX}\nhint: {hint}", dir.display())
}
