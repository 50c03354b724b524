//! OpenAI's chat completions.

use serde_json::{Value, json};

use super::chat::{Message, Part, Role};
use super::reasoning::Reasoning;
use super::tools::Choice;
use super::{Chat, Field, Format, MAX_TOP_LOGPROBS, Result, Tool, Tools};

pub(super) fn read(request: &Field) -> Result<Chat> {
    if let Some(modality) = request.get("modalities").items()?.find(|modality| modality.value != "text") {
        return Err(modality.unsupported("output other than text", "ask for `text` only"));
    }
    let mut chat = Chat {
        messages: request.get("messages").items()?.map(|item| message(&item)).collect::<Result<_>>()?,
        opening: None,
        tools: tools(request)?,
        format: Format::of_completion(request)?,
        reasoning: Reasoning::read(request, None)?,
    };
    let (continued, opened) = (request.get("continue_final_message"), request.get("add_generation_prompt"));
    if continued.flag()? == Some(true) {
        if !chat.continue_last_message() {
            return Err(continued.invalid("needs the assistant's text as the last message\nhint: leave it out"));
        }
    } else if opened.flag()? == Some(false) {
        return Err(opened.unsupported("a prompt without the assistant's turn", "use /v1/completions"));
    }
    Ok(chat)
}

pub(super) fn logprobs(request: &Field) -> Result<Option<usize>> {
    let top = request.get("top_logprobs").count(0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    match request.get("logprobs").flag()? {
        Some(true) => Ok(Some(top)),
        _ if top > 0 => Err(request.get("top_logprobs").invalid("needs `logprobs` to be true")),
        _ => Ok(None),
    }
}

pub(super) fn role(field: &Field) -> Result<Role> {
    match field.required_text()? {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" => Ok(Role::Tool),
        _ => Err(field.invalid("must be system, developer, user, assistant or tool")),
    }
}

fn message(field: &Field) -> Result<Message> {
    field.object()?;
    let text = |name: &str| field.value[name].as_str().map(str::to_owned);
    let mut message = Message {
        name: text("name"),
        call_id: text("tool_call_id"),
        ..Message::new(role(&field.get("role"))?, content(&field.get("content"))?)
    };
    if message.role == Role::Assistant {
        message.reasoning = field.either("reasoning_content", "reasoning").text()?.map(str::to_owned);
        for call in field.get("tool_calls").items()? {
            let function = call.get("function");
            let name = function.get("name").required_text()?;
            message.add_call(&call.value["id"], name, arguments(&function.get("arguments"))?);
        }
    }
    Ok(message)
}

/// The parts of this dialect and of Responses, which clients mix up.
pub(super) fn content(field: &Field) -> Result<Vec<Part>> {
    match field.value {
        Value::String(text) => Ok(vec![Part::Text(text.clone())]),
        Value::Null | Value::Array(_) => field.items()?.map(|item| part(&item)).collect(),
        _ => Err(field.invalid("must be a string or an array of content parts")),
    }
}

fn part(field: &Field) -> Result<Part> {
    if let Some(text) = field.value.as_str() {
        return Ok(Part::Text(text.into()));
    }
    match field.get("type").required_text()? {
        "text" | "input_text" | "output_text" => Ok(Part::Text(field.get("text").required_text()?.into())),
        "refusal" => Ok(Part::Text(field.get("refusal").required_text()?.into())),
        "image_url" | "input_image" => {
            let image = field.get("image_url");
            let url = if image.value.is_object() { image.get("url") } else { image };
            Ok(Part::image(field, url.required_text()?))
        }
        _ => Err(field.unsupported("input such as audio or a file", "send its text in a part of type `text`")),
    }
}

/// Clients send a call's arguments as JSON text, and templates want the object.
pub(super) fn arguments(field: &Field) -> Result<Value> {
    let arguments = match field.value {
        Value::String(text) if text.trim().is_empty() => Value::Null,
        Value::String(text) => {
            serde_json::from_str(text).map_err(|error| field.invalid(format!("is not JSON: {error}")))?
        }
        parsed => parsed.clone(),
    };
    match arguments {
        Value::Null => Ok(json!({})),
        Value::Object(_) => Ok(arguments),
        _ => Err(field.invalid("must be a JSON object")),
    }
}

/// The template gets the tools as the client wrote them. Those of other types would run on OpenAI's servers.
fn tools(request: &Field) -> Result<Tools> {
    if request.get("functions").items()?.next().is_some() {
        return Err(request.get("functions").unsupported("the older form of function calling", "use `tools`"));
    }
    let mut offered = Vec::new();
    for tool in request.get("tools").items()? {
        if tool.get("type").text()?.is_none_or(|kind| kind == "function") {
            offered.push(Tool { definition: tool.value.clone(), ..Tool::read(&tool.get("function"), "parameters")? });
        }
    }
    let choice = request.get("tool_choice");
    Tools::new(offered, tool_choice(&choice)?, &choice, request.get("parallel_tool_calls").flag()?.unwrap_or(true))
}

/// Responses has the same choices, with one level of nesting less.
pub(super) fn tool_choice(field: &Field) -> Result<Choice> {
    let name = |tool: &Field| Ok(tool.inner("function").get("name").required_text()?.to_owned());
    let kind = if field.value.is_object() { field.get("type").text()? } else { field.text()? };
    match kind {
        None | Some("auto") if field.value["function"].is_null() => Ok(Choice::Auto),
        Some("none") => Ok(Choice::None),
        Some("required" | "any") => Ok(Choice::Required),
        None | Some("function" | "custom") => Ok(Choice::Named(name(field)?)),
        Some("allowed_tools") => {
            let allowed = field.inner("allowed_tools");
            let tools = allowed.get("tools");
            let functions =
                tools.items()?.filter(|tool| tool.value["type"] == "function" || tool.value["type"] == "custom");
            let names = functions.map(|tool| name(&tool)).collect::<Result<_>>()?;
            Ok(Choice::Among { names, required: allowed.get("mode").text()? == Some("required") })
        }
        _ => Err(field.invalid("must be `auto`, `none`, `required` or a function")),
    }
}
