//! Decides what goes on which GPU, from sizes alone.
//!
//! Keys and values are one pool that the running requests share, and it holds at least one whole context.

mod arrange;
mod footprint;
mod heads;
mod remedies;
mod savings;

use arrange::Arranger;
use footprint::{Estimator, Pools};
pub use footprint::{Footprint, Sizes};
use qconv_error::Result;
use qconv_format::{Architecture, FeedForward};
use qconv_kernels::{KvType, PAGE_TOKENS};
use savings::Allowance;
pub use savings::Saving;
use serde::Serialize;

use crate::{Capacity, Placement};

/// A context that is shorter than this is not worth keeping a model off the CPU for.
const SHORT_CONTEXT: usize = 4096;
/// What is aimed at where more context means more weights on the CPU, or fewer bits for each.
const USEFUL_CONTEXT: usize = 16_384;
const MOST_SNAPSHOTS: usize = 256;
/// Layers differ in size once their types are chosen, so a size for [`largest_fit`] leaves this share unused.
const FIT_SLACK: f64 = 0.03;

#[derive(Clone, Debug)]
pub struct Gpu {
    pub name: String,
    /// The bytes that may be used, margin included.
    pub memory: usize,
}

impl Gpu {
    /// By default, what is left to the driver, for its context, the kernels and graphs.
    pub fn margin(&self) -> usize {
        (self.memory / 8).min(512 << 20)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    /// Pipeline parallel: each GPU has a run of whole layers.
    #[default]
    Layer,
    /// Tensor parallel: each GPU has a share of every layer.
    Tensor,
}

#[derive(Clone, Debug)]
pub struct ServingNeeds {
    /// `None` for the largest that fits.
    pub context: Option<usize>,
    /// `None` for a few, as far as they fit.
    pub parallel: Option<usize>,
    pub kv_type: KvType,
    pub mtp: bool,
    /// The most tokens of one image. 0 leaves the vision tower out.
    pub image_tokens: usize,
    pub split: Split,
    /// The most prompt tokens in one step. `None` for what suits the split and fits.
    pub prefill_rows: Option<usize>,
    /// The most bytes for the prompt cache.
    pub prompt_cache: usize,
    /// Replaces each GPU's [margin](Gpu::margin).
    pub margin: Option<usize>,
    /// The most bytes that may go to the CPU, if that is known.
    pub host_memory: Option<usize>,
    /// Flags that the command lacks or plans without, which no hint may name.
    pub absent_flags: &'static [&'static str],
}

