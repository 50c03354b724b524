//! Several sizes from one command, and several models in one table.

use crate::*;

const OPTIONS: &str = "--effort fast --calibration-tokens 64 --eval-chunks 1";

#[test]
fn a_ladder_is_made_extended_and_compared_with_a_gguf_file() {
    let user = User::with_checkpoint();
    let planned = user.json(&format!("quantize tiny -o sizes --bits 6,3.5,6 {OPTIONS} --dry-run"));
    assert!(planned["sizes"].as_array().unwrap().len() == 2 && !user.path("sizes").exists());
    user.run(&format!("quantize tiny -o sizes/6bit-fast --bits 6 {OPTIONS}"));
    fs::write(user.path("qconv.toml"), "bits = [6, 3.5]\noutput = 'sizes'").unwrap();
    let made = user.json(&format!("quantize tiny {OPTIONS}"));
    let [small, large] = [0, 1].map(|index| made["sizes"][index].clone());
    assert!(small["path"].as_str().unwrap().ends_with("3.5bit-fast"));
    assert_eq!([&small["already_there"], &large["already_there"]], [false, true]);
    assert!(small["language_bytes"].as_u64() <= planned["sizes"][0]["language_bytes"].as_u64());

    // The ladder is the previous command's model.
    let [table, _] = user.run("eval --chunks 1");
    let kld = format!("{:.5} ± ", small["quality"]["kld"].as_f64().unwrap());
    assert!(table.lines().any(|row| row.starts_with("3.5bit-fast ") && row.contains(&kld)), "{table}");

    user.run("export sizes/6bit-fast -o <b>.gguf");
    let options = "--chunks 1 --long-context 600";
    let all = user.json(&format!("eval sizes <b>.gguf {options} --html page.html"));
    let column = |field: &str| Vec::from_iter(all["models"].as_array().unwrap().iter().map(|row| row[field].clone()));
    assert_eq!(column("name"), ["sizes/3.5bit-fast", "sizes/6bit-fast", "<b>.gguf"]);
    assert_eq!(column("kld"), [&small, &large, &large].map(|made| made["quality"]["kld"].clone()));
    assert_eq!(column("language_bytes")[0], small["language_bytes"]);
    let alone = user.json(&format!("eval sizes/3.5bit-fast {options}"))["long_context"].clone();
    assert!(alone["context"] == 600 && alone == column("long_context")[0], "{alone}");
    let page = fs::read_to_string(user.path("page.html")).unwrap();
    assert!(page.contains("<svg") && page.contains(&kld) && page.contains("&lt;b&gt;.gguf") && !page.contains("<b>"));
    user.refused("quantize tiny --bits 5", 1, "-o sizes/5bit");
    user.refused("eval sizes --html tiny/config.json --force", 2, "is an input");
}

#[test]
fn what_cannot_be_a_ladder_or_share_a_table_is_refused() {
    let user = User::with_checkpoint();
    user.copy(&in_tests("fixtures/format-1"), "old");
    let many = Vec::from_iter((0..33).map(|step| format!("4.{step:02}"))).join(",");
    for (flags, cause) in [
        ("--bits 4,6 -o old", "is an artifact, and cannot hold a ladder"),
        ("--bits 4,6 -o tiny", "is an input"),
        ("--size 2000000,2000001", "would both be named"),
        ("--bits 4,nan", "is no size"),
        (&format!("--bits {many}"), "too long"),
    ] {
        user.refused(&format!("quantize tiny {flags}"), 2, cause);
    }
    assert_eq!(user.json("list")["items"].as_array().unwrap().len(), 1, "only `old` is there");
    user.run("convert tiny -o exact");
    user.refused("eval exact old", 2, "were made from different sources");
    user.refused("eval exact tiny --mtp-from tiny", 2, "are for one model");
    fs::write(user.path("qconv.toml"), "bits = []").unwrap();
    user.refused("quantize tiny", 2, "is empty");
}

#[cfg(unix)]
#[test]
fn text_from_a_pipe_serves_every_size_and_the_long_context() {
    let user = User::with_checkpoint();
    fs::write(user.path("text"), "The 12 boxers jumped quickly over five wet logs. ".repeat(120)).unwrap();
    let piped = |command: &str| {
        let [printed, _] = finish(&mut user.shell(&format!("cat text | \"$0\" {command} /dev/stdin --json")), 0);
        assert_eq!(serde_json::from_str::<Value>(&printed).unwrap(), user.json(&format!("{command} text")));
    };
    piped(&format!("quantize tiny --bits 4,6 {OPTIONS} --dry-run --calibration"));
    piped("eval tiny --chunks 1 --long-context 520 --text");
}
