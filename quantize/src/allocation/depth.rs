//! What an error costs at each depth: later layers magnify that of some layers far more than that of others.
//!
//! Neighbours tell nothing about each other. In SmolLM2-1.7B, layer 7 has ten times the rate of layers 6 and 8.

/// A layer's rate rests on few tokens, so it may differ from the whole model's by at most this factor.
const MOST_DEVIATION: f64 = 8.0;

/// Each layer's nats per unit of error, over those of the whole model.
///
/// `klds` has the divergence when each layer alone is rounded, or is empty if that was not measured.
pub(crate) fn relative_rates(errors: &[f64], klds: &[f64]) -> Vec<f64> {
    let overall = klds.iter().sum::<f64>() / errors.iter().sum::<f64>();
    let rate = |(layer, error): (usize, &f64)| {
        let rate = klds.get(layer).map(|kld| kld / error / overall).filter(|rate| rate.is_finite());
        rate.map_or(1.0, |rate| rate.clamp(1.0 / MOST_DEVIATION, MOST_DEVIATION))
    };
    errors.iter().enumerate().map(rate).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_that_costs_more_for_its_error_gets_a_higher_rate() {
        assert_eq!(relative_rates(&[1.0, 2.0, 1.0], &[4.0, 2.0, 2.0]), [2.0, 0.5, 1.0]);
        assert_eq!(relative_rates(&[0.0, 1.0], &[0.0, 3.0]), [1.0, 1.0]);
        assert_eq!(relative_rates(&[1.0, 2.0], &[]), [1.0, 1.0]);
    }
}
