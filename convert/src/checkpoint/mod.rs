//! A Hugging Face checkpoint folder as a source of canonical tensors.

mod adapter;
mod inventory;
mod inverse;
mod matrix;
mod names;
mod part;
pub(crate) mod pipeline;
mod reader;
mod shards;
mod small_files;
mod templates;
#[cfg(test)]
mod tests;
mod update;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use qconv_error::{Context, Result, bail, ensure};
use qconv_format::embedding::PIPELINE_FILE;
use qconv_format::{
    Architecture, ByteProgress, InputFile, PROCESSOR_FILES, Role, Section, TensorSource, TensorSpec, hash_inputs,
};
use qconv_kernels::DType;

use crate::config::{Config, ORIGINAL_HINT};
pub use adapter::Adapter;
use adapter::Edits;
use inventory::Inventory;
pub use inventory::{NO_MTP_HEAD, NO_VISION_TOWER};
pub(crate) use inverse::Original;
pub(crate) use matrix::all_finite;
use names::ExpertLayout;
pub use names::{is_mtp_tensor, is_vision_tensor};
use part::Part;
use reader::TensorReader;
pub(crate) use shards::open_file;
use shards::{Shards, cannot_use, is_present, refuse_adapter};
use small_files::{CONFIG, SmallFiles};
pub use templates::OTHER_TEMPLATE_FILES;

/// A checkpoint's open files. Reading one that has changed since is an error.
pub struct Checkpoint {
    dir: PathBuf,
    architecture: Architecture,
    /// By canonical name.
    readers: HashMap<String, TensorReader>,
    small_files: SmallFiles,
    /// The small files, any index, and the shards.
    files: Vec<Arc<InputFile>>,
    adapter: Option<Arc<Adapter>>,
    warnings: Vec<String>,
}

/// How much of a checkpoint is opened.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Whole,
    MtpHead,
    VisionTower,
}

impl Scope {
    fn has_section(self, section: Section) -> bool {
        matches!(
            (self, section),
            (Self::Whole, _) | (Self::MtpHead, Section::Mtp) | (Self::VisionTower, Section::Vision)
        )
    }

    fn has_tensor(self, name: &str) -> bool {
        match self {
            Self::Whole => true,
            Self::MtpHead => is_mtp_tensor(name),
            Self::VisionTower => is_vision_tensor(name),
        }
    }

    fn has_file(self, name: &str) -> bool {
        self == Self::Whole || self == Self::VisionTower && PROCESSOR_FILES.contains(&name)
    }
}

impl Checkpoint {
    /// Checks every name, shape and type. The values are checked as they are read.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(dir, None)
    }

    /// An adapter is merged as the rows are read, and its tokenizer and other small files replace the checkpoint's.
    pub fn open_with(dir: impl AsRef<Path>, adapter: Option<Arc<Adapter>>) -> Result<Self> {
        Self::open_scope(dir.as_ref(), Scope::Whole, adapter)
    }

    /// Opens the MTP head alone, for [`WithMtpFrom`](crate::WithMtpFrom). The shards without any of it may be absent.
    pub fn open_mtp_head(dir: impl AsRef<Path>) -> Result<Self> {
        Self::open_scope(dir.as_ref(), Scope::MtpHead, None)
    }

    /// The same for the vision tower and its processor, for [`WithVisionFrom`](crate::WithVisionFrom).
    pub fn open_vision_tower(dir: impl AsRef<Path>) -> Result<Self> {
        Self::open_scope(dir.as_ref(), Scope::VisionTower, None)
    }

    fn open_scope(dir: &Path, scope: Scope, adapter: Option<Arc<Adapter>>) -> Result<Self> {
        require_checkpoint_folder(dir)?;
        let config = Arc::new(open_file(&dir.join(CONFIG))?);
        let Config { mut architecture, fp8_block } =
            Config::parse(&config.read_all()?).with_context(|| cannot_use(config.path()))?;
        architecture.vision = architecture.vision.filter(|_| scope.has_section(Section::Vision));
        let mut warnings = Vec::new();
        let shards = Shards::open(dir, |tensor| scope.has_tensor(tensor), &mut warnings)
            // AutoGPTQ and AutoAWQ have their own names for the shards, and may say nothing in the config.
            .or_else(|error| {
                refuse_quantizer_files(dir, &["quantize_config.json", "quant_config.json"]).and(Err(error))
            })?;
        let mut inventory = Inventory::new(shards.tensors, fp8_block).with_context(|| cannot_use(dir))?;
        let mut small_files = SmallFiles::open(dir, |name| name != CONFIG && scope.has_file(name))?;
        if small_files.read(PIPELINE_FILE).with_context(|| cannot_use(dir))?.is_some() {
            // An embedding model is saved without its output head, whatever the config says.
            architecture.tied_embeddings |= !inventory.has_head();
        }
        inventory.settle(&mut architecture, &mut warnings).with_context(|| cannot_use(dir))?;
        let edits = adapter.as_ref().map(|adapter| adapter.edits(&architecture)).transpose()?;
        let readers = bind(inventory, &architecture, scope, edits.as_ref()).with_context(|| cannot_use(dir))?;
        if let Some(edits) = edits {
            architecture = edits.architecture;
            warnings.extend(edits.warnings);
        }
        small_files.files.insert(0, config);
        let files = [&small_files.files[..], &shards.files].concat();
        Ok(Self { dir: dir.to_owned(), architecture, readers, small_files, files, adapter, warnings })
    }

    /// What the user should know, such as a part that the config declares and the tensors lack.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Every file of its own that it is read from, each as the opened folder joined with its name.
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

/// The stored tensors must be those of `base`. The readers are for the model with the `edits` made.
fn bind(
    mut inventory: Inventory,
    base: &Architecture,
    scope: Scope,
    edits: Option<&Edits>,
) -> Result<HashMap<String, TensorReader>> {
    let merged = edits.map_or(base, |edits| &edits.architecture);
    let mut readers = HashMap::new();
    for spec in merged.tensors().into_iter().filter(|spec| scope.has_section(spec.section)) {
        let origin = match spec.role {
            Role::Embedding => base.section_tensors(Section::Embedding).remove(0),
            Role::OutputHead => base.head(),
            _ => spec.clone(),
        };
        let layout = inventory.expert_layout(spec.section);
        let edit = edits.and_then(|edits| edits.of(&names::expected(merged, &spec, ExpertLayout::Fused)[0].name));
        let parts = inventory.matrices(base, &origin)?.into_iter().enumerate().map(|(expert, base)| {
            let first_row = if layout == ExpertLayout::OneByOne { names::first_fused_row(&spec, expert) } else { 0 };
            Part { base, edit: edit.clone(), first_row }
        });
        readers.insert(spec.name.clone(), TensorReader::new(merged, &spec, layout, parts.collect()));
    }
    inventory.refuse_leftovers()?;
    Ok(readers)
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
        match &self.adapter {
            Some(adapter) => adapter.file(name, &self.architecture, |name| self.small_files.read(name)),
            None => self.small_files.read(name),
        }
    }
}
