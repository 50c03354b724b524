//! Routing, and linear layers by expert.

use std::ops::Range;

use fastrand::Rng;
use qconv_error::{Result, ensure};
use qconv_kernels::{DType, Device, Mixture, Precision, WeightShape};

use super::{Check, EXACT};
use crate::inputs::{random_matrix, random_weights, rows_of};

pub(super) fn checks() -> Vec<Check> {
    let mut all = vec![Check::new("experts: routing", EXACT, routing)];
    // Two rounded inputs follow one another, and a block type's random weights are far from centred.
    for (dtype, limit) in [(DType::Bf16, EXACT), (DType::Q4K, 1e-4), (DType::Trellis4, 3e-4)] {
        for (name, held) in [("all", 0..5), ("some", 1..4)] {
            let name = format!("experts: {name} of them, in {dtype}");
            all.push(Check::new(name, limit, move |device| mixture(device, dtype, held.clone())));
        }
    }
    let mixtures = [
        (DType::Q4K, DType::Q4K, DType::F32),
        (DType::Q4_0, DType::Bf16, DType::Bf16),
        (DType::Q4_0, DType::F16, DType::F16),
    ];
    for (routed, shared, routing) in mixtures {
        let name = format!("experts: a whole mixture in {routed}, with a shared one in {shared}");
        // The gated products have long tails, so rounding them costs 1e-4, on top of three times 1.6e-5.
        all.push(Check::new(name, 2e-4, move |device| whole_mixture(device, routed, shared, routing)));
    }
    all
}

fn routing(device: &dyn Device) -> Result<Vec<f32>> {
    let random = &mut Rng::with_seed(1);
    let logits: Vec<f32> = (0..900).map(|_| f32::from(random.i8(-40..40)) / 8.0).collect();
    let tied = device.upload(3, 300, logits.clone());
    let chosen = device.routes(&device.route(&tied, 8, None))?;
    let forced: Vec<u32> = (0..24).map(|visit| visit * 11).collect();
    let replayed = device.routes(&device.route(&tied, 8, Some(&forced)))?;
    ensure!(replayed.experts == forced, "forced experts were not taken");
    // The CPU routes with the same code as the reference, so these are also held to the definition.
    for (logits, experts) in logits.chunks(300).zip(chosen.experts.chunks(8)) {
        let rank = |&expert: &u32| {
            let own = logits.get(expert as usize).copied().unwrap_or(f32::MIN);
            (0..).zip(logits).filter(|&(other, &logit)| logit > own || logit == own && other < expert).count()
        };
        ensure!(experts.iter().map(rank).eq(0..8), "the experts are not the best, with ties to the lower number");
    }
    for routes in [&chosen, &replayed] {
        for ((logits, experts), shares) in logits.chunks(300).zip(routes.experts.chunks(8)).zip(routes.shares.chunks(8))
        {
            let weights: Vec<f64> = experts.iter().map(|&expert| f64::from(logits[expert as usize]).exp()).collect();
            let total: f64 = weights.iter().sum();
            let is_right = |(&share, weight): (&f32, &f64)| (f64::from(share) * total / weight - 1.0).abs() < 1e-5;
            ensure!(shares.iter().zip(&weights).all(is_right), "the shares are not a softmax over the chosen");
        }
    }
    Ok(chosen.experts.iter().map(|&expert| expert as f32 / 256.0).chain(chosen.shares).chain(replayed.shares).collect())
}

fn mixture(device: &dyn Device, dtype: DType, held: Range<u32>) -> Result<Vec<f32>> {
    let random = &mut Rng::with_seed(7);
    let outputs = 21usize.next_multiple_of(dtype.tile_rows());
    let [up, down] = [256, outputs].map(|rows| {
        let shape = WeightShape { experts: held.len(), rows, columns: 256 };
        random_weights(device, random, shape, dtype, Precision::Reduced)
    });
    let [up, down] = [up?, down?];
    let inputs = [5, 256, outputs, 1].map(|columns| random_matrix(device, random, 19, columns));
    let run = |tokens: Range<usize>| {
        let [logits, input, shared, gate] = inputs.each_ref().map(|matrix| rows_of(device, matrix, tokens.clone()));
        let routing = device.route_among(&logits, 2, None, held.clone());
        let hidden = device.expert_linear(&input, &routing, &[&up]);
        let routed = device.expert_linear(&hidden[0], &routing, &[&down]);
        device.download(&device.combine(&routed[0], &routing, &shared, &gate))
    };
    let together = run(0..19)?;
    for tokens in [0..1, 3..7, 9..16] {
        let expected = &together[outputs * tokens.start..outputs * tokens.end];
        ensure!(run(tokens.clone())? == expected, "a batch of {} gives other bits than one of 19", tokens.len());
    }
    Ok(together)
}

/// A device that has one operation for all of it must give the bits and the routes of the separate ones.
fn whole_mixture(device: &dyn Device, routed: DType, shared: DType, routing: DType) -> Result<Vec<f32>> {
    const HIDDEN: usize = 1024;
    const WIDTH: usize = 32;
    let random = &mut Rng::with_seed(8);
    let mut load = |experts, rows, columns, dtype| {
        random_weights(device, random, WeightShape { experts, rows, columns }, dtype, Precision::Reduced)
    };
    let [router, shared_gate] = [&load(1, 4, HIDDEN, routing)?, &load(1, 1, HIDDEN, routing)?];
    let down = DType::Q8_0;
    let experts = [&load(4, WIDTH, HIDDEN, routed)?, &load(4, WIDTH, HIDDEN, routed)?, &load(4, HIDDEN, WIDTH, down)?];
    let shared_expert =
        [&load(1, WIDTH, HIDDEN, shared)?, &load(1, WIDTH, HIDDEN, routed)?, &load(1, HIDDEN, WIDTH, down)?];
    let norm = &random_matrix(device, random, 1, HIDDEN);
    let mixture = Mixture { norm, eps: 1e-6, router, active: 2, experts, shared_expert, shared_gate };
    let mut results = Vec::new();
    for tokens in [1, 3, 9] {
        let mut sum = random_matrix(device, random, tokens, HIDDEN);
        let mut at_once = rows_of(device, &sum, 0..tokens);
        let input = device.rms_norm(&sum, norm, mixture.eps);
        let logits = device.linear(&input, &[router, shared_gate]);
        let routing = device.route(&logits[0], mixture.active, None);
        let [routed, shared] =
            [device.expert_linear(&input, &routing, &experts[..2]), device.linear(&input, &shared_expert[..2])]
                .map(|projected| device.swiglu(&projected[0], &projected[1]));
        let routed = device.expert_linear(&routed, &routing, &experts[2..]);
        let shared = device.linear(&shared, &shared_expert[2..]);
        let output = device.combine(&routed[0], &routing, &shared[0], &logits[1]);
        device.add(&mut sum, &output);
        if let Some(own) = device.add_mixture(&mut at_once, &mixture, None) {
            ensure!(device.routes(&own)? == device.routes(&routing)?, "one operation routes {tokens} tokens otherwise");
            ensure!(
                device.download(&at_once)? == device.download(&sum)?,
                "one operation gives {tokens} tokens other bits"
            );
        }
        results.extend(device.download(&output)?);
    }
    Ok(results)
}
