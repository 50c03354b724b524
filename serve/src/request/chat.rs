//! A conversation as any dialect sends it, and the stricter form that chat templates take.

use qconv_error::ensure;
use qconv_model::Conversation;
use serde_json::{Value, json};

use super::message::{ContentPart, Image, Message, Role, note};
use super::reasoning::Reasoning;
use super::{Field, Format, Result, Tools};

pub(crate) struct Chat {
    pub messages: Vec<Message>,
    /// The beginning of the reply, which the model goes on from.
    pub opening: Option<String>,
    pub tools: Tools,
    pub format: Option<Format>,
    pub reasoning: Reasoning,
}

impl Chat {
    /// `field` is where the request has the messages.
    pub(super) fn checked(mut self, field: &Field) -> Result<Self> {
        ensure!(!self.messages.is_empty() || self.opening.is_some(), field.invalid("must hold at least one message"));
        if self.opening.is_some() && (self.format.is_some() || self.tools.required) {
            return Err(field.unsupported("a constrained reply to be continued", "end with the user's message"));
        }
        for part in self.new_question().map_or(&[][..], |index| &self.messages[index].parts) {
            if let ContentPart::Unreadable { refusal, .. } = part {
                return Err(refusal.clone());
            }
        }
        self.explain_broken_calls();
        Ok(self)
    }

    /// The user's message that the conversation ends with, if it ends with one. Only there is it of use to refuse what
    /// cannot be read: a client sends the rest again and again, and a tool's result is not the user's to change.
    /// Clients put a tool's files in a user's message right after its result.
    fn new_question(&self) -> Option<usize> {
        let mut latest = self.messages.iter().enumerate().rev().filter(|(_, message)| message.role != Role::System);
        let (index, _) = latest.next().filter(|(_, last)| last.role == Role::User)?;
        latest.next().is_none_or(|(_, before)| before.role != Role::Tool).then_some(index)
    }

    /// The note opens the next message. In the assistant's own, the model would learn to write such notes.
    fn explain_broken_calls(&mut self) {
        let mut names = Vec::new();
        for message in &mut self.messages {
            if message.role != Role::Assistant && !names.is_empty() {
                let text = format!("The arguments for {} were cut off or malformed.", names.join(", "));
                message.parts.insert(0, ContentPart::Text(note(&text)));
                names.clear();
            }
            names.append(&mut message.broken_calls);
        }
    }

    /// Makes the last message the reply's opening, if it is the assistant's plain text.
    pub(super) fn continue_last_message(&mut self) -> bool {
        let is_plain = |last: &mut Message| {
            last.role == Role::Assistant && last.calls.is_empty() && last.images().next().is_none()
        };
        self.opening = self.messages.pop_if(is_plain).map(|last| last.text());
        self.opening.is_some()
    }

    /// The images, in the order of the prompt.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.messages.iter().flat_map(Message::images)
    }

    /// Asks `check` about the images of a new question, and then about the others from the latest back. The first kind
    /// fails the request, and of the second the model gets a note.
    pub fn retain_images(&mut self, mut check: impl FnMut(&Image) -> Result<()>) -> Result<()> {
        let question = self.new_question();
        question.into_iter().flat_map(|index| self.messages[index].images()).try_for_each(&mut check)?;
        let others = self.messages.iter_mut().enumerate().filter(|(index, _)| Some(*index) != question);
        for part in others.flat_map(|(_, message)| &mut message.parts).rev() {
            if let ContentPart::Image(image) = part
                && let Err(refusal) = check(image)
            {
                *part = ContentPart::unreadable("an image", refusal);
            }
        }
        Ok(())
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
        let mut options = self.reasoning.template_options();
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
