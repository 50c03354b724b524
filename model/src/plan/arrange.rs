//! The best placement for a given cache size and number of layers or experts on the CPU, whether or not it fits.

use std::ops::Range;

use qconv_error::{Result, bail, ensure};
use qconv_format::{FeedForward, LayerKind, Role, Section};

use super::footprint::{Estimator, Footprint, Pools};
use super::{Saving, Split, heads, last_that};
use crate::{Placement, Share};

pub(super) struct Arranger<'a> {
    pub estimator: Estimator<'a>,
}

/// What the CPU has of a layer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OnHost {
    Nothing,
    Experts,
    All,
}

impl<'a> Arranger<'a> {
    /// Fails if the heads do not allow the split.
    pub(super) fn new(estimator: Estimator<'a>) -> Result<Self> {
        let architecture = estimator.architecture;
        let gpus = estimator.gpus.len();
        ensure!(gpus > 0, "there is no GPU to plan for");
        let arranger = Self { estimator };
        let is_indivisible = |&layer: &usize| arranger.heads(layer, &vec![1.0; gpus]).is_none();
        if let Some(layer) = (0..architecture.layers.len()).filter(|_| arranger.shares_layers()).find(is_indivisible) {
            let heads = match architecture.delta_net.filter(|_| architecture.layers[layer] == LayerKind::DeltaNet) {
                Some(delta) => format!("{} key heads", delta.key_heads),
                None => {
                    format!("{} query and {} KV heads", architecture.attention.heads, architecture.attention.kv_heads)
                }
            };
            bail!("the {heads} of layer {layer} cannot go to {gpus} GPUs in whole blocks", hint = "use --split layer");
        }
        Ok(arranger)
    }

    fn shares_layers(&self) -> bool {
        self.estimator.needs.split == Split::Tensor && self.estimator.gpus.len() > 1
    }

    fn heads(&self, layer: usize, weights: &[f64]) -> Option<Vec<Range<usize>>> {
        let architecture = self.estimator.architecture;
        let block_len = |role| self.estimator.block_len(layer, role);
        match architecture.layers[layer] {
            LayerKind::DeltaNet => heads::of_delta_net(architecture.delta_net?, block_len(Role::DeltaOutput), weights),
            LayerKind::Attention => {
                heads::of_attention(architecture.attention, block_len(Role::AttentionOutput), weights)
            }
        }
    }

    /// Each step of `offload` moves one more layer's routed experts, from the last layer back; and after those, layers.
    fn on_host(&self, offload: usize, layer: usize) -> OnHost {
        let architecture = self.estimator.architecture;
        let layers = architecture.layers.len();
        let later = architecture.layers.len() - 1 - layer;
        match architecture.feed_forward {
            _ if later >= offload => OnHost::Nothing,
            FeedForward::Experts { .. } if layers + later >= offload => OnHost::Experts,
            _ => OnHost::All,
        }
    }

    pub(super) fn arrange(&self, offload: usize, pools: Pools) -> Placement {
        let architecture = self.estimator.architecture;
        let host = self.estimator.gpus.len();
        let whole = |device, layer| Share::whole(device, architecture, Section::Layer(layer));
        let layers = 0..architecture.layers.len();
        let for_gpus = layers.clone().filter(|&layer| self.on_host(offload, layer) != OnHost::All).map(|layer| {
            let share = whole(0, layer);
            if self.on_host(offload, layer) == OnHost::Experts { Share { experts: 0..0, ..share } } else { share }
        });
        let for_gpus = for_gpus.collect();
        let mut gpus = self.estimator.empty_devices(pools);
        gpus.truncate(host);
        let mut shares = match self.shares_layers() {
            true => self.by_tensor(for_gpus, gpus, pools),
            false => self.by_layer(for_gpus, &gpus, pools),
        };
        for layer in layers {
            match self.on_host(offload, layer) {
                OnHost::Nothing => {}
                OnHost::Experts => shares[layer].push(Share { heads: 0..0, width: 0..0, ..whole(host, layer) }),
                OnHost::All => shares.push(vec![whole(host, layer)]),
            }
        }
        let embedding_on_host = self.estimator.savings.contains(&Saving::HostEmbedding);
        Placement { piece_rows: self.estimator.piece_rows, embedding_on_host, ..Placement::of(shares) }
    }

