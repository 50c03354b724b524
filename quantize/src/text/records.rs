//! One record of a data set, in any of the usual shapes, as a text or a chat.

use qconv_error::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

pub(super) const HINT: &str = "give each record `text`, `messages`, ShareGPT's `conversations`, \
                               Alpaca's `instruction` and `output`, or `prompt` and `completion`";

const CHATS: [&str; 3] = ["messages", "conversations", "conversation"];
const QUESTIONS: [&str; 3] = ["instruction", "prompt", "question"];
/// What the question is about.
const INPUTS: [&str; 2] = ["input", "context"];
const ANSWERS: [&str; 4] = ["output", "completion", "response", "answer"];
const OTHER_FIELDS: [&str; 5] = ["text", "system", "system_prompt", "tools", "history"];
const INSTEAD_OF_CONTENT: [&str; 5] = ["tool_calls", "reasoning_content", "reasoning", "thinking", "refusal"];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Document {
    /// Text as it stands, with whatever separates it from the next document.
    Text(String),
    Chat {
        messages: Vec<Value>,
        tools: Vec<Value>,
    },
}

type Fields = Map<String, Value>;

/// Whether this is one turn of a chat, and not a record.
pub(super) fn is_message(value: &Value) -> bool {
    let has = |key| value.get(key).is_some();
    has("role") && has("content") || has("from") && has("value")
}

/// Whether a field of this name can be part of a record's text.
pub(super) fn is_field(name: &str) -> bool {
    [&CHATS[..], &QUESTIONS, &INPUTS, &ANSWERS, &OTHER_FIELDS].iter().any(|names| names.contains(&name))
}

pub(super) fn document(record: Value) -> Result<Document> {
    let mut fields = match record {
        Value::Object(fields) => fields,
        Value::Array(_) => Fields::from_iter([("messages".into(), record)]),
        Value::String(_) => Fields::from_iter([("text".into(), record)]),
        _ => bail!("`{record}` is not a record"),
    };
    let names = quoted(fields.keys().map(String::as_str));
    let is_null_row = fields.keys().any(|name| is_field(name))
        && fields.iter().all(|(name, value)| value.is_null() || !is_field(name));
    // A table's export has every column in every record.
    fields.retain(|_, value| !value.is_null());
    if is_null_row {
        return Ok(Document::Text(String::new()));
    }
    let turns = match (take(&mut fields, &CHATS).map(list), fields.remove("text")) {
        (Some(Some(turns)), _) => turns,
        (_, Some(Value::String(text))) => return Ok(Document::Text(text + "\n\n")),
        (Some(None), _) => bail!("its messages are not a list"),
        (None, _) => pair(&mut fields)?.with_context(|| format!("a record with {names} is of no known kind"))?,
    };
    let mut messages = turns.into_iter().map(message).collect::<Result<Vec<_>>>()?;
    let system = take(&mut fields, &["system", "system_prompt"]).filter(|text| text.is_string() && text != "");
    if let Some(system) = system.filter(|_| messages.first().is_none_or(|first| first["role"] != "system")) {
        messages.insert(0, turn("system", system));
    }
    let tools = fields.remove("tools").filter(|tools| tools != "").map(list);
    let tools = tools.map_or(Ok(Vec::new()), |tools| tools.context("its `tools` are not a list"))?;
    Ok(Document::Chat { messages, tools: tools.into_iter().map(as_function).collect() })
}

pub(super) fn quoted<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names: Vec<String> = names.take(8).map(|name| format!("`{}`", name.escape_debug())).collect();
    if names.is_empty() { "no fields".into() } else { names.join(", ") }
}

fn take(fields: &mut Fields, names: &[&str]) -> Option<Value> {
    names.iter().find_map(|name| fields.shift_remove(*name))
}

/// Logs and tables hold nested values as strings of JSON.
fn unquoted(value: Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(value)
}

fn list(value: Value) -> Option<Vec<Value>> {
    if let Value::Array(items) = unquoted(value) { Some(items) } else { None }
}

fn turn(role: &str, content: Value) -> Value {
    json!({"role": role, "content": content})
}

