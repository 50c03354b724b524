//! Several models' quality side by side, as a table and as the page that `eval --html` writes.

use std::fmt::Write;

use qconv_format::{Quality, size};
use qconv_hub::{Measured, kld_plot};

use crate::report::{document, escape, percent, small_number};

type Cell = fn(&Quality) -> Option<String>;

/// A figure, and its standard error if it has one.
pub fn with_error(value: f64, error: Option<f64>, show: impl Fn(f64) -> String) -> String {
    error.map_or(show(value), |error| format!("{} ± {}", show(value), show(error)))
}

pub fn kld(value: f64, error: Option<f64>) -> String {
    with_error(value, error, |value| format!("{value:.5}"))
}

/// The headings, and then a row for each model. A column that no model has a figure for is left out.
fn cells(models: &[Measured]) -> Vec<Vec<String>> {
    let long = models.iter().find_map(|model| model.quality.as_ref()?.long_context.as_ref());
    let long = format!("at {} tokens", long.map_or(0, |long| long.context));
    let measured: [(&str, Cell); 6] = [
        ("KL divergence", |quality| Some(kld(quality.kld, quality.kld_error))),
        (&long, |quality| quality.long_context.as_ref().map(|long| kld(long.kld, long.kld_error))),
        ("99th percentile", |quality| Some(small_number(quality.kld_p99))),
        ("same best token", |quality| Some(with_error(quality.top1, quality.top1_error, percent))),
        ("perplexity", |quality| Some(format!("{:.3}", quality.perplexity))),
        ("MTP acceptance", |quality| quality.mtp_acceptance.map(percent)),
    ];
    let measured = measured
        .into_iter()
        .filter(|(_, cell)| models.iter().any(|model| model.quality.as_ref().and_then(cell).is_some()));
    let headings = ["model", "size", "bits"].into_iter().chain(measured.clone().map(|(heading, _)| heading));
    let row = |model: &Measured| {
        let figures = measured.clone().map(|(_, cell)| model.quality.as_ref().and_then(cell).unwrap_or("-".into()));
        [model.name.clone(), size(model.bytes), format!("{:.2}", model.bits_per_weight)]
            .into_iter()
            .chain(figures)
            .collect()
    };
    [headings.map(str::to_owned).collect()].into_iter().chain(models.iter().map(row)).collect()
}

fn caption(models: &[Measured]) -> String {
    let Some(quality) = models.iter().find_map(|model| model.quality.as_ref()) else { return String::new() };
    format!(
        "{} tokens were scored, on which the base has a perplexity of {:.3}. ± is one standard error.",
        quality.tokens, quality.base_perplexity
    )
}

pub fn table(models: &[Measured]) -> String {
    let rows = cells(models);
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let mut text = String::new();
    for row in &rows {
        let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:width$}", width = width(column)));
        let _ = writeln!(text, "{}", Vec::from_iter(cells).join("  ").trim_end());
    }
    format!("{text}{}\n", caption(models))
}

pub fn page(base: &str, models: &[Measured]) -> String {
    let row = |(index, cells): (usize, Vec<String>)| {
        let tag = if index == 0 { "th" } else { "td" };
        format!("<tr>{}</tr>\n", String::from_iter(cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell)))))
    };
    let rows = String::from_iter(cells(models).into_iter().enumerate().map(row));
    let body = format!(
        "<p>KL divergence, in nats, is how far a model's predictions are from the base's. Lower is better.</p>\n\
         <figure>{}</figure>\n<figure><table>\n{rows}</table></figure>\n<p>{}</p>\n",
        kld_plot(models),
        caption(models)
    );
    document(&format!("Models against {base}"), &body)
}
