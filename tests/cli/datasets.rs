//! Text from Parquet files and from a hub's datasets.

use qconv_convert::Imatrix;
use qconv_test_hub::TestHub;
use serde_json::json;

use crate::calibration::{provenance, with_small_source};
use crate::peers::python;
use crate::*;

/// The names of the files that were asked for since the last call.
fn fetched(hub: &TestHub) -> Vec<String> {
    let names = hub.requests("/resolve/").into_iter().map(|request| request.path.rsplit('/').next().unwrap().into());
    let names = names.collect();
    hub.clear_requests();
    names
}

#[test]
fn a_dataset_gives_only_the_files_that_are_needed_and_is_there_offline() {
    let mut user = with_small_source();
    let hub = TestHub::start();
    let shard = |word: &str| format!("{}\n", json!({"text": format!("{word} ").repeat(200)})).repeat(700);
    let splits = json!([{"split": "train", "path": "parts/?.jsonl"}, {"split": "test", "path": "held.jsonl"}]);
    let card = format!("---\n{}\n---\n", json!({"configs": [{"config_name": "en", "data_files": splits}]}));
    let files = [
        ("README.md", card),
        ("held.jsonl", json!({"prompt": "Count.", "completion": "1"}).to_string()),
        ("parts/0.jsonl", shard("one")),
        ("parts/1.jsonl", shard("two")),
        ("parts/2.jsonl", shard("six")),
    ];
    let commit = hub.add_repo("datasets/test/words", files);
    hub.require_token("hf_secret");
    let quantize = format!("quantize source -o small --type q8_0 {QUICKLY} --calibration");
    user.refused(&format!("{quantize} hf:test/words"), 1, "not in the cache");
    user.variables = vec![("HF_ENDPOINT", hub.url().into())];
    user.refused(&format!("{quantize} hf:test/words"), 1, "for a private dataset set HF_TOKEN");
    user.variables.push(("HF_TOKEN", "hf_secret".into()));
    user.refused(&format!("{quantize} hf:test/words:de/train"), 1, "it has en/test, en/train");

    user.run(&format!("{quantize} {}/datasets/test/words", hub.url()));
    assert_eq!(fetched(&hub), ["0.jsonl", "1.jsonl"]);
    let pinned = format!("hf:test/words@{commit}:en/train");
    assert_eq!(provenance(&user, "small")["recipe"]["calibration_sources"], json!([pinned]));
    assert_eq!(user.json("eval small --base source --text hf:test/words")["tokens"], 2);
    assert_eq!(fetched(&hub), ["held.jsonl"]);

    user.variables.push(("HF_HUB_OFFLINE", "1".into()));
    for name in ["hf:test/words", &pinned] {
        assert_eq!(user.json(&format!("{quantize} {name} --dry-run"))["already_there"], true);
    }
    user.edit(&format!("cache/hub/datasets--test--words/snapshots/{commit}/parts/1.jsonl"), |bytes| bytes[10] ^= 1);
    user.refused(&format!("{quantize} hf:test/words"), 1, "fails its hash");
    assert!(hub.requests("/").is_empty());
}

#[test]
#[ignore = "needs pyarrow"]
fn parquet_from_pyarrow_gives_what_the_same_records_give_as_json() {
    let mut user = with_small_source();
    finish(python(&user, "peers/parquet_files.py").arg("."), 0);
    let calibrate =
        |text: &str| format!("calibrate source -o sums --force --calibration-tokens 256 --calibration {text}");
    let sums = |user: &User, text: &str| {
        user.run(&calibrate(text));
        Imatrix::read(user.path("sums")).unwrap().entries
    };
    for shape in ["text", "messages", "sharegpt", "alpaca"] {
        let expected = sums(&user, &format!("{shape}.jsonl"));
        for way in ["snappy", "zstd", "gzip", "none"].iter().take(if shape == "messages" { 4 } else { 1 }) {
            assert!(sums(&user, &format!("{shape}-{way}.parquet")) == expected, "{shape}, {way}");
        }
    }
    user.refused(&calibrate("unknown.parquet"), 1, "a record with `title`, `body` is of no known kind");
    user.refused(&calibrate("gap.parquet"), 1, "row 2: ");
    user.refused(&calibrate("text-brotli.parquet"), 1, "Snappy, zstd or gzip");

    let hub = TestHub::start();
    let whole = fs::read(user.path("messages-zstd.parquet")).unwrap();
    hub.add_repo("datasets/test/chats", [("data/test-00000-of-00001.parquet", whole)]);
    user.variables = vec![("HF_ENDPOINT", hub.url().into())];
    let eval = |text: &str| user.json(&format!("eval source --base source --chunks 3 --text {text}"));
    assert_eq!(eval("hf:test/chats"), eval("messages.jsonl"));

    let whole = fs::read(user.path("messages-none.parquet")).unwrap();
    let mut random = fastrand::Rng::with_seed(20);
    for _ in 0..8 {
        let mut bytes = whole.clone();
        let start = random.usize(4..200);
        bytes[start..start + 600].fill(random.u8(..));
        fs::write(user.path("damaged"), bytes).unwrap();
        let [_, logged] = finish(&mut user.qconv(&calibrate("damaged")), 1);
        assert!(logged.contains("\nhint: ") && !logged.contains("panicked"), "{logged}");
    }
}
