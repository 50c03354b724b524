use qconv_format::{LongContext, Manifest, Quality, size};
use qconv_hub::{LadderCard, Licence, Measured, ModelCard, PublishedSize, RepoId, kld_plot};
use serde_json::json;

fn card<'a>(manifest: &'a Manifest, base_model: Option<&'a RepoId>, licence: Option<&'a Licence>) -> ModelCard<'a> {
    let exports = Vec::new();
    ModelCard {
        manifest,
        repo: None,
        base_model,
        licence,
        signer: None,
        exports,
        own_text: None,
        built_in_calibration: "",
    }
}

fn render(manifest: &Manifest, licence: Option<&Licence>) -> String {
    card(manifest, Some(&"acme/tiny".parse().unwrap()), licence).render()
}

fn manifest() -> Manifest {
    Manifest::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/format-1")).unwrap()
}

/// The card without its code blocks and code spans, found by CommonMark's rules.
fn prose(card: &str) -> String {
    let mut prose = String::new();
    let mut fence = None::<&str>;
    let backticks = |text: &str| text.len() - text.trim_start_matches('`').len();
    for mut line in card.split(['\n', '\r']) {
        match fence {
            Some(open) => {
                fence = fence.filter(|_| !(line.trim().starts_with(open) && line.trim().trim_matches('`').is_empty()))
            }
            None if backticks(line) >= 3 && !line.trim_start_matches('`').contains('`') => {
                fence = Some(&line[..backticks(line)])
            }
            None => {
                let mut open = None;
                while let Some(first) = line.chars().next() {
                    match (backticks(line), open) {
                        (0, None) => prose.push(first),
                        (0, _) => {}
                        (run, None) => open = Some(run),
                        (run, _) => open = open.filter(|&open| open != run),
                    }
                    line = &line[backticks(line).max(first.len_utf8())..];
                }
                assert!(open.is_none(), "{card}");
                prose.push('\n');
            }
        }
    }
    assert!(fence.is_none(), "{card}");
    prose
}

#[test]
fn whatever_the_manifest_says_stays_text() {
    let pieces = ["`", "```", "\n", "\r", "---", "<img src=x>", "[a](b)", "|", "'", " ", "# ", "\u{2028}", "\\"];
    let mut manifest = manifest();
    let mut random = fastrand::Rng::with_seed(3);
    let mut seen = None;
    for _ in 0..200 {
        let mut text = || (0..6).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>() + "MARK";
        let recipe = json!({
            "effort": text(), "set": [text()], "calibration_sha256": text(), "calibration_bytes": [text()],
            "imatrix_sha256": text(), "mtp_from": {"repository": text(), "commit": text()},
        });
        let provenance = &mut manifest.provenance;
        provenance.recipe = recipe.as_object().unwrap().clone();
        provenance.repository = Some(text());
        provenance.commit = Some(text());
        provenance.qconv_version = text();
        let card = render(&manifest, None);
        assert_eq!(card.matches("MARK").count(), 10);
        let (card, _own_hash) = card.rsplit_once("<!--").unwrap();
        assert_eq!(*seen.get_or_insert_with(|| prose(card)), prose(card));
    }
    assert!(!seen.unwrap().contains("MARK"));
}

#[test]
fn a_licence_is_read_from_a_card_or_a_text_and_brings_nothing_else_along() {
    let lines = |licence: Option<Licence>| {
        let card = render(&manifest(), licence.as_ref());
        card.lines().filter(|line| line.starts_with("license")).collect::<Vec<_>>().join("; ")
    };
    let other = r#"license: other; license_name: qwen; license_link: "https://example.com/a\"b""#;
    for (card, expected) in [
        ("---\nlicense: apache-2.0\n---\n", "license: apache-2.0"),
        ("\u{feff}---\r\ntags: [a]\r\nlicense: 'MIT' # ours\r\n---\r\n", "license: mit"),
        ("---\nlicense:\n- cc-by-4.0\n---", "license: cc-by-4.0"),
        ("---\nlicense_name: qwen\nlicense: other\nlicense_link: >-\n  https://example.com/a\"b\n---", other),
        (
            "---\nlicense: other\nlicense_name: a: b\nlicense_link: javascript:x\n---",
            "license: other; license_name: custom",
        ),
        ("---\nlicense: null\n---", ""),
        ("---\nlicense: <b>x</b>\n---", ""),
        ("---\ntags: []\n---\nlicense: mit", ""),
    ] {
        assert_eq!(lines(Licence::of_card(card)), expected, "{card}");
    }
    assert_eq!(
        lines(Some(Licence::of_text(b"\n   Apache License\n Version 2.0, January 2004\n"))),
        "license: apache-2.0"
    );
    assert!(lines(Some(Licence::of_text(b"Unlike the MIT License, ..."))).starts_with("license: other"));
}

