//! The page that `inspect --html` writes: one file, with no scripts and no outside requests.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use qconv_error::Result;
use qconv_format::{Manifest, Provenance, Quality, Role, Section, StagedFile, TensorEntry, size};
use qconv_kernels::DType;
use qconv_runtime::destination;

const STYLE: &str = "\
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2430; background: #fff }
body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h1, td, dd { overflow-wrap: anywhere }
h2 { margin-top: 2.2rem; font-size: 1.15rem }
dl { display: flex; flex-wrap: wrap; gap: .6rem }
dl div { background: #f2f4f7; border-radius: 6px; padding: .5rem .9rem }
dt { font-size: .8rem; color: #556 }
dd { margin: 0; font-size: 1.2rem }
figure { margin: 0; overflow-x: auto }
figcaption span { display: inline-block; margin: .3rem 1rem 0 0; font-size: .85rem }
figcaption i { display: inline-block; width: .9em; height: .9em; margin-right: .3em; vertical-align: -.1em }
table { border-collapse: collapse; width: 100%; font-size: .85rem }
th, td { text-align: left; vertical-align: top; padding: .2rem .6rem; border-bottom: 1px solid #e3e6eb }
";

const ROW_HEIGHT: usize = 16;
const LABEL_WIDTH: usize = 140;
const HEADING_HEIGHT: usize = 44;
const UNMEASURED: &str = "#dfe3e8";
/// In the order of [`DType::ALL`]: grey for exact types, then from blue to red as the bits fall.
const TYPE_COLOURS: [&str; DType::ALL.len()] = [
    "#dfe3e8", "#98a2b0", "#6f7a89", "#27408b", "#3b82c4", "#1f5fa8", "#5aa5d8", "#7cc4e8", "#9b8ad6", "#3fb8c4",
    "#6f5bb5", "#2f9e77", "#186048", "#9bd06b", "#ecd444", "#c9b52e", "#58b447", "#ee8a2f", "#f4ad6b", "#d96a1c",
    "#f0b400", "#c4302b", "#e8736e", "#d94f8a", "#a81d5e", "#e2482f", "#7d1420", "#4a0b13", "#2b060b",
];
const ERROR_COLOURS: [&str; 7] = ["#fff3b8", "#fdd87d", "#fbb04e", "#f5822f", "#e14e21", "#b51f1f", "#730d23"];

pub fn page(manifest: &Manifest) -> String {
    let language: Vec<_> = manifest.tensors.iter().filter(|tensor| tensor.section != Section::Vision).collect();
    let body = [
        summary(manifest),
        type_chart(&language),
        error_chart(&language),
        provenance_table(&manifest.provenance),
        tensor_table(&manifest.tensors),
    ];
    document(manifest.provenance.repository.as_deref().unwrap_or("qconv model"), &body.concat())
}

pub fn document(title: &str, body: &str) -> String {
    let title = escape(title);
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=\"viewport\" content=\"width=device-width\">\n\
         <title>{title}</title>\n<style>\n{STYLE}</style>\n<h1>{title}</h1>\n{body}</html>\n"
    )
}

/// Writes a page, unless that would replace one of the `inputs`, or another file without `force`.
pub fn save(path: &Path, page: &str, inputs: &[PathBuf], force: bool) -> Result<()> {
    destination::check(path, inputs, Some(force))?;
    let mut file = StagedFile::create(path, page.len() as u64, force)?;
    file.write(page.as_bytes())?;
    file.commit().map(drop)
}

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// Three significant digits.
pub fn small_number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        ..1e-4 => format!("{value:.2e}"),
        magnitude => format!("{value:.*}", (2.0 - magnitude.log10().floor()) as usize),
    }
}

