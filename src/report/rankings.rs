//! The tensors that cost most, in accuracy and in bytes.

use qconv_format::{Section, TensorEntry, size};

use super::{error_percent, escape, percent};

const PLACES: usize = 10;

pub fn section(tensors: &[&TensorEntry]) -> String {
    format!(
        "<h2>Tensors that cost most</h2>\n<div class=\"rankings\">\n\
         <section>\n<h3>In accuracy</h3>\n{}</section>\n<section>\n<h3>In bytes</h3>\n{}</section>\n</div>\n",
        by_accuracy(tensors),
        by_size(tensors)
    )
}

/// Rounding errors come second, since `quantize` puts the largest ones where they matter least.
fn by_accuracy(tensors: &[&TensorEntry]) -> String {
    // The MTP head changes no reply.
    let tensors = Vec::from_iter(tensors.iter().copied().filter(|tensor| tensor.section != Section::Mtp));
    let divergences =
        ranking(&tensors, |tensor| tensor.predicted_kld().unwrap_or(0.0), |kld| format!("{kld:.1e} nats"));
    let errors = || ranking(&tensors, |tensor| tensor.error.unwrap_or(0.0), error_percent);
    let (measure, list) = if let Some(list) = divergences {
        ("The KL divergence that rounding each matrix was predicted to add, when its type was chosen.", list)
    } else if let Some(list) = errors() {
        ("The largest rounding errors. Their effect on predictions differs, and is not recorded for this model.", list)
    } else {
        return "<p>No rounding error is recorded.</p>\n".into();
    };
    format!("<p>{measure} <code>quantize --set 'NAME=q8_0'</code> keeps a matrix more exact.</p>\n{list}")
}

fn by_size(tensors: &[&TensorEntry]) -> String {
    let total = tensors.iter().map(|tensor| tensor.bytes() as f64).sum::<f64>();
    let share = |bytes: f64| format!("{}, {}", size(bytes as u64), percent(bytes / total));
    let list = ranking(tensors, |tensor| tensor.bytes() as f64, share).unwrap_or_default();
    format!("<p>Each one's size, and its share of the language model.</p>\n{list}")
}

/// `None` if nothing has a cost.
fn ranking(tensors: &[&TensorEntry], cost: fn(&TensorEntry) -> f64, show: impl Fn(f64) -> String) -> Option<String> {
    let mut ranked = Vec::from_iter(tensors.iter().filter(|tensor| cost(tensor) > 0.0));
    ranked.sort_by(|one, other| cost(other).total_cmp(&cost(one)));
    let most = cost(ranked.first()?);
    let item = |tensor: &&TensorEntry| {
        let name = escape(tensor.name.trim_end_matches(".weight"));
        let bar = format!("<i style=\"width: {}\"></i>", percent(cost(tensor) / most));
        format!("<li><b>{}</b>{name} <small>{}</small>{bar}</li>\n", show(cost(tensor)), tensor.dtype)
    };
    Some(format!("<ol>\n{}</ol>\n", String::from_iter(ranked.into_iter().take(PLACES).map(item))))
}
