//! Our quantized models in front of OpenAI's client and inside llama.cpp.

use qconv_convert::Imatrix;

use crate::server::Server;
use crate::*;

pub fn with_shared(model: &str) -> (User, PathBuf) {
    let user = User::new();
    let folder = setting("QCONV_SHARED").join("models").join(model);
    user.copy(&folder, "tiny");
    (user, folder.join("expected/chats.json"))
}

pub fn python(user: &User, script: &str) -> Command {
    let mut command = user.program(setting("QCONV_PYTHON"), "");
    command.arg(in_tests(script));
    command
}

pub fn llama(user: &User, program: &str, arguments: &str) -> String {
    finish(&mut user.program(setting("QCONV_LLAMA_CPP").join(program), arguments), 0).concat()
}

const PERPLEXITY: &str = "-c 512 -b 512 -t 1 --kl-divergence-base base.kld";

/// Has llama.cpp record `base.gguf`'s logits for [`check_against_llama_perplexity`].
pub fn record_base(user: &User, chunks: usize) {
    llama(user, "llama-perplexity", &format!("-m base.gguf -f text/evaluation.txt --chunks {chunks} {PERPLEXITY}"));
}

pub fn check_against_llama_perplexity(user: &User, file: &str, ours: &Value) {
    // It does not wait for the thread that prints its summary, so on a busy machine that can be missing.
    let mut runs =
        (0..100).map(|_| llama(user, "llama-perplexity", &format!("-m {file} --kl-divergence {PERPLEXITY}")));
    let theirs = runs.find(|printed| printed.contains("Maximum KLD")).unwrap();
    for (field, label, limit) in [("kld", "Mean    KLD", 0.1), ("perplexity", "Mean PPL(Q)", 0.02)] {
        let line = theirs.split(label).nth(1).unwrap().split(':').nth(1).unwrap();
        let figure: f64 = line.split_whitespace().next().unwrap().parse().unwrap();
        println!("{field}: {} here, {figure} there", ours[field]);
        assert!((ours[field].as_f64().unwrap() / figure - 1.0).abs() < limit);
    }
}

#[test]
#[ignore = "needs huggingface.co and QCONV_PYTHON"]
fn a_real_model_goes_from_the_hub_to_the_official_client() {
    let user = User { variables: Vec::new(), ..User::new() };
    user.run("pull HuggingFaceTB/SmolLM2-135M-Instruct");
    user.run("quantize --effort fast --type q5_0 --calibration-tokens 1024 --eval-chunks 1");
    let server = Server::start(&user, "");
    let question = [&server.url, "--ask", "What is the capital of France?", "--expect", "Paris"];
    finish(python(&user, "clients/openai_chats.py").args(question), 0);
}

#[test]
#[ignore = "needs QCONV_SHARED and QCONV_PYTHON"]
fn at_q4_k_the_server_gives_both_models_chats_with_drafts() {
    for (user, chats) in ["tiny-dense", "tiny-moe"].map(with_shared) {
        user.run("quantize tiny --type q4_k --calibration-tokens 2048 --eval-chunks 1");
        let server = Server::start(&user, "--draft 2");
        print!("{}", finish(python(&user, "clients/openai_chats.py").args([&server.url, "--chats"]).arg(chats), 0)[0]);
    }
}

#[test]
#[ignore = "needs QCONV_SHARED, QCONV_PYTHON and QCONV_LLAMA_CPP"]
fn at_3_5_bits_llama_cpp_gives_both_models_chats_with_drafts() {
    for (user, chats) in ["tiny-dense", "tiny-moe"].map(with_shared) {
        user.run("quantize tiny --bits 3.5 --calibration-tokens 4096 --eval-chunks 1");
        user.run("export -o small.gguf");
        let mut check = python(&user, "peers/llama_chats.py");
        check.args([setting("QCONV_LLAMA_CPP"), user.path("small.gguf"), chats]).args(["--mtp", "--raw"]);
        print!("{}", finish(&mut check, 0)[0]);
    }
}

/// A trained model's config with three value heads per key head, and random weights.
fn with_three_value_heads() -> User {
    let (user, _) = with_shared("tiny-moe");
    user.edit("tiny/config.json", |bytes| {
        let mut config: Value = serde_json::from_slice(bytes).unwrap();
        config["text_config"]["linear_num_value_heads"] = 6.into();
        *bytes = config.to_string().into();
    });
    fs::rename(user.path("tiny"), user.path("trained")).unwrap();
    let mut make = user.program(setting("QCONV_TORCH_PYTHON"), "");
    finish(make.arg(setting("QCONV_SHARED").join("tools/make_shaped.py")).args(["trained/config.json", "tiny"]), 0);
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(user.path("trained").join(name), user.path("tiny").join(name)).unwrap();
    }
    user
}

pub fn copy_text(user: &User) {
    user.copy(&setting("QCONV_SHARED").join("text"), "text");
}

#[test]
#[ignore = "needs QCONV_SHARED, QCONV_TORCH_PYTHON and QCONV_LLAMA_CPP"]
fn eval_agrees_with_llama_perplexity() {
    for user in [with_shared("tiny-dense").0, with_three_value_heads()] {
        copy_text(&user);
        user.run("export tiny -o base.gguf --no-mtp");
        user.run("quantize tiny --bits 3.5 --calibration-tokens 4096 --eval-chunks 1");
        user.run("export -o small.gguf");
        let ours = user.json("eval --text text/evaluation.txt --chunks 4");
        record_base(&user, 4);
        check_against_llama_perplexity(&user, "small.gguf", &ours);
    }
}

#[test]
#[ignore = "needs QCONV_SHARED and QCONV_LLAMA_CPP"]
fn llama_imatrix_measures_the_same_and_each_reads_the_others_file() {
    let (user, _) = with_shared("tiny-moe");
    copy_text(&user);
    user.run("export tiny -o base.gguf --no-mtp");
    llama(
        &user,
        "llama-imatrix",
        "-m base.gguf -f text/calibration.txt -c 512 -b 512 --chunks 1 -t 1 --no-ppl -o theirs.gguf",
    );
    user.run("calibrate tiny --calibration text/calibration.txt --calibration-tokens 512 -o ours.gguf");
    let [ours, theirs] = ["ours.gguf", "theirs.gguf"].map(|name| Imatrix::read(user.path(name)).unwrap().entries);
    assert!(theirs.len() > 30);
    for (name, theirs) in &theirs {
        let difference: f32 = theirs.sums.iter().zip(&ours[name].sums).map(|(a, b)| (a - b).abs()).sum();
        assert!(difference < 0.03 * theirs.sums.iter().sum::<f32>(), "{name}");
    }
    llama(&user, "llama-quantize", "--imatrix ours.gguf base.gguf small.gguf iq3_xxs 1");
    let made = user.json("quantize tiny --type q4_k --effort fast --imatrix theirs.gguf --eval-chunks 1");
    assert!(made["calibration"]["uncalibrated"].as_array().unwrap().contains(&"output.weight".into()));
}
