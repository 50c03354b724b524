//! A Hugging Face checkpoint folder as a source of canonical tensors.

mod inventory;
mod inverse;
mod matrix;
mod names;
mod reader;
mod shards;
mod templates;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use qconv_error::{Context, Result, bail, ensure};
use qconv_format::{
    Architecture, ByteProgress, InputFile, MODEL_FILES, OTHER_LICENCE_FILES, Section, TensorSource, TensorSpec,
    hash_inputs,
};
use qconv_kernels::DType;

use crate::config::{Config, ORIGINAL_HINT, without_bom};
use inventory::Inventory;
pub use inventory::NO_MTP_HEAD;
pub(crate) use inverse::Original;
pub(crate) use matrix::all_finite;
pub use names::is_mtp_tensor;
use reader::TensorReader;
pub(crate) use shards::open_file;
use shards::{Shards, cannot_use, is_present, refuse_adapter, refuse_pointer};
pub use templates::OTHER_TEMPLATE_FILES;

const CONFIG: &str = "config.json";
const LICENCE: &str = "LICENSE";

/// A checkpoint's open files. Reading one that has changed since is an error.
pub struct Checkpoint {
    dir: PathBuf,
    architecture: Architecture,
    /// By canonical name.
    readers: HashMap<String, TensorReader>,
    files: Vec<Arc<InputFile>>,
    warnings: Vec<String>,
}

impl Checkpoint {
    /// Checks every name, shape and type. The values are checked as they are read.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Self::open_part(dir.as_ref(), false)
    }

    /// Opens the MTP head alone, for [`WithMtpFrom`](crate::WithMtpFrom). The shards without any of it may be absent.
    pub fn open_mtp_head(dir: impl AsRef<Path>) -> Result<Self> {
        Self::open_part(dir.as_ref(), true)
    }

    fn open_part(dir: &Path, only_head: bool) -> Result<Self> {
        require_checkpoint_folder(dir)?;
        let config = Arc::new(open_file(&dir.join(CONFIG))?);
        let Config { mut architecture, fp8_block } =
            Config::parse(&config.read_all()?).with_context(|| cannot_use(config.path()))?;
        architecture.vision = architecture.vision.filter(|_| !only_head);
        let mut warnings = Vec::new();
        let shards = Shards::open(dir, |tensor| !only_head || is_mtp_tensor(tensor), &mut warnings)
            // AutoGPTQ and AutoAWQ have their own names for the shards, and may say nothing in the config.
            .or_else(|error| {
                refuse_quantizer_files(dir, &["quantize_config.json", "quant_config.json"]).and(Err(error))
            })?;
        let readers = Inventory::new(shards.tensors, fp8_block)
            .and_then(|inventory| bind(inventory, &mut architecture, only_head, &mut warnings))
            .with_context(|| cannot_use(dir))?;
        let mut files = vec![config];
        if !only_head {
            files.extend(other_model_files(dir)?);
        }
        files.extend(shards.files);
        Ok(Self { dir: dir.to_owned(), architecture, readers, files, warnings })
    }

    /// What the user should know, such as a part that the config declares and the tensors lack.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Every file that the model is read from, each as the opened folder joined with its name.
    pub fn files(&self) -> Vec<PathBuf> {
        self.files.iter().map(|file| file.path().to_owned()).collect()
    }

    /// The SHA-256 of each of those files by its name in the folder, read only where `known` lacks it.
    pub fn hashes(&self, known: &BTreeMap<String, String>, progress: ByteProgress) -> Result<BTreeMap<String, String>> {
        hash_inputs(&self.files, &self.dir, known, progress)
    }
}

fn require_checkpoint_folder(dir: &Path) -> Result<()> {
    const HINT: &str = "give the folder that holds config.json and the safetensors files";
    let shown = dir.display();
    match dir.metadata() {
        Ok(metadata) => ensure!(metadata.is_dir(), "{shown} is a file, not a checkpoint folder", hint = HINT),
        Err(error) => bail!("cannot open {shown}: {error}", hint = HINT),
    }
    if !is_present(&dir.join(CONFIG)) {
        refuse_adapter(dir)?;
        bail!("{shown} has no {CONFIG}", hint = HINT);
    }
    refuse_quantizer_files(dir, &["hf_quant_config.json"])
}

fn refuse_quantizer_files(dir: &Path, names: &[&str]) -> Result<()> {
    let Some(name) = names.iter().find(|name| is_present(&dir.join(name))) else { return Ok(()) };
    bail!("{} is already quantized: it has the file {name}", dir.display(), hint = ORIGINAL_HINT)
}

fn bind(
    mut inventory: Inventory,
    architecture: &mut Architecture,
    only_head: bool,
    warnings: &mut Vec<String>,
) -> Result<HashMap<String, TensorReader>> {
    inventory.settle(architecture, warnings)?;
    let mut readers = HashMap::new();
    for spec in architecture.tensors().into_iter().filter(|spec| !only_head || spec.section == Section::Mtp) {
        let reader = inventory.reader(architecture, &spec)?;
        readers.insert(spec.name, reader);
    }
    inventory.refuse_leftovers()?;
    Ok(readers)
}

/// Checked on opening, so that a tokenizer that never arrived is not found out after hours of work.
fn other_model_files(dir: &Path) -> Result<Vec<Arc<InputFile>>> {
    let open = |path: PathBuf| {
        let file = open_file(&path)?;
        refuse_pointer(&file).with_context(|| cannot_use(&path))?;
        Ok(Arc::new(file))
    };
    let names = MODEL_FILES.into_iter().filter(|name| *name != CONFIG).chain(OTHER_TEMPLATE_FILES);
    names.filter_map(|name| places(dir, name).find(|path| is_present(path))).map(open).collect()
}

/// Where one of the [`MODEL_FILES`] may be, the usual place first.
fn places<'a>(dir: &'a Path, name: &'a str) -> impl Iterator<Item = PathBuf> {
    let others = OTHER_LICENCE_FILES.into_iter().filter(move |_| name == LICENCE).map(|other| dir.join(other));
    [dir.join(name)].into_iter().chain(others)
}

impl TensorSource for Checkpoint {
    fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.readers.get(&spec.name).map_or(DType::F32, |reader| reader.dtype)
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let reader = self.readers.get(&spec.name).with_context(|| format!("the model has no `{}`", spec.name))?;
        ensure!(rows.start <= rows.end && rows.end <= reader.rows(), "`{}` has no rows {rows:?}", spec.name);
        reader.read(rows).map(Cow::Owned)
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let saved = |name: &str| {
            let file = places(&self.dir, name).find_map(|path| self.files.iter().find(|file| file.path() == path));
            file.map(|file| Ok(without_bom(&file.read_all()?).to_vec())).transpose()
        };
        if MODEL_FILES.contains(&name) { templates::file(name, saved) } else { Ok(None) }
    }
}