    /// Fills the GPUs in order, each to the same share of its memory, and that as low as it can be.
    fn by_layer(&self, layers: Vec<Share>, gpus: &[Footprint], pools: Pools) -> Vec<Vec<Share>> {
        const STEPS: usize = 1 << 12;
        let bytes = |(layer, share)| self.bytes(layer, share, true, pools);
        let bytes: Vec<usize> = layers.iter().enumerate().map(bytes).collect();
        let fill = |unused_steps: usize| {
            let mut devices = Vec::new();
            for (index, gpu) in gpus.iter().enumerate() {
                let mut used = gpu.total();
                let room = usable(gpu) - usable(gpu) / STEPS * unused_steps;
                while let Some(more) = bytes.get(devices.len()).filter(|&more| used + more <= room) {
                    used += more;
                    devices.push(index);
                }
            }
            devices
        };
        if self.estimator.savings.contains(&Saving::SharedExperts) && fill(0).len() < layers.len() {
            return self.to_the_brim(layers, gpus, pools);
        }
        let devices = fill(last_that(0, STEPS, |unused_steps| fill(unused_steps).len() == layers.len()));
        let devices = devices.into_iter().chain(std::iter::repeat(gpus.len() - 1));
        layers.into_iter().zip(devices).map(|(share, device)| vec![Share { device, ..share }]).collect()
    }

    /// Fills each GPU but the last wholly: of the first layer that is too large, it keeps as many experts as fit.
    fn to_the_brim(&self, layers: Vec<Share>, gpus: &[Footprint], pools: Pools) -> Vec<Vec<Share>> {
        let mut room = Vec::from_iter(gpus.iter().map(|gpu| usable(gpu).saturating_sub(gpu.total())));
        let mut device = 0;
        let place = |(layer, whole): (usize, Share)| {
            let with = |device, experts| Share { device, experts: 0..experts, ..whole.clone() };
            let fits = |device: usize, experts| self.bytes(layer, &with(device, experts), true, pools) <= room[device];
            let (all, last) = (whole.experts.end, gpus.len() - 1);
            device = (device..last).find(|&device| fits(device, all.min(1))).unwrap_or(last);
            let is_whole = device == last || fits(device, all);
            let kept = if is_whole { all } else { last_that(1, all, |experts| fits(device, experts)) };
            let rest = (kept < all).then(|| Share { device: device + 1, heads: 0..0, width: 0..0, experts: kept..all });
            let shares = Vec::from_iter([with(device, kept)].into_iter().chain(rest));
            for (index, share) in shares.iter().enumerate() {
                room[share.device] = room[share.device].saturating_sub(self.bytes(layer, share, index == 0, pools));
                device = share.device;
            }
            shares
        };
        layers.into_iter().enumerate().map(place).collect()
    }

    fn bytes(&self, layer: usize, share: &Share, leads: bool, pools: Pools) -> usize {
        let mut alone = Footprint::default();
        self.estimator.add_share(&mut alone, layer, share, leads, pools);
        alone.total()
    }

    /// Heads follow the GPUs' room as far as they can. Widths and experts, which cut finely, then even it out.
    fn by_tensor(&self, layers: Vec<Share>, mut gpus: Vec<Footprint>, pools: Pools) -> Vec<Vec<Share>> {
        let room = |gpus: &[Footprint]| -> Vec<f64> {
            gpus.iter().map(|gpu| usable(gpu).saturating_sub(gpu.total()).max(1) as f64).collect()
        };
        let is_dense = matches!(self.estimator.architecture.feed_forward, FeedForward::Dense { .. });
        let weights = room(&gpus);
        let mut all = Vec::new();
        for (layer, whole) in layers.iter().enumerate() {
            let heads = self.heads(layer, &weights).expect("the heads were checked").into_iter().enumerate();
            // A shared expert is too narrow to be worth cutting.
            let width = |device| if is_dense || device > 0 { 0..0 } else { whole.width.clone() };
            let shares: Vec<_> =
                heads.map(|(device, heads)| Share { device, heads, width: width(device), experts: 0..0 }).collect();
            shares.iter().for_each(|share| {
                self.estimator.add_share(&mut gpus[share.device], layer, share, share.device == 0, pools)
            });
            all.push(shares);
        }
        for (layer, (whole, shares)) in layers.iter().zip(&mut all).enumerate() {
            let unit = if is_dense { self.estimator.block_len(layer, Role::Down).max(32) } else { 1 };
            let total = if is_dense { whole.width.end } else { whole.experts.end };
            for (share, range) in
                shares.iter_mut().zip(heads::apportion(total, unit, 0, &room(&gpus)).unwrap_or_default())
            {
                let mut added = Share { device: share.device, heads: 0..0, width: 0..0, experts: 0..0 };
                for share in [&mut added, share] {
                    *(if is_dense { &mut share.width } else { &mut share.experts }) = range.clone();
                }
                self.estimator.add_share(&mut gpus[added.device], layer, &added, false, pools);
            }
        }
        all
    }
}

fn usable(gpu: &Footprint) -> usize {
    gpu.memory.unwrap_or(0).saturating_sub(gpu.margin)
}
