//! Models spread over several devices. Here the devices are CPUs; `gpus` runs the same cases on CUDA.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use qconv_convert::synthetic::{Synthetic, tiny};
use qconv_format::{
    Architecture, Attention, DeltaNet, Family, FeedForward, LayerKind, RopeScaling, Section, TensorSource,
};
use qconv_kernels::{Cpu, Inference, KvType, Precision};
use qconv_model::{Cache, CacheSize, LoadOptions, Model, Placement, Segment, Share};
use qconv_serve::engine::{Draft, EngineConfig};

use crate::support::*;

/// On the logits' error over their size. A split changes the order of `f32` sums, which now and then flips the
/// rounding of an input to 8 bits.
pub const TOLERANCE: f32 = 0.02;

pub type Devices = Vec<Arc<dyn Inference>>;

pub fn load_placed(devices: &[Arc<dyn Inference>], placement: &Placement, source: &dyn TensorSource) -> Arc<Model> {
    Arc::new(Model::load_placed(devices.to_vec(), placement, source, LoadOptions::default()).unwrap())
}

/// 8 key, 24 value and 4 KV heads, which allow uneven splits.
pub fn many_heads(has_experts: bool) -> Quantized<Synthetic> {
    let base = tiny(Family::Qwen35);
    let experts = FeedForward::Experts { count: 6, active: 2, width: 64, shared_width: 64 };
    let architecture = Architecture {
        vocab_size: 32,
        tied_embeddings: false,
        layers: vec![LayerKind::DeltaNet, LayerKind::Attention],
        attention: Attention { heads: 8, kv_heads: 4, head_size: 32, ..base.attention },
        delta_net: Some(DeltaNet { key_heads: 8, value_heads: 24, head_size: 32, conv_kernel: 4 }),
        feed_forward: if has_experts { experts } else { FeedForward::Dense { width: 768 } },
        ..base
    };
    Quantized::gguf(Synthetic::new(architecture, 3))
}

/// Each device takes the next heads, and the next experts or thirds of the width, up to its entry of `ends`.
pub fn by_tensor(architecture: &Architecture, ends: &[(usize, usize)]) -> Placement {
    let shares = |layer| {
        let whole = Share::whole(0, architecture, Section::Layer(layer));
        let mut starts = (0, 0);
        let share = |(device, &(heads, thirds)): (usize, &(usize, usize))| {
            let (first_head, first_third) = std::mem::replace(&mut starts, (heads, thirds));
            let cut = |all: &Range<usize>| all.end * first_third / 3..all.end * thirds / 3;
            let width = if whole.experts.is_empty() {
                cut(&whole.width)
            } else {
                0..whole.width.end * usize::from(device == 0)
            };
            Share { device, heads: first_head..heads, width, experts: cut(&whole.experts) }
        };
        ends.iter().enumerate().map(share).collect()
    };
    Placement::of((0..architecture.layers.len()).map(shares).collect())
}

/// For three devices and then a CPU.
pub fn placements(architecture: &Architecture) -> Vec<(&'static str, Placement)> {
    let mut offloaded = Placement::by_layer(architecture, |layer| [1, 3][layer]);
    let experts = std::mem::take(&mut offloaded.layers[0][0].experts);
    offloaded.layers[0].extend((!experts.is_empty()).then_some(Share { device: 3, heads: 0..0, width: 0..0, experts }));
    let mut in_pieces = Placement::by_layer(architecture, |layer| 2 - layer);
    (in_pieces.piece_rows, in_pieces.embedding_on_host) = (Some(5), true);
    if let all @ 2.. = in_pieces.layers[0][0].experts.end {
        in_pieces.layers[0][0].experts = 0..2;
        in_pieces.layers[0].push(Share { device: 1, heads: 0..0, width: 0..0, experts: 2..all });
    }
    vec![
        ("by layer, in pieces, with savings", in_pieces),
        ("even", by_tensor(architecture, &[(4, 2), (8, 3)])),
        ("uneven, with a KV head twice", by_tensor(architecture, &[(1, 1), (2, 1), (8, 3)])),
        ("offloaded", offloaded),
    ]
}

