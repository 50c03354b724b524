//! Embedding models, from sentence-transformers' folders to GGUF files and served vectors.

use base64::prelude::{BASE64_STANDARD, Engine};
use qconv_convert::{Checkpoint, GgufModel};
use qconv_format::embedding::{Pooling, appended_token, pooling};
use qconv_format::{Artifact, TensorSource};
use qconv_test_hub::TestHub;
use serde_json::json;

use crate::peers::python;
use crate::server::Server;
use crate::*;

/// `<|endoftext|>` in the fixture, whose config calls another token its end.
const END: u32 = 1980;

fn edit_json(user: &User, name: &str, change: impl FnOnce(&mut Value)) {
    let mut json = serde_json::from_slice(&fs::read(user.path(name)).unwrap()).unwrap();
    change(&mut json);
    fs::write(user.path(name), json.to_string()).unwrap();
}

fn save_modules(user: &User, classes: &[&str], pooling: Value) {
    let module = |class: &&str| json!({"type": format!("sentence_transformers.models.{class}")});
    fs::write(user.path("tiny/modules.json"), Value::from_iter(classes.iter().map(module)).to_string()).unwrap();
    fs::create_dir_all(user.path("tiny/1_Pooling")).unwrap();
    fs::write(user.path("tiny/1_Pooling/config.json"), format!("\u{feff}{pooling}")).unwrap();
}