fn measured(name: &str, bytes: u64, kld: f64, kld_error: Option<f64>) -> Measured {
    let quality = Some(Quality { kld, kld_error, ..Quality::default() });
    Measured { name: name.into(), bytes, bits_per_weight: 4.0, quality }
}

/// The centre and the words of each text.
fn texts(plot: &str) -> Vec<(f64, f64, &str)> {
    let number = |element: &str, name: &str| -> f64 {
        element.split_once(&format!(" {name}=\"")).unwrap().1.split('"').next().unwrap().parse().unwrap()
    };
    let elements = plot.lines().filter(|line| line.starts_with("<text"));
    elements.map(|text| (number(text, "x"), number(text, "y"), text.split(['<', '>']).nth(2).unwrap())).collect()
}

#[test]
fn a_plots_labels_never_collide_or_leave_it() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..40 {
        let spread = [0, 3, 1 << 20, 1 << 34][random.usize(..4)];
        let model = |index| {
            let name = format!("m{index}{}", "x".repeat(random.usize(..30)));
            let kld = 0.02 * 10_f64.powf(random.f64() * f64::from(spread > 0));
            measured(&name, (1 << 30) + random.u64(..=spread), kld, Some(random.f64() * 0.03))
        };
        let models = Vec::from_iter((0..14).map(model));
        let plot = kld_plot(&models);
        let labels = Vec::from_iter(texts(&plot).into_iter().filter(|(.., words)| words.starts_with('m')));
        assert_eq!(labels.len(), models.len());
        // A monospace character is 0.6 of the font's 12 pixels wide.
        let half = |words: &str| 3.6 * words.len() as f64;
        for (index, &(x, y, words)) in labels.iter().enumerate() {
            let is_clear = |&(at, level, other): &(f64, f64, &str)| {
                (x - at).abs() >= half(words) + half(other) || (y - level).abs() >= 12.0
            };
            assert!(labels[..index].iter().all(is_clear) && x >= half(words) && x + half(words) <= 720.0, "{plot}");
        }
    }
}

#[test]
fn a_plot_has_a_log_axis_and_takes_any_name_and_figure() {
    let plot =
        kld_plot(&[measured("a", 100, 0.1, None), measured("b", 2000, 0.01, None), measured("c", 4000, 0.001, None)]);
    let level = |name: &str| texts(&plot).into_iter().find(|(.., words)| *words == name).unwrap().1;
    assert_eq!(["a", "b", "c"].map(level), ["0.1", "0.01", "0.001"].map(level));
    assert!(level("a") < level("b") && (2.0 * level("b") - level("a") - level("c")).abs() < 0.3);

    let odd = [0.0, -1.0, f64::NAN, f64::INFINITY, 1e-7, 9e5].map(|kld| measured("</text><b>&\0", 0, kld, Some(kld)));
    for models in [&odd[..], &odd[..4], &[measured("a", u64::MAX, 0.1, Some(f64::NAN))], &[]] {
        let plot = kld_plot(models);
        assert!(!["<b>", "NaN", "inf", "\0"].iter().any(|text| plot.contains(text)), "{plot}");
    }
}

#[test]
fn a_ladders_table_has_every_measure_of_each_size() {
    let long_context = Some(LongContext { context: 8192, kld: 0.03, kld_error: Some(0.002), top1: 0.9, tokens: 64 });
    let quality =
        Quality { kld: 0.02, kld_error: Some(0.001), top1: 0.95, tokens: 512, long_context, ..Quality::default() };
    let first = Manifest { quality: Some(Quality { mtp_acceptance: Some(0.8), ..quality }), ..manifest() };
    let second = Manifest { quality: None, ..manifest() };
    let sizes = [("4bit", &first), ("exact", &second)];
    let sizes = sizes.map(|(label, manifest)| PublishedSize { label: label.into(), manifest, gguf: None }).into();
    let card = LadderCard { common: card(&first, None, None), sizes, is_gguf_only: false }.render();
    let start = format!("| {} | {:.2} |", size(first.language_bytes()), first.bits_per_weight());
    let rows = format!(
        "| `4bit` {start} 0.02000 ± 0.00100 | 0.03000 ± 0.00200 | 95.0% | 80.0% |\n| `exact` {start}  |  |  |  |\n"
    );
    assert!(card.contains(&rows) && card.contains("8192 tokens") && !card.contains("kld.svg"), "{card}");
}
