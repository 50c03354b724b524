use std::collections::HashSet;

use qconv_serve::engine::EngineConfig;
use serde_json::{Value, json};

use crate::server::{SHARED, Server, config, fixture};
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

#[test]
fn infill_takes_llama_cpps_fields_and_lays_out_other_files() {
    let server = Server::with(EngineConfig { context: Some(512), ..config() }, Default::default());
    let request = json!({
        "input_prefix": "def add(a, b):\n", "prompt": "    re", "input_suffix": "",
        "input_extra": [{"text": "far too long ".repeat(200)}, {"filename": "lib.py", "text": "import os\n"}],
        "n_predict": 6, "seed": 1,
    });
    let prompt = "<|repo_name|>project\n<|file_sep|>lib.py\nimport os\n<|file_sep|>file\n\
                  <|fim_prefix|>def add(a, b):\n    re<|fim_suffix|><|fim_middle|>";
    let expected = server.post(COMPLETIONS, &json!({"prompt": prompt, "max_tokens": 6, "seed": 1})).json(200);
    let reply = server.post("/infill", &request).json(200);
    assert_eq!(reply["content"], expected["choices"][0]["text"]);
    assert_eq!(reply["tokens_evaluated"], expected["usage"]["prompt_tokens"]);

    let mut stream = server.post("/infill", &with(request.clone(), json!({"stream": true})));
    let parse = |event: String| serde_json::from_str(event.strip_prefix("data: ")?).ok();
    let pieces: Vec<Value> = std::iter::from_fn(|| stream.event()).filter_map(parse).collect();
    assert_eq!(String::from_iter(pieces.iter().flat_map(|piece| piece["content"].as_str())), reply["content"]);
    assert_eq!(pieces.last().unwrap()["stop_type"], "limit");

    let warming = json!({"n_predict": 0, "response_fields": ["content", "timings/predicted_n"]});
    let warmed = server.post("/infill", &with(request, warming)).json(200);
    assert_eq!(warmed, json!({"content": "", "timings/predicted_n": 0}));
}

#[test]
fn echo_scores_the_prompt_as_transformers_does_whatever_is_cached() {
    let file = std::fs::read(fixture().join("expected/logits.safetensors")).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&file).unwrap();
    let words = |name| Vec::from_iter(tensors.tensor(name).unwrap().data().as_chunks::<4>().0.iter().copied());
    let ids = Vec::from_iter(words("input_ids").into_iter().map(u32::from_le_bytes));
    let logits = Vec::from_iter(words("logits").into_iter().map(|word| f64::from(f32::from_le_bytes(word))));

    let request = json!({"prompt": ids, "echo": true, "logprobs": 1, "max_tokens": 0});
    let whole = SHARED.both_ways(COMPLETIONS, &request);
    let scores = whole["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
    assert_eq!(whole["choices"][0]["text"], SHARED.post("/detokenize", &json!({"tokens": ids})).json(200)["prompt"]);
    assert_eq!((scores.len(), &scores[0]), (ids.len(), &Value::Null));
    for ((row, &id), score) in logits.chunks(2048).zip(&ids[1..]).zip(&scores[1..]) {
        let expected = row[id as usize] - row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        assert!((score.as_f64().unwrap() - expected).abs() < 0.05, "{score} against {expected}");
    }
    let in_pieces = Server::with(EngineConfig { prefill_chunk: 7, ..config() }, Default::default());
    let beside_another = in_pieces.post(COMPLETIONS, &with(request, json!({"prompt": [&ids[..20], &ids]}))).json(200);
    assert_eq!(beside_another["choices"][1]["logprobs"], whole["choices"][0]["logprobs"]);
}

#[test]
fn an_echo_ends_with_the_generated_token_even_if_that_stops_it() {
    let request =
        json!({"prompt": [39], "echo": true, "logprobs": 1, "logit_bias": {"68": 100}, "stop_token_ids": [68]});
    let choice = &SHARED.both_ways(COMPLETIONS, &request)["choices"][0];
    assert_eq!((&choice["text"], &choice["logprobs"]["tokens"]), (&json!("H"), &json!(["H", "e"])));
}
