//! Text in, text out, with no transport: what the HTTP routes and the terminal chat both call.

mod description;
mod embeddings;
mod preparation;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use description::Description;
pub(crate) use description::Purpose;
pub(crate) use preparation::Preparation;
use qconv_format::{TensorSource, embedding};
use qconv_model::{ChatTemplate, Model, Tokenizer};
use serde_json::Value;

use crate::engine::{Engine, EngineConfig};
use crate::error::Result;
use crate::grammar::{CallForm, Compiler};
use crate::images::Images;
use crate::reply::{CALL_CLOSE, FUNCTION_OPEN};
use crate::request::{Dialect, Field};
use crate::{Generation, ImageHosts, RequestDefaults};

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
    description: Description,
    /// Of a hidden state.
    width: usize,
    /// What an embedding model expects after each text.
    appended_token: Option<u32>,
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
        let template = chat_template(source, template)?;
        let tokenizer = Arc::new(Tokenizer::from_source(source)?.stopping_at_end_of_turn(template.as_ref()));
        let ids = 0..tokenizer.vocab_size() as u32;
        config.ids_without_token = ids.filter(|&id| tokenizer.token_bytes(id).is_none()).collect();
        let writes_xml = template.as_ref().is_some_and(|template| template.mentions(FUNCTION_OPEN));
        let call_form = if writes_xml { CallForm::Xml(tokenizer.added_token(CALL_CLOSE)) } else { CallForm::Json };
        let images = Images::new(&model, &tokenizer);
        let description = Description::new(source, &tokenizer, template.as_ref())?;
        let appended_token = if description.embeds() { embedding::appended_token(source)? } else { None };
        let parallel = Some(config.parallel);
        let engine = Engine::start(model, config)?;
        let context = Some(engine.context());
        Ok(Self {
            name: name.into(),
            engine,
            grammars: Compiler::new(tokenizer.clone(), call_form),
            tokenizer,
            template,
            description: Description { context, parallel, takes_images: images.reader.is_some(), ..description },
            images,
            width: source.architecture().hidden_size,
            appended_token,
            preparing: Arc::default(),
        })
    }

    /// Under another name.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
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

    pub fn description(&self) -> &Description {
        &self.description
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
        let (admission, count) = self.take_place();
        self.engine.check_room(count)?;
        Ok(admission)
    }

    /// Also gives how many have one now.
    fn take_place(&self) -> (Admission, usize) {
        (Admission(self.preparing.clone()), self.preparing.fetch_add(1, Ordering::Relaxed) + 1)
    }

    fn start(&self, request: &Value, dialect: Dialect) -> Result<Generation> {
        let request = Field::root(request)?;
        let defaults = &RequestDefaults::default();
        Preparation { service: self, request, dialect, defaults, check_wanted: &|| Ok(()) }.start(self.admit()?)
    }
}

fn chat_template(source: &dyn TensorSource, replacement: Option<&str>) -> anyhow::Result<Option<ChatTemplate>> {
    replacement
        .map_or_else(|| ChatTemplate::from_source(source), |text| ChatTemplate::from_text(source, text).map(Some))
}
