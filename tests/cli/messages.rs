//! Messages that name the real cause and the next move.

use crate::*;

#[test]
fn a_name_that_list_shows_is_a_model() {
    let user = User::with_checkpoint();
    user.run("convert tiny");
    let name = user.json("list")["items"][0]["name"].as_str().unwrap().to_owned();
    user.run(&format!("run {name} --prompt Hi --max-tokens 1"));
    user.run(&format!("verify {name}"));
    user.refused(&format!("inspect {name}s"), 2, &format!("did you mean `{name}`?"));
    fs::create_dir(user.path("home/models/killed.qconv-work")).unwrap();
    user.refused("inspect killed", 2, "`killed` is unfinished");
}

/// What one GPU needs for a plan, margin included.
fn gpu_for(user: &User, options: &str) -> u64 {
    let gpu = user.json(&format!("plan tiny --gpu-memory 1GiB {options}"))["devices"][0].clone();
    let parts = ["weights", "mtp_head", "vision", "kv_pages", "states", "scratch"];
    parts.iter().map(|part| gpu[part].as_u64().unwrap()).sum::<u64>() * 8 / 7 + 8
}

const SMALL_SERVER: &str = "--context 128 --parallel 1 --prompt-cache 0";

#[test]
fn sizes_that_cannot_be_are_blamed_on_what_was_typed() {
    let user = User::with_checkpoint();
    user.refused("plan tiny --gpu-memory 1GiB --bits 1.5", 2, "hint: ask for at least --bits 2.");
    user.refused("plan tiny --gpu-memory 8,7.5", 2, "8 needs a unit, as in 8GiB");
    user.refused("quantize tiny --size 16", 2, "16 needs a unit");
    for flag in ["--parallel", "--image-tokens"] {
        user.refused(&format!("quantize tiny {flag} 2"), 2, &format!("{flag} describes the server that --fit is for"));
    }

    let gpu = gpu_for(&user, &format!("--bits 5 {SMALL_SERVER}"));
    let fit = format!("quantize tiny --dry-run --fit {SMALL_SERVER} --gpu-memory");
    let [_, tight] = finish(&mut user.qconv(&format!("{fit} {gpu} --set .=q8_0")), 1);
    assert!(tight.contains("there is room for 4.") && !tight.contains("--bits"), "{tight}");
    assert!(!user.run(&format!("{fit} 1GiB --set ffn=q4_0"))[1].contains("--bits"));
}

#[test]
fn a_plan_takes_yarn_and_names_what_would_keep_a_model_on_the_gpus() {
    let user = User::with_checkpoint();
    let context = |options: &str| user.json(&format!("plan tiny --gpu-memory 8GiB {options}"))["context"].as_u64();
    assert_eq!(context("--yarn 2"), context("").map(|limit| 2 * limit));

    let server = format!("--bits 16 {SMALL_SERVER}");
    let plan = format!("plan tiny {server} --gpu-memory {}", gpu_for(&user, &format!("{server} --draft 0")));
    let offloaded = user.json(&plan);
    assert_eq!(offloaded["devices"][1]["name"], "cpu");
    let options = offloaded["to_avoid_offload"].as_array().unwrap();
    assert!(options.contains(&"--draft 0".into()) && user.run(&plan)[0].contains("--draft 0"), "{options:?}");
    for option in options.iter().filter_map(Value::as_str).filter(|option| option.starts_with("--")) {
        let changed = user.json(&format!("{plan} {option}"));
        assert!(changed["devices"][1].is_null() && changed["to_avoid_offload"].is_null(), "{option}");
    }

    // Here only a shorter context and other flags together do it.
    let server = "--bits 16 --draft 0 --prompt-cache 0 --image-tokens 0";
    let gpu = gpu_for(&user, &format!("{server} --context 128 --parallel 1"));
    let plan = format!("plan tiny {server} --gpu-memory {gpu}");
    let option = user.json(&plan)["to_avoid_offload"][0].as_str().unwrap().to_owned();
    assert!(option.starts_with("--context 256 --"), "{option}");
    assert!(user.json(&format!("{plan} {option}"))["devices"][1].is_null());
}

#[test]
fn a_preset_of_llama_cpp_gets_its_equivalent() {
    let user = User::with_checkpoint();
    user.refused("quantize tiny --type Q4_K_M", 2, "--bits 4.9 chooses a mix");
    user.refused("quantize tiny --type UD-Q6_K_XL", 2, "the nearest single type is q6_k");
    user.refused("quantize tiny --set attn_v=F16", 2, "the nearest single type is bf16");
    fs::write(user.path("qconv.toml"), "type = 'IQ3_M'").unwrap();
    user.refused("quantize tiny", 2, "--bits 3.8");
}

#[test]
fn a_damaged_model_is_called_that_wherever_it_is_shown() {
    let user = User::with_checkpoint();
    // One weight in each block is so large that two bits leave nothing of the others, and it meets only zeros.
    user.edit("tiny/model.safetensors", |bytes| {
        let tensors = safetensors::SafeTensors::deserialize(bytes).unwrap();
        let range = |name: &str| {
            let tensor = tensors.tensor(&format!("model.language_model.layers.0.{name}.weight")).unwrap();
            let start = tensor.data().as_ptr().addr() - bytes.as_ptr().addr();
            start..start + tensor.data().len()
        };
        let [gate, up, norm] = ["mlp.gate_proj", "mlp.up_proj", "post_attention_layernorm"].map(range);
        for (range, bf16) in [(gate, 0x4300u16), (up, 0x4300), (norm, 0xbf80)] {
            bytes[range].chunks_mut(16).for_each(|run| run[..2].copy_from_slice(&bf16.to_le_bytes()));
        }
    });
    let [printed, logged] = user.run(&format!("quantize tiny -o out --type q4_0 {QUICKLY}"));
    assert!(
        printed.contains("the model is damaged") && logged.contains(r"--set '^blk\.0\.=q8_0'"),
        "{printed}{logged}"
    );
    assert_eq!(user.json("inspect out")["quality"]["damage"]["worst"][0]["section"]["layer"], 0);
    let [_, publishing] = user.run("publish out --to ./release");
    let card = fs::read_to_string(user.path("release/README.md")).unwrap();
    let [page, _] = user.run("inspect out --html");
    let [_, running] = user.run("run out --prompt Hi --max-tokens 1 --skip-check");
    for text in [logged, publishing, card, page, running] {
        assert!(text.contains("damaged") && text.contains("The damage is worst in: layer 0 ("), "{text}");
    }
}

#[test]
fn loading_names_the_artifact_and_not_its_source() {
    let user = User::with_checkpoint();
    user.run("convert tiny -o exact");
    let loading = format!("loading {} on cpu", user.path("exact").canonicalize().unwrap().display());
    for command in ["run exact --prompt Hi --max-tokens 1", "bench exact --rows 1"] {
        let [_, logged] = user.run(command);
        assert!(logged.contains(&loading), "{logged}");
    }
}

#[test]
fn a_dry_run_on_the_cpu_says_that_it_takes_no_gpu_memory() {
    let [printed, _] = User::with_checkpoint().run("quantize tiny --dry-run");
    assert!(printed.contains("if it ran on a GPU; on the CPU, none"), "{printed}");
}