/// Of a prompt beside a shorter one, and then of a step with drafts.
pub fn logits(model: &Model) -> Vec<f32> {
    let tokens = random_ids(&mut Rng::with_seed(4), 14);
    let mut cache = model.new_cache(CacheSize { pages: 2, slots: 2, kv_type: KvType::F32 }).unwrap();
    let segment = |rows: Range<usize>, slot: usize, tentative| Segment {
        start: rows.start,
        tokens: &tokens[rows],
        pages: &[0, 1][slot..],
        slot,
        tentative,
    };
    let steps = [vec![segment(0..2, 1, 0), segment(0..11, 0, 0)], vec![segment(11..14, 0, 2)]];
    let logits =
        steps.map(|segments| model.logits(&model.forward(&mut cache, &segments, model.inputs(&segments)).unwrap()));
    model.download(&[&logits[0], &logits[1]]).unwrap().concat()
}

pub fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let error: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

/// Drafting, batching and the prompt cache leave a greedy reply as it is.
pub fn check_replies(model: &Arc<Model>, name: &str) {
    check_replies_with(model, KvType::default(), name);
}

pub fn check_replies_with(model: &Arc<Model>, kv_type: KvType, name: &str) {
    let config = |drafts| EngineConfig { kv_type, context: Some(64), ..config(Draft::Fixed(drafts)) };
    let requests = [greedy(&[1, 2, 3, 4, 5, 6, 7], 6), greedy(&[9, 8, 7], 4)];
    let plain = start(model, EngineConfig { parallel: 1, prompt_cache_memory: Some(0), ..config(0) });
    let alone = requests.each_ref().map(|request| run(&plain, request));
    let engine = start(model, EngineConfig { parallel: 2, prompt_cache_memory: Some(8 << 20), ..config(2) });
    let mut outcomes: Vec<_> = engine.submit(requests.to_vec()).unwrap().into_iter().map(read).collect();
    outcomes.push(run(&engine, &requests[0]));
    for (outcome, alone) in outcomes.iter().zip(alone.iter().cycle()) {
        assert_eq!((outcome.content(), &alone.failure), (alone.content(), &None), "{name}");
    }
    assert!(outcomes[2].usage.cached > 0 && outcomes[0].usage.accepted + outcomes[0].usage.rejected > 0, "{name}");
}

/// A sequence with pending drafts goes through the host to another page and slot of another cache, and on from there.
pub fn check_host_copies(model: &Model, kv_type: KvType) {
    let tokens = random_ids(&mut Rng::with_seed(5), 9);
    let step = |cache: &mut Cache, rows: Range<usize>, place: usize, tentative| {
        let pages = &[place as u32];
        let segments = [Segment { start: rows.start, tokens: &tokens[rows], pages, slot: place, tentative }];
        let states = model.forward(cache, &segments, model.inputs(&segments)).unwrap();
        // The MTP head has no row at index 0.
        let segments = [Segment { start: segments[0].start + 1, ..segments[0] }];
        let drafted = model.draft(cache, &segments, &model.inputs(&segments), &states);
        model.download(&[&states, &drafted]).unwrap()
    };
    let [mut first, mut second] = [1, 2].map(|n| model.new_cache(CacheSize { pages: n, slots: n, kv_type }).unwrap());
    step(&mut first, 0..8, 0, 3);
    first.accept(0, 2);
    let (mut page, mut slot) = (vec![1; first.page_bytes()], vec![1; first.slot_bytes()]);
    first.read_page(0, &mut page).unwrap();
    first.read_slot(0, &mut slot).unwrap();
    assert!(second.write_page(1, &page[1..]).is_err() && second.write_slot(1, &vec![0xff; slot.len()]).is_err());
    second.write_page(1, &page).unwrap();
    second.write_slot(1, &slot).unwrap();
    assert!(step(&mut second, 7..9, 1, 0) == step(&mut first, 7..9, 0, 0), "{kv_type:?}");
}

#[test]
fn every_kv_type_goes_through_the_host_unchanged() {
    let model = load(&many_heads(false));
    KvType::ALL.into_iter().for_each(|kv_type| check_host_copies(&model, kv_type));
}

#[test]
fn a_4_bit_cache_gives_steady_replies() {
    check_replies_with(&load(&many_heads(true)), KvType::Q4, "q4");
}

