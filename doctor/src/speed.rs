//! Each kernel's speed at the widths of Qwen3.6-27B, beside that of a plain copy.

mod solver;

use std::time::Instant;

use fastrand::Rng;
use qconv_error::Result;
use qconv_kernels::sampling::{Draw, Draws, Noise, Rule};
use qconv_kernels::{
    AttentionInputs, AttentionShape, DType, DeltaInputs, DeltaShape, Device, KvType, Matrix, PAGE_TOKENS, Precision,
    Span, WeightShape, Weights,
};
use serde::{Deserialize, Serialize};

use crate::inputs::{random_bytes, random_matrix, random_values};

/// The name of the timing that the others are set against.
pub const COPY: &str = "copy";
const HIDDEN: usize = 5120;
const LEAST_SECONDS: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unit {
    /// Read and written.
    #[serde(rename = "GB/s")]
    Gigabytes,
    /// Two for each multiply-add, of integers too.
    #[serde(rename = "TFLOP/s")]
    Teraflops,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Speed {
    pub name: String,
    pub rate: f64,
    pub unit: Unit,
    /// Of one operation.
    pub seconds: f64,
}

type Group = dyn Fn(&mut Timer) -> Result<()>;

/// Some kernels that are timed together.
pub struct Timing {
    pub name: String,
    group: Box<Group>,
}

struct Timer<'a> {
    device: &'a dyn Device,
    /// What a kernel that streams should get through, so that no cache holds it.
    bytes: usize,
    /// Of a prefill batch.
    tokens: usize,
    random: Rng,
    speeds: &'a mut Vec<Speed>,
}

/// The first is the copy.
pub fn timings() -> Vec<Timing> {
    let mut all = vec![Timing::new(COPY, |timer| timer.copy()), Timing::new("rows", |timer| timer.rows())];
    all.extend(DType::ALL.map(|dtype| Timing::new(format!("linear {dtype}"), move |timer| timer.linear(dtype))));
    all.push(Timing::new("batch sizes q4_k", |timer| timer.batch_sizes()));
    all.push(Timing::new("experts q4_k", |timer| timer.experts()));
    let attention = |kv_type| Timing::new(format!("attention {kv_type:?}"), move |timer| timer.attention(kv_type));
    all.extend([KvType::Bf16, KvType::Q8, KvType::Q4].map(attention));
    all.push(Timing::new("DeltaNet", |timer| timer.delta_net()));
    all.push(Timing::new("sampling", |timer| timer.sampling()));
    all.push(Timing::new("solver", |timer| timer.solver()));
    all
}

impl Timing {
    fn new(name: impl Into<String>, group: impl Fn(&mut Timer) -> Result<()> + 'static) -> Self {
        Self { name: name.into(), group: Box::new(group) }
    }

    /// Adds to `speeds` as it goes, so a failure leaves those before it. The device needs room for four times `bytes`,
    /// which should be well over its caches' size.
    pub fn run(&self, device: &dyn Device, bytes: usize, speeds: &mut Vec<Speed>) -> Result<()> {
        let tokens = (bytes >> 19).clamp(9, 512);
        (self.group)(&mut Timer { device, bytes, tokens, random: Rng::with_seed(1), speeds })
    }
}

