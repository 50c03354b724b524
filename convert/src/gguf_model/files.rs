//! The tensors of a GGUF model, which may be split over several files.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use qconv_error::{Error, Result, bail, ensure};
use qconv_format::{FileStart, GgufFiles, GgufListing, InputFile, gguf_parts};
use qconv_kernels::DType;

use super::keys::Keys;
use crate::checkpoint::open_file;
use crate::config::refuse_lfs_pointer;
use crate::gguf::{GgmlType, Header};

pub(super) const DAMAGE_HINT: &str = "name a whole GGUF file; download it again if it is cut or damaged";

/// The headers of files that are still on the hub, by the paths that they will have.
pub type Unfetched = BTreeMap<PathBuf, FileStart>;

#[derive(Clone)]
pub(super) struct Stored {
    pub shape: Vec<usize>,
    pub dtype: DType,
    /// `None` if it has not been fetched.
    file: Option<Arc<InputFile>>,
    /// Where its bytes start in that file.
    start: usize,
}

impl Stored {
    pub fn is_fetched(&self) -> bool {
        self.file.is_some()
    }

    /// The bytes of some values, which are whole blocks.
    pub fn read(&self, values: Range<usize>) -> Result<Vec<u8>> {
        let Some(file) = &self.file else { bail!("the weights have not been fetched", hint = "run `qconv pull`") };
        file.read(self.start + self.dtype.row_bytes(values.start)..self.start + self.dtype.row_bytes(values.end))
    }
}

#[derive(Default)]
pub(super) struct Files {
    pub opened: Vec<Arc<InputFile>>,
    /// Of the first part.
    pub keys: Keys,
    pub tensors: BTreeMap<String, Stored>,
    /// The names of the tensors of each type that cannot be read.
    unreadable: BTreeMap<GgmlType, Vec<String>>,
}

impl Files {
    /// Opens every part, given any.
    pub fn open(path: &Path, unfetched: &Unfetched) -> Result<Self> {
        let paths = parts(path);
        let mut files = Self::default();
        for (index, part) in paths.iter().enumerate() {
            let count = paths.len();
            let is_absent = part.symlink_metadata().is_err() && !unfetched.contains_key(part);
            ensure!(
                count == 1 || !is_absent,
                "`{}` is missing, which is part {} of {count}",
                part.display(),
                index + 1,
                hint = "download every part into one folder"
            );
            ensure!(!is_absent, "there is no file `{}`", part.display(), hint = "check the path");
            let (header, file) = match unfetched.get(part) {
                Some(FileStart { bytes, size }) => (Header::parse(bytes, *size as usize), None),
                None => {
                    let file = Arc::new(open_file(part)?);
                    let parse =
                        |bytes: &[u8]| refuse_lfs_pointer(bytes).and_then(|()| Header::parse(bytes, bytes.len()));
                    (file.peek(parse)?, Some(file))
                }
            };
            header.and_then(|header| files.add(header, file, index, count)).map_err(|error| unusable(part, error))?;
        }
        Ok(files)
    }

    fn add(&mut self, header: Header, file: Option<Arc<InputFile>>, index: usize, count: usize) -> Result<()> {
        let keys = Keys::new(header.metadata, header.skipped_keys);
        let own_index = keys.count("split.no")?.unwrap_or(0);
        let own_count = keys.count("split.count")?.unwrap_or(1).max(1);
        ensure!(
            (own_index, own_count) == (index, count),
            "it is part {} of {own_count}, and its name says otherwise",
            own_index + 1,
            hint = "keep all parts in one folder, with names that end as in `-00001-of-{own_count:05}.gguf`"
        );
        if index == 0 {
            self.keys = keys;
        }
        for (name, tensor) in header.tensors {
            let Some((dtype, bytes)) = tensor.ggml_type.dtype().zip(tensor.bytes) else {
                self.unreadable.entry(tensor.ggml_type).or_default().push(name);
                continue;
            };
            ensure!(!self.tensors.contains_key(&name), "an earlier part has its tensor {name:?} too");
            self.tensors.insert(name, Stored { shape: tensor.shape, dtype, file: file.clone(), start: bytes.start });
        }
        self.opened.extend(file);
        Ok(())
    }

    /// Names every type that cannot be read.
    pub fn require_readable_types(&self) -> Result<()> {
        let describe = |(foreign, names): (&GgmlType, &Vec<String>)| {
            format!("\n  {} in {} of its tensors, such as {:?}", foreign.name(), names.len(), names[0])
        };
        ensure!(
            self.unreadable.is_empty(),
            "it has types that qconv cannot read:{}",
            self.unreadable.iter().map(describe).collect::<String>(),
            hint = format!("take a file whose types are among {}", DType::ALL.map(DType::name).join(", "))
        );
        Ok(())
    }
}

/// Says which file an error is about. One with no better advice is taken for damage.
pub(super) fn unusable(path: &Path, error: anyhow::Error) -> Error {
    let error = Error::from(error).context(format!("cannot use `{}`", path.display()));
    if error.hint.is_some() { error } else { error.with_hint(DAMAGE_HINT) }
}

pub(super) fn parts(path: &Path) -> Vec<PathBuf> {
    let Some(name) = path.file_name().and_then(|name| name.to_str()) else { return vec![path.to_owned()] };
    gguf_parts(name).into_iter().map(|part| path.with_file_name(part)).collect()
}

/// The names in a folder that are text.
fn names_in(folder: &Path) -> Vec<String> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect()
}

/// The first part of each GGUF model in a folder.
pub fn ggufs_in(folder: &Path) -> Vec<PathBuf> {
    let listing = GgufListing::new(names_in(folder).iter().map(String::as_str));
    listing.models().map(|(_, name)| folder.join(name)).collect()
}

/// A model's parts, given any, and the vision tower and MTP head that lie beside it.
pub fn gguf_files_beside(path: &Path) -> GgufFiles<PathBuf> {
    let found = || {
        let name = path.file_name()?.to_str()?;
        let folder = path.parent()?;
        let mut names = names_in(folder);
        // A repository keeps a split model in a folder that is named after its quant, and the tower above that.
        if folder.file_name()?.to_str().is_some_and(|quant| GgufListing::new([name]).find(quant).is_some()) {
            names.extend(names_in(folder.parent()?).into_iter().map(|name| format!("../{name}")));
        }
        // Unsloth keeps MTP heads in a folder of their own.
        for heads in Vec::from_iter(names.extract_if(.., |name| ["MTP", "../MTP"].contains(&name.as_str()))) {
            names.extend(names_in(&folder.join(&heads)).into_iter().map(|name| format!("{heads}/{name}")));
        }
        Some(GgufListing::new(names.iter().map(String::as_str)).files_of(name, false).map(|name| folder.join(name)))
    };
    found().unwrap_or_else(|| GgufFiles { parts: parts(path), projector: None, mtp_head: None })
}
