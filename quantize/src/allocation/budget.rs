//! Which tensors' types a recipe settles by itself, and how many bytes are left for the others.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use qconv_error::{Error, Result, invalid};
use qconv_format::{Architecture, FeedForward, Role, Section, TensorSource, TensorSpec};
use qconv_kernels::DType;

use super::knapsack::{Offer, allocate};
use crate::types::{Choice, Types};
use crate::{Codec, Recipe, SetRule, Target};

/// The least that `--codec trellis` takes for the weights that no rule settles. Some matrices then have one bit, and
/// little would be left of a model in which most did.
const LEAST_TRELLIS_BITS: u64 = 2;

pub(crate) struct Budget {
    pub codec: Codec,
    pub settled: Types,
    /// The matrices that share `open_bytes`.
    pub open: Vec<TensorSpec>,
    pub open_bytes: u64,
    /// Of the whole language model.
    pub bytes: u64,
    pub weights: u64,
    pub warnings: Vec<String>,
    /// How many matrices have rows that the one type which was asked for does not fit.
    misfits: usize,
    /// The settled matrices in their types, and all other weights at [`LEAST_TRELLIS_BITS`].
    floor_bytes: u64,
}

/// The bits per weight of [`Target::Default`].
pub fn default_bits(architecture: &Architecture) -> f64 {
    let language = architecture.tensors().into_iter().filter(|spec| spec.section != Section::Vision);
    bits_for(language.map(|spec| spec.elements() as u64).sum())
}

/// The fewest and the most bits per weight that a budget can be met with, to a hundredth.
pub fn possible_bits(source: &dyn TensorSource, codec: Codec, set: &[SetRule]) -> Result<RangeInclusive<f64>, Error> {
    let budget = Budget::before_target(source, &Recipe { codec, set: set.to_vec(), ..Recipe::default() })?;
    let [least, most] = budget.possible_bytes(codec).map(|bytes| budget.bits_rounded_up(bytes));
    Ok(least..=most)
}

fn bits_for(weights: u64) -> f64 {
    if weights < 1_000_000_000 { 6.0 } else { 4.5 }
}

impl Budget {
    pub fn new(source: &dyn TensorSource, recipe: &Recipe) -> Result<Self, Error> {
        let mut budget = Self::before_target(source, recipe)?;
        match recipe.target {
            Target::Type(dtype) => budget.warn_of_misfits(dtype),
            target => budget.fit(target)?,
        }
        Ok(budget)
    }

    fn before_target(source: &dyn TensorSource, recipe: &Recipe) -> Result<Self, Error> {
        let mut language = source.architecture().tensors();
        language.retain(|spec| spec.section != Section::Vision);
        let weights = language.iter().map(|spec| spec.elements() as u64).sum();
        let (matrices, kept): (Vec<_>, Vec<_>) = language.into_iter().partition(|spec| spec.role.is_quantizable());
        recipe.set.iter().try_for_each(|rule| check_rule(rule, &matrices, source.architecture()))?;

        let bytes = kept.iter().map(|spec| spec.bytes(source.dtype(spec)) as u64).sum();
        let mut budget = Self {
            codec: recipe.codec,
            settled: Types::new(),
            open: Vec::new(),
            open_bytes: 0,
            bytes,
            weights,
            warnings: Vec::new(),
            misfits: 0,
            floor_bytes: LEAST_TRELLIS_BITS * weights / 8,
        };
        for spec in matrices {
            match (by_rule(&spec, &recipe.set)?, recipe.target) {
                (Some(choice), _) => budget.settle(&spec, choice),
                (None, Target::Type(dtype)) => {
                    budget.misfits += usize::from(!spec.fits(dtype));
                    budget.settle(&spec, nearest(&spec, dtype));
                }
                (None, _) => budget.open.push(spec),
            }
        }
        Ok(budget)
    }

