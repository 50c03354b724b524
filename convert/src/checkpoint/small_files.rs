//! The tokenizer, template, processor and licence files of a folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use qconv_error::{Context, Result};
use qconv_format::embedding::{MODULES_FILE, PIPELINE_FILE, POOLING_FILE};
use qconv_format::{InputFile, MODEL_FILES, OTHER_LICENCE_FILES};

use super::pipeline;
use super::shards::{cannot_use, is_present, open_file, refuse_pointer};
use super::templates::{self, OTHER_TEMPLATE_FILES};
use crate::config::without_bom;

pub(super) const CONFIG: &str = "config.json";
const LICENCE: &str = "LICENSE";

pub(super) struct SmallFiles {
    dir: PathBuf,
    pub files: Vec<Arc<InputFile>>,
}

impl SmallFiles {
    /// Checks them now, so that a tokenizer that never arrived is not found out after hours of work.
    pub fn open(dir: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let open = |path: PathBuf| {
            let file = open_file(&path)?;
            refuse_pointer(&file).with_context(|| cannot_use(&path))?;
            Ok(Arc::new(file))
        };
        let names = MODEL_FILES.into_iter().chain(OTHER_TEMPLATE_FILES).chain([MODULES_FILE, POOLING_FILE]);
        let names = names.filter(|name| is_wanted(name));
        let paths = names.filter_map(|name| places(dir, name).find(|path| is_present(path)));
        Ok(Self { dir: dir.to_owned(), files: paths.map(open).collect::<Result<_>>()? })
    }

    /// One of the [`MODEL_FILES`], if the folder has it.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let saved = |name: &str| {
            let file = places(&self.dir, name).find_map(|path| self.files.iter().find(|file| file.path() == path));
            file.map(|file| Ok(without_bom(&file.read_all()?).to_vec())).transpose()
        };
        match name {
            PIPELINE_FILE => pipeline::file(saved),
            _ if MODEL_FILES.contains(&name) => templates::file(name, saved),
            _ => Ok(None),
        }
    }
}

/// Where one of the [`MODEL_FILES`] may be, the usual place first.
fn places<'a>(dir: &'a Path, name: &'a str) -> impl Iterator<Item = PathBuf> {
    let others = OTHER_LICENCE_FILES.into_iter().filter(move |_| name == LICENCE).map(|other| dir.join(other));
    [dir.join(name)].into_iter().chain(others)
}
