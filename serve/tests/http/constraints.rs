//! Structured output, forced calls and the reasoning budget.

use qconv_serve::ServerOptions;
use qconv_serve::engine::{Draft, EngineConfig};
use serde_json::{Value, json};

use crate::server::{SHARED, Server, config};
use crate::{CAPITAL, CHAT, COMPLETIONS, MESSAGES, RESPONSES, ask, with};

fn format(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "it", "strict": true, "schema": schema}}})
}

fn parsed(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap()).unwrap_or_else(|error| panic!("{text}: {error}"))
}

#[test]
fn json_that_the_model_writes_anyway_is_unchanged_and_still_drafted() {
    let request = ask("Describe Ada as JSON.", json!({"reasoning_effort": "none"}));
    let free = SHARED.post(CHAT, &request).json(200);
    let held = SHARED.both_ways(CHAT, &with(request, json!({"response_format": {"type": "json_object"}})));
    assert_eq!(
        (&held["choices"], &parsed(&held["choices"][0]["message"]["content"])["age"]),
        (&free["choices"], &json!(36))
    );
    assert_eq!(held["usage"]["completion_tokens_details"], free["usage"]["completion_tokens_details"]);
}

#[test]
fn a_schema_starts_after_the_reasoning() {
    let choice = &SHARED.both_ways(CHAT, &ask(CAPITAL, format(json!({"const": ["Paris"]}))))["choices"][0];
    assert_eq!(choice["message"]["reasoning_content"], "This is a simple fact.");
    assert_eq!((parsed(&choice["message"]["content"]), &choice["finish_reason"]), (json!(["Paris"]), &json!("stop")));
    let raw = SHARED.both_ways(COMPLETIONS, &with(json!({"prompt": "a", "seed": 1}), format(json!({"const": 12}))));
    assert_eq!(raw["choices"][0]["text"], "12");
}

