//! The bytes that a placement takes on each device.

use qconv_format::{Architecture, FeedForward, Role, Section, TensorSource, TensorSpec};
use qconv_kernels::{DType, MAX_TENTATIVE, WORKSPACE, WeightShape};
use serde::Serialize;

use super::{Allowance, Gpu, Saving, ServingNeeds, Split};
use crate::cache::Mixer;
use crate::selection::Selection;
use crate::{Placement, Share};

/// Pieces in one step of pipeline parallelism, for each GPU. While the first and the last go through, some GPUs are
/// idle.
const PIECES_PER_GPU: usize = 2;
/// Rows that the MTP head may have to read at once for each request, beyond a prompt's.
const DRAFT_BACKLOG: usize = 65;
/// Of every allocation on a GPU.
const ALIGNMENT: usize = 256;

/// The trellis types differ only in the bytes of a block.
const ANY_TRELLIS: DType = DType::Trellis4;

/// How large the matrices are.
#[derive(Clone, Copy)]
pub enum Sizes<'a> {
    /// As this source stores them.
    Stored(&'a dyn TensorSource),
    /// All at this many bits per weight.
    Bits(f64),
    /// The same in the trellis types, whose blocks a GPU pads.
    TrellisBits(f64),
}

/// What one device holds, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Footprint {
    pub name: String,
    /// `None` for a host whose free memory is not known.
    pub memory: Option<usize>,
    pub margin: usize,
    pub weights: usize,
    pub mtp_head: usize,
    pub vision: usize,
    pub kv_pages: usize,
    pub states: usize,
    pub scratch: usize,
}

impl Footprint {
    /// Without the margin.
    pub fn total(&self) -> usize {
        self.weights + self.mtp_head + self.vision + self.kv_pages + self.states + self.scratch
    }

    pub(super) fn fits(&self) -> bool {
        self.memory.is_none_or(|memory| self.total() + self.margin <= memory)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Pools {
    pub context: usize,
    pub pages: usize,
    pub slots: usize,
}

/// Estimates the bytes of one model's parts.
pub(super) struct Estimator<'a> {
    pub architecture: &'a Architecture,
    pub sizes: Sizes<'a>,
    pub gpus: &'a [Gpu],
    pub needs: &'a ServingNeeds,
    pub savings: Vec<Saving>,
    pub parallel: usize,
    /// The least, if the prompt cache can pay for them.
    pub snapshots: usize,
    pub prefill_rows: usize,
    /// `None` unless several GPUs each have their own layers.
    pub piece_rows: Option<usize>,
    layers: Vec<Vec<TensorSpec>>,
}

impl<'a> Estimator<'a> {
    pub(super) fn new(
        architecture: &'a Architecture,
        sizes: Sizes<'a>,
        gpus: &'a [Gpu],
        needs: &'a ServingNeeds,
        savings: Vec<Saving>,
    ) -> Self {
        let Allowance { parallel, piece_rows, snapshots } = Allowance::after(&savings);
        let parallel = needs.parallel.unwrap_or(parallel);
        let is_pipeline = needs.split == Split::Layer && gpus.len() > 1;
        let pieces = if is_pipeline { PIECES_PER_GPU * gpus.len() } else { 1 };
        let prefill_rows = needs.prefill_rows.unwrap_or(pieces * piece_rows);
        let piece_rows = is_pipeline.then(|| prefill_rows.div_ceil(pieces).max(64));
        let layers = (0..architecture.layers.len()).map(|index| architecture.section_tensors(Section::Layer(index)));
        Self {
            architecture,
            sizes,
            gpus,
            needs,
            savings,
            parallel,
            snapshots,
            prefill_rows,
            piece_rows,
            layers: layers.collect(),
        }
    }

    /// The bytes of the table, if it stays on the host.
    pub(super) fn host_embedding(&self) -> usize {
        if self.savings.contains(&Saving::HostEmbedding) { self.section_bytes(Section::Embedding) } else { 0 }
    }

    fn bytes(&self, spec: &TensorSpec, shape: WeightShape) -> usize {
        let bytes = match self.sizes {
            _ if spec.role.is_always_f32() || spec.role == Role::DeltaConv => 4 * shape.rows * shape.columns,
            Sizes::Stored(source) => shape.padded_bytes(source.dtype(spec)),
            Sizes::TrellisBits(bits) if spec.role.is_quantizable() && spec.fits(ANY_TRELLIS) => {
                let [padded, stored] = [ANY_TRELLIS.padded_block_bytes(), ANY_TRELLIS.block_bytes()];
                let block_bytes = bits * ANY_TRELLIS.block_len() as f64 / 8.0 + (padded - stored) as f64;
                ((shape.padded_bytes(ANY_TRELLIS) / padded) as f64 * block_bytes) as usize
            }
            Sizes::Bits(bits) | Sizes::TrellisBits(bits) if spec.role.is_quantizable() => {
                (shape.padded_bytes(DType::Bf16) as f64 * bits / 16.0) as usize
            }
            Sizes::Bits(_) | Sizes::TrellisBits(_) => shape.padded_bytes(DType::Bf16),
        };
        bytes.next_multiple_of(ALIGNMENT)
    }

