//! Matches an adapter's tensors with those of its base, leaving none of them over.

use std::collections::BTreeMap;
use std::sync::Arc;

use qconv_error::{Error, Result, bail, ensure, error};
use qconv_format::Architecture;

use super::config::{AdapterConfig, MERGE_HINT};
use super::entries::{Entry, Kind, layer_of};
use super::vocabulary::{self, End};
use crate::checkpoint::names::{self, EMBEDDING, ExpertLayout, HEAD, VISION_PREFIX, short_name};
use crate::checkpoint::update::{Edit, Factors, LowRank, Update};
use crate::config::RESTORE_HINT;

const OTHER_BASE: &str = "merge it into the model that it was trained on, which its adapter_config.json names";
const EXPERT_MATRICES: [&str; 2] = ["gate_up_proj", "down_proj"];

/// What an adapter does to one base.
pub(crate) struct Edits {
    /// Of the merged model, whose vocabulary and tying may differ from the base's.
    pub architecture: Architecture,
    pub warnings: Vec<String>,
    /// By short name, with the experts fused.
    by_name: BTreeMap<String, Arc<Edit>>,
}

impl Edits {
    pub(super) fn new(config: &AdapterConfig, entries: &[Entry], base: &Architecture) -> Result<Self> {
        let mut architecture = Architecture { vocab_size: vocabulary::size(config, entries, base), ..base.clone() };
        architecture.validate().map_err(|error| Error::from(error).with_hint(RESTORE_HINT))?;
        let mut matcher = Matcher { config, shapes: shapes(&architecture), edits: BTreeMap::new() };
        for group in entries.chunk_by(|a, b| a.owner == b.owner && a.is_whole() == b.is_whole()) {
            if group[0].is_whole() { matcher.add_whole(group)? } else { matcher.add_module(group)? }
        }
        matcher.refuse_deeper_base(entries)?;

        let mut edits = matcher.edits;
        let ends = [EMBEDDING, HEAD].map(|name| End::new(name, edits.remove(name), config, entries));
        let mut by_name: BTreeMap<_, _> = edits.into_iter().map(|(name, edit)| (name, Arc::new(edit))).collect();
        let mut warnings = Vec::new();
        by_name.extend(vocabulary::settle(ends, config, base, &mut architecture, &mut warnings)?);
        Ok(Self { architecture, warnings, by_name })
    }

    pub(in crate::checkpoint) fn of(&self, name: &str) -> Option<Arc<Edit>> {
        self.by_name.get(name).filter(|edit| !edit.is_empty()).cloned()
    }
}

/// The tensors as transformers holds them, whatever the files' layout. A tied head has a name there too.
fn shapes(architecture: &Architecture) -> BTreeMap<String, Vec<usize>> {
    let untied = Architecture { tied_embeddings: false, ..architecture.clone() };
    let tensors = untied.tensors().into_iter().flat_map(|spec| names::expected(&untied, &spec, ExpertLayout::Fused));
    tensors.map(|tensor| (tensor.name, tensor.shape)).collect()
}

struct Matcher<'a> {
    config: &'a AdapterConfig,
    shapes: BTreeMap<String, Vec<usize>>,
    edits: BTreeMap<String, Edit>,
}

