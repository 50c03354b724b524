//! The language model's tensors as grids of colours, which shrink to the screen's width.

use std::collections::BTreeSet;

use qconv_format::{Role, Section, TensorEntry};
use qconv_kernels::DType;

use super::{error_percent, escape, percent};

/// How many columns have room for a label each on a phone.
const NARROW_LABELS: usize = 12;
const UNMEASURED: &str = "#dfe3e8";
/// In the order of [`DType::ALL`]: grey for exact types, then from blue to red as the bits fall.
const TYPE_COLOURS: [&str; DType::ALL.len()] = [
    "#dfe3e8", "#98a2b0", "#6f7a89", "#27408b", "#3b82c4", "#1f5fa8", "#5aa5d8", "#7cc4e8", "#9b8ad6", "#3fb8c4",
    "#6f5bb5", "#2f9e77", "#186048", "#9bd06b", "#ecd444", "#c9b52e", "#58b447", "#ee8a2f", "#f4ad6b", "#d96a1c",
    "#f0b400", "#c4302b", "#e8736e", "#d94f8a", "#a81d5e", "#e2482f", "#7d1420", "#4a0b13", "#2b060b",
];
pub const ERROR_COLOURS: [&str; 7] = ["#fff3b8", "#fdd87d", "#fbb04e", "#f5822f", "#e14e21", "#b51f1f", "#730d23"];

pub fn type_colour(dtype: DType) -> &'static str {
    TYPE_COLOURS[dtype as usize]
}

pub fn of_types(tensors: &[&TensorEntry]) -> String {
    let total: u64 = tensors.iter().map(|tensor| tensor.bytes()).sum();
    let key = |dtype: DType| {
        let of_type = || tensors.iter().filter(|tensor| tensor.dtype == dtype);
        let bytes: u64 = of_type().map(|tensor| tensor.bytes()).sum();
        let bits = 8.0 * bytes as f64 / of_type().map(|tensor| tensor.elements()).sum::<u64>() as f64;
        let label = format!("{dtype}, {bits:.2} bits, {} of the bytes", percent(bytes as f64 / total as f64));
        (bytes > 0).then_some((type_colour(dtype), label))
    };
    let legend: Vec<_> = DType::ALL.into_iter().filter_map(key).collect();
    let chart = chart("Type of each tensor", tensors, |tensor| type_colour(tensor.dtype), &legend);
    format!(
        "<h2>Type of each tensor</h2>\n<p>A type is the way in which weights are stored, with so many bits for each. \
         Each column is a layer, and each row a kind of tensor.</p>\n{chart}"
    )
}

/// Colours follow the logarithm of the error, from the model's least to its greatest.
pub fn of_errors(tensors: &[&TensorEntry]) -> String {
    const HEADING: &str = "Rounding error of each matrix";
    let errors = || tensors.iter().filter_map(|tensor| tensor.error).filter(|&error| error > 0.0);
    let Some((least, greatest)) = errors().reduce(f64::min).zip(errors().reduce(f64::max)) else {
        return String::new();
    };
    let steps = if least < greatest { ERROR_COLOURS.len() } else { 1 };
    let bound = |step: usize| greatest * (least / greatest).powf(1.0 - (step + 1) as f64 / steps as f64);
    let colour = |tensor: &TensorEntry| match tensor.error {
        Some(error) if error > 0.0 => ERROR_COLOURS[(0..steps - 1).filter(|&step| error > bound(step)).count()],
        _ => UNMEASURED,
    };
    let mut legend = vec![(UNMEASURED, "exact or not measured".to_owned())];
    legend.extend((0..steps).map(|step| (ERROR_COLOURS[step], format!("up to {}", error_percent(bound(step))))));
    let rounded: Vec<_> = tensors.iter().copied().filter(|tensor| tensor.role.is_quantizable()).collect();
    format!(
        "<h2>{HEADING}</h2>\n<p>The root mean square of what rounding changed, as a share of the original's. It is taken \
         of a matrix's output where GPTQ rounded it, and otherwise of its weights.</p>\n{}",
        chart(HEADING, &rounded, colour, &legend)
    )
}

fn section_label(section: Section) -> String {
    match section {
        Section::Embedding => "input".into(),
        Section::Layer(index) => index.to_string(),
        Section::Output => "output".into(),
        Section::Mtp => "MTP".into(),
        Section::Vision => "vision".into(),
    }
}

fn role_label(role: Role) -> String {
    serde_json::json!(role).as_str().unwrap_or_default().replace('_', " ")
}

/// A column for each layer and a row for each role.
fn chart(
    name: &str,
    tensors: &[&TensorEntry],
    colour: impl Fn(&TensorEntry) -> &'static str,
    legend: &[(&str, String)],
) -> String {
    let sections: BTreeSet<_> = tensors.iter().map(|tensor| tensor.section).collect();
    let roles: BTreeSet<_> = tensors.iter().map(|tensor| tensor.role).collect();
    // A grid counts from 1, and the labels come first.
    let column = |section| 2 + sections.range(..section).count();
    let row = |role| 2 + roles.range(..role).count();
    let step = sections.len().div_ceil(NARROW_LABELS).next_power_of_two();
    let column_label = |&section: &Section| {
        let has_room = step == 1 || matches!(section, Section::Layer(index) if index.is_multiple_of(step));
        let class = if has_room { "layer" } else { "layer crowded" };
        let label = section_label(section);
        format!("<div class=\"{class}\" style=\"grid-column: {}\"><span>{label}</span></div>\n", column(section))
    };
    let row_label =
        |&role: &Role| format!("<div class=\"role\" style=\"grid-row: {}\">{}</div>\n", row(role), role_label(role));
    let cell = |tensor: &&TensorEntry| {
        let place = format!("{} / {}", row(tensor.role), column(tensor.section));
        let error = tensor.error.map(|error| format!(", error {}", error_percent(error))).unwrap_or_default();
        let tip = escape(&format!("{}: {}{error}", tensor.name, tensor.dtype));
        format!("<i style=\"grid-area: {place}; background: {}\" title=\"{tip}\"></i>\n", colour(tensor))
    };
    let labels = sections.iter().map(column_label).chain(roles.iter().map(row_label));
    let cells: String = labels.chain(tensors.iter().map(cell)).collect();
    let key =
        |(colour, label): &(&str, String)| format!("<span><i style=\"background: {colour}\"></i>{label}</span>\n");
    let legend: String = legend.iter().map(key).collect();
    let columns = format!("max-content repeat({}, minmax(0, 2.5rem))", sections.len());
    format!(
        "<figure>\n<div class=\"chart\" style=\"grid-template-columns: {columns}\" role=\"img\" aria-label=\"{name}\">\n\
         {cells}</div>\n<figcaption>\n{legend}</figcaption>\n</figure>\n"
    )
}
