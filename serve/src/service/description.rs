//! What a model can do, which is known without loading its weights.

use std::sync::Arc;

use qconv_error::{Kind, error};
use qconv_format::TensorSource;
use qconv_format::embedding::{self, Pooling};
use qconv_model::{ChatTemplate, Tokenizer};

use crate::error::{RequestError, Result};
use crate::request::{self, SamplingDefaults};

/// What a request wants of a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Text,
    Embeddings,
    /// Only its tokenizer, which every model has.
    Tokens,
}

#[derive(Clone)]
pub struct Description {
    /// `None` if it is known only once the model is loaded.
    pub context: Option<usize>,
    /// How many requests run at once, once it has been loaded.
    pub(crate) parallel: Option<usize>,
    pub(crate) takes_images: bool,
    /// The text of the chat template.
    pub(crate) template: Option<Arc<str>>,
    pub(crate) thinks_by_default: bool,
    pub(crate) sampling: SamplingDefaults,
    pub(super) can_fill_gaps: bool,
    pub(super) pooling: Option<Pooling>,
}

impl Description {
    /// Of a model that is not loaded. `template` replaces its own.
    pub fn read(
        source: &dyn TensorSource,
        template: Option<&str>,
        context: Option<usize>,
        takes_images: bool,
    ) -> anyhow::Result<Self> {
        let template = super::chat_template(source, template)?;
        Ok(Self { context, takes_images, ..Self::new(source, &Tokenizer::from_source(source)?, template.as_ref())? })
    }

    /// Without what depends on how it is loaded.
    pub(super) fn new(
        source: &dyn TensorSource,
        tokenizer: &Tokenizer,
        template: Option<&ChatTemplate>,
    ) -> anyhow::Result<Self> {
        let thinks_by_default = template.is_some_and(ChatTemplate::thinks_by_default);
        Ok(Self {
            context: None,
            parallel: None,
            takes_images: false,
            template: template.map(|template| template.text().into()),
            thinks_by_default,
            sampling: SamplingDefaults::new(source, thinks_by_default)?,
            can_fill_gaps: request::can_fill_gaps(tokenizer),
            pooling: embedding::pooling(source)?,
        })
    }

    /// Whether it is an embedding model, which writes no text.
    pub fn embeds(&self) -> bool {
        self.pooling.is_some()
    }

    /// `name` is the model's.
    pub(crate) fn check(&self, purpose: Purpose, name: &str) -> Result<()> {
        let error = match (purpose, self.embeds()) {
            (Purpose::Text, true) => {
                error!("`{name}` is an embedding model, and writes no text", hint = "use /v1/embeddings")
            }
            (Purpose::Embeddings, false) => {
                let hint = "serve one beside it, such as Qwen/Qwen3-Embedding-0.6B, and name that as `model`";
                error!("`{name}` is not an embedding model", hint = hint)
            }
            _ => return Ok(()),
        };
        Err(RequestError::new("model", error.with_kind(Kind::Unsupported)))
    }

    /// Whether a request can turn reasoning on and off.
    pub(crate) fn can_switch_reasoning(&self) -> bool {
        self.mentions(request::REASONING_SWITCH)
    }

    fn mentions(&self, variable: &str) -> bool {
        self.template.as_ref().is_some_and(|text| text.contains(variable))
    }

    pub(crate) fn features(&self) -> Vec<&'static str> {
        if self.embeds() {
            return vec!["embeddings"];
        }
        let all = [
            ("completion", true),
            ("chat", self.template.is_some()),
            ("vision", self.template.is_some() && self.takes_images),
            ("reasoning", self.can_switch_reasoning()),
            ("tools", self.mentions("tools")),
            ("infill", self.can_fill_gaps),
        ];
        all.into_iter().filter_map(|(name, has)| has.then_some(name)).collect()
    }
}
