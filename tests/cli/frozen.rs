//! An artifact of each released format version, which every later qconv must open whole. Never make them again.

use qconv_kernels::DType;

use crate::*;

#[test]
fn version_1_opens_and_gives_its_recorded_answers() {
    let user = User::new();
    user.copy(&in_tests("fixtures/format-1"), "old");
    user.run("verify old");
    let stored: Value = serde_json::from_slice(&fs::read(user.path("old/qconv.json")).unwrap()).unwrap();
    let read = user.json("inspect");
    for (field, value) in stored.as_object().unwrap().iter().filter(|(field, _)| *field != "format_version") {
        assert_eq!(&read[field], value, "{field}");
    }
    let types = DType::ALL
        .map(|dtype| stored["tensors"].as_array().unwrap().iter().any(|tensor| tensor["type"] == dtype.name()));
    assert_eq!(types[..12], [true; 12]);
    // Loading checks the fingerprint, which every tensor has a part in.
    assert_eq!(user.json("run --prompt Hi --max-tokens 2 --temperature 0")["usage"]["completion_tokens"], 2);
    user.run("export -o old.gguf");
}
