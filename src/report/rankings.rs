//! The tensors that cost most, in accuracy and in bytes.

use qconv_format::{TensorEntry, size};

use super::{error_percent, escape, percent};

const PLACES: usize = 10;

pub fn section(tensors: &[&TensorEntry]) -> String {
    let errors = ranking(tensors, |tensor| tensor.error.unwrap_or(0.0), error_percent);
    let errors = errors.map_or("<p>No rounding error is recorded.</p>\n".into(), |list| {
        format!(
            "<p>Rounding error is how much a matrix's output changed, as a share of that output (root mean square). \
             Without calibration data it is that of the weights. A model magnifies some errors more than others. \
             <code>quantize --set 'NAME=q8_0'</code> keeps a matrix more exact.</p>\n{list}"
        )
    });
    let total = tensors.iter().map(|tensor| tensor.bytes() as f64).sum::<f64>();
    let share = |bytes: f64| format!("{}, {}", size(bytes as u64), percent(bytes / total));
    let sizes = ranking(tensors, |tensor| tensor.bytes() as f64, share).unwrap_or_default();
    format!(
        "<h2>Tensors that cost most</h2>\n<div class=\"rankings\">\n<section>\n<h3>In accuracy</h3>\n{errors}</section>\n\
         <section>\n<h3>In bytes</h3>\n<p>Each one's size, and its share of the language model.</p>\n{sizes}</section>\n\
         </div>\n"
    )
}

/// `None` if nothing has a cost.
fn ranking(tensors: &[&TensorEntry], cost: fn(&TensorEntry) -> f64, show: impl Fn(f64) -> String) -> Option<String> {
    let mut ranked = Vec::from_iter(tensors.iter().filter(|tensor| cost(tensor) > 0.0));
    ranked.sort_by(|one, other| cost(other).total_cmp(&cost(one)));
    let most = cost(ranked.first()?);
    let item = |tensor: &&TensorEntry| {
        let name = escape(&tensor.name);
        let bar = format!("<i style=\"width: {}\"></i>", percent(cost(tensor) / most));
        format!("<li><b>{}</b>{name} <small>{}</small>{bar}</li>\n", show(cost(tensor)), tensor.dtype)
    };
    Some(format!("<ol>\n{}</ol>\n", String::from_iter(ranked.into_iter().take(PLACES).map(item))))
}