/// The turns of a question and its answer, each of which is a text or a list of messages.
fn pair(fields: &mut Fields) -> Result<Option<Vec<Value>>> {
    let parts: Vec<Value> = [take(fields, &QUESTIONS), take(fields, &INPUTS)].into_iter().flatten().collect();
    let Some(answer) = take(fields, &ANSWERS).filter(|_| !parts.is_empty()) else { return Ok(None) };
    let mut turns = Vec::new();
    let history = fields.remove("history").map(|history| serde_json::from_value::<Vec<[Value; 2]>>(unquoted(history)));
    for [question, answer] in
        history.transpose().ok().context("its `history` is not a list of pairs")?.unwrap_or_default()
    {
        turns.extend([turn("user", question), turn("assistant", answer)]);
    }
    if let [Value::Array(messages)] = &parts[..] {
        turns.extend_from_slice(messages);
    } else {
        let texts: Option<Vec<&str>> = parts.iter().filter(|&part| part != "").map(Value::as_str).collect();
        turns.push(turn("user", texts.context("its question is not text")?.join("\n\n").into()));
    }
    match answer {
        Value::Array(messages) => turns.extend(messages),
        Value::Number(number) => turns.push(turn("assistant", number.to_string().into())),
        text => turns.push(turn("assistant", text)),
    }
    Ok(Some(turns))
}

/// OpenAI's or ShareGPT's turn, as templates take it.
fn message(turn: Value) -> Result<Value> {
    let Value::Object(mut fields) = turn else { bail!("a message is not an object, so it has no `role`") };
    fields.retain(|_, value| !value.is_null());
    let speaker = take(&mut fields, &["role", "from"]);
    let speaker = speaker.as_ref().and_then(Value::as_str).context("a message has no `role`")?.trim().to_lowercase();
    let mut content = take(&mut fields, &["content", "value"]);
    let role = match speaker.as_str() {
        "human" => "user",
        "gpt" | "chatgpt" | "bing" | "bard" | "model" => "assistant",
        "developer" => "system",
        "observation" | "function" | "function_response" => "tool",
        "function_call" => {
            let calls = match content.take().map(unquoted) {
                Some(Value::Array(calls)) => calls,
                Some(call @ Value::Object(_)) => vec![call],
                _ => bail!("a `function_call` is not JSON"),
            };
            fields.insert("tool_calls".into(), calls.into());
            "assistant"
        }
        other => other,
    };
    if let Some(call) = fields.shift_remove("function_call") {
        fields.entry("tool_calls").or_insert(json!([call]));
    }
    if let Some(Value::Array(calls)) = fields.get_mut("tool_calls") {
        *calls = calls.drain(..).map(tool_call).collect();
    }
    let content = content.or_else(|| INSTEAD_OF_CONTENT.iter().any(|key| fields.contains_key(*key)).then(|| "".into()));
    let content = content.context("a message has no `content`")?;
    ensure!(content.is_string() || content.is_array(), "a message's `content` is not text or a list of parts");
    let leading = [("role".into(), role.into()), ("content".into(), content)];
    Ok(Value::Object(leading.into_iter().chain(fields).collect()))
}

fn tool_call(call: Value) -> Value {
    let mut call = as_function(call);
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(parsed) = arguments.as_str().and_then(|text| serde_json::from_str(text).ok())
    {
        *arguments = Value::Object(parsed);
    }
    call
}

