//! Exports of models whose files other engines would misread as they stand.

use std::fs;

use qconv_convert::gguf::{Gguf, Value};
use qconv_convert::synthetic::tiny;
use qconv_convert::{ExportOptions, export_compressed_tensors, parse_config};
use qconv_format::{Architecture, Family, LayerKind, QWEN2_WORDS};
use qconv_kernels::DType;
use serde_json::{Value as Json, json};

use super::Model;

const END_OF_TEXT: u32 = 256;
const IM_END: u32 = 258;

fn qwen35() -> Model {
    let architecture = Architecture { layers: vec![LayerKind::Attention], mtp: None, ..tiny(Family::Qwen35) };
    Model::new(architecture).with_types(&[DType::Q2K])
}

#[test]
fn a_gguf_file_names_the_splitting_of_the_family_and_not_that_of_a_resaved_tokenizer() {
    let resaved = qwen35().with_json("tokenizer.json", |json| {
        json["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = QWEN2_WORDS.into();
    });
    assert_eq!(resaved.keys().unwrap()["tokenizer.ggml.pre"], "qwen35".into());
}

#[test]
fn a_gguf_file_names_the_end_of_turn() {
    let stops = |config: Json| {
        let model = qwen35().with_json("tokenizer_config.json", |json| *json = config);
        let files = model.export(ExportOptions { end_of_turn: Some(IM_END), ..ExportOptions::default() }).unwrap();
        let keys = Gguf::parse(&files[0]).unwrap().metadata;
        let id = |role| keys.iter().find(|(key, _)| *key == format!("tokenizer.ggml.{role}_token_id"));
        ["eos", "eot"].map(|role| id(role).map(|(_, id)| id.clone()))
    };
    let id = |id| Some(Value::U32(id));
    assert_eq!(stops(json!({"eos_token": "<|endoftext|>"})), [id(END_OF_TEXT), id(IM_END)]);
    assert_eq!(stops(json!({"eos_token": "<|im_end|>"})), [id(IM_END), None]);
    assert_eq!(stops(json!({})), [id(IM_END), None]);
}

#[test]
fn a_compressed_export_stops_scales_and_splits_as_qconv_does() {
    let config = json!({
        "model_type": "qwen3_5",
        "rope_scaling": {"type": "yarn", "factor": 4.0},
        "text_config": {
            "hidden_size": 32, "vocab_size": 260, "intermediate_size": 32, "max_position_embeddings": 64,
            "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 32, "eos_token_id": END_OF_TEXT,
            "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 32, "linear_value_head_dim": 32,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 1, 1]},
        },
    });
    let architecture = parse_config(config.to_string().as_bytes()).unwrap();
    let model = Model::new(architecture.clone())
        .with_json("config.json", |json| *json = config)
        .with_json("tokenizer_config.json", |json| json["tokenizer_class"] = json!("Qwen2Tokenizer"));
    let folder = tempfile::tempdir().unwrap();
    let options = ExportOptions { end_of_turn: Some(IM_END), ..ExportOptions::default() };
    export_compressed_tensors(&model, &folder.path().join("out"), options).unwrap();
    let bytes = |name: &str| fs::read(folder.path().join("out").join(name)).unwrap();
    let read = |name: &str| serde_json::from_slice::<Json>(&bytes(name)).unwrap();

    assert_eq!(parse_config(&bytes("config.json")).unwrap(), architecture);
    assert_eq!(read("config.json")["rope_parameters"]["rope_type"], "yarn");
    assert_eq!(read("generation_config.json")["eos_token_id"], json!([IM_END, END_OF_TEXT]));
    assert_eq!(read("tokenizer_config.json")["tokenizer_class"], "Qwen3_5Tokenizer");
}
