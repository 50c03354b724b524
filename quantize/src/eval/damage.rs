//! Finds where a damaged model departs from its base.
//!
//! Each part gets the base's input, since a layer that only magnifies earlier errors would otherwise take the blame.

use qconv_error::Result;
use qconv_format::{Damage, Section, SectionError, TensorSource};

use super::logits::{Comparison, Predictor, compare};
use crate::forward::{ActivationStore, Batches};
use crate::tensors::mean;

const MOST_NAMED: usize = 3;
/// A part with less than this share of the worst error is not worth naming.
const MINOR_SHARE: f64 = 0.25;

/// `None` for models whose layers do not pair up.
pub(crate) fn locate(batches: &Batches, model: &dyn TensorSource, base: &dyn TensorSource) -> Result<Option<Damage>> {
    let [shape, base_shape] =
        [model, base].map(|source| (source.architecture().hidden_size, source.architecture().layers.len()));
    if shape != base_shape {
        return Ok(None);
    }
    let mut stream = batches.embed(base)?;
    let mut worst = vec![SectionError { section: Section::Embedding, error: error(&batches.embed(model)?, &stream)? }];
    // Takes the base's stream through a section of the base, and gives what the model's section makes of it.
    let step = |section, stream: &mut ActivationStore| {
        let mut own = stream.duplicate(batches.folder)?;
        batches.advance(&batches.load(model, section)?, &mut own)?;
        batches.advance(&batches.load(base, section)?, stream).map(|()| own)
    };
    for section in (0..base.architecture().layers.len()).map(Section::Layer) {
        worst.push(SectionError { section, error: error(&step(section, &mut stream)?, &stream)? });
    }
    worst.sort_by(|a, b| b.error.total_cmp(&a.error));
    let least = MINOR_SHARE * worst[0].error;
    worst.retain(|part| part.error >= least);
    worst.truncate(MOST_NAMED);

    let own = step(Section::Output, &mut stream)?;
    let of_base = Predictor { source: base, states: &stream };
    let heads = compare(&**batches.device, of_base, &[Predictor { source: model, states: &own }], &[])?;
    Ok(Some(Damage { output_kld: mean(heads[0].iter().map(Comparison::kld)), worst }))
}

/// Relative for each token, so that attention sinks do not own the figure.
fn error(stream: &ActivationStore, base: &ActivationStore) -> Result<f64> {
    let values = stream.values()?;
    let base_values = base.values()?;
    let of_token = |(row, base): (&[f32], &[f32])| {
        let squared_error: f64 = row.iter().zip(base).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
        let squared_size: f64 = base.iter().map(|&value| f64::from(value).powi(2)).sum();
        if squared_size > 0.0 { (squared_error / squared_size).sqrt() } else { 0.0 }
    };
    Ok(mean(values.chunks(base.columns()).zip(base_values.chunks(base.columns())).map(of_token)))
}