impl Matcher<'_> {
    /// The short name and the shape of the base's `tensor`, which `entry` is for.
    fn target(&self, entry: &Entry, tensor: &str) -> Result<(String, Vec<usize>)> {
        let name = short_name(tensor);
        if let Some(shape) = self.shapes.get(&name) {
            return Ok((name, shape.clone()));
        }
        let has_tower = self.shapes.keys().any(|name| name.starts_with(VISION_PREFIX));
        let hint = match name.starts_with(VISION_PREFIX) && !has_tower {
            true => "merge it into a base that has its vision tower".into(),
            false => format!("{OTHER_BASE}; if this is that model, {MERGE_HINT}"),
        };
        bail!("its tensor `{}` has no place in the base, which has no `{name}`", entry.name(), hint = hint)
    }

    /// The copies of one tensor, of which the first is the one that PEFT uses.
    fn add_whole(&mut self, copies: &[Entry]) -> Result<()> {
        let (name, shape) = self.target(&copies[0], &copies[0].owner)?;
        copies.iter().try_for_each(|copy| require_shape(copy, &shape, &name))?;
        let earlier = self.edits.entry(name.clone()).or_default().replacement.replace(copies[0].matrix.clone());
        ensure!(earlier.is_none(), "it has `{name}` twice, under different prefixes", hint = RESTORE_HINT);
        Ok(())
    }

    fn add_module(&mut self, entries: &[Entry]) -> Result<()> {
        let first = &entries[0];
        let kinds = Vec::from_iter(entries.iter().map(|entry| entry.kind));
        match (&kinds[..], self.config.uses_dora) {
            ([Kind::Tokens], _) => self.add_tokens(first),
            ([Kind::A, Kind::B], false) if first.module().ends_with(".experts") => self.add_experts(first, &entries[1]),
            ([Kind::A, Kind::B] | [Kind::EmbeddingA, Kind::EmbeddingB], false) => self.add_lora(entries, None),
            ([Kind::A, Kind::B, Kind::Magnitude] | [Kind::EmbeddingA, Kind::EmbeddingB, Kind::Magnitude], true) => {
                self.add_lora(entries, entries.last())
            }
            ([Kind::A, Kind::B, Kind::BiasOfB], false) => {
                self.add_lora(entries, None)?;
                self.add_bias(&entries[2])
            }
            (_, uses_dora) => bail!(
                "the tensors of `{}` are not those of a {}: it has `{}`",
                first.owner,
                if uses_dora { "DoRA" } else { "LoRA" },
                Vec::from_iter(entries.iter().map(Entry::name)).join("`, `"),
                hint = "check that adapter_config.json and the weights were saved together, and are whole"
            ),
        }
    }

    /// `factors` starts with A and B.
    fn add_lora(&mut self, factors: &[Entry], magnitude: Option<&Entry>) -> Result<()> {
        let [a, b] = [&factors[0], &factors[1]];
        let (name, shape) = self.target(a, &format!("{}.weight", a.module()))?;
        ensure!(shape.len() > 1, "`{}` is a LoRA, but `{name}` is no matrix", a.name(), hint = OTHER_BASE);
        let (rank, scale) = self.config.rank_and_scale(a.module())?;
        let (rows, inputs) = (shape[0], &shape[1..]);
        let columns = inputs.iter().product();
        let (layout, of_a, of_b, magnitudes) = match a.kind {
            Kind::EmbeddingA => (Factors::Embedding, vec![rank, rows], vec![columns, rank], vec![columns]),
            // A convolution's B has a kernel of one.
            _ => {
                let ones = vec![1; inputs.len() - 1];
                let magnitudes = if ones.is_empty() { vec![rows] } else { [&[1, rows][..], &ones].concat() };
                (Factors::Linear, [&[rank], inputs].concat(), [&[rows, rank][..], &ones].concat(), magnitudes)
            }
        };
        require_factor(a, &of_a, &name, rank)?;
        require_factor(b, &of_b, &name, rank)?;
        magnitude.map_or(Ok(()), |magnitude| require_shape(magnitude, &magnitudes, &name))?;
        let product = LowRank { a: a.matrix.clone(), b: b.matrix.clone(), layout, rank, scale, columns };
        self.push(name, Update::lora(product, magnitude.map(|magnitude| magnitude.matrix.clone())));
        Ok(())
    }

    /// The names do not say which of the module's two parameters the factors are for, but their shapes do.
    fn add_experts(&mut self, a: &Entry, b: &Entry) -> Result<()> {
        if let Some(version) = &self.config.old_version {
            bail!(
                "`{}` is from PEFT {}, which laid out the experts' factors otherwise than its later releases",
                a.name(),
                version.escape_debug(),
                hint = "merge it with the program that trained it, and give qconv the saved model"
            );
        }
        let parameters = EXPERT_MATRICES.map(|matrix| format!("{}.{matrix}", a.module()));
        let (_, down) = self.target(a, &parameters[1])?;
        let is_down = b.shape().first() == Some(&down[1]) && a.shape().last() == Some(&down[2]);
        let parameter = &parameters[usize::from(is_down)];
        let (name, shape) = self.target(a, parameter)?;
        let (rank, scale) = self.config.rank_and_scale(parameter)?;
        let [count, rows, columns] = [shape[0], shape[1], shape[2]];
        require_factor(a, &[count * rank, columns], &name, rank)?;
        require_factor(b, &[rows, count * rank], &name, rank)?;
        let layout = Factors::Experts { count, rows };
        let product = LowRank { a: a.matrix.clone(), b: b.matrix.clone(), layout, rank, scale, columns };
        self.push(name, Update::lora(product, None));
        Ok(())
    }

    fn add_bias(&mut self, bias: &Entry) -> Result<()> {
        let (name, shape) = self.target(bias, &format!("{}.bias", bias.module()))?;
        require_shape(bias, &shape, &name)?;
        let (_, scale) = self.config.rank_and_scale(bias.module())?;
        self.push(name, Update::Bias { values: bias.matrix.clone(), scale });
        Ok(())
    }

    fn add_tokens(&mut self, rows: &Entry) -> Result<()> {
        let (name, shape) = self.target(rows, &format!("{}.weight", rows.module()))?;
        let ids = self.config.token_ids(rows.module());
        let Some(ids) = ids.filter(|ids| shape.len() == 2 && ids.iter().all(|&id| id < shape[0])) else {
            bail!(
                "`trainable_token_indices` does not name rows of `{name}` for its tensor `{}`",
                rows.name(),
                hint = "check that adapter_config.json and the weights were saved together"
            );
        };
        require_shape(rows, &[ids.len(), shape[1]], &name)?;
        self.push(name, Update::Rows { ids: ids.into(), values: rows.matrix.clone() });
        Ok(())
    }

    fn push(&mut self, name: String, update: Update) {
        self.edits.entry(name).or_default().updates.push(Arc::new(update));
    }

    /// Every tensor of an adapter fits a base that differs from its own only by more layers.
    fn refuse_deeper_base(&self, entries: &[Entry]) -> Result<()> {
        let Some(last) = entries.iter().filter_map(Entry::layer).max() else { return Ok(()) };
        let is_target = |name: &&String| {
            self.config.targets_in_every_layer.iter().any(|ending| name.ends_with(&format!(".{ending}.weight")))
        };
        let beyond = self.shapes.keys().filter(|name| layer_of(name) > Some(last)).filter(is_target);
        let Some(name) = beyond.min_by_key(|name| layer_of(name)) else { return Ok(()) };
        bail!(
            "its tensors end at layer {last}, but the base has `{name}`, which its `target_modules` cover",
            hint = "{OTHER_BASE}; if later layers were left out on purpose, list the rest in its `layers_to_transform`"
        )
    }
}

fn other_shape(entry: &Entry, shape: &[usize], needed_by: &str) -> Error {
    let (name, found) = (entry.name(), entry.shape());
    error!("its tensor `{name}` has the shape {found:?}, but {needed_by} needs {shape:?}", hint = OTHER_BASE)
}

fn require_shape(entry: &Entry, shape: &[usize], target: &str) -> Result<()> {
    ensure!(entry.shape() == shape, other_shape(entry, shape, &format!("the base's `{target}`")));
    Ok(())
}

fn require_factor(entry: &Entry, shape: &[usize], target: &str, rank: usize) -> Result<()> {
    let needed_by = format!("a LoRA of rank {rank} on the base's `{target}`");
    ensure!(entry.shape() == shape, other_shape(entry, shape, &needed_by));
    Ok(())
}
