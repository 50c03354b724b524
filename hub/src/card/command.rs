//! The command that makes an artifact again, from its provenance.

use qconv_format::{ADAPTER, MTP_FROM, Provenance, SOURCE_GGUF, VISION_FROM};
use serde_json::Value;

use super::text::code;

/// One argument, for a POSIX shell.
pub(super) fn word(text: &str) -> String {
    let is_plain =
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./@=:".contains(&byte));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// The command, and a sentence for each input that it can name only by a placeholder.
pub(super) fn reproduce(provenance: &Provenance, built_in_calibration: &str) -> (String, Vec<String>) {
    let recipe = &provenance.recipe;
    let mut inputs = Vec::new();
    let mut source = |repository: Option<&str>, commit: Option<&str>, gguf: Option<&Value>, placeholder: &str| {
        let file = gguf.and_then(|gguf| gguf["file"].as_str());
        if let Some((repository, commit)) = repository.zip(commit) {
            return format!("{repository}@{commit}{}", file.map(|file| format!(":{file}")).unwrap_or_default());
        }
        let folder = if placeholder == "ADAPTER" { "a PEFT adapter's folder" } else { "a checkpoint folder" };
        let kind = file.map_or(folder.into(), |file| format!("the GGUF model {}", code(file)));
        inputs.push(format!("`{placeholder}` is {kind}, whose files' hashes are in `qconv.json`."));
        placeholder.to_owned()
    };
    let command = if provenance.is_quantized() { "quantize" } else { "convert" };
    let origin =
        source(provenance.repository.as_deref(), provenance.commit.as_deref(), recipe.get(SOURCE_GGUF), "SOURCE");
    let parts =
        [(ADAPTER, "adapter", "ADAPTER"), (MTP_FROM, "mtp-from", "DONOR"), (VISION_FROM, "vision-from", "TOWER")];
    let parts = parts.map(|(key, flag, placeholder)| {
        let from = recipe.get(key)?;
        Some((flag, source(from["repository"].as_str(), from["commit"].as_str(), from.get(SOURCE_GGUF), placeholder)))
    });

    let mut words = vec!["qconv".to_owned(), command.to_owned(), word(&origin)];
    let mut option = |flag: &str, value: &str| {
        let separator = if value.starts_with('-') { '=' } else { ' ' };
        words.push(format!("--{flag}{separator}{}", word(value)));
    };
    parts.iter().flatten().for_each(|(flag, part)| option(flag, part));
    for (key, flag) in [
        ("bits", "bits"),
        ("size", "size"),
        ("type", "type"),
        ("codec", "codec"),
        ("effort", "effort"),
        ("calibration_tokens", "calibration-tokens"),
        ("sequence_length", "calibration-length"),
        ("evaluation_chunks", "eval-chunks"),
    ] {
        recipe.get(key).into_iter().filter(|value| *value != "default").for_each(|value| option(flag, &plain(value)));
    }
    let list = |key: &str| recipe.get(key).and_then(Value::as_array).into_iter().flatten();
    list("set").for_each(|rule| option("set", &plain(rule)));
    if let Some(hash) = recipe.get("calibration_sha256").filter(|hash| *hash != built_in_calibration) {
        let names = list("calibration_sources").map(plain).chain(std::iter::repeat("file".into()));
        let mut files = 0;
        for (name, bytes) in names.zip(list("calibration_bytes")) {
            if name != "file" {
                option("calibration", &name);
                continue;
            }
            files += 1;
            option("calibration", &format!("TEXT{files}"));
            inputs.push(format!("`TEXT{files}` is calibration text of {} bytes.", code(&plain(bytes))));
        }
        if files > 0 {
            inputs.push(format!("The calibration text, joined, has the SHA-256 {}.", code(&plain(hash))));
        }
    } else if let Some((calibration, wanted)) = provenance.calibration.as_ref().zip(recipe.get("calibration_tokens"))
        && wanted.as_u64() > Some((calibration.tokens + calibration.tokens / 100) as u64)
    {
        // Otherwise a GPU with room would have the model write the rest.
        option("calibration", "built-in");
    }
    if let Some(hash) = recipe.get("imatrix_sha256") {
        option("imatrix", "IMATRIX");
        inputs.push(format!("`IMATRIX` is an importance matrix with the SHA-256 {}.", code(&plain(hash))));
    }
    (words.join(" "), inputs)
}
