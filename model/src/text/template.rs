//! The model's Jinja chat template, rendered as transformers renders it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use qconv_format::TensorSource;
use serde_json::{Map, Value};

use super::deadline::Deadline;
use super::escape::Escaper;
use super::{Tokenizer, clock, fuel, named_token, python, read_json};

/// Bounds a render's time and memory. A unit is one instruction or 64 bytes; a short message takes about 100.
const FUEL: u64 = 10_000_000;
/// Far more than all of the fuel takes.
const PATIENCE: Duration = Duration::from_secs(60);
/// A prompt may be this many times as long as its conversation's JSON, and `OWN_BYTES` more. Tokenizing all that the
/// fuel pays for would take minutes.
const GROWTH: usize = 16;
const OWN_BYTES: usize = 1 << 20;
const CORRECTION_HINT: &str = "hint: put a corrected `chat_template.jinja` in the checkpoint's folder";
const DEFAULT: &str = "default";
/// Some models have a second template, for conversations with tools.
const TOOL_USE: &str = "tool_use";
const TOKEN_VARIABLES: [&str; 4] = ["bos_token", "eos_token", "pad_token", "unk_token"];

/// What a template is given. Tool call arguments are objects here, not JSON strings.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// Whether to end with the opening of the assistant's turn.
    pub add_generation_prompt: bool,
    /// Further variables, such as `enable_thinking`.
    pub options: Map<String, Value>,
}

pub struct ChatTemplate {
    environment: Arc<Environment<'static>>,
    deadline: Deadline,
}

impl ChatTemplate {
    /// `None` for a model that has no template.
    pub fn from_source(source: &dyn TensorSource) -> Result<Option<Self>> {
        let config = read_json(source, "tokenizer_config.json")?;
        let mut environment = environment()?;
        for (name, text) in template_texts(source, &config)? {
            // Jinja reads any line end as `\n`, and the model has seen no other.
            let text = without_generation_tags(&text).replace("\r\n", "\n").replace('\r', "\n");
            environment
                .add_template_owned(name, text)
                .map_err(|error| anyhow!("the model's chat template is not valid Jinja: {error}\n{CORRECTION_HINT}"))?;
        }
        for name in TOKEN_VARIABLES {
            if let Some(text) = named_token(&config, name) {
                environment.add_global(name, text);
            }
        }
        let has_template = environment.get_template(DEFAULT).is_ok();
        Ok(has_template.then(|| Self { environment: Arc::new(environment), deadline: Deadline::new(PATIENCE) }))
    }

    /// The template with its clock stopped, so that the same conversation always gives the same text.
    pub fn at_time(mut self, unix_seconds: u64) -> Self {
        Arc::make_mut(&mut self.environment)
            .add_function("strftime_now", move |format: &str| clock::strftime(format, unix_seconds));
        self
    }

    /// Whether the template's source has this text, which tells how it writes such things as tool calls.
    pub fn mentions(&self, text: &str) -> bool {
        self.environment.templates().any(|(_, template)| template.source().contains(text))
    }

    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        let has_tools = !conversation.tools.is_empty();
        let mut variables = conversation.options.clone();
        variables.insert("messages".into(), conversation.messages.clone().into());
        variables.insert("tools".into(), has_tools.then(|| conversation.tools.clone()).into());
        variables.insert("add_generation_prompt".into(), conversation.add_generation_prompt.into());
        let name = if has_tools && self.environment.get_template(TOOL_USE).is_ok() { TOOL_USE } else { DEFAULT };
        let environment = self.environment.clone();
        self.deadline.run(move || render(&environment, name, &variables))
    }

    /// Renders and tokenizes. Only the template can write a special token: in the conversation, its name is text.
    pub fn encode(&self, conversation: &Conversation, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let escaper = Escaper::new(tokenizer.special_texts(), conversation)?;
        let text = self.render(&escaper.conversation(conversation))?;
        tokenizer.encode_marked(&text, Some(escaper.mark).filter(|&mark| text.contains(mark)))
    }
}

fn render(environment: &Environment, name: &str, variables: &Map<String, Value>) -> Result<String> {
    let template = environment.get_template(name)?;
    ensure!(!template.source().trim().is_empty(), "the model's chat template is empty\n{CORRECTION_HINT}");
    let text = template.render(Serde(variables)).map_err(|error| {
        let reason = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
        match error.kind() {
            ErrorKind::OutOfFuel => anyhow!("the model's chat template does not end: {reason}\n{CORRECTION_HINT}"),
            _ => anyhow!("the model's chat template refuses this conversation: {reason}"),
        }
    })?;
    ensure!(
        text.len() <= OWN_BYTES || text.len() - OWN_BYTES <= GROWTH * serde_json::to_vec(variables)?.len(),
        "the model's chat template makes {} bytes of a far shorter conversation\n{CORRECTION_HINT}",
        text.len()
    );
    Ok(text)
}

fn environment() -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(fuel::method);
    environment.add_filter("tojson", python::tojson);
    environment.add_filter("trim", python::trim);
    environment.add_filter("string", python::string_filter);
    environment.add_function("strftime_now", clock::strftime_now);
    environment.add_function("raise_exception", |message: String| -> Result<String, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    Ok(environment)
}

/// The templates by name: the `.jinja` file, else the config's string or list of named templates.
fn template_texts(source: &dyn TensorSource, config: &Value) -> Result<Vec<(String, String)>> {
    if let Some(file) = source.file("chat_template.jinja")? {
        let text = String::from_utf8(file).ok().filter(|text| !text.contains('\0'));
        let text =
            text.ok_or_else(|| anyhow!("the model's `chat_template.jinja` is not UTF-8\nhint: save it as UTF-8"))?;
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