#[test]
fn drafting_changes_no_constrained_reply() {
    let plain = Server::with(EngineConfig { draft: Draft::Fixed(0), ..config() }, ServerOptions::default());
    let properties =
        json!({"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 0, "maximum": 99}});
    let schema =
        json!({"type": "object", "properties": properties, "required": ["name", "age"], "additionalProperties": false});
    let request = with(
        ask("Describe Ada as JSON.", format(schema)),
        json!({"temperature": 2, "seed": 1, "n": 8, "thinking_budget": 5}),
    );
    let [drafted, undrafted] = [&*SHARED, &plain].map(|server| server.post(CHAT, &request).json(200));
    assert_eq!(drafted["choices"], undrafted["choices"]);
    for count in ["accepted_prediction_tokens", "rejected_prediction_tokens"] {
        assert_ne!(drafted["usage"]["completion_tokens_details"][count], 0);
    }
    for choice in drafted["choices"].as_array().unwrap() {
        let person = parsed(&choice["message"]["content"]);
        assert!(
            person["name"].as_str().unwrap().chars().count() <= 6 && person["age"].as_u64().unwrap() <= 99,
            "{person}"
        );
    }
}

#[test]
fn a_budget_cuts_the_reasoning_and_the_answer_follows() {
    let reply = |budget: usize| {
        let response = SHARED.both_ways(CHAT, &ask(CAPITAL, json!({"thinking_budget": budget, "max_tokens": 40})));
        (
            response["choices"][0]["message"].clone(),
            response["usage"]["completion_tokens_details"]["reasoning_tokens"].clone(),
        )
    };
    let (whole, _) = reply(39);
    assert_eq!(
        (&whole["reasoning_content"], &whole["content"]),
        (&json!("This is a simple fact."), &json!("The capital of France is Paris."))
    );
    // The line break and the tag that close the block count as reasoning too.
    let (cut, tokens) = reply(3);
    assert_eq!((&cut["reasoning_content"], tokens), (&json!("This is a"), json!(5)));
    assert_ne!(cut["content"], "");
    assert_eq!(reply(0).0["reasoning_content"], Value::Null);
}

#[test]
fn a_call_is_forced_even_if_the_model_wants_to_stop_or_calls_too_early() {
    let parameters = json!({"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]});
    let tools =
        ["a", "b"].map(|name| json!({"type": "function", "function": {"name": name, "parameters": parameters}}));
    let named = json!({"type": "function", "function": {"name": "b"}});
    let call = json!([{"type": "function", "function": {"name": "b", "arguments": r#"{"city": "Oslo"}"#}}]);
    const END_OF_TURN: &str = "1982";
    const TOOL_CALL: &str = "1994";
    for (tools, choice, favourite) in [
        (&tools[..], &named, END_OF_TURN),
        (&tools[..], &named, TOOL_CALL),
        (&tools[1..], &json!("required"), END_OF_TURN),
    ] {
        let extra =
            json!({"tools": tools, "tool_choice": choice, "thinking_budget": 8, "logit_bias": {favourite: 100}});
        let choice = &SHARED.both_ways(CHAT, &ask("Hello!", extra))["choices"][0];
        assert_eq!((&choice["message"]["tool_calls"], &choice["finish_reason"]), (&call, &json!("tool_calls")));
        assert_eq!(choice["message"]["content"], "");
    }
}

#[test]
fn a_grammar_that_gives_up_midway_is_the_requests_fault() {
    let endless = json!({"prefixItems": [{"const": 1}, {"type": "string", "pattern": "^a{999999999}$"}], "minItems": 2, "type": "array"});
    let request = with(ask("Hello!", format(endless)), json!({"reasoning_effort": "none"}));
    assert_eq!(SHARED.post(CHAT, &request).json(400)["error"]["param"], "response_format.json_schema.schema");
}

#[test]
fn a_promise_that_cannot_be_kept_is_refused_by_name() {
    let schema = json!({"properties": {"tags": {"type": "array", "uniqueItems": true}}});
    let tools = json!([{"type": "function", "function": {"name": "tag", "parameters": schema, "strict": true}}]);
    let format = json!({"format": {"type": "json_schema", "schema": schema}});
    for (path, extra, name) in [
        (CHAT, json!({"tools": tools}), "`tools[0].function.parameters` cannot be enforced: in the tool `tag`"),
        (MESSAGES, json!({"output_config": format}), "`output_config.format.schema`"),
    ] {
        let error = SHARED.post(path, &ask("Hello!", extra)).json(400);
        let message = error["error"]["message"].as_str().unwrap();
        assert!(message.starts_with(name) && message.contains("uniqueItems"), "{error}");
    }
}

#[test]
fn a_regular_expression_or_a_grammar_holds_in_every_dialect() {
    for extra in [json!({"regex_pattern": "Oslo, [1]{2}"}), json!({"grammar_string": r#"root ::= "Oslo, " "1"{2}"#})] {
        for (path, prompt, answer) in [
            (CHAT, json!({}), "/choices/0/message/content"),
            (COMPLETIONS, json!({"prompt": CAPITAL}), "/choices/0/text"),
            (RESPONSES, json!({"input": CAPITAL}), "/output/1/content/0/text"),
            (MESSAGES, json!({}), "/content/0/text"),
        ] {
            let request = with(ask(CAPITAL, prompt), extra.clone());
            assert_eq!(SHARED.post(path, &request).json(200).pointer(answer).unwrap(), "Oslo, 11", "{path}");
        }
    }
}

#[test]
fn a_custom_tool_is_called_in_a_chat_with_input_of_its_grammar() {
    let format = json!({"type": "grammar", "grammar": {"syntax": "regex", "definition": r#"say "hi\}""#}});
    let tools = json!([{"type": "custom", "custom": {"name": "f", "format": format}}]);
    let choice = json!({"type": "custom", "custom": {"name": "f"}});
    let response = SHARED.both_ways(CHAT, &ask("Hello!", json!({"tools": tools, "tool_choice": choice})));
    let call = json!({"type": "custom", "custom": {"name": "f", "input": r#"say "hi}""#}});
    assert_eq!(response["choices"][0]["message"]["tool_calls"], json!([call]));
}
