//! The model card: a README with the hub's metadata.

mod command;
mod comparison;
mod header;
mod ladder;
mod licence;
mod text;

use std::collections::BTreeMap;

use qconv_format::embedding::PIPELINE_FILE;
use qconv_format::{Architecture, LayerKind, Manifest, Quality, Section, size, with_own_hash};
use qconv_kernels::DType;

use crate::RepoId;
pub use comparison::{Measured, kld_plot};
pub use header::base_model_of;
pub use ladder::{LadderCard, PLOT_FILE, PublishedSize};
pub use licence::Licence;
use text::{block, code, quoted};

pub struct ModelCard<'a> {
    pub manifest: &'a Manifest,
    /// Where it is published, unless that is a folder.
    pub repo: Option<&'a RepoId>,
    pub base_model: Option<&'a RepoId>,
    pub licence: Option<&'a Licence>,
    /// The fingerprint of the signing key.
    pub signer: Option<String>,
    /// The GGUF files that are published with it: the language model's first part, then any vision tower.
    pub exports: Vec<String>,
    /// The publisher's own Markdown, which follows the opening paragraph as it is.
    pub own_text: Option<&'a str>,
    /// The SHA-256 of qconv's own calibration text, which the command need not name.
    pub built_in_calibration: &'a str,
}

impl ModelCard<'_> {
    /// Whatever comes from the manifest or the source is quoted, so that it stays text.
    pub fn render(&self) -> String {
        let quality = self.manifest.quality.as_ref().map(quality).unwrap_or_default();
        let metadata = self.metadata("qconv", self.is_quantized(), !self.exports.is_empty());
        let sections = [self.usage(), quality, self.types(), self.memory(), self.reproduction()];
        self.join(metadata, self.opening(), sections)
    }

    fn join(&self, metadata: String, opening: String, sections: impl IntoIterator<Item = String>) -> String {
        let own_text = self.own_text.map(|text| format!("{}\n", text.trim_end()));
        let parts = [metadata, opening].into_iter().chain(own_text).chain(sections);
        with_own_hash(&Vec::from_iter(parts.filter(|part| !part.trim().is_empty())).join("\n"))
    }

    fn is_quantized(&self) -> bool {
        self.manifest.tensors.iter().any(|tensor| tensor.dtype.is_quantized())
    }

    fn is_for_embeddings(&self) -> bool {
        self.manifest.files.iter().any(|file| file.name == PIPELINE_FILE)
    }

    fn llama_server(&self) -> &'static str {
        if self.is_for_embeddings() { "llama-server --embeddings" } else { "llama-server" }
    }

    fn has_licence_file(&self) -> bool {
        self.manifest.files.iter().any(|file| file.name == "LICENSE")
    }

    fn metadata(&self, library: &str, is_quantized: bool, has_gguf: bool) -> String {
        let mut lines = vec!["---".to_owned()];
        if let Some(base) = self.base_model {
            let is_tuned = self.manifest.provenance.recipe.contains_key(qconv_format::ADAPTER);
            let relation = if is_tuned { "finetune" } else { "quantized" };
            lines.extend([format!("base_model: {}", base.full_name()), format!("base_model_relation: {relation}")]);
        }
        if let Some(Licence { id, name, link }) = self.licence {
            lines.push(format!("license: {}", quoted(id)));
            lines.extend(name.iter().map(|name| format!("license_name: {}", quoted(name))));
            let link = if self.has_licence_file() { Some("LICENSE") } else { link.as_deref() };
            lines.extend(link.map(|link| format!("license_link: {}", quoted(link))));
        }
        lines.push(format!("library_name: {library}"));
        let task = if self.is_for_embeddings() { "feature-extraction" } else { "text-generation" };
        lines.push(format!("pipeline_tag: {task}"));
        lines.extend(["tags:", "- qconv"].map(String::from));
        lines.extend(is_quantized.then(|| "- quantized".into()));
        lines.extend(has_gguf.then(|| "- gguf".into()));
        lines.join("\n") + "\n---\n"
    }

    fn title(&self) -> String {
        self.repo.or(self.base_model).map_or("A qconv artifact".into(), |repo| code(repo.name()))
    }

    fn source(&self) -> String {
        let base = self.base_model.map(|base| code(&base.full_name()));
        match self.manifest.provenance.source_gguf() {
            Some((file, dtype)) => {
                let origin = base.map(|base| format!(" of {base}")).unwrap_or_default();
                format!("The GGUF model {}{origin}, which is mostly {}", code(file), code(dtype))
            }
            None => base.unwrap_or("A local checkpoint".into()),
        }
    }

    /// Sentences on what comes with the weights, each after a space.
    fn contents(&self, has_mtp_head: bool) -> String {
        let manifest = self.manifest;
        let mut text = String::new();
        if manifest.provenance.recipe.contains_key(qconv_format::ADAPTER) {
            let name = manifest.provenance.adapter_repository().map(|(name, _)| format!(" {}", code(name)));
            text += &format!(" It is a fine-tune: the LoRA adapter{} was merged in first.", name.unwrap_or_default());
        }
        if has_mtp_head {
            text += " The MTP head is included, for speculative decoding.";
        }
        if manifest.architecture.vision.is_some() {
            text += &format!(" The vision tower adds {}.", size(manifest.vision_bytes()));
        }
        if self.has_licence_file() {
            text += " The source's [licence](LICENSE) applies.";
        }
        text
    }

    fn signature_note(&self) -> String {
        let Some(signer) = &self.signer else { return String::new() };
        format!(
            "\n`model.sig` is an OpenSSF Model Signing signature, which `model_signing verify key` checks too. Get \
             `public.pem` from the publisher, not from here. Its SHA-256 is {}.\n",
            code(signer)
        )
    }

    fn opening(&self) -> String {
        let manifest = self.manifest;
        let made = if self.is_quantized() && manifest.provenance.is_quantized() {
            "quantized"
        } else if manifest.provenance.source_gguf().is_some() {
            "repacked"
        } else {
            "converted without loss"
        };
        let mut text = format!(
            "# {}\n\n{}, {made} with qconv: {} at {:.2} bits per weight.{}",
            self.title(),
            self.source(),
            size(manifest.language_bytes()),
            manifest.bits_per_weight(),
            self.contents(manifest.architecture.mtp.is_some())
        );
        if let Some(report) = manifest.quality.as_ref().and_then(Quality::damage_report) {
            text += &format!("\n\n**This model is damaged.** {report}");
        }
        text + "\n"
    }

    fn usage(&self) -> String {
        let model = command::word(&self.repo.map_or(".".into(), RepoId::to_string));
        let key = if self.signer.is_some() { " --key public.pem" } else { "" };
        let mut text = format!("## Use\n\n{}", block(&format!("qconv serve {model}{key}")));
        text += "\nqconv checks every file before it loads the model. `sha256sum -c SHA256SUMS` checks a full copy.\n";
        if self.manifest.tensors.iter().any(|tensor| tensor.dtype.is_trellis()) {
            text += "\nIts weights are trellis-coded, which only qconv runs: llama.cpp and vLLM cannot load them. \
                     `qconv export --dequantize` writes them in `bf16`.\n";
        }
        text += &self.signature_note();
        if let Some((model, tower)) = self.exports.split_first() {
            let tower: String = tower.iter().map(|name| format!(" --mmproj {}", command::word(name))).collect();
            let line = format!("{} -m {}{tower}", self.llama_server(), command::word(model));
            text += &format!("\nThe same weights are here as GGUF, for llama.cpp:\n\n{}", block(&line));
        }
        text
    }

    fn types(&self) -> String {
        let mut totals = BTreeMap::<DType, (usize, u64, u64)>::new();
        for tensor in self.manifest.tensors.iter().filter(|tensor| tensor.section != Section::Vision) {
            let (count, weights, bytes) = totals.entry(tensor.dtype).or_default();
            *count += 1;
            *weights += tensor.elements();
            *bytes += tensor.bytes();
        }
        let row = |(dtype, (count, weights, bytes))| {
            let share = percent(weights as f64 / self.manifest.language_weights() as f64);
            format!("| `{dtype}` | {count} | {share} | {} |\n", size(bytes))
        };
        let rows: String = totals.into_iter().map(row).collect();
        format!("## Types\n\n| Type | Tensors | Share of the weights | Size |\n|---|---|---|---|\n{rows}")
    }

    fn memory(&self) -> String {
        let architecture = &self.manifest.architecture;
        let mut contexts: Vec<_> = [4096, 32_768].into_iter().filter(|&n| n < architecture.context_length).collect();
        contexts.push(architecture.context_length);
        let row = |tokens: usize| {
            let bytes = self.manifest.language_bytes().saturating_add(sequence_bytes(architecture, tokens));
            format!("| {tokens} | {} |\n", size(bytes))
        };
        format!(
            "## Memory\n\nThe language model's weights and one conversation, with keys and values in bf16. Working \
             buffers and the prompt cache come on top.\n\n| Tokens of context | Memory |\n|---|---|\n{}",
            contexts.into_iter().map(row).collect::<String>()
        )
    }

    fn reproduction(&self) -> String {
        let provenance = &self.manifest.provenance;
        let (line, inputs) = command::reproduce(provenance, self.built_in_calibration);
        let inputs: String = inputs.iter().map(|input| format!("\n- {input}")).collect();
        format!(
            "## Reproducing it\n\n\
             With qconv {}, on the same kind of device, this gives the same bytes:\n\n{}{inputs}{}",
            code(&provenance.qconv_version),
            block(&line),
            if inputs.is_empty() { "" } else { "\n" }
        )
    }
}

