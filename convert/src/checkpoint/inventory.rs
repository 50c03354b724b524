//! Matches what a checkpoint holds with what its architecture needs, leaving nothing over on either side.

use std::collections::{BTreeMap, BTreeSet};

use qconv_error::{Error, Result, bail, ensure};
use qconv_format::{Architecture, Family, Section, TensorSpec};
use safetensors::Dtype;

use super::matrix::StoredMatrix;
use super::names::{self, EMBEDDING, Expected, ExpertLayout, HEAD, MTP_PREFIX, VISION_PREFIX};
use super::shards::Stored;
use crate::config::ORIGINAL_HINT;

/// The warning that a borrowed head answers.
pub const NO_MTP_HEAD: &str = "config.json declares an MTP head, but the checkpoint has no `mtp.*` tensors, so the \
                               model has none; `--mtp-from` takes the head of its base model";

/// The warning that a borrowed tower answers.
pub const NO_VISION_TOWER: &str = "config.json declares a vision tower without tensors, so the model is text-only; \
                                   `--vision-from` takes the tower of its base model";

const QUANTIZED_SUFFIXES: [&str; 8] =
    [".q_weight", ".trellis", ".qweight", ".qzeros", ".scales", ".biases", ".weight_packed", ".weight_scale"];
const MISMATCH_HINT: &str = "check that config.json and the weights come from the same model and revision";

pub(super) struct Inventory {
    /// By short name.
    tensors: BTreeMap<String, Stored>,
    used: BTreeSet<String>,
    fp8_block: [usize; 2],
}

impl Inventory {
    pub fn new(stored: Vec<Stored>, fp8_block: [usize; 2]) -> Result<Self> {
        stored.iter().try_for_each(refuse_mlx)?;
        stored.iter().try_for_each(refuse_quantized)?;
        let mut tensors = BTreeMap::<String, Stored>::new();
        // Old versions of transformers saved the rotary frequencies, which follow from the config.
        for tensor in stored.into_iter().filter(|tensor| !tensor.name.ends_with(".inv_freq")) {
            let name = names::short_name(&tensor.name);
            if let Some(other) = tensors.get(&name) {
                bail!(
                    "one tensor is stored twice: as `{}` in {} and as `{}` in {}",
                    other.name,
                    other.shard.path().display(),
                    tensor.name,
                    tensor.shard.path().display(),
                    hint = "remove the stale copy"
                );
            }
            tensors.insert(name, tensor);
        }
        Ok(Self { tensors, used: BTreeSet::new(), fp8_block })
    }

    fn first_with_prefix(&self, prefix: &str) -> Option<&Stored> {
        let (name, tensor) = self.tensors.range(prefix.to_owned()..).next()?;
        name.starts_with(prefix).then_some(tensor)
    }

    pub fn has_head(&self) -> bool {
        self.tensors.contains_key(HEAD)
    }

    /// Lets the tensors decide on the optional parts, since savers drop those and leave the config as it was.
    pub fn settle(&mut self, architecture: &mut Architecture, warnings: &mut Vec<String>) -> Result<()> {
        let has_mtp = architecture.family == Family::Qwen35 && self.first_with_prefix(MTP_PREFIX).is_some();
        match (architecture.mtp.is_some(), has_mtp) {
            (true, false) => warnings.push(NO_MTP_HEAD.into()),
            (false, true) => warnings.push("config.json declares no MTP head; using the checkpoint's `mtp.*`".into()),
            _ => {}
        }
        architecture.mtp = None;
        if has_mtp {
            *architecture = architecture.clone().with_mtp(self.experts_of_head());
            architecture.validate().map_err(|error| Error::from(error).with_hint(MISMATCH_HINT))?;
        }
        match (architecture.vision, self.first_with_prefix(VISION_PREFIX)) {
            (Some(_), None) => {
                warnings.push(NO_VISION_TOWER.into());
                architecture.vision = None;
            }
            (None, Some(tensor)) => bail!(
                "`{}` belongs to a vision tower, but config.json does not describe one",
                tensor.name,
                hint = "use the base model's config.json, which has `vision_config`"
            ),
            _ => {}
        }
        if architecture.tied_embeddings {
            architecture.tied_embeddings = self.merge_tied_head()?;
            if !architecture.tied_embeddings {
                warnings.push(format!("config.json ties `{HEAD}` to the embedding, but they differ; keeping both"));
            }
        }
        Ok(())
    }

    /// The rows of the MTP head's router. The config's number is that of the main layers, which may have been pruned.
    fn experts_of_head(&self) -> Option<usize> {
        self.tensors.get(&(names::layer_prefix(Section::Mtp) + names::ROUTER))?.shape.first().copied()
    }