fn summary(manifest: &Manifest) -> String {
    let mut figures = vec![
        ("Language model", size(manifest.language_bytes())),
        ("Bits per weight", format!("{:.2}", manifest.bits_per_weight())),
        ("Weights", format!("{:.1} million", manifest.language_weights() as f64 / 1e6)),
    ];
    figures.extend(manifest.architecture.vision.map(|_| ("Vision tower", size(manifest.vision_bytes()))));
    figures.extend(manifest.quality.as_ref().map_or(vec![("Quality", "not measured".into())], quality_figures));
    let tiles: String =
        figures.iter().map(|(name, value)| format!("<div><dt>{name}</dt><dd>{value}</dd></div>\n")).collect();
    let damage = manifest.quality.as_ref().and_then(Quality::damage_report);
    let damage = damage.map(|report| format!("<p><strong>This model is damaged.</strong> {report}</p>\n"));
    format!("{}<dl>\n{tiles}</dl>\n", damage.unwrap_or_default())
}

fn quality_figures(quality: &Quality) -> Vec<(&'static str, String)> {
    let mut figures = vec![
        ("Mean KL divergence", small_number(quality.kld)),
        ("99th percentile", small_number(quality.kld_p99)),
        ("Same best token", percent(quality.top1)),
        ("Perplexity (source)", format!("{:.2} ({:.2})", quality.perplexity, quality.base_perplexity)),
    ];
    figures.extend(quality.long_context.as_ref().map(|long| ("At a long context", small_number(long.kld))));
    if let Some(acceptance) = quality.mtp_acceptance {
        let base = quality.base_mtp_acceptance.map_or("none".into(), percent);
        figures.push(("MTP acceptance (source)", format!("{} ({base})", percent(acceptance))));
    }
    figures.push(("Tokens scored", quality.tokens.to_string()));
    figures
}

fn type_colour(dtype: DType) -> &'static str {
    TYPE_COLOURS[dtype as usize]
}

fn type_chart(tensors: &[&TensorEntry]) -> String {
    let total: u64 = tensors.iter().map(|tensor| tensor.bytes()).sum();
    let key = |dtype: DType| {
        let bytes: u64 = tensors.iter().filter(|tensor| tensor.dtype == dtype).map(|tensor| tensor.bytes()).sum();
        (bytes > 0)
            .then(|| (type_colour(dtype), format!("{dtype}, {} of the bytes", percent(bytes as f64 / total as f64))))
    };
    let legend: Vec<_> = DType::ALL.into_iter().filter_map(key).collect();
    chart("Type of each tensor", tensors, |tensor| type_colour(tensor.dtype), &legend)
}

