//! Text in, text out, with no transport: what the HTTP routes and the terminal chat both call.

mod preparation;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub(crate) use preparation::Preparation;
use qconv_format::TensorSource;
use qconv_model::{ChatTemplate, Model, Tokenizer};
use serde_json::Value;

use crate::engine::{Engine, EngineConfig};
use crate::error::Result;
use crate::grammar::{CallForm, Compiler};
use crate::images::Images;
use crate::reply::{CALL_CLOSE, FUNCTION_OPEN};
use crate::request::{Dialect, Field, SamplingDefaults};
use crate::{Generation, ImageHosts};

/// A running model. Requests are OpenAI's JSON objects, as `docs/api.md` describes them.
///
/// Starting a request renders and tokenizes its prompt and reads its images, so async code should do it on a
/// blocking thread.
pub struct Service {
    name: String,
    engine: Engine,
    pub(crate) tokenizer: Arc<Tokenizer>,
    template: Option<ChatTemplate>,
    grammars: Compiler,
    images: Images,
    defaults: SamplingDefaults,
    thinks_by_default: bool,
    /// How many requests have an [`Admission`].
    preparing: Arc<AtomicUsize>,
}

/// A place in the engine's queue, held while a request is prepared, so that a full server refuses before that work.
pub(crate) struct Admission(Arc<AtomicUsize>);

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Service {
    /// Starts an engine for `model`, which was loaded from `source`. It takes images if the model has its tower.
    pub fn new(
        name: impl Into<String>,
        model: Arc<Model>,
        source: &dyn TensorSource,
        config: EngineConfig,
    ) -> anyhow::Result<Self> {
        Self::with_template(name, model, source, config, None)
    }

    /// As [`new`](Self::new), with the text of a chat `template` that replaces the model's own.
    pub fn with_template(
        name: impl Into<String>,
        model: Arc<Model>,
        source: &dyn TensorSource,
        mut config: EngineConfig,
        template: Option<&str>,
    ) -> anyhow::Result<Self> {
        let template = match template {
            Some(text) => Some(ChatTemplate::from_text(source, text)?),
            None => ChatTemplate::from_source(source)?,
        };
        let tokenizer = Arc::new(Tokenizer::from_source(source)?.stopping_at_end_of_turn(template.as_ref()));
        let ids = 0..tokenizer.vocab_size() as u32;
        config.ids_without_token = ids.filter(|&id| tokenizer.token_bytes(id).is_none()).collect();
        let writes_xml = template.as_ref().is_some_and(|template| template.mentions(FUNCTION_OPEN));
        let call_form = if writes_xml { CallForm::Xml(tokenizer.added_token(CALL_CLOSE)) } else { CallForm::Json };
        let thinks_by_default = template.as_ref().is_some_and(ChatTemplate::thinks_by_default);
        Ok(Self {
            name: name.into(),
            grammars: Compiler::new(tokenizer.clone(), call_form),
            images: Images::new(&model, &tokenizer),
            tokenizer,
            template,
            defaults: SamplingDefaults::new(source, thinks_by_default)?,
            thinks_by_default,
            preparing: Arc::default(),
            engine: Engine::start(model, config)?,
        })
    }

    /// Lets requests give an image by a URL on one of these hosts, and not only as a data URL.
    pub fn fetch_images_from(mut self, hosts: ImageHosts) -> Self {
        self.images.hosts = hosts;
        self
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Whether the model has a chat template, which [`chat`](Self::chat) needs.
    pub fn can_chat(&self) -> bool {
        self.template.is_some()
    }

    /// Whether the model reasons before it answers if a request does not say.
    pub fn thinks_by_default(&self) -> bool {
        self.thinks_by_default
    }

    /// Whether a chat can have images.
    pub fn takes_images(&self) -> bool {
        self.can_chat() && self.images.reader.is_some()
    }

    /// Starts the assistant's reply to the request's `messages`.
    pub fn chat(&self, request: &Value) -> Result<Generation> {
        self.start(request, Dialect::Chat)
    }

    /// Starts to continue the request's `prompt` as it is.
    pub fn complete(&self, request: &Value) -> Result<Generation> {
        self.start(request, Dialect::Completion)
    }

    /// Takes a place in the queue for a request that has not been looked at yet.
    pub(crate) fn admit(&self) -> Result<Admission> {
        let earlier = self.preparing.fetch_add(1, Ordering::Relaxed);
        let admission = Admission(self.preparing.clone());
        self.engine.check_room(earlier + 1)?;
        Ok(admission)
    }

    fn start(&self, request: &Value, dialect: Dialect) -> Result<Generation> {
        Preparation { service: self, request: Field::root(request)?, dialect, check_wanted: &|| Ok(()) }
            .start(self.admit()?)
    }
}
