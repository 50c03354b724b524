//! The model's Jinja chat template, rendered as transformers renders it.

use std::sync::{Arc, OnceLock};

use minijinja::Environment;
use qconv_error::{Result, error};
use qconv_format::TensorSource;
use serde_json::{Map, Value};

use super::deadline::{Deadline, PATIENCE};
use super::escape::{Escaper, Kind};
use super::isolation::Isolated;
use super::jinja::{self, DEFAULT, Program};
use super::{Conversation, Tokenizer, named_token, read_json};

pub struct ChatTemplate {
    program: Program,
    renderer: Renderer,
    pub(super) thinks: OnceLock<bool>,
}

enum Renderer {
    Here(Arc<Environment<'static>>, Deadline),
    Isolated(Isolated),
}

impl ChatTemplate {
    /// `None` for a model that has no template. It runs in this process, unless
    /// [`isolate_templates`](crate::isolate_templates) came first.
    pub fn from_source(source: &dyn TensorSource) -> Result<Option<Self>> {
        Self::compile(source, None, Program::default())
    }

    /// A template with this `text` in place of the model's own, and with the model's special tokens.
    pub fn from_text(source: &dyn TensorSource, text: &str) -> Result<Self> {
        let template = Self::compile(source, Some(text), Program { is_tried: true, ..Program::default() })?;
        Ok(template.expect("the text is the default template"))
    }

    /// Refuses a template that cannot be parsed, or that needs what the engine lacks for the simplest chat.
    pub fn check(source: &dyn TensorSource) -> Result<()> {
        Self::compile(source, None, Program { is_tried: true, ..Program::default() }).map(drop)
    }

    fn compile(source: &dyn TensorSource, replacement: Option<&str>, mut program: Program) -> Result<Option<Self>> {
        let config = read_json(source, "tokenizer_config.json")?;
        let texts = match replacement {
            Some(text) => vec![(DEFAULT.into(), text.into())],
            None => template_texts(source, &config)?,
        };
        for (name, text) in texts {
            // Jinja reads any line end as `\n`, and the model has seen no other.
            program.templates.push((name, without_generation_tags(&text).replace("\r\n", "\n").replace('\r', "\n")));
        }
        for tokens in [&config, &config["extra_special_tokens"], &config["model_specific_special_tokens"]] {
            for name in tokens.as_object().into_iter().flat_map(Map::keys).filter(|name| name.ends_with("_token")) {
                program.globals.extend(named_token(tokens, name).map(|text| (name.clone(), text.into())));
            }
        }
        let renderer = match Isolated::start(&program)? {
            Some(isolated) => Renderer::Isolated(isolated),
            None => Renderer::Here(Arc::new(program.compile()?), Deadline::new(PATIENCE)),
        };
        let has_template = program.templates.iter().any(|(name, _)| name == DEFAULT);
        Ok(has_template.then_some(Self { program, renderer, thinks: OnceLock::new() }))
    }

    /// The template with its clock stopped, so that the same conversation always gives the same text.
    pub fn at_time(mut self, unix_seconds: i64) -> Self {
        self.program.unix_seconds = Some(unix_seconds);
        match &mut self.renderer {
            Renderer::Here(environment, _) => self.program.set_clock(Arc::make_mut(environment)),
            Renderer::Isolated(isolated) => isolated.forget_program(),
        }
        self
    }

    /// The source of the default template.
    pub fn text(&self) -> &str {
        self.program.templates.iter().find(|(name, _)| name == DEFAULT).map_or("", |(_, source)| source)
    }

    /// Whether the template's source has this text, which tells how it writes such things as tool calls.
    pub fn mentions(&self, text: &str) -> bool {
        self.program.templates.iter().any(|(_, source)| source.contains(text))
    }

    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        self.render_owned(conversation.clone())
    }

    fn render_owned(&self, conversation: Conversation) -> Result<String> {
        let Conversation { messages, tools, add_generation_prompt, options: mut variables } = conversation;
        variables.insert("messages".into(), Value::Array(messages));
        variables.insert("tools".into(), if tools.is_empty() { Value::Null } else { Value::Array(tools) });
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
        match &self.renderer {
            Renderer::Here(environment, deadline) => {
                let environment = environment.clone();
                deadline.run(move || jinja::render(&environment, variables))
            }
            Renderer::Isolated(isolated) => isolated.render(&self.program, &variables),
        }
    }

    /// Renders and tokenizes. The name of a special token is text anywhere in the conversation, and that of a tag such
    /// as `<think>` is text outside the assistant's messages. Stops with [`TooManyTokens`](crate::TooManyTokens)
    /// past a `limit`.
    ///
    /// The conversation is rendered whole, since only the template knows how much of it the prompt holds.
    pub fn encode(&self, conversation: &Conversation, tokenizer: &Tokenizer, limit: Option<usize>) -> Result<Vec<u32>> {
        let (finder, added) = tokenizer.added_tokens();
        let kinds = added.iter().map(|token| {
            (token.content.as_str(), Kind::of(&token.content, token.special, || self.mentions(&token.content)))
        });
        let escaper = Escaper::new(finder, kinds.collect(), conversation)?;
        let text = self.render_owned(escaper.conversation(conversation))?;
        tokenizer.encode_marked(&text, escaper.mark, limit)
    }
}

/// The templates by name: the `.jinja` file, else the config's string or list of named templates.
fn template_texts(source: &dyn TensorSource, config: &Value) -> Result<Vec<(String, String)>> {
    if let Some(file) = source.file("chat_template.jinja")? {
        let text = String::from_utf8(file).ok().filter(|text| !text.contains('\0'));
        let text =
            text.ok_or_else(|| error!("the model's `chat_template.jinja` is not UTF-8", hint = "save it as UTF-8"))?;
        return Ok(vec![(DEFAULT.into(), text)]);
    }
    let named = |entry: &Value| Some((entry["name"].as_str()?.into(), entry["template"].as_str()?.into()));
    Ok(match &config["chat_template"] {
        Value::String(text) => vec![(DEFAULT.into(), text.clone())],
        Value::Array(entries) => entries.iter().filter_map(named).collect(),
        _ => Vec::new(),
    })
}

/// `{% generation %}` is transformers' way to mark the assistant's text for training. It renders its body.
fn without_generation_tags(template: &str) -> String {
    let parts = template.split("{%").enumerate().map(|(index, part)| {
        let tag = part.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag);
        match tag.map(|tag| tag.trim_matches(['-', '+']).trim()) {
            Some("generation") => part.replacen("generation", "if true", 1),
            Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
            _ => part.to_owned(),
        }
    });
    parts.collect::<Vec<_>>().join("{%")
}