impl Timer<'_> {
    /// `amount` is the bytes or the multiply-adds of one run.
    fn time<T>(&mut self, name: String, unit: Unit, amount: usize, run: impl FnMut() -> T) -> Result<()> {
        let seconds = self.seconds(run)?;
        self.record(name, unit, amount, seconds);
        Ok(())
    }

    /// The first run also compiles, so it does not count.
    fn seconds<T>(&self, mut run: impl FnMut() -> T) -> Result<f64> {
        let mut seconds_of = |repeats: usize| {
            let started = Instant::now();
            (0..repeats).for_each(|_| drop(run()));
            self.device.download_all(&[]).map(|_| started.elapsed().as_secs_f64() / repeats as f64)
        };
        seconds_of(1)?;
        let mut seconds = seconds_of(1)?;
        let repeats = ((LEAST_SECONDS / seconds) as usize).min(200);
        for _ in 0..if repeats > 1 { 3 } else { 0 } {
            seconds = seconds.min(seconds_of(repeats)?);
        }
        Ok(seconds)
    }

    fn record(&mut self, name: String, unit: Unit, amount: usize, seconds: f64) {
        let rate = amount as f64 / seconds / if unit == Unit::Gigabytes { 1e9 } else { 0.5e12 };
        self.speeds.push(Speed { name, rate, unit, seconds });
    }

    /// A matrix that no cache holds, and its bytes.
    fn long_input(&mut self) -> (Matrix, usize) {
        let rows = self.bytes.div_ceil(4 * HIDDEN);
        (self.device.upload(rows, HIDDEN, random_values(&mut self.random, HIDDEN).repeat(rows)), 4 * rows * HIDDEN)
    }

    fn copy(&mut self) -> Result<()> {
        let device = self.device;
        let (input, bytes) = self.long_input();
        self.time(COPY.into(), Unit::Gigabytes, 2 * bytes, || device.receive(device, &input))
    }

    fn rows(&mut self) -> Result<()> {
        let device = self.device;
        let (input, bytes) = self.long_input();
        let weight = random_matrix(device, &mut self.random, 1, HIDDEN);
        self.time("norm".into(), Unit::Gigabytes, 2 * bytes, || device.rms_norm(&input, &weight, 1e-6))?;
        self.time("gated activation".into(), Unit::Gigabytes, 2 * bytes, || device.swiglu(&input, &input))
    }

    fn weights(&mut self, shape: WeightShape, dtype: DType) -> Result<Weights> {
        let bytes = random_bytes(&mut self.random, dtype, 16, shape.columns).repeat(shape.experts * shape.rows / 16);
        Ok(self.device.load(shape, dtype, Precision::Reduced, &bytes)?)
    }

    fn linear(&mut self, dtype: DType) -> Result<()> {
        let Self { device, tokens, .. } = *self;
        let rows = (self.bytes / dtype.row_bytes(HIDDEN)).max(1).next_multiple_of(16);
        let weights = self.weights(WeightShape::dense(rows, HIDDEN), dtype)?;
        for tokens in [1, 4, 8] {
            let input = random_matrix(device, &mut self.random, tokens, HIDDEN);
            let name = format!("{dtype} x {tokens}");
            let bytes = rows * dtype.row_bytes(HIDDEN);
            self.time(name, Unit::Gigabytes, bytes, || device.linear(&input, &[&weights]))?;
        }
        let rows = rows.min(34 * tokens).next_multiple_of(16);
        let weights = self.weights(WeightShape::dense(rows, HIDDEN), dtype)?;
        let input = random_matrix(device, &mut self.random, tokens, HIDDEN);
        self.time(format!("{dtype} x {tokens}"), Unit::Teraflops, tokens * rows * HIDDEN, || {
            device.linear(&input, &[&weights])
        })
    }

    /// One matrix of a layer's size, which may leave a GPU with too few blocks. Copies take turns, to miss the cache.
    fn batch_sizes(&mut self) -> Result<()> {
        let device = self.device;
        let shape = WeightShape::dense((34 * self.tokens).next_multiple_of(16), HIDDEN);
        let count = (self.bytes / shape.padded_bytes(DType::Q4K)).max(1);
        let copies = (0..count).map(|_| self.weights(shape, DType::Q4K)).collect::<Result<Vec<_>>>()?;
        for tokens in [1, 2, 4, 8, 9, 16, 32, 64, 128, 256].into_iter().filter(|&tokens| tokens <= shape.rows / 34) {
            let input = random_matrix(device, &mut self.random, tokens, HIDDEN);
            let seconds = self.seconds(|| copies.iter().for_each(|weights| drop(device.linear(&input, &[weights]))))?;
            let name = format!("{} rows of q4_k x {tokens}", shape.rows);
            self.record(name, Unit::Teraflops, tokens * shape.rows * HIDDEN, seconds / count as f64);
        }
        Ok(())
    }

    /// At the widths of Qwen3.6-35B-A3B. One token goes to other experts each time.
    fn experts(&mut self) -> Result<()> {
        let device = self.device;
        let bytes = 512 * DType::Q4K.row_bytes(2048);
        let experts = (self.bytes / bytes).clamp(1, 256);
        let active = experts.min(8);
        let weights = self.weights(WeightShape { experts, rows: 512, columns: 2048 }, DType::Q4K)?;
        let prompt = (self.tokens, Unit::Teraflops, self.tokens * active * 512 * 2048);
        for (tokens, unit, amount) in [(1, Unit::Gigabytes, active * bytes), prompt] {
            let input = random_matrix(device, &mut self.random, tokens, 2048);
            let logits: Vec<_> = (0..32).map(|_| random_matrix(device, &mut self.random, tokens, experts)).collect();
            let mut routings = logits.iter().cycle().map(|logits| device.route(logits, active, None));
            self.time(format!("routing and q4_k experts x {tokens}"), unit, amount, || {
                routings.next().map(|routing| device.expert_linear(&input, &routing, &[&weights]))
            })?;
        }
        Ok(())
    }

    fn attention(&mut self, kv_type: KvType) -> Result<()> {
        let Self { device, tokens, .. } = *self;
        let shape = AttentionShape { heads: 24, kv_heads: 4, head_size: 256, gated: true };
        let count = (self.bytes / shape.page_bytes(kv_type)).clamp(1, 16_384);
        let pages: Vec<u32> = (0..count as u32).collect();
        let context = count * PAGE_TOKENS;
        let mut cache = device.kv_cache(shape, kv_type, count)?;
        let mut inputs_of =
            |rows| [24 * 512, 1024, 64].map(|columns| random_matrix(device, &mut self.random, rows, columns));
        let page = inputs_of(PAGE_TOKENS);
        let one = inputs_of(1);
        let many = inputs_of(tokens);
        let attend = |cache: &mut _, [query, key, rotary]: &[Matrix; 3], end: usize| {
            let inputs = AttentionInputs {
                query,
                key,
                value: key,
                norms: None,
                eps: 1e-6,
                rotary,
                adjacent_pairs: false,
                first_key: 0,
            };
            let span = Span { rows: query.rows(), start: end - query.rows(), pages: &pages, slot: 0, tentative: 0 };
            device.attention(&inputs, cache, &[span])
        };
        attend(&mut cache, &page, PAGE_TOKENS);
        pages[1..].iter().for_each(|&page| device.copy_page(&mut cache, 0, page));
        let name = format!("attention to {context} {kv_type:?} keys x 1");
        let bytes = count * shape.page_bytes(kv_type);
        self.time(name, Unit::Gigabytes, bytes, || attend(&mut cache, &one, context))?;
        let context = context.min(64 * tokens);
        let name = format!("attention to {context} {kv_type:?} keys x {tokens}");
        self.time(name, Unit::Teraflops, tokens * (context - tokens / 2) * 24 * 512, || {
            attend(&mut cache, &many, context)
        })
    }

    fn delta_net(&mut self) -> Result<()> {
        let device = self.device;
        let shape = DeltaShape { key_heads: 16, value_heads: 48, head_size: 128, conv_kernel: 4 };
        // One state would stay in a cache, so several take turns.
        let count = (self.bytes / shape.slot_bytes()).clamp(1, 64);
        let mut cache = device.recurrent_cache(shape, count)?;
        let prompt = (self.tokens, 0, Unit::Teraflops, self.tokens * 48 * 128 * 128 * 3);
        for (rows, start, unit, amount) in [prompt, (1, 1, Unit::Gigabytes, 2 * shape.slot_bytes())] {
            let sizes = [(rows, shape.channels()), (rows, 48 * 128), (rows, 48), (4, shape.channels()), (1, 128)];
            let [qkv, gate, alpha, conv, norm] =
                &sizes.map(|(rows, columns)| random_matrix(device, &mut self.random, rows, columns));
            let decay_rate = &device.upload(1, 48, vec![-0.1; 48]);
            let inputs =
                DeltaInputs { qkv, gate, alpha, beta: alpha, conv, decay_rate, dt_bias: decay_rate, norm, eps: 1e-6 };
            let mut step = |slot, start| {
                device.delta_net(&inputs, &mut cache, &[Span { rows, start, pages: &[], slot, tentative: 0 }])
            };
            (0..count).filter(|_| start > 0).for_each(|slot| drop(step(slot, 0)));
            let mut slots = (0..count).cycle();
            self.time(format!("DeltaNet x {rows}"), unit, amount, || slots.next().map(|slot| step(slot, start)))?;
        }
        Ok(())
    }

    fn sampling(&mut self) -> Result<()> {
        let device = self.device;
        let vocabulary = 248_320;
        let Some(sampling) = device.sampling() else { return Ok(()) };
        let rules = &[Rule {
            temperature: 0.05,
            top_k: 20,
            top_p: 0.95,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            adjustments: Vec::new(),
        }];
        let rows = &[Draw { rule: 0, noise: Noise::new(0, 0), guesses: 0..0 }];
        let draws = Draws { rows, rules, guesses: None, vocabulary, groups: None };
        let logits = random_matrix(device, &mut self.random, 1, vocabulary);
        self.time("sampling x 1".into(), Unit::Gigabytes, 4 * vocabulary, || {
            device.receive(device, &logits).map(|logits| sampling.choose(logits, &draws))
        })
    }
}
