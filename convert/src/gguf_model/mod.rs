//! Any tool's GGUF file as a model. Its metadata stands in for a checkpoint's config, tokenizer and template.

mod architecture;
mod files;
mod keys;
mod likeness;
mod projector;
mod rope;
mod text;
mod views;

use std::borrow::Cow;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use qconv_error::{Context, Result, ensure};
use qconv_format::{Architecture, InputFile, Section, TensorSource, TensorSpec};
use qconv_kernels::DType;

use crate::gguf::Header;
use files::{Files, unusable};
pub use files::{Unfetched, gguf_files_beside, ggufs_in};
use keys::Keys;
use views::Views;

pub struct GgufModel {
    path: PathBuf,
    keys: Keys,
    architecture: Architecture,
    views: Views,
    parts: Vec<Arc<InputFile>>,
    projector: Vec<Arc<InputFile>>,
    /// The projector's `preprocessor_config.json`.
    processor: Option<Vec<u8>>,
}

impl GgufModel {
    /// Checks the metadata, and every tensor's name, shape, type and place. Of a split model, `path` is any part.
    pub fn open(path: &Path, unfetched: &Unfetched) -> Result<Self> {
        Self::open_part(path, unfetched, false)
    }

    /// Opens the MTP head alone, for [`WithMtpFrom`](crate::WithMtpFrom). The file need hold nothing else. If it has no
    /// head, that is taken from the file `beside` it.
    pub fn open_mtp_head(path: &Path, beside: Option<&Path>, unfetched: &Unfetched) -> Result<Self> {
        let own = Self::open_part(path, unfetched, true)?;
        beside.filter(|_| own.architecture.mtp.is_none()).map_or(Ok(own), |file| Self::open_part(file, unfetched, true))
    }

    fn open_part(path: &Path, unfetched: &Unfetched, only_head: bool) -> Result<Self> {
        let files = Files::open(path, unfetched)?;
        let (architecture, views) = bind(&files, only_head).map_err(|error| unusable(path, error))?;
        let Files { keys, opened: parts, .. } = files;
        Ok(Self { path: path.into(), keys, architecture, views, parts, projector: Vec::new(), processor: None })
    }

    /// Takes the vision tower from an mmproj file. After an error, the model is as it was.
    pub fn add_projector(&mut self, path: &Path, unfetched: &Unfetched) -> Result<()> {
        let files = Files::open(path, unfetched)?;
        let bind = || {
            let (vision, processor) = projector::read(&files.keys, &self.architecture)?;
            files.require_readable_types()?;
            let architecture = Architecture { vision: Some(vision), ..self.architecture.clone() };
            architecture.validate()?;
            let views = views::bind(&files, &architecture, architecture.section_tensors(Section::Vision), |_| false)?;
            anyhow::Ok((architecture, views, serde_json::to_vec(&processor)?))
        };
        let (architecture, views, processor) = bind().map_err(|error| unusable(path, error))?;
        self.architecture = architecture;
        self.views.extend(views);
        self.projector = files.opened;
        self.processor = Some(processor);
        Ok(())
    }

    /// Refuses a tokenizer that qconv cannot rebuild, without building it.
    pub fn check_tokenizer(&self) -> Result<()> {
        Ok(text::check(&self.keys).map_err(|error| unusable(&self.path, error))?)
    }

    /// Refuses a file whose sizes, rotary settings or tokens are not those of `base`.
    pub fn check_made_from(&self, base: &dyn TensorSource) -> Result<()> {
        Ok(likeness::check(&self.architecture, &self.keys, base).map_err(|error| unusable(&self.path, error))?)
    }

    /// Whether a file, which may be only the start of one, is a GGUF model of an architecture that qconv knows.
    pub fn is_known(path: &Path) -> bool {
        let header =
            InputFile::open(path).ok().and_then(|file| file.peek(|it| Header::parse(it, usize::MAX)).ok()?.ok());
        header.is_some_and(|header| architecture::family(&Keys::new(header.metadata, Vec::new())).is_ok())
    }

    pub fn first_part(&self) -> PathBuf {
        files::parts(&self.path).swap_remove(0)
    }

    /// Only an MTP head that was opened alone lacks any of its architecture's tensors.
    pub fn has(&self, spec: &TensorSpec) -> bool {
        self.views.contains_key(&spec.name)
    }

    /// The language model's files that have been fetched.
    pub fn parts(&self) -> &[Arc<InputFile>] {
        &self.parts
    }

    /// Those, and the projector's.
    pub fn files(&self) -> Vec<Arc<InputFile>> {
        [&self.parts[..], &self.projector].concat()
    }
}

fn bind(files: &Files, only_head: bool) -> Result<(Architecture, Views)> {
    let architecture = architecture::read(files)?;
    let has_layers = files.tensors.keys().any(|name| name.starts_with("blk.0."));
    ensure!(
        only_head || has_layers || architecture.mtp.is_none(),
        "it holds only an MTP head",
        hint = "name the model's own file, and give this one as --mtp-from"
    );
    let mut specs = architecture.tensors();
    specs.retain(|spec| !only_head || spec.section == Section::Mtp);
    // Drafts change no reply. So a head's own copies of the embedding and the output head, and further heads, can go.
    let is_of_head = |name: &str| {
        let block = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')?.0.parse::<usize>().ok());
        let is_head = |block| files.tensors.contains_key(&format!("blk.{block}.nextn.eh_proj.weight"));
        architecture.mtp.is_some() && block.is_some_and(|block| block >= architecture.layers.len() && is_head(block))
    };
    let views =
        views::bind(files, &architecture, specs, |name| only_head || name == rope::FACTORS || is_of_head(name))?;
    Ok((architecture, views))
}

impl TensorSource for GgufModel {
    fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.views.get(&spec.name).map_or(DType::F32, |view| view.dtype(spec))
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let view = self.views.get(&spec.name).with_context(|| format!("the model has no `{}`", spec.name))?;
        view.read_rows(spec, rows).map(Cow::Owned)
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        if name == "preprocessor_config.json" {
            return Ok(self.processor.clone());
        }
        Ok(text::file(&self.keys, name).map_err(|error| unusable(&self.path, error))?)
    }
}