    fn section_bytes(&self, section: Section) -> usize {
        self.architecture.section_tensors(section).iter().map(|spec| self.bytes(spec, spec.weight_shape())).sum()
    }

    /// The columns of a layer's matrix can be cut only at multiples of this.
    pub(super) fn block_len(&self, layer: usize, role: Role) -> usize {
        let of = |spec: &TensorSpec| match self.sizes {
            Sizes::Stored(source) => source.dtype(spec).block_len(),
            Sizes::TrellisBits(_) if spec.fits(ANY_TRELLIS) => ANY_TRELLIS.block_len(),
            Sizes::Bits(_) | Sizes::TrellisBits(_) => {
                [256, 32].into_iter().find(|len| spec.columns().is_multiple_of(*len)).unwrap_or(1)
            }
        };
        self.layers[layer].iter().find(|spec| spec.role == role).map_or(1, of)
    }

    fn mixer(&self, section: Section, share: &Share) -> Option<Mixer> {
        Mixer::of(self.architecture, section, share).filter(|_| !share.heads.is_empty())
    }

    fn whole_mixers(&self) -> impl Iterator<Item = Mixer> {
        let sections = (0..self.layers.len()).map(Section::Layer).chain(self.needs.mtp.then_some(Section::Mtp));
        sections.filter_map(|section| self.mixer(section, &Share::whole(0, self.architecture, section)))
    }

    pub(super) fn page_bytes(&self) -> usize {
        self.whole_mixers().map(|mixer| mixer.page_bytes(self.needs.kv_type)).sum()
    }

    pub(super) fn slot_bytes(&self) -> usize {
        self.whole_mixers().map(Mixer::slot_bytes).sum()
    }

    fn add_cache(&self, footprint: &mut Footprint, section: Section, share: &Share, pools: Pools) {
        match self.mixer(section, share) {
            Some(Mixer::Attention(shape)) => footprint.kv_pages += pools.pages * shape.page_bytes(self.needs.kv_type),
            Some(Mixer::DeltaNet(shape)) => footprint.states += pools.slots * shape.padded_slot_bytes(),
            None => {}
        }
    }

    pub(super) fn add_share(&self, footprint: &mut Footprint, layer: usize, share: &Share, leads: bool, pools: Pools) {
        for spec in &self.layers[layer] {
            let selection = Selection::of(share, leads, self.architecture, spec);
            footprint.weights += selection.map_or(0, |selection| self.bytes(spec, selection.shape()));
        }
        self.add_cache(footprint, Section::Layer(layer), share, pools);
    }

    /// Each GPU and then the CPU, before any layer is placed, with the scratch space for whole layers.
    pub(super) fn empty_devices(&self, pools: Pools) -> Vec<Footprint> {
        let Self { architecture, needs, .. } = *self;
        let whole: Vec<_> = (0..self.layers.len()).map(|layer| self.demand(layer, &self.whole(layer), true)).collect();
        let margin = |gpu: &Gpu| needs.margin.unwrap_or(gpu.margin());
        let gpus = self.gpus.iter().map(|gpu| (gpu.name.as_str(), Some(gpu.memory), margin(gpu)));
        let host_memory = needs.host_memory.map(|free| free.saturating_sub(self.host_embedding()));
        let device = |(index, (name, memory, margin)): (usize, (&str, _, _))| Footprint {
            name: name.into(),
            memory,
            margin,
            scratch: self.scratch(index, &whole, pools),
            ..Footprint::default()
        };
        let mut devices: Vec<_> = gpus.chain([("cpu", host_memory, 0)]).enumerate().map(device).collect();
        let main = &mut devices[0];
        main.weights =
            self.section_bytes(Section::Embedding) - self.host_embedding() + self.section_bytes(Section::Output);
        main.vision = if needs.image_tokens > 0 { self.section_bytes(Section::Vision) } else { 0 };
        if needs.mtp {
            main.mtp_head = self.section_bytes(Section::Mtp);
            self.add_cache(main, Section::Mtp, &Share::whole(0, architecture, Section::Mtp), pools);
        }
        devices
    }