impl Default for ServingNeeds {
    fn default() -> Self {
        Self {
            context: None,
            parallel: None,
            kv_type: KvType::default(),
            mtp: true,
            image_tokens: 0,
            split: Split::Layer,
            prefill_rows: None,
            prompt_cache: 2 << 30,
            margin: None,
            host_memory: None,
            absent_flags: &[],
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct MemoryPlan {
    pub context: usize,
    pub parallel: usize,
    pub split: Split,
    /// The GPUs in order, and then the CPU if it has a part.
    pub devices: Vec<Footprint>,
    pub placement: Placement,
    /// What was given up to make it fit.
    pub savings: Vec<Saving>,
    /// The bytes of the embedding table that are in the host's pinned memory, and in no footprint.
    pub host_embedding: usize,
    /// If the CPU has a part, the options that would each keep the model on the GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to_avoid_offload: Option<Vec<String>>,
}

/// There must be a GPU. The first is the main one.
pub fn plan<'a>(
    architecture: &'a Architecture,
    sizes: Sizes<'a>,
    gpus: &'a [Gpu],
    needs: &'a ServingNeeds,
) -> Result<MemoryPlan> {
    let frugal = Planner::frugal(architecture, sizes, gpus, needs)?;
    let limit = architecture.context_length;
    let least = needs.context.unwrap_or(SHORT_CONTEXT.min(limit));
    let useful = needs.context.unwrap_or(USEFUL_CONTEXT.min(limit));
    let (planner, offload, least) = if frugal.holds(least) {
        let most = last_that(least, useful, |context| frugal.holds(context));
        let goal = if most < useful { (most - most % 256).max(least) } else { most };
        (frugal.with_fewest_savings(goal, needs.context.unwrap_or(limit)), 0, goal)
    } else {
        // The CPU has a part anyway, and the costlier savings would take little off it.
        let [cheap, none] = [frugal.cheap_savings(), Vec::new()].map(|savings| frugal.with(savings));
        let offloaded = |planner: Planner<'a>| {
            let offload =
                [useful, least].into_iter().find_map(|context| planner.least_offload(planner.pools(context)))?;
            Some((planner, offload, least))
        };
        let found = [cheap, none, frugal.with(frugal.estimator().savings.clone())].into_iter().find_map(offloaded);
        found.ok_or_else(|| frugal.misfit(least))?
    };
    let longest = || last_that(least, limit, |context| planner.fits(offload, planner.pools(context)));
    let context = needs.context.unwrap_or_else(|| {
        Some(longest()).filter(|&most| most < limit).map_or(limit, |most| most - most % 256).max(least)
    });
    let to_avoid_offload = (offload > 0).then(|| frugal.options_to_avoid_offload(least));
    Ok(MemoryPlan { to_avoid_offload, ..planner.finish(offload, context) })
}

/// The most bits per weight with which a model stays wholly on the GPUs, or `None` if not even 1 does.
/// `sizes` is a variant that takes bits. No saving that costs speed is made for the sake of bits.
pub fn largest_fit(
    architecture: &Architecture,
    sizes: fn(f64) -> Sizes<'static>,
    gpus: &[Gpu],
    needs: &ServingNeeds,
) -> Result<Option<f64>> {
    let context = needs.context.unwrap_or(USEFUL_CONTEXT.min(architecture.context_length));
    Planner::frugal(architecture, sizes(16.0), gpus, needs)?;
    let fits = |hundredths: usize| {
        let sizes = sizes(hundredths as f64 / 100.0 * (1.0 + FIT_SLACK));
        let frugal = Planner::frugal(architecture, sizes, gpus, needs);
        frugal.is_ok_and(|frugal| frugal.with(frugal.cheap_savings()).holds(context))
    };
    Ok(fits(100).then(|| last_that(100, 1600, fits) as f64 / 100.0))
}

/// The last number up to `high` for which `holds` does, given that it holds for `low`.
fn last_that(mut low: usize, mut high: usize, holds: impl Fn(usize) -> bool) -> usize {
    while low < high {
        let middle = low + (high - low).div_ceil(2);
        (low, high) = if holds(middle) { (middle, high) } else { (low, middle - 1) };
    }
    low
}

/// Leaves out of things that `suffice` together those that can be spared, the last first.
fn fewest<T: Copy>(all: &[T], suffice: impl Fn(&[T]) -> bool) -> Vec<T> {
    let mut needed = all.to_vec();
    for index in (0..all.len()).rev() {
        let spared = needed.remove(index);
        if !suffice(&needed) {
            needed.insert(index, spared);
        }
    }
    needed
}

struct Planner<'a> {
    arranger: Arranger<'a>,
    needs: &'a ServingNeeds,
}

impl<'a> Planner<'a> {
    /// With every saving that is possible.
    fn frugal(
        architecture: &'a Architecture,
        sizes: Sizes<'a>,
        gpus: &'a [Gpu],
        needs: &'a ServingNeeds,
    ) -> Result<Self> {
        let savings = Saving::possible(architecture, gpus.len(), needs);
        let mut estimator = Estimator::new(architecture, sizes, gpus, needs, savings);
        if needs.host_memory.is_some_and(|free| free < estimator.host_embedding()) {
            estimator.savings.retain(|&saving| saving != Saving::HostEmbedding);
        }
        Ok(Self { arranger: Arranger::new(estimator)?, needs })
    }

    fn with(&self, savings: Vec<Saving>) -> Self {
        let Estimator { architecture, sizes, gpus, needs, .. } = *self.estimator();
        Self { arranger: Arranger { estimator: Estimator::new(architecture, sizes, gpus, needs, savings) }, needs }
    }

