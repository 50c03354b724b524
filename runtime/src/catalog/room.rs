//! Whether memory holds one more model.
//!
//! A model joins others only if it gets what it would get alone, so its context and its savings do not depend on what
//! else is loaded. GPU memory is taken when a model loads, so there the test is a plan for what is free. The host gives
//! pages only as they are touched, so there each model gets a fixed share, and the shares are added up.

use qconv_error::Result;
use qconv_format::TensorSource;
use qconv_kernels::PAGE_TOKENS;
use qconv_model::plan::{self, Footprint, Gpu, MemoryPlan, Saving, ServingNeeds, Sizes, Split};
use qconv_serve::engine::{EngineConfig, FreeMemory, SHORT_CONTEXT};

use crate::observer::Silent;
use crate::options::ModelOptions;
use crate::plan::place;

/// What a model has when it is alone.
pub(super) struct Room {
    pub context: Option<usize>,
    /// Its part of the host's free memory, from 0 to 1.
    host_share: f64,
    host_bytes: usize,
    /// Its plan, if it is on GPUs.
    on_gpus: Option<MemoryPlan>,
}

/// A tenth is left for requests and other programs.
fn usable_host_memory() -> Option<usize> {
    FreeMemory::now().map(|free| (free.resident - free.resident / 10) as usize)
}

fn plan_for_gpus(tensors: &dyn TensorSource, options: &ModelOptions) -> Result<Option<(usize, MemoryPlan)>> {
    let architecture = options.architecture(tensors.architecture());
    let needs = ServingNeeds { host_memory: usable_host_memory(), ..options.needs(&architecture) };
    Ok(place(tensors, &architecture, &needs, options, &Silent)?.map(|(gpus, plan)| (gpus.len(), plan)))
}

impl Room {
    /// For a model that cannot be planned, and so is loaded only alone.
    pub const ALL: Self = Self { context: None, host_share: f64::INFINITY, host_bytes: 0, on_gpus: None };

    /// While no model is loaded. On the CPU, it limits `options` to the model's share.
    pub fn plan(tensors: &dyn TensorSource, options: &mut ModelOptions) -> Result<Self> {
        let Some(free) = usable_host_memory() else { return Ok(Self::ALL) };
        let room = |context, host_bytes: usize, on_gpus| Self {
            context,
            host_share: host_bytes as f64 / free as f64,
            host_bytes,
            on_gpus,
        };
        if let Some((gpus, plan)) = plan_for_gpus(tensors, options)? {
            let offloaded: usize = plan.devices[gpus..].iter().map(Footprint::total).sum();
            return Ok(room(Some(plan.context), offloaded + plan.host_embedding, Some(plan)));
        }
        Ok(share_host(tensors, options, free).map_or(Self::ALL, |(context, bytes)| room(Some(context), bytes, None)))
    }

    pub fn is_left_by(&self, others: &[&Self], tensors: &dyn TensorSource, options: &ModelOptions) -> bool {
        let shares: f64 = others.iter().map(|other| other.host_share).sum();
        if shares + self.host_share > 1.0 || usable_host_memory().is_none_or(|free| free < self.host_bytes) {
            return false;
        }
        let Some(alone) = self.on_gpus.as_ref().filter(|_| others.iter().any(|other| other.on_gpus.is_some())) else {
            return true;
        };
        let plans = Vec::from_iter(others.iter().filter_map(|other| other.on_gpus.as_ref()).chain([alone]));
        if !keep_to(&options.gpu_memory, &plans) {
            return false;
        }
        let costs_nothing_more = |saving: &Saving| *saving == Saving::HostEmbedding || alone.savings.contains(saving);
        let is_as_good = |now: &MemoryPlan| {
            let is_as_fast = now.to_avoid_offload.is_none() && now.savings.iter().all(costs_nothing_more);
            is_as_fast && now.context >= alone.context
        };
        plan_for_gpus(tensors, options).is_ok_and(|now| now.is_some_and(|(_, now)| is_as_good(&now)))
    }
}

/// Whether plans together keep to `--gpu-memory`. With that flag, each has the same GPUs in the same order.
fn keep_to(limits: &[u64], plans: &[&MemoryPlan]) -> bool {
    limits.iter().enumerate().all(|(gpu, &limit)| {
        let parts = plans.iter().filter_map(|plan| plan.devices.get(gpu));
        let margin = parts.clone().map(|part| part.margin).max().unwrap_or(0);
        (parts.map(Footprint::total).sum::<usize>() + margin) as u64 <= limit
    })
}

/// Plans the host as one GPU, with pages for one whole context and the prompt cache, and sets the engine's limits to
/// that. Gives the context, and the bytes that the model can come to.
fn share_host(tensors: &dyn TensorSource, options: &mut ModelOptions, free: usize) -> Option<(usize, usize)> {
    let architecture = options.architecture(tensors.architecture());
    let defaults = EngineConfig::default();
    let needs = ServingNeeds {
        parallel: Some(1),
        prefill_rows: options.prefill_chunk.or(Some(defaults.prefill_chunk)),
        split: Split::Layer,
        margin: None,
        host_memory: Some(0),
        ..options.needs(&architecture)
    };
    let host = [Gpu { name: "cpu".into(), memory: free }];
    let plan_for = |context| {
        plan::plan(&architecture, Sizes::Stored(tensors), &host, &ServingNeeds { context, ..needs.clone() }).ok()
    };
    let mut plan = plan_for(needs.context)?;
    if needs.context.is_none() && plan.context < architecture.context_length {
        // As for a lone model, a context that nobody asked for leaves a third of the memory to the prompt cache.
        plan = plan_for(Some((plan.context / 3 * 2).max(plan.context.min(SHORT_CONTEXT))))?;
    }
    let pools = plan.placement.room?;
    let footprint = &plan.devices[0];
    let slot_bytes = footprint.states / pools.slots;
    let page_bytes = footprint.kv_pages.div_ceil(pools.pages);
    let running = plan.context.div_ceil(PAGE_TOKENS) * page_bytes;
    let cached = (footprint.kv_pages + footprint.states).saturating_sub(running + slot_bytes).max(page_bytes);
    let fixed = footprint.total() - footprint.kv_pages - footprint.states;

    // The engine takes its context from these bytes. Unlike a --context, they need not all be free when it loads.
    let running = *options.kv_memory.get_or_insert(running as u64);
    let cached = *options.prompt_cache.get_or_insert(cached as u64);
    let longest = (running as usize / page_bytes.max(1)).saturating_mul(PAGE_TOKENS).min(architecture.context_length);
    let states = options.parallel.unwrap_or(defaults.parallel) * slot_bytes;
    Some((needs.context.unwrap_or(longest), (running.saturating_add(cached) as usize).saturating_add(fixed + states)))
}
