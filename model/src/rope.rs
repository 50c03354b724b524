//! Rotary position angles: RoPE (Su et al. 2021, arXiv:2104.09864), scaled by YaRN (Peng et al. 2023,
//! arXiv:2309.00071).

use std::f64::consts::TAU;

use qconv_format::{Rope, RopeScaling};
use qconv_kernels::{Inference, Matrix, Recycled};

use crate::vision::Position;

/// YaRN leaves alone the pairs that turn more often than the first of these over the original context, and fully
/// stretches those that turn less often than the second.
const YARN_TURNS: (f64, f64) = (32.0, 1.0);

#[derive(Clone)]
pub(crate) struct Rotary {
    frequencies: Vec<f32>,
    /// Which of a position's axes each pair turns with.
    axes: Vec<usize>,
    amplitude: f32,
}

/// The angle by which each pair of a head's dimensions turns from one token to the next.
pub fn rope_frequencies(rope: &Rope) -> Vec<f32> {
    Rotary::new(rope).frequencies
}

impl Rotary {
    pub(crate) fn new(rope: &Rope) -> Self {
        let pairs = rope.dims / 2;
        let frequencies = (0..pairs).map(|pair| {
            let frequency = rope.theta.powf(-(pair as f64) / pairs as f64);
            let (factor, stretched) = match rope.scaling {
                None => (1.0, 0.0),
                Some(RopeScaling::Linear { factor }) => (factor, 1.0),
                Some(RopeScaling::Yarn { factor, original_context }) => {
                    let pair_turning =
                        |turns: f64| pairs as f64 * (original_context as f64 / (TAU * turns)).log(rope.theta);
                    let low = pair_turning(YARN_TURNS.0).floor().max(0.0);
                    let high = pair_turning(YARN_TURNS.1).ceil().min(rope.dims as f64 - 1.0);
                    (factor, (pair as f64 - low) / (high - low).max(0.001))
                }
                Some(RopeScaling::Llama3 { factor, original_context, low_frequency_factor, high_frequency_factor }) => {
                    let turns = original_context as f64 * frequency / TAU;
                    (factor, (high_frequency_factor - turns) / (high_frequency_factor - low_frequency_factor))
                }
            };
            let stretched = stretched.clamp(0.0, 1.0);
            (frequency * (1.0 - stretched + stretched / factor)) as f32
        });
        let amplitude = match rope.scaling {
            Some(RopeScaling::Yarn { factor, .. }) if factor > 1.0 => 1.0 + 0.1 * factor.ln(),
            _ => 1.0,
        };
        // Pairs take the axes in turn, until a section is used up.
        let sections = rope.sections.unwrap_or_default();
        let axes = (0..pairs).map(|pair| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 });
        Self { frequencies: frequencies.collect(), axes: axes.collect(), amplitude: amplitude as f32 }
    }

    /// A row of cosines and sines for each position.
    pub(crate) fn table(&self, device: &dyn Inference, positions: impl Iterator<Item = Position>) -> Matrix {
        let columns = 2 * self.frequencies.len();
        let mut values = Recycled::with_capacity(positions.size_hint().0 * columns);
        for position in positions {
            let angles =
                self.frequencies.iter().zip(&self.axes).map(|(frequency, &axis)| position[axis] as f32 * frequency);
            values.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|value| value * self.amplitude));
        }
        device.upload(values.len() / columns, columns, values.into())
    }
}