    fn cheap_savings(&self) -> Vec<Saving> {
        self.estimator().savings.iter().copied().filter(|&saving| saving == Saving::HostEmbedding).collect()
    }

    /// Keeps the savings that the `goal` needs, and the cheap ones if they bring the `wanted` context nearer.
    fn with_fewest_savings(&self, goal: usize, wanted: usize) -> Self {
        let cheap = self.cheap_savings();
        let suffice = |savings: &[Saving]| {
            let context = if savings.starts_with(&cheap) { goal } else { wanted };
            self.with(savings.to_vec()).holds(context)
        };
        self.with(fewest(&self.estimator().savings, suffice))
    }

    /// Whether the GPUs alone do.
    fn holds(&self, context: usize) -> bool {
        self.fits(0, self.pools(context))
    }

    fn estimator(&self) -> &Estimator<'a> {
        &self.arranger.estimator
    }

    fn affordable_snapshots(&self) -> usize {
        let budget = self.needs.prompt_cache - self.needs.prompt_cache / 4;
        budget.checked_div(self.estimator().slot_bytes()).unwrap_or(budget).min(MOST_SNAPSHOTS)
    }

    /// The least that serves a context. Each further request needs a page to start in.
    fn pools(&self, context: usize) -> Pools {
        let Estimator { parallel, snapshots, .. } = *self.estimator();
        let slots = parallel + self.affordable_snapshots().min(snapshots);
        Pools { context, pages: context.div_ceil(PAGE_TOKENS) + parallel, slots }
    }

    fn footprints(&self, offload: usize, pools: Pools) -> Vec<Footprint> {
        self.estimator().footprints(&self.arranger.arrange(offload, pools), pools)
    }

    fn fits(&self, offload: usize, pools: Pools) -> bool {
        self.footprints(offload, pools).iter().all(Footprint::fits)
    }

    fn most_offload(&self) -> usize {
        let architecture = self.estimator().architecture;
        architecture.layers.len() * if matches!(architecture.feed_forward, FeedForward::Dense { .. }) { 1 } else { 2 }
    }

    /// The least that the GPUs need, if the host has room for that.
    fn least_offload(&self, pools: Pools) -> Option<usize> {
        let gpus_overflow =
            |offload| !self.footprints(offload, pools)[..self.estimator().gpus.len()].iter().all(Footprint::fits);
        let offload = if gpus_overflow(0) { last_that(0, self.most_offload() - 1, gpus_overflow) + 1 } else { 0 };
        self.fits(offload, pools).then_some(offload)
    }

    /// What is left over goes to saved states, up to half of it, and then to more pages.
    fn finish(&self, offload: usize, context: usize) -> MemoryPlan {
        let ServingNeeds { split, prompt_cache, .. } = *self.needs;
        let parallel = self.estimator().parallel;
        let mut pools = self.pools(context);
        let estimator = self.estimator();
        let twice_as_many_more = |slots| self.fits(offload, Pools { slots: 2 * slots - pools.slots, ..pools });
        pools.slots = last_that(pools.slots, parallel + self.affordable_snapshots(), twice_as_many_more);
        let cached = prompt_cache.saturating_sub((pools.slots - parallel) * estimator.slot_bytes())
            / estimator.page_bytes().max(1);
        let per_request = context.div_ceil(PAGE_TOKENS) + 1;
        let useful = parallel * per_request + cached.min((pools.slots - parallel) * per_request);
        pools.pages = last_that(pools.pages, useful, |pages| self.fits(offload, Pools { pages, ..pools }));

        let mut placement = self.arranger.arrange(offload, pools);
        placement.room =
            Some(Capacity { pages: pools.pages, slots: pools.slots, prefill_rows: estimator.prefill_rows });
        let mut devices = estimator.footprints(&placement, pools);
        devices.truncate(estimator.gpus.len() + usize::from(offload > 0));
        let (savings, host_embedding) = (estimator.savings.clone(), estimator.host_embedding());
        MemoryPlan { context, parallel, split, devices, placement, savings, host_embedding, to_avoid_offload: None }
    }
}
