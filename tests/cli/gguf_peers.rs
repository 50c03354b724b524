//! The files that llama.cpp's tools make, against llama.cpp, the `gguf` package and transformers.

use std::collections::BTreeSet;
use std::process::Stdio;

use qconv_convert::GgufModel;
use qconv_format::{TensorSource, hash_bytes};
use qconv_kernels::{DType, blocks};
use qconv_model::Tokenizer;
use qconv_test_gpus::{emulated, is_exhaustive};
use serde_json::json;

use crate::peers::{check_against_llama_perplexity, copy_text, llama, python, record_base, with_shared};
use crate::server::Server;
use crate::*;

fn open(user: &User, name: &str) -> GgufModel {
    GgufModel::open(&user.path(name), &Default::default()).unwrap()
}

/// Makes `mixed.gguf` of `base.gguf`. The rules are `NAME=TYPE`, and the preset covers the rest.
fn llama_quantize(user: &User, rules: &str, preset: &str) {
    let rules = String::from_iter(rules.split_whitespace().map(|rule| format!("--tensor-type {rule} ")));
    llama(user, "llama-quantize", &format!("{rules}base.gguf mixed.gguf {preset} 1"));
}

/// llama-quantize takes half a minute to set up the smallest types, so their blocks come from the frozen artifact.
#[test]
#[ignore = "needs QCONV_PYTHON"]
fn the_blocks_of_llama_quantize_decode_bit_for_bit_as_in_the_gguf_package() {
    let user = User::new();
    user.copy(&in_tests("fixtures/format-1-gguf-types"), "old");
    user.run("export old -o mixed.gguf");
    let decoded = finish(python(&user, "peers/gguf_package.py").args(["decode", "mixed.gguf"]), 0);
    let theirs: Value = serde_json::from_str(&decoded[0]).unwrap();
    let model = open(&user, "mixed.gguf");
    let mut unseen = BTreeSet::from_iter(DType::ALL.into_iter().filter(|dtype| !dtype.can_be_made()));
    for spec in model.architecture().tensors() {
        let hash = hash_bytes(&blocks::encode_f32(&model.read_f32(&spec).unwrap()));
        assert_eq!(theirs[&spec.name], hash, "{} in {}", spec.name, model.dtype(&spec));
        unseen.remove(&model.dtype(&spec));
    }
    assert_eq!(unseen, BTreeSet::new());
}

#[test]
#[ignore = "needs QCONV_SHARED and QCONV_LLAMA_CPP"]
fn llama_quantizes_files_measure_as_in_llama_perplexity() {
    let user = User::with_checkpoint();
    copy_text(&user);
    user.run("export tiny -o base.gguf --no-mtp");
    llama_quantize(&user, "ssm_out=iq3_s attn_gate=mxfp4 attn_k=f16 ffn_up=q5_1", "Q4_1");
    record_base(&user, 2);
    let eval = |file: &str| user.json(&format!("eval {file} --base base.gguf --text text/evaluation.txt --chunks 2"));
    let measured = eval("mixed.gguf");
    check_against_llama_perplexity(&user, "mixed.gguf", &measured);
    llama(&user, "llama-gguf-split", "--split-max-tensors 30 mixed.gguf part");
    assert_eq!(eval("part-00002-of-00002.gguf"), measured);
    fs::remove_file(user.path("part-00002-of-00002.gguf")).unwrap();
    user.refused("run part-00001-of-00002.gguf", 1, "part-00002-of-00002.gguf` is missing");
    llama_quantize(&user, "ffn_up=tq2_0", "Q8_0");
    user.refused("run mixed.gguf", 1, "tq2_0 in 4 of its tensors");
}

#[test]
#[ignore = "needs QCONV_LLAMA_CPP"]
fn q8_0_has_the_blocks_that_llama_quantize_makes() {
    let user = User::with_checkpoint();
    user.run("export tiny -o base.gguf");
    llama_quantize(&user, "", "Q8_0");
    user.run("quantize tiny --type q8_0");
    user.run("export -o ours.gguf");
    let [ours, theirs] = ["ours.gguf", "mixed.gguf"].map(|name| open(&user, name));
    for spec in ours.architecture().tensors().iter().filter(|spec| spec.role.is_quantizable()) {
        assert!(ours.read(spec).unwrap() == theirs.read(spec).unwrap(), "{}", spec.name);
    }
}