    /// A tied matrix may be saved under either name, or both. Returns false if it is two different matrices.
    fn merge_tied_head(&mut self) -> Result<bool> {
        if let (Some(head), Some(embedding)) = (self.tensors.get(HEAD), self.tensors.get(EMBEDDING))
            && !head.equals(embedding)?
        {
            return Ok(false);
        }
        if let Some(head) = self.tensors.remove(HEAD) {
            self.tensors.entry(EMBEDDING.into()).or_insert(head);
        }
        Ok(true)
    }

    pub fn expert_layout(&self, section: Section) -> ExpertLayout {
        match self.first_with_prefix(&(names::layer_prefix(section) + "mlp.experts.0.")) {
            Some(_) => ExpertLayout::OneByOne,
            None => ExpertLayout::Fused,
        }
    }

    /// What a canonical tensor is made from: one tensor, or one per expert.
    pub fn matrices(&mut self, architecture: &Architecture, spec: &TensorSpec) -> Result<Vec<StoredMatrix>> {
        let layout = self.expert_layout(spec.section);
        names::expected(architecture, spec, layout).into_iter().map(|part| self.matrix(&part, spec)).collect()
    }

    fn matrix(&mut self, expected: &Expected, spec: &TensorSpec) -> Result<StoredMatrix> {
        let values = self.take(expected, &spec.name)?;
        if values.dtype != Dtype::F8_E4M3 {
            return StoredMatrix::plain(values);
        }
        let mut shape = values.shape.clone();
        for (length, block) in shape.iter_mut().rev().zip(self.fp8_block.iter().rev()) {
            *length = length.div_ceil(*block);
        }
        let scales = Expected { name: format!("{}_scale_inv", expected.name), shape };
        let scales = self.take(&scales, &values.name)?;
        StoredMatrix::block_scaled(values, scales, self.fp8_block)
    }

    fn take(&mut self, expected: &Expected, needed_by: &str) -> Result<Stored> {
        let Expected { name, shape } = expected;
        let Some(tensor) = self.tensors.get(name) else {
            let hint = match name.as_str() {
                HEAD => "if the embedding is also the head, set `tie_word_embeddings` to true in config.json",
                _ => MISMATCH_HINT,
            };
            bail!(
                "the checkpoint has no tensor `{name}`, which `{needed_by}` is made from{}",
                self.lookalike(name),
                hint = hint
            )
        };
        ensure!(
            tensor.shape == *shape,
            "`{}` has the shape {:?}, but config.json implies {shape:?}",
            tensor.name,
            tensor.shape,
            hint = MISMATCH_HINT
        );
        self.used.insert(name.clone());
        Ok(tensor.clone())
    }

    /// Points out a wrapper that we do not know, such as an adapter's or a compiled module's.
    fn lookalike(&self, name: &str) -> String {
        let wraps = |short: &str| short.ends_with(&format!(".{name}")) && !short.starts_with(MTP_PREFIX);
        match self.tensors.iter().find(|(short, _)| name == EMBEDDING && wraps(short)) {
            Some((_, tensor)) => format!("; `{}` has a prefix that qconv does not know", tensor.name),
            None => String::new(),
        }
    }

    pub fn refuse_leftovers(&self) -> Result<()> {
        let mut unused = self.tensors.iter().filter(|(name, _)| !self.used.contains(*name));
        let Some((_, first)) = unused.next() else { return Ok(()) };
        let others = match unused.count() {
            0 => String::new(),
            count => format!(" (and {count} more)"),
        };
        bail!(
            "the tensor `{}`{others} has no place in the model that config.json describes",
            first.name,
            hint = MISMATCH_HINT
        )
    }
}

/// MLX folds the +1 into the norms, so its checkpoints would load cleanly and then answer with garbage.
fn refuse_mlx(tensor: &Stored) -> Result<()> {
    let Stored { name, shape, .. } = tensor;
    let channels_last = name.ends_with("conv1d.weight") && matches!(shape[..], [_, taps, 1] if taps > 1);
    ensure!(
        !(channels_last || name.contains(".switch_mlp.") || name.starts_with("vision_tower.")),
        "this is an MLX checkpoint, as `{name}` of shape {shape:?} shows",
        hint = ORIGINAL_HINT
    );
    Ok(())
}

fn refuse_quantized(tensor: &Stored) -> Result<()> {
    use Dtype::*;
    let Stored { name, dtype, .. } = tensor;
    ensure!(
        !QUANTIZED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)),
        "the model is already quantized: it has the tensor `{name}`",
        hint = ORIGINAL_HINT
    );
    ensure!(
        !matches!(dtype, U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64),
        "the model is already quantized: `{name}` holds integers ({dtype})",
        hint = ORIGINAL_HINT
    );
    Ok(())
}
