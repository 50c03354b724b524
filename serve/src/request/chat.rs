//! A conversation as any dialect sends it, and the stricter form that chat templates take.

use qconv_model::Conversation;
use serde_json::{Value, json};

use super::reasoning::Reasoning;
use super::{Dialect, Field, Format, Result, Tools, anthropic, openai, responses};

pub(crate) struct Chat {
    pub messages: Vec<Message>,
    /// The beginning of the reply, which the model goes on from.
    pub opening: Option<String>,
    pub tools: Tools,
    pub format: Option<Format>,
    pub reasoning: Reasoning,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Debug, Default)]
pub(crate) struct Message {
    pub role: Role,
    pub parts: Vec<Part>,
    pub reasoning: Option<String>,
    pub calls: Vec<Value>,
    pub name: Option<String>,
    /// The call that a tool's message answers.
    pub call_id: Option<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Part {
    Text(String),
    Image(Image),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Image {
    /// A data URL, or the address of a picture.
    pub url: String,
    /// Where the request has it.
    pub field: String,
}

impl Part {
    pub(super) fn image(part: &Field, url: impl Into<String>) -> Self {
        Self::Image(Image { url: url.into(), field: part.path().into() })
    }
}

impl Message {
    pub(super) fn new(role: Role, parts: Vec<Part>) -> Self {
        Self { role, parts, ..Self::default() }
    }

    /// Adds a part that its sender sees as a block of its own.
    pub(super) fn add_block(&mut self, part: Part) {
        if let (Some(Part::Text(before)), Part::Text(text)) = (self.parts.last_mut(), &part)
            && !(before.is_empty() || before.ends_with('\n') || text.is_empty())
        {
            before.push('\n');
        }
        self.parts.push(part);
    }

    pub(super) fn add_reasoning(&mut self, text: &str) {
        let reasoning = self.reasoning.get_or_insert_default();
        *reasoning += if reasoning.is_empty() || text.is_empty() { "" } else { "\n" };
        *reasoning += text;
    }

    pub(super) fn add_call(&mut self, id: &Value, name: &str, arguments: Value) {
        self.calls.push(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}));
    }

    fn images(&self) -> impl Iterator<Item = &Image> {
        self.parts.iter().filter_map(|part| if let Part::Image(image) = part { Some(image) } else { None })
    }

    fn text(&self) -> String {
        self.parts.iter().map(|part| if let Part::Text(text) = part { text.as_str() } else { "" }).collect()
    }

    fn to_turn(&self) -> Value {
        let part = |part: &Part| match part {
            Part::Text(text) => json!({"type": "text", "text": text}),
            Part::Image(_) => json!({"type": "image"}),
        };
        // Templates of text-only models take nothing but a string.
        let content: Value =
            if self.images().next().is_some() { self.parts.iter().map(part).collect() } else { self.text().into() };
        let role = match self.role {
            Role::System | Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let mut turn = json!({"role": role, "content": content});
        for (key, text) in
            [("name", &self.name), ("tool_call_id", &self.call_id), ("reasoning_content", &self.reasoning)]
        {
            if let Some(text) = text {
                turn[key] = text.as_str().into();
            }
        }
        if !self.calls.is_empty() {
            turn["tool_calls"] = self.calls.as_slice().into();
        }
        turn
    }
}

impl Chat {
    pub fn read(request: &Field, dialect: Dialect) -> Result<Self> {
        let chat = match dialect {
            Dialect::Chat | Dialect::Completion => openai::read(request),
            Dialect::Responses => responses::read(request),
            Dialect::Anthropic => anthropic::read(request),
        }?;
        let field = request.get(dialect.prompt_field());
        if chat.messages.is_empty() && chat.opening.is_none() {
            return Err(field.invalid("must hold at least one message"));
        }
        if chat.opening.is_some() && (chat.format.is_some() || chat.tools.required) {
            return Err(field.unsupported("a constrained reply to be continued", "end with the user's message"));
        }
        Ok(chat)
    }

    /// Makes the last message the reply's opening, if it is the assistant's plain text.
    pub(super) fn continue_last_message(&mut self) -> bool {
        let is_plain = |last: &mut Message| {
            last.role == Role::Assistant && last.calls.is_empty() && last.images().next().is_none()
        };
        self.opening = self.messages.pop_if(is_plain).map(|last| last.text());
        self.opening.is_some()
    }

    /// The pictures, in the order of the prompt.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.messages.iter().flat_map(Message::images)
    }

    /// Templates take one system message of text, at the start. Leading ones are joined. A later one becomes a user
    /// message where it stands, because moving it to the start would change the whole prompt and so empty its cache.
    pub fn conversation(&self) -> Conversation {
        let is_instruction = |message: &&Message| message.role == Role::System && message.images().next().is_none();
        let instructions: Vec<String> = self.messages.iter().take_while(is_instruction).map(Message::text).collect();
        let mut messages: Vec<Value> = self.messages[instructions.len()..].iter().map(Message::to_turn).collect();
        if !messages.iter().any(is_question) {
            messages.insert(0, Message::default().to_turn());
        }
        if !instructions.is_empty() {
            messages.insert(0, json!({"role": "system", "content": instructions.join("\n\n")}));
        }
        let mut options = self.reasoning.template_options.clone();
        if self.opening.is_some() {
            options.insert("enable_thinking".into(), false.into());
        }
        let tools = self.tools.offered.iter().map(|tool| tool.definition.clone()).collect();
        Conversation { messages, tools, add_generation_prompt: true, options }
    }
}

/// Qwen's templates refuse a conversation that has no such turn.
fn is_question(turn: &Value) -> bool {
    let text = turn["content"].as_str().unwrap_or_default().trim();
    turn["role"] == "user" && !(text.starts_with("<tool_response>") && text.ends_with("</tool_response>"))
}
