//! Reads a manifest and distrusts it once, so that nothing later has to.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use qconv_error::{Context, Error, Result, bail, ensure};
use qconv_kernels::DType;
use serde::Deserialize;

use super::damaged;
use crate::checksums::{is_hash, is_plain_name};
use crate::files::{CHECKSUMS_FILE, MANIFEST_FILE, SIGNATURE_FILE, cannot_read, read_small};
use crate::{Architecture, FORMAT_VERSION, Manifest, Role, TensorEntry, TensorSpec};

/// The MTP head has its own number of experts.
const MTP_EXPERTS: &str = "mtp_experts";
/// `ssm_alpha` or `ssm_beta` has a block type.
const SSM_BLOCKS: &str = "ssm_blocks";
/// Far above any model, and low enough that no sum of sizes or weights overflows.
const MAX_TOTAL_BYTES: u128 = 1 << 56;

/// The manifest of the artifact in `folder`, with the bytes it was parsed from.
pub fn read_manifest(folder: &Path) -> Result<(Manifest, Vec<u8>)> {
    let path = folder.join(MANIFEST_FILE);
    let bytes = read_small(&path)
        .map_err(cannot_read(&path, "name a folder that `qconv convert` or `qconv quantize` wrote"))?;
    let damaged =
        |error: anyhow::Error| damaged(Error::from(error).context(format!("`{}` is damaged", path.display())));
    let needs: Needs = serde_json::from_slice(&bytes).map_err(|error| damaged(error.into()))?;
    needs.check(folder)?;
    let manifest: Manifest = serde_json::from_slice(&bytes).map_err(|error| damaged(error.into()))?;
    manifest.validate().map_err(damaged)?;
    Ok((manifest, bytes))
}

/// The only fields whose meaning a later format keeps for certain.
#[derive(Deserialize)]
struct Needs {
    format_version: u64,
    #[serde(default)]
    requires: serde_json::Value,
}

impl Needs {
    fn check(&self, folder: &Path) -> Result<()> {
        let folder = folder.display();
        let version = self.format_version;
        let hint = "install a newer qconv, or make the artifact again with this one";
        ensure!(
            version <= FORMAT_VERSION.into(),
            "`{folder}` has format version {version}, but this qconv reads up to version {FORMAT_VERSION}",
            hint = hint
        );
        let required = self.requires.as_array().into_iter().flatten().filter_map(|feature| feature.as_str());
        let known = Vec::from_iter(DType::ALL.into_iter().filter_map(DType::feature).chain([MTP_EXPERTS, SSM_BLOCKS]));
        let unknown: Vec<_> = required.filter(|feature| !known.contains(feature)).collect();
        ensure!(unknown.is_empty(), "`{folder}` requires features that this qconv lacks: {unknown:?}", hint = hint);
        Ok(())
    }
}

/// A manifest's `requires`.
pub fn required_features(architecture: &Architecture, tensors: &[TensorEntry]) -> Vec<String> {
    let of_types = tensors.iter().flat_map(features_of);
    let of_head = architecture.mtp.and_then(|mtp| mtp.experts).map(|_| MTP_EXPERTS);
    BTreeSet::from_iter(of_types.chain(of_head)).into_iter().map(String::from).collect()
}

fn features_of(tensor: &TensorEntry) -> impl Iterator<Item = &'static str> + use<> {
    let is_ssm_block = matches!(tensor.role, Role::DeltaAlpha | Role::DeltaBeta) && tensor.dtype.is_quantized();
    tensor.dtype.feature().into_iter().chain(is_ssm_block.then_some(SSM_BLOCKS))
}

pub fn check_type(spec: &TensorSpec, dtype: DType) -> Result<()> {
    let TensorSpec { name, role, .. } = spec;
    ensure!(dtype.fits(spec.columns()), "`{name}` has rows of {} values, which {dtype} cannot hold", spec.columns());
    ensure!(spec.fits(dtype), "`{name}` has {} rows, which {dtype} cannot hold", spec.weight_shape().rows);
    let allowed = if role.is_always_f32() { "f32" } else { "bf16, f16 or f32" };
    ensure!(role.takes(dtype), "`{name}` is {dtype}, but must be {allowed}");
    Ok(())
}

impl Manifest {
    /// Reads and checks the manifest of the artifact in `folder`, without looking at its other files.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        Ok(read_manifest(folder.as_ref())?.0)
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(self.format_version >= 1, "there is no format version 0");
        self.architecture.validate()?;
        self.validate_files()?;
        self.validate_tensors()?;
        self.validate_offsets()
    }

    fn validate_files(&self) -> Result<()> {
        let mut names = HashSet::from([MANIFEST_FILE, CHECKSUMS_FILE, SIGNATURE_FILE]);
        let mut total = 0;
        for file in self.shards.iter().chain(&self.files) {
            let name = file.name.as_str();
            ensure!(is_plain_name(name), "{name:?} is not the name of a file inside the artifact's folder");
            ensure!(names.insert(name), "the file name `{name}` is used twice");
            ensure!(is_hash(&file.sha256), "the hash of `{name}` is not a SHA-256");
            total += u128::from(file.bytes);
        }
        ensure!(total <= MAX_TOTAL_BYTES, "its files add up to an impossible {total} bytes");
        Ok(())
    }

    fn validate_tensors(&self) -> Result<()> {
        let specs = self.architecture.tensors();
        for (index, spec) in specs.iter().enumerate() {
            let name = &spec.name;
            let Some(tensor) = self.tensors.get(index).filter(|tensor| tensor.name == *name) else {
                bail!("the architecture needs the tensor `{name}` at place {index} in the list, and it is not there");
            };
            ensure!(tensor.shape == spec.shape, "`{name}` has shape {:?} instead of {:?}", tensor.shape, spec.shape);
            ensure!(tensor.spec() == *spec, "`{name}` has the wrong section or role");
            ensure!(is_hash(&tensor.sha256), "the hash of `{name}` is not a SHA-256");
            check_type(spec, tensor.dtype)?;
            for feature in features_of(tensor) {
                ensure!(
                    self.requires.iter().any(|listed| listed == feature),
                    "`requires` lacks {feature:?}, which `{name}` needs"
                );
            }
        }
        match self.tensors.get(specs.len()) {
            Some(extra) => bail!("the architecture has no place for the tensor {:?}", extra.name),
            None => Ok(()),
        }
    }

    /// Each shard's tensors follow one another and end where the file does.
    fn validate_offsets(&self) -> Result<()> {
        let mut ends: HashMap<&str, Option<u64>> = self.shards.iter().map(|shard| (&*shard.name, None)).collect();
        for tensor in &self.tensors {
            let name = &tensor.name;
            let shard = &*tensor.shard;
            let end = ends.get_mut(shard).with_context(|| format!("`{name}` is in the unlisted shard {shard:?}"))?;
            ensure!(end.is_none_or(|end| end == tensor.offset), "`{name}` does not start where the last tensor ends");
            *end = Some(tensor.offset.saturating_add(tensor.bytes()));
        }
        for shard in &self.shards {
            ensure!(ends[&*shard.name] == Some(shard.bytes), "the tensors of `{}` do not fill it", shard.name);
        }
        Ok(())
    }
}
