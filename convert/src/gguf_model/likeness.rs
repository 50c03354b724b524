//! Whether a GGUF file holds the same model as a base. Where it does not, measuring it against that says nothing.

use qconv_error::{Result, bail, ensure};
use qconv_format::{Architecture, TensorSource};

use super::keys::{Keys, shown};
use crate::export::{json_file, language_model_keys};

const HINT: &str = "give the model that this file was made from as --base";

/// These may differ without changing a prediction on a short text.
const FREE_KEYS: [&str; 2] = [".context_length", ".dimension_sections"];

pub(super) fn check(architecture: &Architecture, keys: &Keys, base: &dyn TensorSource) -> Result<()> {
    let [ours, theirs] = [architecture, base.architecture()]
        .map(|architecture| language_model_keys(&Architecture { mtp: None, ..architecture.clone() }, None));
    let ours = ours?;
    for (key, expected) in theirs? {
        let found = ours.iter().find(|(own, _)| *own == key).map(|(_, value)| value);
        if found.is_some_and(|found| *found != expected) && !FREE_KEYS.iter().any(|free| key.ends_with(free)) {
            bail!("its `{key}` is {}, and the base's is {}", shown(found), shown(Some(&expected)), hint = HINT);
        }
    }
    let [is_scaled, is_base_scaled] = [architecture, base.architecture()].map(|it| it.rope.scaling.is_some());
    ensure!(is_scaled == is_base_scaled, "only one of it and the base scales its rotary positions", hint = HINT);
    let lacks_head = architecture.tied_embeddings && !base.architecture().tied_embeddings;
    ensure!(!lacks_head, "it has no `output.weight`, which the base has", hint = HINT);
    if let (Some(tokens), Some("gpt2")) = (keys.texts("tokenizer.ggml.tokens")?, keys.text("tokenizer.ggml.model")?) {
        for (text, id) in json_file(base, "tokenizer.json")?["model"]["vocab"].as_object().into_iter().flatten() {
            if let Some(found) = id.as_u64().and_then(|id| tokens.get(id as usize)).filter(|found| *found != text) {
                bail!("its token {id} is {found:?}, and the base's is {text:?}", hint = HINT);
            }
        }
    }
    Ok(())
}
