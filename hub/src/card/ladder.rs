//! The model card of a ladder, or of GGUF files alone: one table of all sizes, and their plot.

use std::collections::BTreeSet;

use qconv_format::{EXPORT_FILE, Family, GgufFiles, MANIFEST_FILE, Manifest, Quality, gguf_title, size};

use super::command::{reproduce, word};
use super::comparison::{Measured, kld_plot};
use super::text::{block, code};
use super::{ModelCard, percent};

pub const PLOT_FILE: &str = "kld.svg";

pub struct PublishedSize<'a> {
    /// What picks it after the colon. Like the files' names, it has no character that Markdown would act on.
    pub label: String,
    pub manifest: &'a Manifest,
    pub gguf: Option<GgufFiles<String>>,
}

pub struct LadderCard<'a> {
    /// What the sizes have in common, by the manifest of any of them.
    pub common: ModelCard<'a>,
    /// The smallest first. Never empty.
    pub sizes: Vec<PublishedSize<'a>>,
    pub is_gguf_only: bool,
}

impl PublishedSize<'_> {
    fn quality(&self) -> Option<&Quality> {
        self.manifest.quality.as_ref()
    }
}

impl LadderCard<'_> {
    pub fn render(&self) -> String {
        let library = if self.is_gguf_only { "gguf" } else { "qconv" };
        let is_quantized = self.sizes.iter().flat_map(|size| &size.manifest.tensors).any(|it| it.dtype.is_quantized());
        let metadata = self.common.metadata(library, is_quantized, self.sizes.iter().any(|size| size.gguf.is_some()));
        self.common.join(metadata, self.opening(), [self.comparison(), self.usage(), self.reproduction()])
    }

    /// The contents of [`PLOT_FILE`], if there are sizes to compare.
    pub fn plot(&self) -> Option<String> {
        let measured = |size: &PublishedSize| Measured::of(size.label.clone(), size.manifest);
        (self.qualities().count() > 1).then(|| kld_plot(&Vec::from_iter(self.sizes.iter().map(measured))))
    }

    fn qualities(&self) -> impl Iterator<Item = &Quality> {
        self.sizes.iter().filter_map(PublishedSize::quality)
    }

    fn opening(&self) -> String {
        let Self { common, sizes, .. } = self;
        let count = if sizes.len() == 1 { "one size".into() } else { format!("{} sizes", sizes.len()) };
        let form = if self.is_gguf_only { " as GGUF" } else { "" };
        let has_mtp_head = |size: &PublishedSize| match size.gguf.as_ref().filter(|_| self.is_gguf_only) {
            Some(gguf) => gguf.mtp_head.is_some(),
            None => size.manifest.architecture.mtp.is_some(),
        };
        let contents = common.contents(sizes.iter().all(has_mtp_head));
        let mut text =
            format!("# {}\n\n{}, in {count}{form}, made with qconv.{contents}", common.title(), common.source());
        for size in sizes {
            let report = size.quality().and_then(Quality::damage_report);
            text.extend(report.map(|report| format!("\n\n**{} is damaged.** {report}", code(&size.label))));
        }
        text + "\n"
    }

    /// A column that no size has a value for is left out.
    fn table(&self) -> String {
        type Cell<'c> = &'c dyn Fn(&PublishedSize) -> Option<String>;
        let with_error = |kld: f64, error: Option<f64>| match error {
            Some(error) => format!("{kld:.5} ± {error:.5}"),
            None => format!("{kld:.5}"),
        };
        let columns: [(&str, Cell); 8] = [
            ("Name", &|it| Some(code(&it.label))),
            ("Size", &|it| Some(size(it.manifest.language_bytes()))),
            ("Bits per weight", &|it| Some(format!("{:.2}", it.manifest.bits_per_weight()))),
            ("KL divergence", &|it| it.quality().map(|quality| with_error(quality.kld, quality.kld_error))),
            ("At long context", &|it| {
                it.quality()?.long_context.as_ref().map(|long| with_error(long.kld, long.kld_error))
            }),
            ("Same best token", &|it| it.quality().map(|quality| percent(quality.top1))),
            ("MTP drafts accepted", &|it| it.quality()?.mtp_acceptance.map(percent)),
            ("GGUF", &|it| {
                let parts = &it.gguf.as_ref()?.parts;
                let more = if parts.len() > 1 { format!(", in {} parts", parts.len()) } else { String::new() };
                Some(format!("[{}]({}){more}", code(gguf_title(&parts[0])), parts[0]))
            }),
        ];
        let is_used = |(_, cell): &(&str, Cell)| self.sizes.iter().any(|size| cell(size).is_some());
        let columns = Vec::from_iter(columns.into_iter().filter(is_used));
        let row = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let mut table = row(columns.iter().map(|(title, _)| (*title).to_owned()).collect());
        table += &format!("|{}\n", "---|".repeat(columns.len()));
        for size in &self.sizes {
            table += &row(columns.iter().map(|(_, cell)| cell(size).unwrap_or_default()).collect());
        }
        table
    }

    fn comparison(&self) -> String {
        let either = |counts: BTreeSet<usize>| {
            Some(Vec::from_iter(counts.iter().map(usize::to_string)).join(" or ")).filter(|text| !text.is_empty())
        };
        let mut text = format!("## Sizes\n\n{}", self.table());
        if let Some(tokens) = either(self.qualities().map(|quality| quality.tokens).collect()) {
            text += &format!(
                "\nMeasured against the source on {tokens} tokens of qconv's held-out text, which calibration never \
                 sees. A lower KL divergence is better."
            );
            if self.qualities().any(|quality| quality.kld_error.is_some()) {
                text += " The figure after ± is its standard error.";
            }
            let contexts = self.qualities().filter_map(|quality| Some(quality.long_context.as_ref()?.context));
            text.extend(either(contexts.collect()).map(|tokens| format!(" The long context has {tokens} tokens.")));
            text += "\n";
        }
        text.extend(self.plot().map(|_| format!("\n![KL divergence against size]({PLOT_FILE})\n")));
        text
    }

    fn usage(&self) -> String {
        let example = &self.sizes[self.sizes.len() / 2];
        let model = match (self.common.repo, example.gguf.as_ref().filter(|_| self.is_gguf_only)) {
            (Some(repo), _) => repo.with_quant(Some(&example.label)).to_string(),
            (None, Some(gguf)) => gguf.parts[0].clone(),
            (None, None) => format!("./{}", example.label),
        };
        // A GGUF file on disk is not held to a signature.
        let is_checked = self.common.signer.is_some() && (self.common.repo.is_some() || !self.is_gguf_only);
        let key = if is_checked { " --key public.pem" } else { "" };
        let mut text = format!("## Use\n\n{}", block(&format!("qconv serve {}{key}", word(&model))));
        text += match self.is_gguf_only {
            true => "\n`sha256sum -c SHA256SUMS` checks a full copy.\n",
            false => {
                "\nqconv takes only that size, and checks every file before it loads the model. Each size's folder has \
                 its own `SHA256SUMS`.\n"
            }
        };
        let is_trellis = |size: &&PublishedSize| size.manifest.tensors.iter().any(|tensor| tensor.dtype.is_trellis());
        let trellis = Vec::from_iter(self.sizes.iter().filter(is_trellis).map(|size| code(&size.label)));
        if !trellis.is_empty() {
            text += &format!("\nOnly qconv runs the sizes with trellis-coded weights: {}.\n", trellis.join(", "));
        }
        text += &self.common.signature_note();
        text + &self.llama_cpp().unwrap_or_default() + &self.ollama().unwrap_or_default()
    }

    /// Ollama reads no split model. Nor does it run the template in the file, so Qwen3.5 needs its own by name.
    fn ollama(&self) -> Option<String> {
        let whole = self.sizes.iter().filter_map(|size| size.gguf.as_ref()).filter(|gguf| gguf.parts.len() == 1);
        let whole = Vec::from_iter(whole);
        let file = &whole.get(whole.len() / 2)?.parts[0];
        let is_qwen35 = self.common.manifest.architecture.family == Family::Qwen35;
        let template = if is_qwen35 { r"RENDERER qwen3.5\nPARSER qwen3.5\n" } else { "" };
        let name = gguf_title(file).to_ascii_lowercase();
        let line = format!(r"printf 'FROM ./{file}\n{template}' > Modelfile && ollama create {name}");
        Some(format!("\nWith Ollama, once you have downloaded the file:\n\n{}", block(&line)))
    }

    fn llama_cpp(&self) -> Option<String> {
        let exported = Vec::from_iter(self.sizes.iter().filter_map(|size| Some((&size.label, size.gguf.as_ref()?))));
        let (label, gguf) = *exported.get(exported.len() / 2)?;
        let mut line = self.common.llama_server().to_owned();
        match self.common.repo.filter(|repo| repo.revision() == crate::RepoId::DEFAULT_REVISION) {
            Some(repo) => {
                // llama.cpp takes the first file with the tag anywhere in its name, so `5bit` may find `4.5bit`.
                let matching = exported.iter().filter(|(_, other)| other.parts[0].contains(&format!("{label}-")));
                let is_enough = Vec::from_iter(matching.map(|(other, _)| *other)) == [label];
                let tag = if is_enough { label.as_str() } else { gguf_title(&gguf.parts[0]) };
                line += &format!(" -hf {}:{tag}", repo.full_name());
            }
            None => {
                let files = [
                    ("-m", gguf.parts.first()),
                    ("--mmproj", gguf.projector.as_ref()),
                    ("-md", gguf.mtp_head.as_ref()),
                ];
                line.extend(files.into_iter().filter_map(|(flag, name)| Some(format!(" {flag} {}", word(name?)))));
            }
        }
        line.extend(gguf.mtp_head.as_ref().map(|_| " --spec-type draft-mtp"));
        Some(format!("\nWith llama.cpp:\n\n{}", block(&line)))
    }

    fn reproduction(&self) -> String {
        let made = if self.is_gguf_only { "artifact that it was exported from" } else { "same bytes" };
        let mut text =
            format!("## Reproducing it\n\nOn the same kind of device, each size's command gives the {made}.\n");
        let mut previous_inputs = Vec::new();
        for PublishedSize { label, manifest: Manifest { provenance, .. }, .. } in &self.sizes {
            let (line, inputs) = reproduce(provenance, self.common.built_in_calibration);
            text += &format!("\n{}, with qconv {}:\n\n{}", code(label), code(&provenance.qconv_version), block(&line));
            // Most sizes have the inputs of the one before.
            if inputs != previous_inputs && !inputs.is_empty() {
                let record = if self.is_gguf_only { EXPORT_FILE } else { MANIFEST_FILE };
                text.extend(inputs.iter().map(|input| format!("\n- {}", input.replace(MANIFEST_FILE, record))));
                text += "\n";
            }
            previous_inputs = inputs;
        }
        text
    }
}
