//! A model with the vision tower of another, for fine-tunes that lost theirs.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use qconv_error::{Result, bail, ensure};
use qconv_format::{Architecture, PROCESSOR_FILES, Section, TensorSource, TensorSpec, Vision};
use qconv_kernels::DType;
use serde_json::{Map, Value, json};

use crate::config::parse_object;

const HINT: &str = "give `--vision-from` the base model that this one was tuned from";
const CONFIG: &str = "config.json";
const TOKEN_IDS: [&str; 4] = ["image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"];

/// Everything from `model`, except the tower and its processor, which come from `donor` even if `model` has them.
pub struct WithVisionFrom {
    model: Arc<dyn TensorSource>,
    donor: Arc<dyn TensorSource>,
    architecture: Architecture,
    vision: Vision,
}

impl WithVisionFrom {
    pub fn new(model: Arc<dyn TensorSource>, donor: Arc<dyn TensorSource>) -> Result<Self> {
        let (ours, theirs) = (model.architecture(), donor.architecture());
        let Some(vision) = theirs.vision else {
            bail!("the model to take the vision tower from has none", hint = HINT)
        };
        ensure!(
            (ours.family, ours.hidden_size) == (theirs.family, theirs.hidden_size),
            "the vision tower does not fit: it is for a {} model {} wide, and this is a {} model {} wide",
            theirs.family,
            theirs.hidden_size,
            ours.family,
            ours.hidden_size,
            hint = HINT
        );
        let architecture = Architecture { vision: Some(vision), ..ours.clone() };
        Ok(Self { model, donor, architecture, vision })
    }

    fn holder(&self, spec: &TensorSpec) -> &dyn TensorSource {
        if spec.section == Section::Vision { &*self.donor } else { &*self.model }
    }

    /// The model's config as that of the class with a tower, which keeps the language model's under `text_config`.
    fn config(&self, own: Map<String, Value>) -> Result<Value> {
        let is_mixture = self.architecture.feed_forward.experts().is_some();
        let (model_type, class) = if is_mixture { ("qwen3_5_moe", "Qwen3_5Moe") } else { ("qwen3_5", "Qwen3_5") };
        let mut config = if own.get("text_config").is_some_and(Value::is_object) { own.into() } else { nested(own) };
        config["architectures"] = json!([format!("{class}ForConditionalGeneration")]);
        config["model_type"] = model_type.into();
        config["tie_word_embeddings"] = self.architecture.tied_embeddings.into();
        let Vision { depth, width, heads, ffn_width, channels, patch_size, merge_size, positions, .. } = self.vision;
        config["vision_config"] = json!({
            "model_type": model_type, "depth": depth, "hidden_size": width, "num_heads": heads,
            "intermediate_size": ffn_width, "hidden_act": "gelu_pytorch_tanh", "in_channels": channels,
            "patch_size": patch_size, "temporal_patch_size": self.vision.temporal_patch_size,
            "spatial_merge_size": merge_size, "num_position_embeddings": positions,
            "out_hidden_size": self.architecture.hidden_size, "deepstack_visual_indexes": [],
        });
        let theirs = self.donor.file(CONFIG)?.map(|bytes| parse_object(&bytes)).transpose()?.unwrap_or_default();
        for (key, id) in theirs.into_iter().filter(|(key, _)| TOKEN_IDS.contains(&key.as_str())) {
            config[key] = id;
        }
        Ok(config)
    }
}

fn nested(mut text: Map<String, Value>) -> Value {
    text.shift_remove("architectures");
    if let Some(Value::String(model_type)) = text.get_mut("model_type")
        && !model_type.ends_with("_text")
    {
        model_type.push_str("_text");
    }
    json!({"text_config": text})
}

impl TensorSource for WithVisionFrom {
    fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.holder(spec).dtype(spec)
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        self.holder(spec).read_rows(spec, rows)
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        if PROCESSOR_FILES.contains(&name) {
            return self.donor.file(name);
        }
        match self.model.file(name)? {
            Some(own) if name == CONFIG => Ok(Some(format!("{:#}\n", self.config(parse_object(&own)?)?).into_bytes())),
            file => Ok(file),
        }
    }
}