#[test]
fn numerics_tell_apart_what_changes_a_bit_and_nothing_else() {
    let source = Cached::new(many_heads(true));
    let on_one = |threads, options| Model::load(Arc::new(Cpu::new(threads)), &source, options).unwrap();
    let usual = LoadOptions::default();
    assert_eq!(on_one(1, usual).numerics(), on_one(2, usual).numerics());
    let mut scaled = on_one(1, usual);
    scaled.scale_rope(RopeScaling::Linear { factor: 2.0 }).unwrap();
    let options = [usual, LoadOptions { mtp: false, ..usual }, LoadOptions { precision: Precision::Full, ..usual }];
    let mut all = Vec::from(options.map(|options| on_one(1, options).numerics()));
    all.push(scaled.numerics());
    let splits = placements(source.architecture()).into_iter().skip(1);
    all.extend(splits.map(|(_, placement)| load_placed(&cpus(), &placement, &source).numerics()));
    assert_eq!(HashSet::<&String>::from_iter(&all).len(), 7, "{all:#?}");
}

pub fn check_every_placement(devices: &[Arc<dyn Inference>], sources: &[Quantized<Synthetic>]) {
    for source in sources {
        let expected = logits(&load_on(devices[0].clone(), source));
        for (name, placement) in placements(source.architecture()) {
            let model = load_placed(devices, &placement, source);
            let error = relative_error(&logits(&model), &expected);
            println!("{name}: {error:e}");
            assert!(error <= TOLERANCE, "{name}: {error}");
            check_replies(&model, name);
            check_host_copies(&model, KvType::default());
        }
    }
}

fn cpus() -> Devices {
    (0..4).map(|_| Arc::new(Cpu::new(1)) as _).collect()
}

#[test]
fn every_placement_gives_one_devices_logits_and_steady_replies() {
    check_every_placement(&cpus(), &[false, true].map(many_heads));
}

/// For two devices and then a CPU. A split leaves the second device the short block of the feed-forward network.
pub fn check_trellis_placements(devices: &[Arc<dyn Inference>], has_experts: bool) {
    let base = tiny(Family::Qwen35);
    let experts = FeedForward::Experts { count: 3, active: 2, width: 64, shared_width: 64 };
    let architecture = &Architecture {
        hidden_size: 64,
        vocab_size: 32,
        layers: vec![LayerKind::DeltaNet, LayerKind::Attention],
        attention: Attention { heads: 8, kv_heads: 2, head_size: 64, ..base.attention },
        delta_net: Some(DeltaNet { key_heads: 8, value_heads: 8, head_size: 64, conv_kernel: 4 }),
        feed_forward: if has_experts { experts } else { FeedForward::Dense { width: 384 } },
        ..base
    };
    let source = Cached::new(Quantized::trellis(Synthetic::new(architecture.clone(), 3)));
    let expected = logits(&load_on(devices[0].clone(), &source));
    let offloaded = Placement::by_layer(architecture, |layer| 1 + layer);
    for (name, placement) in [("by tensor", by_tensor(architecture, &[(4, 2), (8, 3)])), ("offloaded", offloaded)] {
        let model = load_placed(devices, &placement, &source);
        let error = relative_error(&logits(&model), &expected);
        println!("{name}: {error:e}");
        assert!(error <= TOLERANCE, "{name}: {error}");
        check_replies(&model, name);
    }
}

#[test]
fn trellis_types_give_steady_replies_when_split_or_offloaded() {
    [false, true].into_iter().for_each(|has_experts| check_trellis_placements(&cpus(), has_experts));
}

#[test]
fn biases_are_split_with_their_heads() {
    let base = tiny(Family::Qwen2);
    let feed_forward = FeedForward::Dense { width: 96 };
    let source = Synthetic::new(Architecture { feed_forward, ..base }, 1);
    let placement = by_tensor(source.architecture(), &[(1, 1), (2, 2), (4, 3)]);
    assert!(relative_error(&logits(&load_placed(&cpus(), &placement, &source)), &logits(&load(&source))) < 1e-5);
}

#[test]
fn a_placement_that_is_not_whole_or_cuts_a_block_is_refused() {
    let source = many_heads(false);
    let refusal = |placement| Model::load_placed(cpus(), &placement, &source, LoadOptions::default()).err().unwrap();
    let mut ragged = by_tensor(source.architecture(), &[(4, 1), (8, 3)]);
    (ragged.layers[0][0].width, ragged.layers[0][1].width) = (0..100, 100..768);
    for (placement, cause) in [
        (by_tensor(source.architecture(), &[(4, 1), (7, 3)]), "do not cover"),
        (by_tensor(source.architecture(), &[(3, 1), (8, 3)]), "KV heads"),
        (Placement::by_layer(source.architecture(), |_| 4), "missing"),
        (ragged, "cut through"),
    ] {
        let message = format!("{:#}", refusal(placement));
        assert!(message.contains(cause), "{message}");
    }
}