    fn settle(&mut self, spec: &TensorSpec, choice: Choice) {
        let bytes = spec.bytes(choice.dtype) as u64;
        self.bytes += bytes;
        self.floor_bytes = self.floor_bytes + bytes - LEAST_TRELLIS_BITS * spec.elements() as u64 / 8;
        self.settled.insert(spec.name.clone(), choice);
    }

    /// The most Cholesky factors that matrices which share an input need: the trellis types have their own.
    pub fn factors_for(&self, specs: &[TensorSpec]) -> usize {
        let kinds = |spec: &TensorSpec| match self.settled.get(&spec.name) {
            Some(choice) => vec![choice.dtype.is_trellis()],
            None => self.codec.candidates(spec).map(DType::is_trellis).collect(),
        };
        BTreeSet::from_iter(specs.iter().flat_map(kinds)).len().min(specs.len())
    }

    pub fn bits(&self, bytes: u64) -> f64 {
        8.0 * bytes as f64 / self.weights as f64
    }

    fn warn_of_misfits(&mut self, dtype: DType) {
        if let count @ 1.. = self.misfits {
            let bits = self.bits(self.bytes);
            self.warnings.push(format!(
                "{dtype} does not fit the rows of {count} tensors, which take the nearest type that does: \
                 {bits:.2} bits per weight in all"
            ));
        }
    }

    fn bits_rounded_up(&self, bytes: u64) -> f64 {
        (100.0 * self.bits(bytes)).ceil() / 100.0
    }

    /// With every open matrix in its smallest type of at least so many bits.
    fn least_bytes(&self, codec: Codec, bits: f64) -> u64 {
        let least = |spec: &TensorSpec| {
            let types = codec.candidates(spec).filter(|dtype| dtype.bits_per_weight() >= bits);
            types.map(|dtype| spec.bytes(dtype) as u64).min().unwrap_or(0)
        };
        self.bytes + self.open.iter().map(least).sum::<u64>()
    }

    /// The smallest budget, and the largest that can be used.
    fn possible_bytes(&self, codec: Codec) -> [u64; 2] {
        let least = |bits| self.least_bytes(codec, bits);
        [self.floor_bytes.clamp(least(1.0), least(2.0)), least(16.0)]
    }

    fn fit(&mut self, target: Target) -> Result<(), Error> {
        let [smallest, largest] = self.possible_bytes(self.codec);
        let of_bits = |bits: f64| (bits * self.weights as f64 / 8.0) as u64;
        let budget = match target {
            Target::Bits(bits) => of_bits(bits),
            Target::Size(bytes) => bytes,
            _ => of_bits(bits_for(self.weights)).clamp(smallest, largest),
        };
        if budget < smallest {
            let bits = self.bits_rounded_up(smallest);
            let rules = if self.settled.is_empty() { "" } else { " with these --set rules" };
            let [with_trellis, _] = self.possible_bytes(Codec::Trellis);
            let other = if budget >= with_trellis { ", or add --codec trellis" } else { "" };
            return Err(invalid!(
                "{target} is below the smallest possible file{rules}: {smallest} bytes, or {bits:.2} bits per weight",
                hint = "ask for at least --size {smallest} or --bits {bits:.2}{other}"
            ));
        }
        if budget as f64 > 1.01 * largest as f64 {
            self.warnings.push(format!("{target} is more than can be used: the result takes {largest} bytes"));
        }
        if budget >= largest {
            for spec in std::mem::take(&mut self.open) {
                self.settle(&spec, Choice { dtype: DType::Bf16, reason: "the budget allows it".into() });
            }
        } else {
            self.open_bytes = budget - self.bytes;
            self.bytes = budget;
        }
        Ok(())
    }

    /// All types, with the open ones chosen for the least total `cost`.
    pub fn allocated(
        &self,
        cost: impl Fn(&TensorSpec, DType) -> f64,
        reason: impl Fn(&TensorSpec, DType) -> String,
    ) -> Types {
        let offers = |spec: &TensorSpec| {
            let offer = |dtype| Offer { dtype, bytes: spec.bytes(dtype) as u64, cost: cost(spec, dtype) };
            self.codec.candidates(spec).map(offer).collect()
        };
        let chosen = allocate(&self.open.iter().map(offers).collect::<Vec<_>>(), self.open_bytes);
        let choice =
            |(spec, dtype): (&TensorSpec, _)| (spec.name.clone(), Choice { dtype, reason: reason(spec, dtype) });
        self.open.iter().zip(chosen).map(choice).chain(self.settled.clone()).collect()
    }

