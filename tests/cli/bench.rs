//! `qconv bench` without a stored model.

use crate::User;

#[test]
fn a_generated_model_is_timed_through_the_engine_with_the_work_that_it_did() {
    let report = User::new().json("bench --generated tiny --layers 1 --prefill 8 --decode 2");
    let figure = |name: &str| report[name].as_f64().unwrap();
    let by_rows = User::new().json("bench --generated tiny --layers 1 --rows 8");
    let flops = figure("prefill_flops_per_s") / figure("prefill_tokens_per_s") * 8.0;
    assert!((flops / by_rows["steps"][0]["flops"].as_f64().unwrap() - 1.0).abs() < 1e-9, "{report}\n{by_rows}");
    assert!(figure("decode_bytes_per_s") > 0.0);
}

#[test]
fn steps_are_timed_by_rows_and_their_bytes_follow_the_depth_and_the_type() {
    let user = User::new();
    let sweep = |options: &str| user.json(&format!("bench --generated tiny-moe --layers 4 --rows 1,3 {options}"));
    let bytes = |options| sweep(options)["token_bytes"].as_u64().unwrap();
    let plain = sweep("");
    let steps = plain["steps"].as_array().unwrap();
    assert!(steps.iter().map(|step| step["rows"].as_u64().unwrap()).eq([1, 3]));
    assert!(steps.iter().all(|step| step["seconds"].as_f64().unwrap() > 0.0));

    let plain = plain["token_bytes"].as_u64().unwrap();
    let in_bf16 = bytes("--depth 40") - plain;
    assert!(in_bf16 > 0 && in_bf16 % 40 == 0 && bytes("--type q8_0") > plain);
    assert_eq!(bytes("--depth 40 --kv-cache f32") - bytes("--kv-cache f32"), 2 * in_bf16);

    user.refused("bench --generated tiny --rows 1 --depth 4000000000", 2, "do not fit in the model's context");
    user.refused("bench --generated tiny --rows 1 --draft 2", 2, "cannot be used with");
    user.refused("bench some/model --generated tiny", 2, "cannot be used with");
}

#[test]
fn a_variable_caps_the_instruction_set_and_an_unknown_name_is_refused() {
    let mut user = User::new();
    let bench = "bench --generated tiny --layers 1 --rows 1 --threads 1 --device cpu";
    user.variables = vec![("QCONV_MAX_ISA", "Portable".into())];
    assert_eq!(user.json(bench)["device"], "cpu (portable, 1 thread)");
    user.variables = vec![("QCONV_MAX_ISA", "mmx".into())];
    user.refused(bench, 2, "`mmx`, which is no instruction set");
}
