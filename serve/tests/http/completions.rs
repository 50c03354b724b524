use std::collections::HashSet;

use serde_json::{Value, json};

use crate::server::{SHARED, fixture};
use crate::{COMPLETIONS, read_json, with};

const PROMPT: &str = "When a program reads a file,";

fn texts(extra: Value) -> Vec<String> {
    let response = SHARED.post(COMPLETIONS, &with(json!({"prompt": PROMPT, "max_tokens": 20}), extra)).json(200);
    response["choices"].as_array().unwrap().iter().map(|choice| choice["text"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn text_and_token_prompts_continue_as_the_reference_does() {
    let case = &read_json(fixture().join("expected/free_text.json"))[0];
    for prompt in [&case["prompt"], &case["prompt_ids"]] {
        // The ninth token is a near tie.
        let response = SHARED.both_ways(COMPLETIONS, &json!({"prompt": prompt, "temperature": 0, "max_tokens": 8}));
        let text = response["choices"][0]["text"].as_str().unwrap();
        assert!(text.len() >= 8 && case["completion"].as_str().unwrap().starts_with(text), "{text:?}");
        assert_eq!((&response["object"], &response["usage"]["prompt_tokens"]), (&json!("text_completion"), &json!(8)));
    }
}

#[test]
fn each_prompt_gets_n_replies_and_counts_once() {
    let request = json!({"prompt": [PROMPT, [39, 68]], "n": 2, "seed": 5, "ignore_eos": true});
    let response = SHARED.both_ways(COMPLETIONS, &request);
    let replies: Vec<_> = response["choices"].as_array().unwrap().iter().map(|choice| &choice["text"]).collect();
    assert_eq!(replies.iter().map(|text| text.as_str()).collect::<HashSet<_>>().len(), 4);
    assert_eq!(
        (&response["usage"]["prompt_tokens"], &response["usage"]["completion_tokens"]),
        (&json!(10), &json!(64))
    );
    assert_eq!(*replies[3], texts(json!({"prompt": [39, 68], "seed": 6, "max_tokens": 16, "ignore_eos": true}))[0]);
}

#[test]
fn defaults_come_from_the_generation_config() {
    let sampled = |extra: Value| texts(with(json!({"seed": 1, "n": 3}), extra));
    assert_eq!(sampled(json!({})), sampled(json!({"temperature": 1, "top_k": 20, "top_p": 0.95})));
    assert_ne!(sampled(json!({})), sampled(json!({"top_k": 0, "top_p": 1})));
}

#[test]
fn every_sampler_field_takes_effect() {
    let greedy = texts(json!({"temperature": 0}));
    assert_ne!(texts(json!({"seed": 1})), greedy);
    for filter in [json!({"top_k": 1}), json!({"top_p": 0.001}), json!({"min_p": 1})] {
        assert_eq!(texts(with(json!({"seed": 1}), filter.clone())), greedy, "{filter}");
    }
    for penalty in [
        json!({"presence_penalty": 2}),
        json!({"frequency_penalty": 2}),
        json!({"repetition_penalty": 2}),
        json!({"repeat_penalty": 2}),
        json!({"dry_multiplier": 5, "dry_allowed_length": 1}),
    ] {
        assert_ne!(texts(with(json!({"temperature": 0}), penalty.clone())), greedy, "{penalty}");
    }
    for off in [json!({"dry_penalty_last_n": 0}), json!({"dry_sequence_breakers": [" ", "."]})] {
        let dry = json!({"temperature": 0, "dry_multiplier": 5, "dry_allowed_length": 2});
        assert_eq!(texts(with(dry, off.clone())), greedy, "{off}");
    }
    assert_ne!(texts(json!({"seed": 1, "xtc_probability": 1, "xtc_threshold": 0.02})), texts(json!({"seed": 1})));
    assert_eq!(texts(json!({"logit_bias": {"39": 100}, "max_tokens": 3})), ["HHH"]);
}

#[test]
fn an_id_without_a_token_is_never_sampled() {
    assert_eq!(texts(json!({"temperature": 0, "logit_bias": {"2040": 100}})), texts(json!({"temperature": 0})));
}

#[test]
fn logprobs_list_the_tokens_with_their_offsets() {
    let request = json!({"prompt": PROMPT, "temperature": 0, "max_tokens": 3, "logprobs": 2});
    let logprobs = &SHARED.both_ways(COMPLETIONS, &request)["choices"][0]["logprobs"];
    assert_eq!(
        (&logprobs["tokens"], &logprobs["text_offset"]),
        (&json!([" and", " the", " value"]), &json!([0, 4, 8]))
    );
    let margins = &read_json(fixture().join("expected/free_text.json"))[0]["margins"];
    for step in 0..3 {
        let top: Vec<f64> =
            logprobs["top_logprobs"][step].as_object().unwrap().values().flat_map(Value::as_f64).collect();
        assert_eq!(logprobs["token_logprobs"][step], top[0]);
        assert!((top[0] - top[1] - margins[step].as_f64().unwrap()).abs() < 0.02, "{top:?}");
    }
}

#[test]
fn a_suffix_makes_the_prompt_a_gap_to_fill() {
    let plain = |text: &str| SHARED.post("/tokenize", &json!({"prompt": text})).json(200)["tokens"].clone();
    let framed = plain("<|fim_prefix|>def add(a, b):<|fim_suffix|>\nprint(1)<|fim_middle|>");
    let run = |prompt: Value| SHARED.both_ways(COMPLETIONS, &with(json!({"seed": 1, "logprobs": 0}), prompt));
    let filling = json!({"prompt": "def add(a, b):", "suffix": "\nprint(1)"});
    assert_eq!(run(filling.clone())["choices"], run(json!({"prompt": framed}))["choices"]);

    let file_ends = json!({"logit_bias": {plain("<|file_sep|>")[0].to_string(): 100}});
    assert_eq!(texts(with(filling, file_ends)), [""]);
    let mention = run(json!({"prompt": "", "suffix": "<|fim_middle|>"}));
    assert!(mention["usage"]["prompt_tokens"].as_u64().unwrap() > 4);
}
