//! Turns the messages that clients send into the stricter ones that chat templates take.

use qconv_model::Conversation;
use serde_json::{Map, Value, json};

use super::{Field, MAX_TOP_LOGPROBS};
use crate::RequestError;

type Result<T> = std::result::Result<T, RequestError>;

pub(crate) fn conversation(request: &Field) -> Result<Conversation> {
    refuse_other_output(request)?;
    Ok(Conversation {
        messages: messages(&request.get("messages"))?,
        tools: tools(request)?,
        add_generation_prompt: true,
        options: template_options(request)?,
    })
}

pub(crate) fn chat_logprobs(request: &Field) -> Result<Option<usize>> {
    let top = request.get("top_logprobs").count(0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    match request.get("logprobs").flag()? {
        Some(true) => Ok(Some(top)),
        _ if top > 0 => Err(request.get("top_logprobs").invalid("needs `logprobs` to be true")),
        _ => Ok(None),
    }
}

fn refuse_other_output(request: &Field) -> Result<()> {
    if let Some(modality) = request.get("modalities").items()?.find(|modality| modality.value != "text") {
        return Err(modality.unsupported("output other than text", "ask for `text` only"));
    }
    for (name, continues) in [("continue_final_message", true), ("add_generation_prompt", false)] {
        if request.get(name).flag()? == Some(continues) {
            return Err(request.get(name).unsupported("a message to be continued", "use /v1/completions"));
        }
    }
    Ok(())
}

/// Templates take one system message, at the start. Leading ones are joined. A later one becomes a user message
/// where it stands, because moving it to the start would change the whole prompt and so empty its cache.
fn messages(field: &Field) -> Result<Vec<Value>> {
    let mut instructions = Vec::new();
    let mut turns = Vec::new();
    for message in field.items()? {
        message.object()?;
        let content = content(&message.get("content"))?;
        match message.get("role").required_text()? {
            "system" | "developer" if turns.is_empty() => instructions.push(content),
            "system" | "developer" | "user" => turns.push(turn(&message, "user", content)),
            "tool" | "function" => turns.push(turn(&message, "tool", content)),
            "assistant" => turns.push(assistant_turn(&message, content)?),
            _ => return Err(message.get("role").invalid("must be system, developer, user, assistant or tool")),
        }
    }
    if !instructions.is_empty() {
        turns.insert(0, json!({"role": "system", "content": instructions.join("\n\n")}));
    }
    if turns.is_empty() { Err(field.invalid("must hold at least one message")) } else { Ok(turns) }
}

fn turn(message: &Field, role: &str, content: String) -> Value {
    let mut turn = json!({"role": role, "content": content});
    for name in ["name", "tool_call_id"].into_iter().filter(|name| message.value[name].is_string()) {
        turn[name] = message.value[name].clone();
    }
    turn
}

fn assistant_turn(message: &Field, content: String) -> Result<Value> {
    let mut turn = turn(message, "assistant", content);
    if let Some(reasoning) = message.either("reasoning_content", "reasoning").text()? {
        turn["reasoning_content"] = reasoning.into();
    }
    let calls: Vec<Value> = message.get("tool_calls").items()?.map(|call| tool_call(&call)).collect::<Result<_>>()?;
    if !calls.is_empty() {
        turn["tool_calls"] = calls.into();
    }
    Ok(turn)
}

fn content(field: &Field) -> Result<String> {
    match field.value {
        Value::String(text) => Ok(text.clone()),
        Value::Null | Value::Array(_) => field.items()?.map(|part| part_text(&part)).collect(),
        _ => Err(field.invalid("must be a string or an array of content parts")),
    }
}

fn part_text<'a>(part: &Field<'a>) -> Result<&'a str> {
    if let Some(text) = part.value.as_str() {
        return Ok(text);
    }
    match part.get("type").required_text()? {
        "text" | "input_text" | "output_text" => part.get("text").required_text(),
        "refusal" => part.get("refusal").required_text(),
        _ => Err(part.unsupported("input other than text, such as an image", "send only parts of type `text`")),
    }
}