/// Colours follow the logarithm of the error, from the model's least to its greatest.
fn error_chart(tensors: &[&TensorEntry]) -> String {
    let errors = || tensors.iter().filter_map(|tensor| tensor.error).filter(|&error| error > 0.0);
    let Some((least, greatest)) = errors().reduce(f64::min).zip(errors().reduce(f64::max)) else {
        return "<p>No rounding error is recorded.</p>\n".to_owned();
    };
    let steps = if least < greatest { ERROR_COLOURS.len() } else { 1 };
    let bound = |step: usize| greatest * (least / greatest).powf(1.0 - (step + 1) as f64 / steps as f64);
    let colour = |tensor: &TensorEntry| match tensor.error {
        Some(error) if error > 0.0 => ERROR_COLOURS[(0..steps - 1).filter(|&step| error > bound(step)).count()],
        _ => UNMEASURED,
    };
    let mut legend = vec![(UNMEASURED, "exact or not measured".to_owned())];
    legend.extend((0..steps).map(|step| (ERROR_COLOURS[step], format!("up to {}", small_number(bound(step))))));
    let rounded: Vec<_> = tensors.iter().copied().filter(|tensor| tensor.role.is_quantizable()).collect();
    chart("Relative error of each matrix", &rounded, colour, &legend)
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
    heading: &str,
    tensors: &[&TensorEntry],
    colour: impl Fn(&TensorEntry) -> &'static str,
    legend: &[(&str, String)],
) -> String {
    let sections: BTreeSet<_> = tensors.iter().map(|tensor| tensor.section).collect();
    let roles: BTreeSet<_> = tensors.iter().map(|tensor| tensor.role).collect();
    let column_width = (940 / sections.len().max(1)).clamp(12, 40);
    let left = |section| LABEL_WIDTH + column_width * sections.range(..section).count();
    let top = |role| HEADING_HEIGHT + ROW_HEIGHT * roles.range(..role).count();
    let column_label = |&section: &Section| {
        let x = left(section) + column_width / 2 + 3;
        let y = HEADING_HEIGHT - 4;
        format!("<text transform=\"translate({x} {y}) rotate(-90)\">{}</text>\n", section_label(section))
    };
    let row_label = |&role: &Role| {
        let x = LABEL_WIDTH - 6;
        let y = top(role) + ROW_HEIGHT - 5;
        format!("<text x=\"{x}\" y=\"{y}\" text-anchor=\"end\">{}</text>\n", role_label(role))
    };
    let cell = |tensor: &&TensorEntry| {
        let x = left(tensor.section);
        let y = top(tensor.role);
        let width = column_width - 1;
        let height = ROW_HEIGHT - 1;
        let error = tensor.error.map(|error| format!(", error {}", small_number(error))).unwrap_or_default();
        let fill = colour(tensor);
        let tip = escape(&format!("{}: {}{error}", tensor.name, tensor.dtype));
        format!(
            "<rect x=\"{x}\" y=\"{y}\" width=\"{width}\" height=\"{height}\" fill=\"{fill}\"><title>{tip}</title></rect>\n"
        )
    };
    let labels = sections.iter().map(column_label).chain(roles.iter().map(row_label));
    let shapes: String = labels.chain(tensors.iter().map(cell)).collect();
    let key =
        |(colour, label): &(&str, String)| format!("<span><i style=\"background: {colour}\"></i>{label}</span>\n");
    let legend: String = legend.iter().map(key).collect();
    let width = LABEL_WIDTH + column_width * sections.len();
    let height = HEADING_HEIGHT + ROW_HEIGHT * roles.len();
    format!(
        "<h2>{heading}</h2>\n<figure>\n<svg width=\"{width}\" height=\"{height}\" font-size=\"11\" role=\"img\" \
         aria-label=\"{heading}\">\n\
         {shapes}</svg>\n<figcaption>\n{legend}</figcaption>\n</figure>\n"
    )
}

fn table_row(tag: &str, cells: &[&str]) -> String {
    let cells: String = cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell))).collect();
    format!("<tr>{cells}</tr>\n")
}

fn provenance_table(provenance: &Provenance) -> String {
    let mut rows = table_row("td", &["qconv version", &provenance.qconv_version]);
    rows.extend(provenance.commit.iter().map(|commit| table_row("td", &["source commit", commit])));
    for (option, value) in &provenance.recipe {
        rows += &table_row("td", &[option, &value.as_str().map_or_else(|| value.to_string(), str::to_owned)]);
    }
    if let Some(calibration) = &provenance.calibration {
        let tokens = format!("{} ({:.1} per column)", calibration.tokens, calibration.tokens_per_column);
        let uncalibrated =
            if calibration.uncalibrated.is_empty() { "none".into() } else { calibration.uncalibrated.join(", ") };
        rows += &table_row("td", &["calibration tokens", &tokens]);
        rows += &table_row("td", &["tensors without calibration", &uncalibrated]);
        rows += &table_row("td", &["experts with a pooled estimate", &calibration.pooled_experts.to_string()]);
    }
    format!("<h2>How it was made</h2>\n<table>\n{rows}</table>\n")
}

fn tensor_table(tensors: &[TensorEntry]) -> String {
    let row = |tensor: &TensorEntry| {
        let shape = tensor.shape.iter().map(usize::to_string).collect::<Vec<_>>().join(" × ");
        let error = tensor.error.map(small_number).unwrap_or_default();
        table_row("td", &[&tensor.name, &shape, tensor.dtype.name(), &size(tensor.bytes()), &error, &tensor.reason])
    };
    let heading = table_row("th", &["Name", "Shape", "Type", "Size", "Error", "Why"]);
    format!("<h2>Tensors</h2>\n<table>\n{heading}{}</table>\n", tensors.iter().map(row).collect::<String>())
}

