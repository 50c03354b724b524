use qconv_convert::gguf::Value;
use qconv_convert::synthetic::tiny;
use qconv_format::{Architecture, Family, LayerKind};
use qconv_kernels::DType;
use serde_json::json;

use super::{Model, refused};

fn model(family: Family) -> Model {
    Model::new(Architecture { layers: vec![LayerKind::Attention], ..tiny(family) }).with_types(&[DType::Q2K])
}

#[test]
fn each_way_of_splitting_gets_its_name() {
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": true});
    let digits = json!({"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true}, bytes]});
    let splitting = |steps| model(Family::Llama).with_json("tokenizer.json", |json| json["pre_tokenizer"] = steps);
    let llama3 = model(Family::Llama).with_json("tokenizer.json", |json| json["model"]["ignore_merges"] = json!(true));
    for (model, name) in [
        (model(Family::Qwen35), "qwen35"),
        (model(Family::Qwen3), "qwen2"),
        (model(Family::Llama), "smaug-bpe"),
        (llama3, "llama-bpe"),
        (splitting(digits), "smollm"),
        (splitting(bytes), "gpt-2"),
    ] {
        assert_eq!(model.keys().unwrap()["tokenizer.ggml.pre"], name.into());
    }
}

#[test]
fn tokens_are_typed_and_padded() {
    let model = model(Family::Qwen3)
        .with_json("tokenizer.json", |json| {
            json["model"]["merges"] = json!([["~", "~"]]);
            let added = [json!({"id": 260, "content": "<think>"}), json!({"id": 261, "content": "<|fim|>"})];
            json["added_tokens"].as_array_mut().unwrap().extend(added);
        })
        .with_json("tokenizer_config.json", |json| {
            json["added_tokens_decoder"] =
                json!({"263": {"content": "<tts>", "special": true}, "999": {"content": "?!"}});
        });
    let keys = model.keys().unwrap();
    let Value::Strings(tokens) = &keys["tokenizer.ggml.tokens"] else { panic!("no tokens") };
    let Value::I32s(types) = &keys["tokenizer.ggml.token_type"] else { panic!("no types") };
    assert_eq!((tokens.len(), types.len()), (512, 512));
    assert_eq!(tokens[258..264], ["<|im_end|>", "~~", "<think>", "<|fim|>", "[PAD262]", "<tts>"]);
    assert_eq!(types[258..264], [3, 1, 4, 3, 5, 3]);
    assert_eq!(keys["tokenizer.ggml.merges"], Value::Strings(vec!["~ ~".into()]));
}

#[test]
fn special_tokens_and_sampling_come_from_every_config() {
    let model = model(Family::Llama).with_json("generation_config.json", |json| {
        *json = json!({"bos_token_id": 7, "eos_token_id": [256, 259, 400, 258], "temperature": 0.5, "top_k": 20});
    });
    let keys = model.keys().unwrap();
    for (role, id) in [("bos", 7), ("eos", 258), ("eot", 259), ("padding", 256)] {
        assert_eq!(keys[&format!("tokenizer.ggml.{role}_token_id")], Value::U32(id));
    }
    assert!(!keys.contains_key("tokenizer.ggml.eom_token_id"));
    assert_eq!(keys["tokenizer.ggml.add_bos_token"], Value::Bool(false));
    assert_eq!((&keys["general.sampling.temp"], &keys["general.sampling.top_k"]), (&Value::F32(0.5), &Value::I32(20)));

    let single = json!([{"SpecialToken": {"id": "<|im_start|>"}}, {"Sequence": {"id": "A"}}]);
    let steps = json!([{"type": "ByteLevel"}, {"type": "TemplateProcessing", "single": single}]);
    let model = model
        .with_json("tokenizer.json", |json| json["post_processor"] = json!({"type": "Sequence", "processors": steps}));
    let keys = model.keys().unwrap();
    assert_eq!(keys["tokenizer.ggml.bos_token_id"], Value::U32(257));
    assert_eq!(keys["tokenizer.ggml.add_bos_token"], Value::Bool(true));
    assert_eq!(keys["tokenizer.ggml.add_eos_token"], Value::Bool(false));
}

#[test]
fn the_template_file_comes_before_the_config() {
    for given in
        [json!("in config"), json!([{"name": "rag", "template": "no"}, {"name": "default", "template": "in config"}])]
    {
        let mut model = model(Family::Qwen2).with_json("tokenizer_config.json", |json| json["chat_template"] = given);
        model.files.insert("chat_template.jinja", b"in file".into());
        assert_eq!(model.keys().unwrap()["tokenizer.chat_template"], "in file".into());
        model.files.remove("chat_template.jinja");
        assert_eq!(model.keys().unwrap()["tokenizer.chat_template"], "in config".into());
    }
}

#[test]
fn a_tokenizer_that_gguf_cannot_describe_is_refused() {
    for (place, field, value, cause) in [
        ("/model", "byte_fallback", json!(true), "not byte-level BPE"),
        ("", "model", json!({"type": "Unigram", "vocab": []}), "not byte-level BPE"),
        ("", "normalizer", json!({"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}), "Lowercase"),
        ("", "pre_tokenizer", json!({"type": "Metaspace"}), "pre-tokenizer"),
        ("/pre_tokenizer/pretokenizers/0/pattern", "Regex", json!(r"\w+"), "pre-tokenizer"),
        ("/pre_tokenizer/pretokenizers/1", "add_prefix_space", json!(true), "pre-tokenizer"),
        ("/model", "ignore_merges", json!(true), "pre-tokenizer"),
        ("/model", "merges", json!([["a b", "c"]]), "not two tokens"),
        ("/model/vocab", "far", json!(512), "\"far\" has no id below"),
        ("/model/vocab", "again", json!(3), "twice"),
        ("/added_tokens/0", "rstrip", json!(true), "`rstrip`"),
    ] {
        let edited = model(Family::Qwen3)
            .with_json("tokenizer_config.json", |json| json["tokenizer_class"] = json!("PreTrainedTokenizerFast"))
            .with_json("tokenizer.json", |json| json.pointer_mut(place).unwrap()[field] = value);
        refused(edited.keys(), cause);
    }
    let mut model = model(Family::Qwen2);
    model.files.remove("tokenizer_config.json");
    refused(model.keys(), "end-of-text token");
    model.files.insert("tokenizer.json", b"{".into());
    refused(model.keys(), "`tokenizer.json` is not JSON");
    model.files.remove("tokenizer.json");
    refused(model.keys(), "no `tokenizer.json`");
}