fn tool_call(call: &Field) -> Result<Value> {
    let function = call.get("function");
    let name = function.get("name").required_text()?;
    let field = function.get("arguments");
    let arguments = match field.value {
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        Value::String(text) => {
            serde_json::from_str(text).map_err(|error| field.invalid(format!("is not JSON: {error}")))?
        }
        parsed => parsed.clone(),
    };
    if !arguments.is_object() {
        return Err(field.invalid("must be a JSON object"));
    }
    Ok(json!({"id": call.value["id"], "type": "function", "function": {"name": name, "arguments": arguments}}))
}

/// The tools that the model may call, as the client wrote them.
fn tools(request: &Field) -> Result<Vec<Value>> {
    if request.get("functions").items()?.next().is_some() {
        return Err(request.get("functions").unsupported("the older form of function calling", "use `tools`"));
    }
    let choice = request.get("tool_choice");
    if choice.value == "none" {
        return Ok(Vec::new());
    }
    if !choice.is_absent() && choice.value != "auto" {
        return Err(choice.unsupported("a forced tool call", "use `auto` or `none`"));
    }
    let checked = |tool: Field| {
        if tool.get("type").text()?.is_some_and(|kind| kind != "function") {
            return Err(tool.get("type").unsupported("a tool that is not a function", "offer only function tools"));
        }
        tool.get("function").get("name").required_text()?;
        tool.get("function").get("parameters").object()?;
        Ok(tool.value.clone())
    };
    request.get("tools").items()?.map(checked).collect()
}

fn template_options(request: &Field) -> Result<Map<String, Value>> {
    let mut options = Map::new();
    // Qwen3.8's template knows only the levels low, medium and xhigh.
    match request.get("reasoning_effort").text()? {
        Some("none") => options.insert("enable_thinking".into(), false.into()),
        Some("minimal") => options.insert("reasoning_effort".into(), "low".into()),
        Some("high") => options.insert("reasoning_effort".into(), "xhigh".into()),
        Some(level) => options.insert("reasoning_effort".into(), level.into()),
        None => None,
    };
    if let Some(thinking) = request.get("enable_thinking").flag()? {
        options.insert("enable_thinking".into(), thinking.into());
    }
    let given = request.get("chat_template_kwargs");
    // A template would take the string "false" for true.
    given.get("enable_thinking").flag()?;
    let given = given.object()?.into_iter().flatten().filter(|(_, value)| !value.is_null());
    options.extend(given.map(|(name, value)| (name.clone(), value.clone())));
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(request: Value) -> Conversation {
        conversation(&Field::root(&request).unwrap()).unwrap()
    }

    #[test]
    fn messages_take_the_form_that_templates_expect() {
        let call = |arguments: Value| json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}});
        let sent = json!([
            {"role": "developer", "content": "One."},
            {"role": "system", "content": [{"type": "text", "text": "Tw"}, {"type": "text", "text": "o."}]},
            {"role": "user", "content": "Go.", "cache_control": {}},
            {"role": "assistant", "content": null, "reasoning": "Hm.", "tool_calls": [call(json!("{\"a\": 1}")), call(json!(""))]},
            {"role": "tool", "content": "2", "tool_call_id": "1"},
            {"role": "system", "content": "Late."},
            {"role": "assistant", "content": "Done.", "tool_calls": null},
        ]);
        let expected = json!([
            {"role": "system", "content": "One.\n\nTwo."},
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call(json!({"a": 1})), call(json!({}))]},
            {"role": "tool", "content": "2", "tool_call_id": "1"},
            {"role": "user", "content": "Late."},
            {"role": "assistant", "content": "Done."},
        ]);
        assert_eq!(json!(read(json!({"messages": sent})).messages), expected);
    }

    #[test]
    fn explicit_template_options_win_over_the_shorthands() {
        let options = |mut request: Value| {
            request["messages"] = json!([{"role": "user"}]);
            json!(read(request).options)
        };
        assert_eq!(options(json!({"reasoning_effort": "high"})), json!({"reasoning_effort": "xhigh"}));
        assert_eq!(options(json!({"reasoning_effort": "none"})), json!({"enable_thinking": false}));
        let both = json!({"enable_thinking": false, "chat_template_kwargs": {"enable_thinking": true, "unset": null}});
        assert_eq!(options(both), json!({"enable_thinking": true}));
    }
}