fn quality(quality: &Quality) -> String {
    let Quality { kld, kld_p99, top1, perplexity, base_perplexity, tokens, .. } = quality;
    let mut text = format!(
        "## Quality\n\nMeasured against the source on {tokens} tokens of qconv's held-out text, which calibration \
         never sees.\n\n| | This model | Source |\n|---|---|---|\n| Mean KL divergence | {kld:.5} | |\n\
         | KL divergence, 99th percentile | {kld_p99:.4} | |\n| Same best token | {} | |\n\
         | Perplexity | {perplexity:.3} | {base_perplexity:.3} |\n",
        percent(*top1)
    );
    if let Some(share) = quality.mtp_acceptance {
        let base = quality.base_mtp_acceptance.map(percent).unwrap_or_default();
        text += &format!("| MTP drafts accepted | {} | {base} |\n", percent(share));
    }
    text
}

/// Keys, values and recurrent state.
fn sequence_bytes(architecture: &Architecture, tokens: usize) -> u64 {
    let Architecture { attention, delta_net, .. } = architecture;
    let keys_and_values = (2 * attention.kv_heads * attention.head_size * tokens * size_of::<u16>()) as u64;
    let state = delta_net.map_or(0, |delta| {
        let channels = (2 * delta.key_heads + delta.value_heads) * delta.head_size;
        (delta.value_heads * delta.head_size * delta.head_size + channels * (delta.conv_kernel - 1)) * size_of::<f32>()
    });
    let layers = architecture.layers.iter().copied().chain(architecture.mtp.map(|mtp| mtp.layer));
    layers
        .map(|kind| if kind == LayerKind::Attention { keys_and_values } else { state as u64 })
        .fold(0, u64::saturating_add)
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
