//! Anthropic's Messages.

use serde_json::Value;

use super::chat::{Message, Part, Role};
use super::reasoning::Reasoning;
use super::tools::Choice;
use super::{Chat, Field, Format, Result, Tool, Tools, openai};

/// Claude Code opens its system prompt with this line. It differs between requests, so it would empty the cache.
const BILLING_NOTE: &str = "x-anthropic-billing-header:";

pub(super) fn read(request: &Field) -> Result<Chat> {
    let mut messages = Vec::new();
    for message in request.get("messages").items()? {
        message.object()?;
        add_message(&mut messages, openai::role(&message.get("role"))?, &message.get("content"))?;
    }
    if !messages.is_empty() {
        messages.splice(..0, instructions(&request.get("system"))?);
    }
    let format = request.get("output_config").get("format");
    let mut chat = Chat {
        messages,
        opening: None,
        tools: tools(request)?,
        format: Format::read(&if format.is_absent() { request.get("output_format") } else { format })?,
        // Clients that did not ask for thinking take the first block for the answer.
        reasoning: Reasoning::read(request, Some(false))?,
    };
    chat.continue_last_message();
    Ok(chat)
}

fn instructions(system: &Field) -> Result<Vec<Message>> {
    let mut parts = openai::content(system)?;
    for part in &mut parts {
        if let Part::Text(text) = part
            && text.starts_with(BILLING_NOTE)
        {
            *text = text.split_once('\n').map_or("", |(_, rest)| rest).to_owned();
        }
    }
    parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
    Ok(parts.into_iter().map(|part| Message::new(Role::System, vec![part])).collect())
}

/// The results of tools are blocks of a user's message here, and messages of their own in a template.
fn add_message(messages: &mut Vec<Message>, role: Role, content: &Field) -> Result<()> {
    let mut message = Message::new(role, Vec::new());
    let mut has_others = false;
    for block in blocks(content)? {
        match block.value["type"].as_str() {
            Some("thinking") => message.add_reasoning(block.get("thinking").required_text()?),
            Some("tool_use") => {
                let name = block.get("name").required_text()?;
                message.add_call(&block.value["id"], name, openai::arguments(&block.get("input"))?);
            }
            Some("tool_result") => {
                let call_id = block.get("tool_use_id").text()?.map(str::to_owned);
                let result = messages.push_mut(Message { call_id, ..Message::new(Role::Tool, Vec::new()) });
                blocks(&block.get("content"))?.iter().try_for_each(|block| add_part(result, block))?;
                has_others = true;
            }
            Some("tool_addition" | "tool_removal") => has_others = true,
            _ => add_part(&mut message, &block)?,
        }
    }
    if !has_others || !message.parts.is_empty() {
        messages.push(message);
    }
    Ok(())
}

fn blocks<'a>(content: &Field<'a>) -> Result<Vec<Field<'a>>> {
    match content.value {
        Value::String(_) => Ok(vec![content.clone()]),
        Value::Null | Value::Array(_) => Ok(content.items()?.collect()),
        _ => Err(content.invalid("must be a string or an array of content blocks")),
    }
}

fn add_part(message: &mut Message, block: &Field) -> Result<()> {
    let source = block.get("source");
    let text = |field: Field| field.required_text().map(|text| Part::Text(text.into()));
    let kind = if block.value.is_string() { "string" } else { block.get("type").required_text()? };
    let part = match (kind, source.value["type"].as_str()) {
        ("string", _) => text(block.clone())?,
        ("text", _) => text(block.get("text"))?,
        ("tool_reference", _) => text(block.get("tool_name"))?,
        ("document", Some("text")) => text(source.get("data"))?,
        ("image", Some("url")) => Part::image(block, source.get("url").required_text()?),
        ("image", Some("base64")) => {
            let (media_type, data) = (source.get("media_type").required_text()?, source.get("data").required_text()?);
            Part::image(block, format!("data:{media_type};base64,{data}"))
        }
        ("search_result", _) => {
            message.add_block(text(block.get("title"))?);
            message.add_block(text(source)?);
            return blocks(&block.get("content"))?.iter().try_for_each(|inner| add_part(message, inner));
        }
        ("document", Some("content")) => {
            return blocks(&source.get("content"))?.iter().try_for_each(|inner| add_part(message, inner));
        }
        // What only Anthropic's servers can read or have run.
        ("redacted_thinking" | "server_tool_use", _) => return Ok(()),
        _ if kind.ends_with("_tool_result") => return Ok(()),
        _ => return Err(block.unsupported("input such as a PDF or a stored file", "send its text in a `text` block")),
    };
    message.add_block(part);
    Ok(())
}

/// A tool with a `type` of its own has a schema that only Anthropic's models know.
fn tools(request: &Field) -> Result<Tools> {
    let mut fields: Vec<Field> = request.get("tools").items()?.collect();
    for message in request.get("messages").items()? {
        let additions = blocks(&message.get("content"))?.into_iter().filter(|it| it.value["type"] == "tool_addition");
        fields.extend(additions.map(|block| block.get("tool").get("definition")).filter(|tool| !tool.is_absent()));
    }
    let mut offered = Vec::new();
    for tool in fields {
        if tool.get("type").text()?.is_none_or(|kind| kind == "custom") {
            offered.push(Tool::read(&tool, "input_schema")?);
        }
    }
    let field = request.get("tool_choice");
    let choice = match field.value["type"].as_str() {
        Some("tool") => Choice::Named(field.get("name").required_text()?.into()),
        _ => openai::tool_choice(&field)?,
    };
    Tools::new(offered, choice, &field, field.get("disable_parallel_tool_use").flag()? != Some(true))
}
