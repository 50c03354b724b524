//! The page that `inspect --html` writes: one file, with no scripts and no outside requests.

mod charts;
mod figures;
mod rankings;

use std::path::{Path, PathBuf};

use qconv_error::Result;
use qconv_format::{Manifest, Provenance, Section, StagedFile, TensorEntry, size};
use qconv_runtime::destination;

const STYLE: &str = include_str!("style.css");

/// `traits` are a line that says what kind of model it is.
pub fn page(name: &str, traits: &str, manifest: &Manifest) -> String {
    let language: Vec<_> = manifest.tensors.iter().filter(|tensor| tensor.section != Section::Vision).collect();
    let body = [
        format!("<p>{}</p>\n", escape(traits)),
        figures::tiles(manifest),
        rankings::section(&language),
        charts::of_types(&language),
        charts::of_errors(&language),
        provenance_table(&manifest.provenance),
        tensor_table(&manifest.tensors),
    ];
    document(name, &body.concat())
}

pub fn document(title: &str, body: &str) -> String {
    let title = escape(title);
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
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

fn error_percent(error: f64) -> String {
    format!("{}%", small_number(100.0 * error))
}

fn table_row(tag: &str, cells: &[&str]) -> String {
    let cells: String = cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell))).collect();
    format!("<tr>{cells}</tr>\n")
}

fn provenance_table(provenance: &Provenance) -> String {
    let mut rows = table_row("td", &["qconv version", &provenance.qconv_version]);
    rows.extend(provenance.repository.iter().map(|repository| table_row("td", &["source", repository])));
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
    format!("<h2>How it was made</h2>\n<table class=\"facts\">\n{rows}</table>\n")
}

fn tensor_table(tensors: &[TensorEntry]) -> String {
    let row = |tensor: &TensorEntry| {
        let shape = tensor.shape.iter().map(usize::to_string).collect::<Vec<_>>().join(" × ");
        let error = tensor.error.map(error_percent).unwrap_or_default();
        table_row("td", &[&tensor.name, &shape, tensor.dtype.name(), &size(tensor.bytes()), &error, &tensor.reason])
    };
    let heading = table_row("th", &["Name", "Shape", "Type", "Size", "Error", "Why this type"]);
    let rows = String::from_iter(tensors.iter().map(row));
    format!(
        "<h2>Tensors</h2>\n<details>\n<summary>All {}, with the reason for each one's type</summary>\n\
         <table class=\"rows\">\n{heading}{rows}</table>\n</details>\n",
        tensors.len()
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use qconv_convert::synthetic::tiny_moe;
    use qconv_format::{Calibration, FORMAT_VERSION, Fingerprint, Quality, TensorSpec};
    use qconv_kernels::DType;

    use super::charts::{ERROR_COLOURS, type_colour};
    use super::*;

    fn page(manifest: &Manifest) -> String {
        super::page(manifest.provenance.repository.as_deref().unwrap_or("model"), &manifest.tensors[0].reason, manifest)
    }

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
        let cells = page.lines().filter(|line| line.contains(&format!("title=\"{name}: ")));
        cells.map(|cell| &cell.split_once("background: ").unwrap().1[..7]).collect()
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
        let cells = page.split_once("<figcaption>").unwrap().0.lines().filter(|line| line.contains("grid-area"));
        let places: BTreeSet<_> = cells.map(|cell| cell.split_once(';').unwrap().0).collect();
        assert_eq!(places.len(), manifest.tensors.len());
        assert!(["<dd>0.0123 nats</dd>", "<dd>75.0%</dd>", "up to 30.0%"].iter().all(|figure| page.contains(figure)));
    }

    #[test]
    fn the_ten_tensors_with_the_most_error_and_the_most_bytes_are_ranked() {
        let mut manifest = manifest();
        let of_mtp_head = ("blk.3.attn_v.weight", 0.5);
        for (name, error) in [("blk.1.ffn_up_exps.weight", 0.02), ("blk.2.attn_v.weight", 0.2), of_mtp_head] {
            manifest.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap().error = Some(error);
        }
        manifest.tensors.iter_mut().find(|tensor| tensor.name == "blk.2.ffn_down_exps.weight").unwrap().dtype =
            DType::F32;
        let page = page(&manifest);
        let items = Vec::from_iter(page.lines().filter(|line| line.starts_with("<li>")));
        assert_eq!(items.len(), 20);
        assert!(items[0].contains("<b>20.0%</b>blk.2.attn_v ") && items[0].contains("width: 100.0%"));
        assert!(items[1].contains("<b>2.00%</b>blk.1.ffn_up_exps ") && items[1].contains("width: 10.0%"));
        assert!(items[10].contains("blk.2.ffn_down_exps "), "{}", items[10]);
    }

    #[test]
    fn equal_or_absent_errors_make_a_sensible_page() {
        let mut manifest = manifest();
        assert_eq!(page(&manifest).matches("up to 1.00%").count(), 1);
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
        assert_eq!(page.matches("&lt;script&gt;&quot;&amp;").count(), 14);
        assert!(["<script", "src=", "href=", "url(", "://"].iter().all(|markup| !page.contains(markup)));
    }
}
