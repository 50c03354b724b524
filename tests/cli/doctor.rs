//! `qconv doctor`, on healthy and on faulty devices.

use qconv_test_gpus::emulated;
use serde_json::Value;

use crate::{User, finish};

#[test]
fn the_doctor_checks_the_cpu() {
    let report = User::new().json("doctor --device cpu --skip-timing --only q4_k");
    let checks = report["devices"][0]["checks"].as_array().unwrap();
    assert!(checks.len() > 5 && checks.iter().all(|check| check["failure"].is_null()), "{report}");
}

#[test]
#[ignore = "needs NVRTC"]
fn the_doctor_lists_the_gpus_and_names_the_one_that_is_wrong() {
    let gpus = emulated("86:64,70:32").with("EMULATED_FAULT", "miscompute:1:swiglu");
    let [report, _] = finish(&mut User::new().on(gpus).qconv("doctor --skip-timing --only operations"), 1);
    let (first, second) = report.rsplit_once("\n\ncuda:1").unwrap();
    assert!(
        ["CUDA 12", "cuda:0 to cuda:1: through the host", "NVRTC 12.9"].iter().all(|part| first.contains(part)),
        "{report}"
    );
    assert!(!first.contains("FAILED") && second.contains("FAILED row operations"), "{report}");

    let timed = User::new().on(emulated("86:4096").with("EMULATED_EXECUTE", "0"));
    let [report, _] = finish(timed.qconv("doctor --time q4_k --only").arg("q4_k: embedding"), 1);
    assert!(report.contains("% of a copy") && report.contains("TFLOP/s"), "{report}");
}

/// A crash leaves the driver unusable, and a hang never returns, so the checks after them need another process.
#[test]
#[ignore = "needs NVRTC"]
fn every_check_is_reported_whatever_failed_before_it() {
    let examine = |fault: &str, options: &str, code| {
        let user = User::new().on(emulated("86:256").with("EMULATED_FAULT", fault));
        let mut doctor = user.qconv("doctor --json --skip-timing");
        doctor.args(["--only", "row operations, 3 x", "--only", "q8_0: sums"]).args(options.split_whitespace());
        let report: Value = serde_json::from_str(&finish(&mut doctor, code)[0]).unwrap();
        let checks = report["devices"][0]["checks"].as_array().unwrap();
        Vec::from_iter(checks.iter().map(|check| check["failure"].as_str().map(str::to_owned)))
    };
    // This also compiles the kernels, which the short limit below leaves no time for.
    assert_eq!(examine("crash:no_such_kernel", "", 0), [None, None]);
    for (fault, options, reason) in [
        ("crash:rms_norm", "", "ILLEGAL_ADDRESS"),
        ("hang:rms_norm", "--timeout 8", "did not finish in 8 s"),
        ("graph-miscompute:rms_norm", "", "inside a graph"),
    ] {
        let failures = examine(fault, options, 1);
        assert!(matches!(&failures[..], [Some(first), None] if first.contains(reason)), "{fault}: {failures:?}");
    }
    let failures = examine("hang:rms_norm", "--max-seconds 2", 1);
    assert!(failures.iter().all(|failure| failure.as_ref().is_some_and(|text| text.contains("--max-seconds"))));
    assert!(examine("capture", "", 1).iter().all(Option::is_some));
}

#[test]
fn the_cpu_does_not_stand_in_for_a_gpu_that_was_asked_for() {
    let [printed, _] = finish(&mut User::new().qconv("doctor --device cuda:0 --json"), 1);
    let report: Value = serde_json::from_str(&printed).unwrap();
    assert!(report["devices"].as_array().unwrap().is_empty() && report["problems"][0].is_string(), "{report}");
}

#[test]
fn texts_that_name_no_check_or_timing_are_refused() {
    let user = User::new();
    user.refused("doctor --device cpu --only nothing", 2, "no check has that text");
    user.refused("doctor --device cpu --time nothing", 2, "linear q4_k");
}
