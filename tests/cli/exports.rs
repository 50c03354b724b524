//! The compressed-tensors export, and measuring GGUF files.

use std::sync::Arc;

use qconv_format::Artifact;
use qconv_kernels::{Cpu, DType, Device, KvType, PAGE_TOKENS, Precision, blocks};
use qconv_model::{CacheSize, LoadOptions, Model, Segment};

use crate::publish::contents;
use crate::*;

const EXPORT: &str = "export made -o ported --format compressed-tensors";
/// Both widths and an unquantized matrix.
const MIXED: &str = "--type q4_0 --set attn_output|ssm_out|blk.1.ffn_.*exps=q8_0 --set blk.0.ffn_down(_shexp)?\\.=bf16";
/// The largest difference allowed between two f32 computations, as for the unquantized model.
const LOGIT_LIMIT: f32 = 1e-3;

#[test]
fn other_types_are_refused_with_options_that_work() {
    let user = User::with_checkpoint();
    user.run(&format!("quantize tiny -o made --type q4_k {QUICKLY}"));
    let [_, logged] = finish(&mut user.qconv(EXPORT), 1);
    assert!(logged.contains("q4_k (") && !user.path("ported").exists(), "{logged}");
    let options = logged.rsplit_once("hint: ").unwrap().1.split('`').nth(1).unwrap().replace('\'', "");
    user.run(&format!("quantize tiny -o made --force {options} {QUICKLY}"));
    user.run(EXPORT);
    finish(user.program("sha256sum", "-c SHA256SUMS").current_dir(user.path("ported")), 0);
    assert!(user.run(EXPORT)[1].contains("already there"));

    let before = contents(user.path("ported"));
    user.refused(&format!("{EXPORT} --no-mtp"), 1, "--force");
    user.refused("export made -o made --format compressed-tensors --force", 2, "is an input");
    user.refused("export made -o tiny --format compressed-tensors --force", 1, "not an export");
    user.run(&format!("{EXPORT} --no-mtp --force"));
    let after = contents(user.path("ported"));
    let has_head = |files: &[u8]| String::from_utf8_lossy(files).contains("mtp.fc.weight");
    assert!(after.keys().eq(before.keys()));
    assert_eq!([before, after].map(|files| has_head(&files["model.safetensors.index.json"])), [true, false]);
}

#[test]
fn a_gguf_file_measures_as_the_artifact_it_was_exported_from() {
    let user = User::with_checkpoint();
    let made = user.json(&format!("quantize tiny --type q4_k {QUICKLY}"));
    user.run("export -o small.gguf");
    let measured = user.json("eval small.gguf --base tiny --chunks 1");
    for (field, value) in made["quality"].as_object().unwrap() {
        assert!(
            (measured[field].as_f64().unwrap() / value.as_f64().unwrap() - 1.0).abs() < 1e-3,
            "{field}: {measured}"
        );
    }
    assert!((measured["bits_per_weight"].as_f64().unwrap() - made["bits_per_weight"].as_f64().unwrap()).abs() < 0.1);
    user.refused("eval mmproj-small.gguf --base tiny", 1, "not a language model");
    fs::copy(user.path("tiny/config.json"), user.path("text.gguf")).unwrap();
    user.refused("eval text.gguf --base tiny", 1, "not a GGUF file");
    user.copy(&in_tests("fixtures/format-1"), "other");
    user.refused("eval small.gguf --base other", 1, "its `general.architecture` is \"qwen35\"");
    user.edit("small.gguf", |bytes| bytes.truncate(bytes.len() / 2));
    user.refused("eval small.gguf --base tiny", 1, "truncated");
    fs::remove_file(user.path("home/previous.json")).unwrap();
    user.refused("eval small.gguf", 2, "--base");
}

/// Exports `made`, and compares transformers' logits from the export with ours from the artifact.
fn check_in_transformers(user: &User) {
    user.run(EXPORT);
    let tokens: Vec<u32> = (0..48).map(|index| 5 + index * 37 % 1900).collect();
    let mut python = user.program(setting("QCONV_TORCH_PYTHON"), "");
    python.arg(in_tests("peers/compressed_logits.py")).args(["ported", "logits.f32"]);
    finish(python.args(tokens.iter().map(u32::to_string)), 0);
    let theirs = blocks::decode(DType::F32, &fs::read(user.path("logits.f32")).unwrap());

    let device: Arc<dyn Device> = Arc::new(Cpu::new(1));
    let options = LoadOptions { precision: Precision::Full, ..LoadOptions::default() };
    let model = Model::load(device.clone(), &Artifact::open(user.path("made")).unwrap(), options).unwrap();
    let pages: Vec<_> = (0..tokens.len().div_ceil(PAGE_TOKENS) as u32).collect();
    let mut cache = model.new_cache(CacheSize { pages: pages.len(), slots: 1, kv_type: KvType::F32 }).unwrap();
    let states = model
        .forward(
            &mut cache,
            &[Segment { tokens: &tokens, start: 0, pages: &pages, slot: 0, tentative: 0 }],
            model.inputs(&[Segment { tokens: &tokens, start: 0, pages: &pages, slot: 0, tentative: 0 }]),
        )
        .unwrap();
    let ours = device.download(&model.logits(&states)).unwrap();
    let worst = ours.iter().zip(&theirs).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
    println!("the largest difference of {} logits is {worst:e}", ours.len());
    assert!(ours.len() == theirs.len() && worst <= LOGIT_LIMIT);
}

#[test]
#[ignore = "needs QCONV_TORCH_PYTHON"]
fn transformers_gives_our_logits_from_the_export_of_tiny_dense() {
    let user = User::with_checkpoint();
    user.run(&format!("quantize tiny -o made {MIXED} --calibration-tokens 1024 --eval-chunks 1"));
    check_in_transformers(&user);
}

#[test]
#[ignore = "needs huggingface.co and QCONV_TORCH_PYTHON"]
fn transformers_gives_our_logits_from_the_export_of_smollm2() {
    let user = User { variables: Vec::new(), ..User::new() };
    user.run(&format!("quantize HuggingFaceTB/SmolLM2-135M-Instruct -o made {MIXED} {QUICKLY}"));
    check_in_transformers(&user);
    user.run("publish --to out");
    assert!(fs::read_to_string(user.path("out/README.md")).unwrap().contains("\nlicense: apache-2.0\n"));
}

#[test]
#[ignore = "needs QCONV_SHARED, QCONV_PYTHON and QCONV_VLLM"]
fn vllms_loader_has_a_place_for_every_tensor_of_the_moe_export() {
    let user = User::new();
    user.copy(&setting("QCONV_SHARED").join("models/tiny-moe"), "tiny");
    user.run(&format!("quantize tiny -o made {MIXED} {QUICKLY}"));
    user.run(EXPORT);
    let check = |code| {
        let mut python = user.program(setting("QCONV_PYTHON"), "");
        finish(python.args([in_tests("peers/vllm_names.py"), setting("QCONV_VLLM")]).args(["tiny", "ported"]), code)
            .concat()
    };
    print!("{}", check(0));
    user.edit("ported/config.json", |bytes| {
        *bytes = String::from_utf8_lossy(bytes).replace("in_proj_a", "in_proj_c").into()
    });
    assert!(check(1).contains("in_proj_ba"));
}