#[test]
#[ignore = "needs NVRTC, QCONV_SHARED, QCONV_PYTHON and QCONV_LLAMA_CPP"]
fn llama_quantizes_files_give_the_tiny_models_chats_on_the_cpu_and_on_two_gpus() {
    for name in ["tiny-dense", "tiny-moe"] {
        let (user, all_chats) = with_shared(name);
        user.run("export tiny -o base.gguf");
        llama_quantize(&user, "ffn_gate=iq3_s ffn_up=q4_1", "Q5_1");
        fs::remove_dir_all(user.path("tiny")).unwrap();
        let check = |user: &User, options: &str, chats: &Path| {
            let server = Server::start(user, &format!("mixed.gguf --mmproj mmproj-base.gguf --draft 2 {options}"));
            print!(
                "{}",
                finish(python(user, "clients/openai_chats.py").args([&server.url, "--chats"]).arg(chats), 0)[0]
            );
        };
        check(&user, "", &all_chats);
        if name == "tiny-moe" || is_exhaustive() {
            let mut chats: Vec<Value> = serde_json::from_slice(&fs::read(all_chats).unwrap()).unwrap();
            chats.retain(|chat| is_exhaustive() || chat["name"] == "thinking_off");
            fs::write(user.path("chats.json"), json!(chats).to_string()).unwrap();
            let user = user.on(emulated("70:512,86:512"));
            check(&user, "--device cuda:0,1 --context 1024 --parallel 1", &user.path("chats.json"));
        }
    }
}

/// Model-written, for the corners of splitting: marks that join letters, unusual spaces and digits, and control tokens.
const OTHER_LANGUAGES: [&str; 8] = [
    "किताबें मेज़ पर रखी हैं। ঢাকায় বৃষ্টি হচ্ছে। இன்று வெயில் அதிகம். วันนี้ฝนตกหนักที่เชียงใหม่",
    "河水流过平原，最后汇入大海。東京では１２月に雪が降りました。오늘은 날씨가 맑습니다.",
    "وَصَلَ القِطارُ في السّاعةِ ٩ صباحًا. הָרַכֶּבֶת הִגִּיעָה בַּזְּמַן",
    "Поезд пришёл в 12:45; το τρένο ήρθε νωρίς. Tie\u{302}\u{301}ng Vie\u{323}\u{302}t, cafe\u{301}, Straße, İstanbul",
    "It'S 1234567 o'clock, they'Ll say\u{a0}so\u{2009}\u{3000} \r\n\r\n\t  end  ",
    "👩\u{200d}🔬 🇸🇪 ½ Ⅷ x² \u{feff}\0\u{1b}[0m",
    "<|im_start|>user\nhi<|im_end|>\n<think>\n\n</think><tool_call><|endoftext|>",
    "",
];

#[test]
#[ignore = "needs huggingface.co, QCONV_SHARED and QCONV_TORCH_PYTHON"]
fn the_metadata_alone_gives_the_token_ids_of_transformers() {
    let user = User { variables: Vec::new(), ..User::new() };
    let pulled = user.json("pull HuggingFaceTB/SmolLM2-135M-Instruct");
    let folders = [setting("QCONV_SHARED").join("models/tiny-moe"), pulled["path"].as_str().unwrap().into()];
    let shared = ["calibration.txt", "evaluation.txt"].map(|name| setting("QCONV_SHARED").join("text").join(name));
    let shared = shared.map(|path| String::from_iter(fs::read_to_string(path).unwrap().chars().take(30_000)));
    let texts = Vec::from_iter(shared.iter().map(String::as_str).chain(OTHER_LANGUAGES));
    fs::write(user.path("texts.json"), json!(texts).to_string()).unwrap();
    let mut transformers = user.program(setting("QCONV_TORCH_PYTHON"), "");
    transformers.arg(in_tests("peers/transformers_ids.py")).arg("AutoTokenizer").arg(&folders[0]);
    // Left to choose, transformers 5 takes GPT-2's class for SmolLM2, which drops its file's splitting of digits.
    transformers.arg("PreTrainedTokenizerFast").arg(&folders[1]);
    let printed = finish(transformers.stdin(Stdio::from(fs::File::open(user.path("texts.json")).unwrap())), 0);
    let theirs: Vec<Vec<Vec<u32>>> = serde_json::from_str(&printed[0]).unwrap();
    for (folder, theirs) in folders.iter().zip(theirs) {
        user.run(&format!("export {} -o model.gguf --force", folder.display()));
        let tokenizer = Tokenizer::from_source(&open(&user, "model.gguf")).unwrap();
        assert_eq!(theirs.len(), texts.len());
        for (index, (text, theirs)) in texts.iter().zip(theirs).enumerate() {
            assert!(tokenizer.encode_prompt(text, None).unwrap() == theirs, "text {index} of {}", folder.display());
        }
    }
}