    /// The types that a rule of thumb picks for the same budget.
    pub fn baseline(&self, architecture: &Architecture) -> Types {
        self.allocated(
            |spec, dtype| spec.elements() as f64 * usual_sensitivity(architecture, spec) * dtype.usual_error(),
            |_, _| "by the baseline, which measured better than the allocation by sensitivity".into(),
        )
    }
}

fn check_rule(rule: &SetRule, matrices: &[TensorSpec], architecture: &Architecture) -> Result<(), Error> {
    let matches = |spec: &TensorSpec| rule.pattern.is_match(&spec.name);
    if matrices.iter().any(matches) {
        return Ok(());
    }
    let cause = match architecture.tensors().into_iter().find(matches) {
        Some(spec) => format!("matches only tensors that always stay exact, such as `{}`", spec.name),
        None => "matches no tensor".into(),
    };
    let examples = matrices.iter().take(4).map(|spec| spec.name.as_str()).collect::<Vec<_>>().join(", ");
    Err(invalid!("--set `{rule}` {cause}", hint = "names are GGUF's, such as {examples}"))
}

fn by_rule(spec: &TensorSpec, rules: &[SetRule]) -> Result<Option<Choice>, Error> {
    let Some(rule) = rules.iter().rfind(|rule| rule.pattern.is_match(&spec.name)) else { return Ok(None) };
    let dtype = rule.dtype;
    if !spec.fits(dtype) {
        let fitting: Vec<_> = DType::made().filter(|&dtype| spec.fits(dtype)).map(DType::name).collect();
        let (found, multiple) = misfit(spec, dtype);
        return Err(invalid!(
            "--set `{rule}`: `{}` has {found}, and {dtype} needs a multiple of {multiple}",
            spec.name,
            hint = format!("use one of {}", fitting.join(", "))
        ));
    }
    Ok(Some(Choice { dtype, reason: format!("--set {rule}") }))
}

fn nearest(spec: &TensorSpec, asked: DType) -> Choice {
    if spec.fits(asked) {
        return Choice { dtype: asked, reason: format!("--type {asked}") };
    }
    let distance = |dtype: &DType| (dtype.bits_per_weight() - asked.bits_per_weight()).abs();
    let dtype =
        Codec::of(asked).candidates(spec).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(DType::Bf16);
    Choice { dtype, reason: format!("the nearest type to {asked} that fits {}", misfit(spec, asked).0) }
}

/// Which size of a matrix keeps a type from fitting it, and what that must be a multiple of.
fn misfit(spec: &TensorSpec, dtype: DType) -> (String, usize) {
    match dtype.fits(spec.columns()) {
        true => (format!("{} rows", spec.weight_shape().rows), dtype.tile_rows()),
        false => (format!("rows of {} values", spec.columns()), dtype.column_multiple()),
    }
}

/// The harm of an error in one weight, relative to a feed-forward network's.
fn usual_sensitivity(architecture: &Architecture, spec: &TensorSpec) -> f64 {
    match (spec.role, architecture.feed_forward_in(spec.section)) {
        (Role::Embedding, _) if !architecture.tied_embeddings => 0.25,
        (Role::Value, _) => 6.0,
        (Role::Embedding | Role::OutputHead | Role::DeltaOutput, _) => 3.0,
        (Role::ExpertGate | Role::ExpertUp, FeedForward::Experts { count, active, .. }) => active as f64 / count as f64,
        (Role::ExpertDown, FeedForward::Experts { count, active, .. }) => 1.5 * active as f64 / count as f64,
        (Role::Down | Role::DeltaQkv | Role::AttentionOutput, _) => 1.5,
        _ => 1.0,
    }
}
