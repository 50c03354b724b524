//! Routing, and linear layers by expert.

use std::ops::Range;

use anyhow::{Result, ensure};
use fastrand::Rng;
use qconv_kernels::{DType, Device, Precision, WeightShape};

use super::{Check, EXACT};
use crate::inputs::{random_matrix, random_weights, rows_of};

pub(super) fn checks() -> Vec<Check> {
    let mut all = vec![Check::new("experts: routing", EXACT, routing)];
    // Two rounded inputs follow one another, and a block type's random weights are far from centred.
    for (dtype, limit) in [(DType::Bf16, EXACT), (DType::Q4K, 1e-4)] {
        for (name, held) in [("all", 0..5), ("some", 1..4)] {
            let name = format!("experts: {name} of them, in {dtype}");
            all.push(Check::new(name, limit, move |device| mixture(device, dtype, held.clone())));
        }
    }
    all
}

fn routing(device: &dyn Device) -> Result<Vec<f32>> {
    let random = &mut Rng::with_seed(1);
    let tied = device.upload(3, 300, (0..900).map(|_| f32::from(random.i8(-40..40)) / 8.0).collect());
    let chosen = device.routes(&device.route(&tied, 8, None))?;
    let forced: Vec<u32> = (0..24).map(|visit| visit * 11).collect();
    let replayed = device.routes(&device.route(&tied, 8, Some(&forced)))?;
    ensure!(replayed.experts == forced, "forced experts were not taken");
    Ok(chosen.experts.iter().map(|&expert| expert as f32 / 256.0).chain(chosen.shares).chain(replayed.shares).collect())
}

fn mixture(device: &dyn Device, dtype: DType, held: Range<u32>) -> Result<Vec<f32>> {
    let random = &mut Rng::with_seed(7);
    let [up, down] = [256, 21].map(|rows| {
        let shape = WeightShape { experts: held.len(), rows, columns: 256 };
        random_weights(device, random, shape, dtype, Precision::Reduced)
    });
    let (up, down) = (up?, down?);
    let inputs = [5, 256, 21, 1].map(|columns| random_matrix(device, random, 19, columns));
    let run = |tokens: Range<usize>| {
        let [logits, input, shared, gate] = inputs.each_ref().map(|matrix| rows_of(device, matrix, tokens.clone()));
        let routing = device.route_among(&logits, 2, None, held.clone());
        let hidden = device.expert_linear(&input, &routing, &[&up]);
        let outputs = device.expert_linear(&hidden[0], &routing, &[&down]);
        device.download(&device.combine(&outputs[0], &routing, &shared, &gate))
    };
    let together = run(0..19)?;
    for tokens in [0..1, 3..7, 9..16] {
        let expected = &together[21 * tokens.start..21 * tokens.end];
        ensure!(run(tokens.clone())? == expected, "a batch of {} gives other bits than one of 19", tokens.len());
    }
    Ok(together)
}