#[cfg(test)]
mod tests {
    use qconv_convert::synthetic::tiny_moe;
    use qconv_format::{Calibration, FORMAT_VERSION, Fingerprint, TensorSpec};

    use super::*;

    fn manifest() -> Manifest {
        let entry = |TensorSpec { name, section, role, shape }| TensorEntry {
            name,
            section,
            role,
            shape,
            dtype: if role.is_quantizable() { DType::Q4K } else { DType::F32 },
            shard: String::new(),
            offset: 0,
            sha256: String::new(),
            reason: String::new(),
            error: role.is_quantizable().then_some(0.01),
        };
        Manifest {
            format_version: FORMAT_VERSION,
            requires: Vec::new(),
            architecture: tiny_moe(),
            provenance: Provenance::default(),
            quality: Some(Quality { kld: 0.012345, mtp_acceptance: Some(0.75), ..Quality::default() }),
            shards: Vec::new(),
            files: Vec::new(),
            tensors: tiny_moe().tensors().into_iter().map(entry).collect(),
            fingerprint: Fingerprint::default(),
        }
    }

    /// The colour of a tensor's cell in each chart.
    fn colours<'a>(page: &'a str, name: &str) -> Vec<&'a str> {
        let cells = page.lines().filter(|line| line.contains(&format!("<title>{name}: ")));
        cells.map(|cell| &cell.split_once("fill=\"").unwrap().1[..7]).collect()
    }

    #[test]
    fn every_tensor_has_a_cell_of_its_own_in_the_right_colours() {
        let mut manifest = manifest();
        manifest.tensors[0].dtype = DType::Q2K;
        manifest.tensors[0].error = Some(0.3);
        let page = page(&manifest);
        assert_eq!(colours(&page, "token_embd.weight"), [type_colour(DType::Q2K), ERROR_COLOURS[6]]);
        assert_eq!(colours(&page, "blk.3.ffn_up_exps.weight"), [type_colour(DType::Q4K), ERROR_COLOURS[0]]);
        assert_eq!(colours(&page, "output_norm.weight"), [type_colour(DType::F32)]);
        let cells = page.split_once("</svg>").unwrap().0.lines().filter(|line| line.starts_with("<rect"));
        let places: BTreeSet<_> = cells.map(|cell| cell.split_once(" width").unwrap().0).collect();
        assert_eq!(places.len(), manifest.tensors.len());
        assert!(["<dd>0.0123</dd>", "75.0% (none)", "up to 0.300"].iter().all(|figure| page.contains(figure)));
    }

    #[test]
    fn equal_or_absent_errors_make_a_sensible_page() {
        let mut manifest = manifest();
        assert_eq!(page(&manifest).matches("up to 0.0100").count(), 1);
        manifest.quality = None;
        manifest.tensors.iter_mut().for_each(|tensor| tensor.error = None);
        let page = page(&manifest);
        assert!(page.contains("not measured") && page.contains("No rounding error") && !page.contains("NaN"));
    }

    #[test]
    fn the_manifests_text_stays_text() {
        let mut manifest = manifest();
        let text = "<script>\"&".to_owned();
        manifest.tensors[0].name = text.clone();
        manifest.tensors[0].reason = text.clone();
        manifest.provenance = Provenance {
            repository: Some(text.clone()),
            commit: Some(text.clone()),
            recipe: [(text.clone(), text.clone().into())].into_iter().collect(),
            calibration: Some(Calibration { uncalibrated: vec![text.clone()], ..Calibration::default() }),
            qconv_version: text,
            ..Provenance::default()
        };
        let page = page(&manifest);
        assert_eq!(page.matches("&lt;script&gt;&quot;&amp;").count(), 11);
        assert!(["<script", "src=", "href=", "url(", "://"].iter().all(|markup| !page.contains(markup)));
    }
}
