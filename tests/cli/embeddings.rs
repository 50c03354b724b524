//! Embedding models, from sentence-transformers' folders to GGUF files and served vectors.

use qconv_convert::{Checkpoint, GgufModel};
use qconv_format::embedding::{Pooling, appended_token, pooling};
use qconv_format::{Artifact, TensorSource};
use qconv_test_hub::TestHub;
use serde_json::json;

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