    pub(super) fn footprints(&self, placement: &Placement, pools: Pools) -> Vec<Footprint> {
        let mut devices = self.empty_devices(pools);
        let mut demands = vec![Vec::new(); devices.len()];
        for (layer, shares) in placement.layers.iter().enumerate() {
            for (index, share) in shares.iter().enumerate() {
                self.add_share(&mut devices[share.device], layer, share, index == 0, pools);
                demands[share.device].push(self.demand(layer, share, index == 0));
            }
        }
        for (index, (device, demands)) in devices.iter_mut().zip(demands).enumerate() {
            device.scratch = if device.weights > 0 { self.scratch(index, &demands, pools) } else { 0 };
        }
        devices
    }

    fn whole(&self, layer: usize) -> Share {
        Share::whole(0, self.architecture, Section::Layer(layer))
    }

    /// A linear layer's input counts 1.5 times, as it is also kept in 8 bits.
    fn demand(&self, layer: usize, share: &Share, leads: bool) -> Demand {
        let hidden = self.architecture.hidden_size;
        let (mixing, heads) = match self.mixer(Section::Layer(layer), share) {
            Some(Mixer::Attention(shape)) => (attending(shape.heads, shape.kv_heads, shape.head_size), shape.heads),
            Some(Mixer::DeltaNet(shape)) => ((4 * shape.key_heads + 6 * shape.value_heads) * shape.head_size, 0),
            None => (0, 0),
        };
        let routed = match self.architecture.feed_forward {
            FeedForward::Experts { count, active, width, .. } if !share.experts.is_empty() => {
                count + 2 * hidden + active * (hidden + width * 7 / 2)
            }
            _ => 0,
        };
        let feeding = share.width.len() * 7 / 2 + routed;
        Demand { floats: mixing.max(feeding) + hidden * if share.holds_stream(leads) { 5 } else { 3 }, heads, leads }
    }

    /// The most that a step holds at once on a device.
    fn scratch(&self, device: usize, demands: &[Demand], pools: Pools) -> usize {
        let Architecture { attention, hidden_size: hidden, vocab_size, vision, .. } = *self.architecture;
        let parallel = self.parallel;
        let drafts = device == 0 && self.needs.mtp;
        let decoded = parallel * (1 + MAX_TENTATIVE);
        let step_rows = self.prefill_rows.min(parallel * pools.context) + decoded;
        let piece_rows = self.piece_rows.map_or(step_rows, |rows| step_rows.min(rows + MAX_TENTATIVE));
        let in_layer =
            |demand: &Demand| piece_rows * demand.floats + usize::from(demand.leads) * step_rows * 3 * hidden;
        let mut floats = demands.iter().map(in_layer).max().unwrap_or(0);
        if device == 0 {
            floats = floats.max(2 * decoded * vocab_size + 3 * step_rows * hidden);
        }
        let mut heads = demands.iter().map(|demand| demand.heads).max().unwrap_or(0);
        if drafts {
            let reading = attending(attention.heads, attention.kv_heads, attention.head_size) + 6 * hidden;
            floats = floats.max((step_rows + parallel * DRAFT_BACKLOG) * reading);
            heads = attention.heads;
        }
        let partials = piece_rows * heads * (pools.context / 16).max(16) * 4 * (attention.head_size + 8);
        // A linear layer's partial sums take at most half a byte for each weight.
        let partials = partials.max(demands.iter().map(|demand| hidden * demand.floats / 2).max().unwrap_or(0));
        let tables = parallel * (pools.context + 24 * pools.context.min(vocab_size)) + (64 << 10);
        // A quarter more, for the gaps between buffers that come and go.
        let in_step = 5 * floats + partials.min(WORKSPACE) + tables;
        // The tower's blocks take turns with the steps.
        let tower = vision.filter(|_| device == 0 && self.needs.image_tokens > 0);
        let (kept, in_block) =
            tower.map_or((0, 0), |tower| crate::vision::scratch(&tower, hidden, self.needs.image_tokens));
        kept + in_step.max(in_block)
    }
}

/// What one share of a layer needs while it runs.
#[derive(Clone)]
struct Demand {
    /// For each row.
    floats: usize,
    /// Of attention.
    heads: usize,
    /// Whether it also holds the residual stream of a step's other pieces.
    leads: bool,
}

/// Floats for each row.
fn attending(heads: usize, kv_heads: usize, head_size: usize) -> usize {
    heads * head_size * 9 / 2 + 2 * kv_heads * head_size
}
