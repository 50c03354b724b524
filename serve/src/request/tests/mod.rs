mod history;

use serde_json::{Value, json};

use super::*;

fn read(dialect: Dialect, request: &Value) -> Chat {
    dialect.read_chat(&Field::root(request).unwrap()).unwrap()
}

fn turns(dialect: Dialect, request: Value) -> Value {
    json!(read(dialect, &request).conversation().messages)
}

fn call(arguments: Value) -> Value {
    json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}})
}

#[test]
fn every_dialect_gives_the_form_that_templates_expect() {
    let schema = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    let tool = json!({"type": "function", "function": {"name": "f", "description": "Does.", "parameters": schema}});
    let text = |text: &str| json!({"type": "text", "text": text});
    let chat = json!({"tools": [tool, {"type": "web_search"}], "messages": [
        {"role": "developer", "content": "One."},
        {"role": "system", "content": [text("Tw"), text("o.")]},
        {"role": "user", "content": "Go.\nNow.", "cache_control": {}},
        {"role": "assistant", "content": null, "reasoning": "Hm.", "tool_calls": [call(json!("{\"a\": 1}")), call(json!(""))]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
        {"role": "system", "content": "Late."},
    ]});
    let responses = json!({
        "instructions": "One.",
        "tools": [{"type": "web_search"}, {"type": "function", "name": "f", "description": "Does.", "strict": false, "parameters": schema}],
        "input": [
            {"role": "developer", "content": "Two."},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go."}, text("Now.")]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "web_search_call", "id": "ws"},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{\"a\": 1}"},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": ""},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
            {"role": "developer", "content": "Late."},
        ],
    });
    let anthropic = json!({
        "system": [text("x-anthropic-billing-header: cch=1f;"), text("One."), text("Two.")],
        "tools": [{"name": "f", "description": "Does.", "input_schema": schema}, {"type": "web_search_20250305", "name": "w"}],
        "messages": [
            {"role": "user", "content": [text("Go."), text("Now.")]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": ""},
                {"type": "redacted_thinking", "data": "x"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
                {"type": "tool_use", "id": "1", "name": "f", "input": {}},
            ]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [text("2")]}, text("Late.")]},
        ],
    });
    let expected = json!([
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "user", "content": "Go.\nNow."},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call(json!({"a": 1})), call(json!({}))]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
        {"role": "user", "content": "Late."},
    ]);
    for (dialect, request) in [(Dialect::Chat, chat), (Dialect::Responses, responses), (Dialect::Anthropic, anthropic)]
    {
        let conversation = read(dialect, &request).conversation();
        assert_eq!(json!(conversation.messages), expected, "{dialect:?}");
        // As text, because the order of the keys is part of the prompt.
        assert_eq!(json!(conversation.tools).to_string(), json!([tool]).to_string(), "{dialect:?}");
    }
}

#[test]
fn tools_can_be_added_along_the_way() {
    let question = json!({"role": "user", "content": "Go."});
    let tool = json!({"name": "late"});
    let block = json!({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}});
    for (dialect, addition) in [
        (Dialect::Responses, json!({"type": "additional_tools", "role": "developer", "tools": [tool]})),
        (Dialect::Anthropic, json!({"role": "system", "content": [block]})),
    ] {
        let chat = read(dialect, &json!({dialect.prompt_field(): [question, addition], "tools": [{"name": "first"}]}));
        assert_eq!(chat.tools.offered.iter().map(Tool::name).collect::<Vec<_>>(), ["first", "late"]);
        assert_eq!(json!(chat.conversation().messages), json!([question]));
    }
}

#[test]
fn a_conversation_without_a_question_gets_an_empty_one() {
    let system = json!({"role": "system", "content": "Hm."});
    let question = json!({"role": "user", "content": ""});
    assert_eq!(turns(Dialect::Chat, json!({"messages": [system]})), json!([system, question]));
    let result = json!({"role": "user", "content": "<tool_response>1</tool_response>"});
    assert_eq!(turns(Dialect::Chat, json!({"messages": [result]})), json!([question, result]));
}

#[test]
fn images_keep_their_places_in_every_dialect() {
    let url = "data:image/png;base64,AAAA";
    let text = json!({"type": "text", "text": "What?"});
    for (dialect, image) in [
        (Dialect::Chat, json!({"type": "image_url", "image_url": {"url": url}})),
        (Dialect::Responses, json!({"type": "input_image", "image_url": url})),
        (
            Dialect::Anthropic,
            json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}),
        ),
    ] {
        let list = dialect.prompt_field();
        let request = json!({list: [{"role": "user", "content": [text, image]}]});
        let chat = read(dialect, &request);
        let images: Vec<_> = chat.images().map(|image| (image.url.as_str(), image.field.clone())).collect();
        assert_eq!(images, [(url, format!("{list}[0].content[1]"))]);
        assert_eq!(turns(dialect, request)[0]["content"], json!([text, {"type": "image"}]));
    }
}

#[test]
fn every_spelling_switches_thinking_and_explicit_template_options_win() {
    let on = json!({"enable_thinking": true});
    let off = json!({"enable_thinking": false});
    let at = |level: &str| json!({"enable_thinking": true, "reasoning_effort": level});
    let overruled = json!({"enable_thinking": false, "chat_template_kwargs": {"enable_thinking": true, "unset": null}});
    for (dialect, mut request, options, budget) in [
        (Dialect::Chat, json!({}), json!({}), None),
        (
            Dialect::Chat,
            json!({"reasoning_effort": "high", "thinking_budget": 5}),
            json!({"reasoning_effort": "xhigh"}),
            Some(5),
        ),
        (Dialect::Chat, json!({"reasoning_effort": "none", "reasoning_budget": -1}), off.clone(), Some(usize::MAX)),
        (Dialect::Chat, overruled, on.clone(), None),
        (Dialect::Responses, json!({"reasoning": {"effort": "minimal", "max_tokens": 0}}), at("low"), Some(0)),
        (Dialect::Anthropic, json!({"thinking": {"type": "between_tools"}}), off.clone(), None),
        (Dialect::Anthropic, json!({}), off, None),
        (Dialect::Anthropic, json!({"thinking": {"type": "enabled", "budget_tokens": 9}}), on, Some(9)),
        (
            Dialect::Anthropic,
            json!({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}),
            at("xhigh"),
            None,
        ),
    ] {
        request[dialect.prompt_field()] = json!([{"role": "user"}]);
        let reasoning = read(dialect, &request).reasoning;
        assert_eq!((json!(reasoning.template_options()), reasoning.budget), (options, budget), "{request}");
    }
}
