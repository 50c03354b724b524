//! OpenAI's Responses, without stored state: each request brings the whole conversation as a list of items.

use serde_json::{Value, json};

use super::chat::{Message, Part, Role};
use super::reasoning::Reasoning;
use super::{Chat, Field, Format, Result, Tool, Tools, openai};

/// A `custom` tool takes free text, so the model sees it as a function with this one string.
pub(crate) const FREEFORM_PARAMETER: &str = "input";
const STATELESS: &str = "send the whole conversation in `input`, with `store` false";

pub(super) fn read(request: &Field) -> Result<Chat> {
    for stored in ["previous_response_id", "conversation", "prompt"].map(|name| request.get(name)) {
        if !stored.is_absent() {
            return Err(stored.unsupported("something stored on the server", STATELESS));
        }
    }
    if request.get("background").flag()? == Some(true) {
        return Err(request.get("background").unsupported("a stored response", "use `stream`"));
    }
    if request.get("top_logprobs").count(0..=usize::MAX)?.is_some_and(|top| top > 0) {
        return Err(request.get("top_logprobs").unsupported("log-probabilities here", "use /v1/chat/completions"));
    }
    let choice = request.get("tool_choice");
    let parallel = request.get("parallel_tool_calls").flag()?.unwrap_or(true);
    Ok(Chat {
        messages: messages(request)?,
        opening: None,
        tools: Tools::new(response_tools(request)?, openai::tool_choice(&choice)?, &choice, parallel)?,
        format: Format::read(&request.get("text").get("format"))?,
        reasoning: Reasoning::read(request, None)?,
    })
}

fn messages(request: &Field) -> Result<Vec<Message>> {
    let said = |role, text: &str| Message::new(role, vec![Part::Text(text.into())]);
    let instructions = request.get("instructions").text()?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| said(Role::System, text)));
    let input = request.get("input");
    match input.value {
        Value::String(text) => messages.push(said(Role::User, text)),
        _ => input.items()?.try_for_each(|item| add_item(&mut messages, &item))?,
    }
    Ok(messages)
}

fn add_item(messages: &mut Vec<Message>, item: &Field) -> Result<()> {
    item.object()?;
    match item.get("type").text()?.unwrap_or("message") {
        "message" => match openai::role(&item.get("role"))? {
            Role::Assistant => add_content(assistant_turn(messages), &item.get("content"))?,
            role => add_content(messages.push_mut(Message::new(role, Vec::new())), &item.get("content"))?,
        },
        "reasoning" => {
            let has_content = item.value["content"].as_array().is_some_and(|parts| !parts.is_empty());
            for part in item.get(if has_content { "content" } else { "summary" }).items()? {
                assistant_turn(messages).add_reasoning(part.get("text").required_text()?);
            }
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let name = qualified(item.get("namespace").text()?, item.get("name").required_text()?);
            let arguments = match kind {
                // Agents keep a call that was cut off in their history, and refusing it would end their session.
                "function_call" => openai::arguments(&item.get("arguments")).unwrap_or_else(|_| json!({})),
                _ => json!({FREEFORM_PARAMETER: item.get("input").required_text()?}),
            };
            assistant_turn(messages).add_call(&item.value["call_id"], &name, arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            let call_id = item.get("call_id").text()?.map(str::to_owned);
            let message = Message { call_id, ..Message::new(Role::Tool, Vec::new()) };
            add_content(messages.push_mut(message), &item.get("output"))?;
        }
        "item_reference" => return Err(item.unsupported("a stored item", STATELESS)),
        // Further tools, and the records of those that ran on OpenAI's servers.
        _ => {}
    }
    Ok(())
}

fn add_content(message: &mut Message, content: &Field) -> Result<()> {
    openai::content(content)?.into_iter().for_each(|part| message.add_block(part));
    Ok(())
}

/// Reasoning, text and calls are separate items of one turn.
fn assistant_turn(messages: &mut Vec<Message>) -> &mut Message {
    let turn = messages.pop_if(|last| last.role == Role::Assistant);
    messages.push_mut(turn.unwrap_or_else(|| Message::new(Role::Assistant, Vec::new())))
}

/// The tools that the client runs, those that its items add included, with namespaces flattened.
pub(crate) fn response_tools(request: &Field) -> Result<Vec<Tool>> {
    let (mut tools, input) = (Vec::new(), request.get("input"));
    let mut fields: Vec<Field> = request.get("tools").items()?.collect();
    for item in input.items().into_iter().flatten().filter(|item| item.value["type"] == "additional_tools") {
        fields.extend(item.get("tools").items()?);
    }
    for field in fields {
        if field.get("type").text()? == Some("namespace") {
            let namespace = field.get("name").required_text()?;
            for member in field.get("tools").items()? {
                tools.extend(tool(&member, Some(namespace))?);
            }
        } else {
            tools.extend(tool(&field, None)?);
        }
    }
    Ok(tools)
}

fn tool(field: &Field, namespace: Option<&str>) -> Result<Option<Tool>> {
    let is_freeform = match field.get("type").text()? {
        None | Some("function") => false,
        Some("custom") => true,
        _ => return Ok(None),
    };
    let mut tool = Tool::read(&field.inner("function"), "parameters")?;
    let name = tool.name().to_owned();
    let function = &mut tool.definition["function"];
    function["name"] = qualified(namespace, &name).into();
    if is_freeform {
        let mut input = json!({"type": "string"});
        if let Some(grammar) = field.get("format").get("definition").text()? {
            input["description"] = format!("Text that follows this grammar:\n{grammar}").into();
        }
        function["parameters"] =
            json!({"type": "object", "properties": {FREEFORM_PARAMETER: input}, "required": [FREEFORM_PARAMETER]});
    }
    Ok(Some(Tool { is_freeform, namespace: namespace.map(|namespace| (namespace.to_owned(), name)), ..tool }))
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}
