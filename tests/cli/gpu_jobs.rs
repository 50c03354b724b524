//! `quantize`, `calibrate`, `eval` and `convert` where there are GPUs.

use std::fs;

use qconv_test_gpus::emulated;
use serde_json::Value;

use crate::{QUICKLY, User};

fn with_source(gpus: &str) -> User {
    let user = User::new();
    user.run("generate tiny --layers 1 -o source");
    user.on(emulated(gpus))
}

#[test]
#[ignore = "needs NVRTC"]
fn both_gpus_round_and_eval_repeats_the_recorded_quality() {
    let mut user = with_source("86:128,86:64");
    user.variables.push(("EMULATED_TRACE", user.path("trace").display().to_string()));
    let made = user.json(&format!("quantize source -o small --type q8_0 --device cuda:0,cuda:1 {QUICKLY}"));
    let trace = fs::read_to_string(user.path("trace")).unwrap();
    let events: Vec<Value> = trace.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for gpu in [0, 1] {
        let on_gpu = || events.iter().filter(move |event| event["device"] == gpu);
        assert!(on_gpu().any(|event| event["kernel"] == "round_panels"), "{gpu}");
    }
    // The main GPU also lends its spare memory to activations.
    let allocations = events.iter().filter(|event| event["device"] == 1 && event["event"] == "alloc");
    assert_eq!(allocations.count(), 1, "the reservation serves everything");
    let [printed, logged] = user.run("eval small --base source --chunks 1 --device cuda:1 --json");
    assert!(logged.contains("on cuda:1"), "{logged}");
    assert_eq!(serde_json::from_str::<Value>(&printed).unwrap(), made["quality"]);
}

#[test]
#[ignore = "needs NVRTC"]
fn plans_follow_the_device_and_a_gpu_without_room_is_refused_or_passed_over() {
    let user = with_source("86:4,86:1024");
    let [on_cpu, on_gpu] = ["cpu", "cuda"].map(|name| user.json(&format!("quantize source --dry-run --device {name}")));
    assert!(on_gpu["calibration_tokens"].as_u64() > on_cpu["calibration_tokens"].as_u64());
    assert!(on_gpu["card_seconds"].as_f64().unwrap() < on_gpu["core_seconds"].as_f64().unwrap());
    assert!(on_cpu["card_seconds"].is_null() && on_cpu["card_bytes"] == on_gpu["card_bytes"]);

    let needed = format!("the job needs {:.1} MiB of cuda:0", on_gpu["card_bytes"].as_f64().unwrap() / 1048576.0);
    user.refused("quantize source --device cuda:0", 1, &needed);
    for command in [
        "quantize source --device cuda:1,0",
        "calibrate source -o sums --device cuda:0",
        "eval source --base source --device cuda:0",
    ] {
        user.refused(command, 1, "4.0 MiB is free");
    }
    let [printed, logged] = user.run("quantize source --dry-run --device cuda:0");
    assert!(
        printed.contains("GPU memory") && !printed.contains("if it ran") && logged.contains(&needed),
        "{printed}\n{logged}"
    );
    assert!(user.run("convert source -o copy --device cuda:1")[1].contains("converting on cpu"));

    let [_, logged] = user.on(emulated("86:4")).run(&format!("quantize source -o small --type q8_0 {QUICKLY}"));
    assert!(logged.matches("warning: using the CPU, because").count() == 2 && logged.contains(" on cpu"), "{logged}");
}
