//! A checkpoint whose weights have not been fetched: enough to plan with.

use std::borrow::Cow;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use qconv_format::{Architecture, MODEL_FILES, TensorSource, TensorSpec};
use qconv_kernels::DType;

use crate::config::{parse_config, without_bom};

/// Takes the config at its word about the MTP head and the vision tower, and the weights to be `bf16`.
pub struct Outline {
    folder: PathBuf,
    architecture: Architecture,
}

impl Outline {
    pub fn open(folder: impl Into<PathBuf>) -> Result<Self> {
        let folder = folder.into();
        let path = folder.join("config.json");
        let hint = "hint: give a folder that holds a config.json";
        let config =
            std::fs::read(&path).map_err(|error| anyhow!("cannot read `{}`: {error}\n{hint}", path.display()))?;
        Ok(Self { architecture: parse_config(&config)?, folder })
    }
}

impl TensorSource for Outline {
    fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        if spec.role.is_always_f32() { DType::F32 } else { DType::Bf16 }
    }

    fn read_rows(&self, spec: &TensorSpec, _: Range<usize>) -> Result<Cow<'_, [u8]>> {
        bail!("`{}` has not been fetched\nhint: run `qconv pull`", spec.name)
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match MODEL_FILES.contains(&name).then(|| std::fs::read(self.folder.join(name))) {
            Some(Ok(bytes)) => Ok(Some(without_bom(&bytes).to_vec())),
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => {
                Err(error).context(format!("cannot read `{name}`"))
            }
            _ => Ok(None),
        }
    }
}