/// ShareGPT's tools and calls lack the wrapper that OpenAI's have.
fn as_function(value: Value) -> Value {
    let is_bare = value.get("name").is_some() && value.get("function").is_none();
    if is_bare { json!({"type": "function", "function": value}) } else { value }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chat(turns: &[(&str, &str)]) -> Document {
        let messages = turns.iter().map(|&(role, text)| turn(role, text.into())).collect();
        Document::Chat { messages, tools: Vec::new() }
    }

    #[test]
    fn every_shape_of_a_question_and_its_answer_is_the_same_chat() {
        let question = json!({"role": "user", "content": "Add.\n\n1 2"});
        let answer = json!({"role": "Assistant", "content": "3", "tool_calls": null});
        for record in [
            json!({"messages": [question, answer], "tools": null, "text": "Ignored."}),
            json!({"messages": json!([question, answer]).to_string()}),
            json!([question, answer]),
            json!({"id": 7, "conversations": [{"from": "human", "value": "Add.\n\n1 2"}, {"from": "gpt", "value": "3"}]}),
            json!({"conversation": [question, answer], "system": "", "tools": ""}),
            json!({"instruction": "Add.", "input": "1 2", "output": "3", "text": null}),
            json!({"instruction": "Add.\n\n1 2", "input": "", "output": 3, "history": []}),
            json!({"instruction": "Add.", "context": "1 2", "response": "3"}),
            json!({"prompt": "Add.\n\n1 2", "completion": "3"}),
            json!({"prompt": [question], "completion": [answer]}),
            json!({"question": "Add.\n\n1 2", "answer": "3"}),
        ] {
            let expected = chat(&[("user", "Add.\n\n1 2"), ("assistant", "3")]);
            assert_eq!(document(record.clone()).unwrap(), expected, "{record}");
        }
    }

    #[test]
    fn a_system_message_and_a_history_come_first() {
        let record = json!({"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]});
        let turns = [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")];
        assert_eq!(document(record).unwrap(), chat(&turns));
    }

    #[test]
    fn tools_and_calls_take_the_form_that_templates_read() {
        let tool = json!({"name": "f", "parameters": {}});
        let call = |arguments: Value| json!({"type": "function", "function": {"name": "f", "arguments": arguments}});
        let messages = vec![
            json!({"role": "assistant", "content": "", "tool_calls": [call(json!({"n": 1}))]}),
            turn("tool", "2".into()),
        ];
        let tools = vec![json!({"type": "function", "function": tool})];
        let openai = json!({"tools": tools, "messages": [
            {"role": "assistant", "content": null, "tool_calls": [call(r#"{"n": 1}"#.into())]},
            {"role": "tool", "content": "2"},
        ]});
        let sharegpt = json!({"tools": json!([tool]).to_string(), "conversations": [
            {"from": "function_call", "value": r#"{"name": "f", "arguments": {"n": 1}}"#},
            {"from": "observation", "value": "2"},
        ]});
        let expected = Document::Chat { messages, tools };
        assert_eq!(document(openai).unwrap(), expected);
        assert_eq!(document(sharegpt).unwrap(), expected);
        let older = json!({"tools": [tool], "messages": [
            {"role": "assistant", "content": null, "function_call": {"name": "f", "arguments": r#"{"n": 1}"#}},
            {"role": "function", "content": "2"},
        ]});
        assert_eq!(document(older).unwrap(), expected);
    }

    #[test]
    fn a_column_with_a_chats_name_and_a_turn_that_only_reasons_are_no_errors() {
        assert_eq!(document(json!({"conversation": 7, "text": "a"})).unwrap(), Document::Text("a\n\n".into()));
        let thought = |content: Value| json!([{"role": "assistant", "content": content, "reasoning_content": "a"}]);
        assert_eq!(document(thought(Value::Null)).unwrap(), document(thought("".into())).unwrap());
    }

    #[test]
    fn a_record_that_is_not_understood_is_refused_by_its_cause() {
        for (record, cause) in [
            (json!(3), "`3` is not a record"),
            (json!({"title": "a", "body": "b"}), "`title`, `body` is of no known kind"),
            (json!({"instruction": "a"}), "no known kind"),
            (json!({"output": "a"}), "no known kind"),
            (json!({"instruction": {"a": 1}, "output": "b"}), "question is not text"),
            (json!({"instruction": "a", "output": {"b": 1}}), "`content` is not text"),
            (json!({"instruction": "a", "output": "b", "history": ["c"]}), "`history`"),
            (json!({"conversations": "Hello"}), "not a list"),
            (json!({"conversations": [{"value": "a"}]}), "no `role`"),
            (json!({"conversations": [{"from": "human", "text": "a"}]}), "no `content`"),
            (json!({"conversations": [{"from": "function_call", "value": "f()"}]}), "not JSON"),
            (json!({"messages": [], "tools": "a calculator"}), "`tools`"),
        ] {
            let error = document(record).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
