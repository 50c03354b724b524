//! Adapters, and vision towers from another model.

use qconv_test_hub::TestHub;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::publish::{contents, online};
use crate::server::Server;
use crate::*;

/// A LoRA for the fixture's first layer, if `width` is its 256.
fn save_adapter(user: &User, name: &str, base: &str, width: usize, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let bytes = Vec::from_iter((0..4 * width).flat_map(|_| (0.3 * (random.f32() - 0.5)).to_le_bytes()));
    let views = [("A", [2, 2 * width]), ("B", [width, 2])].map(|(factor, shape)| {
        let view = TensorView::new(Dtype::F32, shape.into(), &bytes[..4 * shape[0] * shape[1]]).unwrap();
        (format!("base_model.model.model.layers.0.mlp.down_proj.lora_{factor}.weight"), view)
    });
    fs::create_dir_all(user.path(name)).unwrap();
    fs::write(user.path(name).join("adapter_model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
    let config = json!({"peft_type": "LORA", "r": 2, "lora_alpha": 8, "base_model_name_or_path": base});
    fs::write(user.path(name).join("adapter_config.json"), config.to_string()).unwrap();
}

fn divergence(user: &User, arguments: &str) -> f64 {
    user.json(&format!("eval {arguments} --chunks 1"))["kld"].as_f64().unwrap()
}

#[test]
fn a_local_adapter_is_merged_recorded_and_found_again() {
    let user = User::with_checkpoint();
    save_adapter(&user, "lora", "tiny", 256, 1);
    fs::write(user.path("lora/generation_config.json"), r#"{"top_k": 7}"#).unwrap();
    assert!(user.json("convert tiny --adapter lora")["path"].as_str().unwrap().ends_with("tiny-lora-exact"));
    let made = user.path("home/models/tiny-lora-exact");
    assert_eq!(fs::read(made.join("generation_config.json")).unwrap(), br#"{"top_k": 7}"#);
    let manifest = fs::read_to_string(made.join("qconv.json")).unwrap();
    assert!(manifest.contains("adapter_model.safetensors") && !manifest.contains(user.path("").to_str().unwrap()));
    assert!(divergence(&user, "") < 1e-9 && divergence(&user, "tiny-lora-exact --base tiny") > 1e-3);

    user.run("export tiny-lora-exact -o tuned.gguf");
    assert!(
        ["tuned.gguf", "tuned.gguf --base tiny --adapter lora"].iter().all(|model| divergence(&user, model) < 1e-9)
    );
    assert_eq!(user.json("convert")["already_there"], true, "the previous source keeps its adapter");
    user.run("quantize tiny-lora-exact --type q8_0 -o small");
    assert!(divergence(&user, "small") < 1e-3);

    let again = format!("convert lora -o {}", made.display());
    assert_eq!(user.json(&again)["already_there"], true);
    user.run("plan lora --gpu-memory 8GiB");
    user.refused("convert tiny --adapter lora -o lora --force", 2, "is an input");
    user.refused("convert lora --adapter lora", 2, "an adapter itself");
    user.refused("convert tiny-lora-exact --adapter lora", 2, "is an artifact");
    save_adapter(&user, "lora", "tiny", 256, 2);
    user.refused(&again, 1, "--force");
    user.refused("eval tiny-lora-exact", 2, "made with an adapter");
    save_adapter(&user, "lora", "/trainer/base", 256, 1);
    user.refused("convert lora", 1, "neither a folder here nor a repository");
}

#[test]
fn an_adapter_on_the_hub_brings_its_base_at_its_revision() {
    let hub = TestHub::start();
    let mut user = online(&hub, User::with_checkpoint());
    let base = hub.add_folder("test/tiny", user.path("tiny"));
    save_adapter(&user, "wide", "test/tiny", 320, 1);
    user.refused("convert wide", 1, "layers.0.mlp.down_proj.lora_A.weight` has the shape [2, 640]");
    assert!(hub.requests("/model.safetensors").is_empty());
    hub.set_revision("test/tiny", "v1", &base);
    hub.add_repo("test/tiny", [("README.md", "Moved.")]);

    save_adapter(&user, "lora", "test/tiny", 256, 1);
    user.edit("lora/adapter_config.json", |config| drop(config.splice(1..1, *br#""revision": "v1","#)));
    fs::write(user.path("lora/optimizer.pt"), "state").unwrap();
    let commit = hub.add_folder("test/lora", user.path("lora"));
    assert_eq!(user.json("pull test/lora")["files"], json!(["adapter_config.json", "adapter_model.safetensors"]));
    assert!(user.json("quantize --dry-run")["download_bytes"].as_u64() > Some(0));
    user.run(&format!("quantize -o made --type q8_0 {QUICKLY}"));
    let provenance = &user.json("inspect made")["provenance"];
    assert_eq!([&provenance["commit"], &provenance["recipe"]["adapter"]["commit"]], [&base, &commit]);
    user.run("publish made --to test/made");
    let card = String::from_utf8(hub.files("test/made", "main").unwrap().remove("README.md").unwrap()).unwrap();
    assert!(card.contains(&format!("test/tiny@{base} --adapter test/lora@{commit}")), "{card}");

    // Its config may not name a folder of this machine.
    save_adapter(&user, "nosy", user.path("tiny").to_str().unwrap(), 256, 1);
    hub.add_folder("test/nosy", user.path("nosy"));
    user.refused("convert test/nosy", 1, "which is no repository");

    user.variables = User::new().variables;
    let again = format!("quantize test/tiny@v1 --adapter test/lora -o made --type q8_0 {QUICKLY}");
    assert_eq!(user.json(&again)["already_there"], true);
    assert!(divergence(&user, "made") < 1e-3);
}

#[test]
fn a_text_only_fine_tune_gets_its_tower_back() {
    let hub = TestHub::start();
    let user = online(&hub, User::with_checkpoint());
    let mut files = contents(user.path("tiny"));
    let weights = files.remove("model.safetensors").unwrap();
    let tensors = SafeTensors::deserialize(&weights).unwrap().tensors();
    let shard = |name: &str| if name.contains("visual.") { "tower.safetensors" } else { "text.safetensors" };
    for file in ["tower.safetensors", "text.safetensors"] {
        let inside = tensors.iter().filter(|(name, _)| shard(name) == file).cloned();
        files.insert(file.into(), safetensors::serialize(inside, None).unwrap());
    }
    let places: Value = tensors.iter().map(|(name, _)| (name.as_str(), shard(name))).collect();
    files.insert("model.safetensors.index.json".into(), json!({"weight_map": places}).to_string().into());

    user.copy(&user.path("tiny"), "tuned");
    fs::write(user.path("tuned/model.safetensors"), &files["text.safetensors"]).unwrap();
    fs::remove_file(user.path("tuned/preprocessor_config.json")).unwrap();
    assert!(user.run("quantize tuned --dry-run")[1].contains("--vision-from"));
    user.edit("tuned/config.json", |bytes| {
        let mut text = serde_json::from_slice::<Value>(bytes).unwrap()["text_config"].take();
        text["model_type"] = "qwen3_5_text".into();
        text["tie_word_embeddings"] = true.into();
        *bytes = text.to_string().into();
    });
    let commit = hub.add_repo("test/base", files);

    user.run("convert tuned --vision-from test/base -o restored");
    assert!(hub.requests("tower.safetensors").len() == 1 && hub.requests("text.safetensors").is_empty());
    user.run("convert tiny -o whole");
    let [restored, whole] = ["restored", "whole"].map(|name| user.json(&format!("inspect {name}")));
    assert!(["shards", "architecture", "fingerprint"].iter().all(|field| restored[field] == whole[field]));
    assert_eq!(restored["provenance"]["recipe"]["vision_from"]["commit"], commit);
    let [ours, theirs] = ["restored", "whole"].map(|name| contents(user.path(name)));
    assert_eq!(ours["preprocessor_config.json"], theirs["preprocessor_config.json"]);
    let [ours, theirs] = [ours, theirs].map(|files| qconv_convert::parse_config(&files["config.json"]).unwrap());
    assert_eq!(ours, theirs);

    user.copy(&in_tests("fixtures/tiny-dense/expected"), "files");
    let mut run = user.qconv("run tuned --vision-from whole --image files/image_other.png --no-think --temperature 0");
    assert_eq!(finish(run.args(["--prompt", "What is in this picture?"]), 0)[0], "Green and yellow stripes.\n");
    user.refused("convert tiny --vision-from tuned", 1, "has none");
    user.copy(&in_tests("fixtures/format-1-vision"), "narrow");
    user.refused("convert tuned --vision-from narrow", 1, "does not fit");
}

#[test]
fn a_frozen_tower_gives_its_record_and_another_record_stops_the_start() {
    let user = User::new();
    user.copy(&in_tests("fixtures/format-1-vision"), "old");
    Server::start(&user, "old");
    let rewrite = |change: &dyn Fn(&mut Value)| {
        let before = fs::read(user.path("old/qconv.json")).unwrap();
        let mut manifest: Value = serde_json::from_slice(&before).unwrap();
        change(&mut manifest["fingerprint"]);
        let after = manifest.to_string().into_bytes();
        let [old, new] = [&before, &after].map(|bytes| qconv_format::hash_bytes(bytes));
        user.edit("old/SHA256SUMS", |sums| *sums = String::from_utf8_lossy(sums).replace(&old, &new).into());
        fs::write(user.path("old/qconv.json"), after).unwrap();
    };
    rewrite(&|record| record["vision"].as_array_mut().unwrap().swap(1, 2));
    user.refused("serve old --port 0", 1, "block 0 of the vision tower");
    Server::start(&user, "old --image-tokens 0");
    // As artifacts were made before towers were recorded.
    rewrite(&|record| drop(record.as_object_mut().unwrap().remove("vision")));
    Server::start(&user, "old");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_tower_recorded_on_either_kind_of_device_passes_on_the_other() {
    let mut user = User::new().on(qconv_test_gpus::emulated("86:256"));
    user.copy(&in_tests("fixtures/format-1-vision"), "old");
    Server::start(&user, "old --device cuda --context 64 --image-tokens 1");
    user.run(&format!("quantize old -o made --type q8_0 --device cuda {QUICKLY}"));
    user.gpus = None;
    assert_eq!(user.json("inspect made")["fingerprint"]["vision"].as_array().unwrap().len(), 4);
    Server::start(&user, "made");
}