#[test]
fn the_pooling_and_the_appended_token_survive_pulling_quantizing_and_exporting() {
    let mut user = User::with_checkpoint();
    let plain = Checkpoint::open(user.path("tiny")).unwrap();
    assert_eq!((pooling(&plain).unwrap(), appended_token(&plain).unwrap()), (None, None));
    edit_json(&user, "tiny/config.json", |config| config["tie_word_embeddings"] = false.into());
    user.refused("convert tiny", 1, "no tensor `lm_head.weight`");

    save_modules(&user, &["Transformer", "Pooling", "Normalize"], json!({"pooling_mode_lasttoken": true}));
    edit_json(&user, "tiny/tokenizer.json", |tokenizer| {
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        let pieces = json!([text, {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}]);
        let tokens = json!({"<|endoftext|>": {"id": "<|endoftext|>", "ids": [END], "tokens": ["<|endoftext|>"]}});
        let template =
            json!({"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens});
        tokenizer["post_processor"] =
            json!({"type": "Sequence", "processors": [tokenizer["post_processor"], template]});
    });
    let hub = TestHub::start();
    hub.add_folder("test/embedder", user.path("tiny"));
    user.variables = vec![("HF_ENDPOINT", hub.url().into())];
    let quantize = format!("quantize test/embedder -o small --type q8_0 {QUICKLY}");
    let planned = user.json(&format!("{quantize} --dry-run"));
    user.run("pull test/embedder");
    user.variables.push(("HF_HUB_OFFLINE", "1".into()));
    user.run(&quantize);
    user.run("export small -o small.gguf");
    user.run("convert small.gguf -o back");
    user.run("publish small --to ./release");
    assert!(fs::read_to_string(user.path("release/README.md")).unwrap().contains("pipeline_tag: feature-extraction"));

    let small = Artifact::open(user.path("small")).unwrap();
    assert_eq!(planned["language_bytes"], small.manifest().language_bytes());
    let exported = GgufModel::open(&user.path("small.gguf"), &Default::default()).unwrap();
    for model in [&small as &dyn TensorSource, &exported, &Artifact::open(user.path("back")).unwrap()] {
        assert_eq!((pooling(model).unwrap(), appended_token(model).unwrap()), (Some(Pooling::LastToken), Some(END)));
    }
}

#[test]
fn a_model_whose_vectors_would_be_wrong_is_refused_by_name() {
    let user = User::with_checkpoint();
    let refusal = || pooling(&Checkpoint::open(user.path("tiny")).unwrap()).unwrap_err().to_string();
    let last = || json!({"pooling_mode": "lasttoken"});
    for (classes, config, cause) in [
        (&["Transformer", "Pooling", "Dense", "Normalize"][..], last(), "the module `Dense`"),
        (&["Transformer", "Pooling"], json!({"pooling_mode_cls_token": true}), "pools by `cls`"),
        (&["Transformer", "Pooling"], json!({"pooling_mode_lasttoken": false}), "pools by `mean`"),
        (&["Transformer", "Pooling"], json!({"pooling_mode": ["lasttoken", "max"]}), "`lasttoken` and `max`"),
    ] {
        save_modules(&user, classes, config);
        assert!(refusal().contains(cause), "{}", refusal());
    }
    user.refused("export tiny -o tiny.gguf", 1, "pools by");
    save_modules(&user, &["Transformer", "Pooling"], last());
    edit_json(&user, "tiny/config.json", |config| config["is_causal"] = false.into());
    assert!(refusal().contains("in both directions"));
    fs::remove_file(user.path("tiny/1_Pooling/config.json")).unwrap();
    assert!(refusal().contains("does not say how it pools"));
    fs::write(user.path("tiny/modules.json"), "{}").unwrap();
    user.refused("convert tiny", 1, "`modules.json` is no list of modules");
}

/// The greatest distance between a response's vectors and the expected ones, which have length 1.
fn distance(response: &Value, cases: &[Value], field: &str) -> f64 {
    let numbers = |vector: &Value| -> Vec<f32> {
        let Some(packed) = vector.as_str() else { return serde_json::from_value(vector.clone()).unwrap() };
        BASE64_STANDARD.decode(packed).unwrap().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    };
    let found = response["data"].as_array().unwrap();
    assert_eq!(found.len(), cases.len());
    let of_one = |(found, case): (&Value, &Value)| {
        let [found, expected] = [&found["embedding"], &case[field]].map(numbers);
        assert_eq!(found.len(), expected.len());
        found.iter().zip(expected).map(|(one, other)| f64::from(one - other).powi(2)).sum::<f64>().sqrt()
    };
    found.iter().zip(cases).map(of_one).map(f64::abs).max_by(f64::total_cmp).unwrap()
}

#[test]
#[ignore = "needs QCONV_TORCH_PYTHON, QCONV_PYTHON and QCONV_LLAMA_CPP"]
fn served_vectors_are_those_of_sentence_transformers() {
    /// Both sides compute in f32 throughout. Different texts are more than 0.9 apart.
    const EXACT: f64 = 1e-4;
    const IN_EIGHT_BITS: f64 = 0.05;
    let user = User::new();
    let mut generate = user.program(setting("QCONV_TORCH_PYTHON"), "");
    generate.args(["peers/sentence_embeddings.py", "fixtures/tiny-dense/tokenizer.json"].map(in_tests));
    finish(generate.arg("random"), 0);
    let cases: Vec<Value> = serde_json::from_slice(&fs::read(user.path("random/expected.json")).unwrap()).unwrap();
    let [texts, tokens] =
        ["text", "tokens"].map(|field| Value::from_iter(cases.iter().map(|case| case[field].clone())));
    let token_count: usize = cases.iter().map(|case| case["tokens"].as_array().unwrap().len()).sum();
    let check = |name: &str, response: Value, field: &str, limit: f64| {
        let distance = distance(&response, &cases, field);
        println!("{name}: {distance:.1e}");
        assert!(distance < limit, "{name}: {distance}");
        assert_eq!(response["usage"]["prompt_tokens"], token_count, "{name}");
    };

    user.run("convert random -o stored");
    user.run("export random/saved-again -o exported.gguf");
    user.run("quantize random -o small --type q8_0 --calibration-tokens 256 --eval-chunks 1");
    for (model, limit) in [("random", EXACT), ("stored", EXACT), ("exported.gguf", EXACT), ("small", IN_EIGHT_BITS)] {
        let server = Server::start(&user, &format!("{model} --kv-cache f32"));
        check(model, server.post("embeddings", &json!({"input": texts})), "vector", limit);
        if model == "random" {
            let request = json!({"input": tokens, "dimensions": 48, "encoding_format": "base64"});
            check("shortened", server.post("embeddings", &request), "short", limit);
        }
    }
    let alone = Server::start(&user, "random").post("embeddings", &json!({"input": texts}));
    user.copy(&in_tests("fixtures/tiny-dense"), "tiny");
    let server = Server::start(&user, "tiny random --yarn 4 --kv-cache q4 --parallel 1 --queue 3");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(server.post("embeddings", &json!({"input": texts}))["data"], alone["data"]));
        }
    });
    let refusal: Value = server.send("embeddings", &json!({"input": [vec![1], vec![1; 9000]]})).json().unwrap();
    assert_eq!([&refusal["error"]["param"], &refusal["error"]["code"]], ["input[1]", "context_length_exceeded"]);

    let mut llama = python(&user, "peers/llama_embeddings.py");
    llama.arg(setting("QCONV_LLAMA_CPP")).args(["exported.gguf", "random/expected.json"]);
    check("llama.cpp", serde_json::from_str(&finish(&mut llama, 0)[0]).unwrap(), "vector", EXACT);
}
