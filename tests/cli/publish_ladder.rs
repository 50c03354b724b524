//! A ladder goes to a hub or a folder as one release, and comes back one size at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;
use std::sync::LazyLock;

use qconv_format::hash_bytes;
use qconv_test_hub::{Fault, TestHub};
use serde_json::json;

use crate::gguf::GREEDY;
use crate::publish::{SHARD, contents, online, reader, wait_until};
use crate::*;

const TYPES: [(&str, &str); 3] = [("4.5bit", "q4_0"), ("5.5bit", "q5_0"), ("8.5bit", "q8_0")];
const PUBLISH: &str = "publish ladder --to test/small --sign keys/private.pem";

static SIZES: LazyLock<BTreeMap<&str, BTreeMap<String, Vec<u8>>>> = LazyLock::new(|| {
    let user = User::with_checkpoint();
    fs::write(user.path("tiny/LICENSE"), "MIT License").unwrap();
    let make = |(label, dtype)| {
        user.run(&format!(
            "quantize tiny -o {label} --type {dtype} --effort fast --calibration-tokens 64 --eval-chunks 1"
        ));
        (label, contents(user.path(label)))
    };
    TYPES.map(make).into()
});

pub fn add_size(user: &User, label: &str) {
    let folder = user.path("ladder").join(label);
    fs::create_dir_all(&folder).unwrap();
    SIZES[label].iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
}

/// With the smallest and the largest size in `ladder`, and a key pair in `keys`.
pub fn with_ladder(hub: &TestHub) -> User {
    let user = online(hub, User::new());
    add_size(&user, "4.5bit");
    add_size(&user, "8.5bit");
    user.run("keygen -o keys");
    user
}

pub fn card(hub: &TestHub, repo: &str) -> String {
    String::from_utf8(hub.files(repo, "main").unwrap().remove("README.md").unwrap()).unwrap()
}

/// The files that were asked for since the requests were last cleared.
pub fn fetched(hub: &TestHub) -> BTreeSet<String> {
    let name = |path: &str| path.split_once("/resolve/").unwrap().1.split_once('/').unwrap().1.to_owned();
    hub.requests("/resolve/").iter().map(|request| name(&request.path)).collect()
}

fn address(label: &str) -> String {
    format!("/storage/{}", hash_bytes(&SIZES[label][SHARD]))
}

#[test]
fn each_size_comes_back_alone_and_signed_and_one_more_is_all_that_goes_up() {
    let hub = TestHub::start();
    let user = with_ladder(&hub);
    user.run(PUBLISH);
    let mut other = reader(&hub, &user);
    hub.clear_requests();
    assert_eq!(other.json("inspect test/small:4.5bit"), user.json("inspect ladder/4.5bit"));
    other.run("plan test/small:4.5bit --gpu-memory 8GiB");
    assert!(hub.requests(SHARD).is_empty());
    let pulled = other.json("pull test/small:4.5BIT --key key.pem");
    let mut files = contents(pulled["path"].as_str().unwrap());
    assert!(files.remove("model.sig").is_some() && files == SIZES["4.5bit"]);
    assert!(fetched(&hub).iter().all(|name| name.starts_with("4.5bit/")));
    for (name, error) in [("test/small", "none of its sizes was named"), ("test/small:5bit", "no size `5bit`")] {
        let [printed, logged] = finish(&mut other.qconv(&format!("pull {name}")), 2);
        assert!(printed.starts_with("4.5bit ") && printed.contains("fits in main memory"), "{printed}");
        assert!(logged.contains(error) && logged.contains(" 4.5bit, 8.5bit\n"), "{logged}");
    }

    add_size(&user, "5.5bit");
    hub.clear_requests();
    let published = user.json(PUBLISH);
    let changed = published["files"].as_array().unwrap().iter().filter(|file| file["changed"] == true);
    let others = changed.map(|file| file["name"].as_str().unwrap()).filter(|name| !name.starts_with("5.5bit/"));
    assert_eq!(Vec::from_iter(others), ["README.md", "SHA256SUMS", "kld.svg", "model.sig"]);
    assert_eq!(
        Vec::from_iter(hub.requests("/storage/").into_iter().map(|put| put.path)),
        [address("5.5bit") + "/whole"]
    );
    assert_eq!(user.json(PUBLISH)["already_there"], true);
    let card = card(&hub, "test/small");
    let rows = Vec::from_iter(card.lines().filter(|line| line.starts_with("| `")));
    assert_eq!((rows.len(), card.contains("](kld.svg)"), card.contains("\nlicense: mit\n")), (3, true, true), "{card}");
    for ((label, _), row) in TYPES.iter().zip(rows) {
        let kld = user.json(&format!("inspect ladder/{label}"))["quality"]["kld"].as_f64().unwrap();
        assert!(row.starts_with(&format!("| `{label}` |")) && row.contains(&format!("| {kld:.5} ")), "{row}");
    }

    // The size from the earlier commit stays usable offline.
    let line = card.lines().find_map(|line| line.strip_prefix("qconv serve ")).unwrap();
    other.run(&format!("verify {}", line.replace("public.pem", "key.pem")));
    other.variables.push(("HF_HUB_OFFLINE", "1".into()));
    assert_eq!(other.json("verify test/small:4.5bit --key key.pem")["signed_by"], published["signed_by"]);
    let reply = other.run(&format!("run test/small:4.5bit --key key.pem {GREEDY}"));
    assert_eq!(reply[0], user.run(&format!("run ladder/4.5bit {GREEDY}"))[0]);
    other.refused("pull test/small:8.5bit", 1, "only 4.5bit, 5.5bit can be used offline");

    let listed = other.json("list")["items"][0].clone();
    assert_eq!(listed["sizes"][1]["name"], "test/small:5.5bit");
    other.refused("rm test/small:9bit", 2, "the cache has no size");
    let planned = other.json("rm test/small:5.5bit --dry-run")["bytes"].clone();
    assert!(planned == listed["sizes"][1]["bytes"] && other.json("rm test/small:5.5bit")["bytes"] == planned);
    assert!(planned.as_u64().unwrap() > SIZES["5.5bit"][SHARD].len() as u64);
    other.run("verify test/small:4.5bit --key key.pem");
    other.run("rm test/small:4.5bit");
    assert!(!other.path("cache/hub/models--test--small").exists());
}

#[test]
fn a_size_that_is_not_as_signed_is_refused_and_the_others_are_not() {
    let hub = TestHub::start();
    let user = with_ladder(&hub);
    user.run("publish ladder --to out --sign keys/private.pem");
    finish(user.program("sha256sum", "-c SHA256SUMS").current_dir(user.path("out")), 0);
    user.run("verify out/8.5bit --key keys/public.pem");
    fs::copy(user.path("out/4.5bit/model.sig"), user.path("out/8.5bit/model.sig")).unwrap();
    hub.add_folder("test/small", user.path("out"));
    user.refused("pull test/small:8.5bit --key keys/public.pem", 1, "`qconv.json` is not the file that was signed");
    assert!(hub.requests(SHARD).is_empty());
    user.edit(&format!("out/8.5bit/{SHARD}"), |bytes| *bytes.last_mut().unwrap() ^= 1);
    hub.add_folder("test/small", user.path("out"));
    user.refused("pull test/small:8.5bit", 1, "does not match its hash");
    user.run("pull test/small:4.5bit --key keys/public.pem");
}

#[test]
fn what_is_unfinished_mixed_or_would_be_lost_is_refused() {
    let hub = TestHub::start();
    let user = with_ladder(&hub);
    user.refused("run ladder", 2, "is a ladder, with the sizes 4.5bit, 8.5bit");
    for work in ["ladder/6bit.qconv-work", "ladder/.6bit.qconv-partial"] {
        fs::create_dir(user.path(work)).unwrap();
        user.refused(PUBLISH, 1, "6bit` is unfinished");
        fs::remove_dir(user.path(work)).unwrap();
    }
    user.copy(&in_tests("fixtures/format-1"), "ladder/old");
    user.refused(PUBLISH, 1, "different sources");
    fs::remove_file(user.path("ladder/old/qconv.json")).unwrap();
    user.refused(PUBLISH, 1, "has lost its `qconv.json`");
    fs::remove_dir_all(user.path("ladder/old")).unwrap();
    user.refused("publish ladder --to ladder --force", 2, "is an input");
    fs::create_dir(user.path("project")).unwrap();
    user.copy(&in_tests("fixtures/format-1"), "project/mine");
    user.refused("publish ladder --to project --force", 1, "not a published ladder");
    assert!(hub.requests("").iter().all(|request| request.method == "GET"));

    let sign = "--sign keys/private.pem";
    user.run(&format!("publish ladder --to out {sign}"));
    user.refused("inspect ladder/4.5bit --html out/page.html", 1, "inside the signed release");
    user.run(PUBLISH);
    user.refused("publish ladder/4.5bit --to test/small", 1, "its size `8.5bit` would be removed");
    fs::remove_dir_all(user.path("ladder/4.5bit")).unwrap();
    fs::rename(user.path("ladder/8.5bit"), user.path("ladder/4.5bit")).unwrap();
    for target in ["out", "test/small"] {
        let [_, logged] = finish(&mut user.qconv(&format!("publish ladder --to {target}")), 1);
        let losses = ["`4.5bit` is a different artifact", "`8.5bit` would be removed", "it is signed"];
        assert!(losses.iter().all(|loss| logged.matches(loss).count() == 1), "{logged}");
    }
    user.edit("out/README.md", |bytes| bytes.extend(b"My words."));
    user.refused(&format!("publish ladder --to out {sign}"), 1, "`README.md` is not as qconv published it");
    user.run("publish ladder --to out --force");
    user.run("publish ladder --to test/small --force");
    assert!(fs::read(user.path("out/README.md.kept")).unwrap().ends_with(b"My words."));
    let held = hub.files("test/small", "main").unwrap();
    for gone in ["8.5bit", "model.sig", "4.5bit/model.sig", "kld.svg"] {
        assert!(!user.path("out").join(gone).exists() && held.keys().all(|name| !name.starts_with(gone)), "{gone}");
    }
    assert_eq!(user.json("list")["items"][0]["name"], json!(user.path("out/4.5bit").canonicalize().unwrap()));
    user.run("rm out");
    assert!(contents(user.path("out")).keys().eq(["README.md.kept"]));
}

#[test]
fn a_killed_publish_or_pull_of_a_ladder_goes_on_where_it_stopped() {
    let hub = TestHub::start();
    let user = with_ladder(&hub);
    hub.inject(&address("8.5bit"), Fault::Ignore, 1);
    let kill_when = |user: &User, command: &str, is_time: &dyn Fn() -> bool| {
        let mut process = user.qconv(command).stderr(Stdio::null()).spawn().unwrap();
        wait_until(is_time);
        process.kill().unwrap();
        process.wait().unwrap();
    };
    kill_when(&user, PUBLISH, &|| {
        hub.requests("/api/verify").len() == 1 && hub.requests(&address("8.5bit")).len() == 1
    });
    assert!(hub.files("test/small", "main").unwrap().keys().eq([".gitattributes"]));
    user.run(PUBLISH);
    assert_eq!(["4.5bit", "8.5bit"].map(|label| hub.requests(&address(label)).len()), [1, 2]);

    let mut other = reader(&hub, &user);
    other.run("pull test/small:4.5bit");
    add_size(&user, "5.5bit");
    user.run(PUBLISH);
    hub.clear_requests();
    hub.inject(SHARD, Fault::Stall { after: 100_000 }, 1);
    let partial = format!("cache/hub/models--test--small/blobs/{}.incomplete", hash_bytes(&SIZES["5.5bit"][SHARD]));
    let has_begun = || other.path(&partial).metadata().is_ok_and(|file| file.len() == 100_000);
    kill_when(&other, "pull test/small:5.5bit", &has_begun);
    other.variables.push(("HF_HUB_OFFLINE", "1".into()));
    other.run("pull test/small:4.5bit --key key.pem");
    other.variables.pop();
    other.run("pull test/small:5.5bit --key key.pem");
    assert_eq!(hub.requests(SHARD).last().unwrap().range_start, Some(100_000));
}

#[test]
fn the_publishers_text_goes_into_the_card_however_it_was_saved() {
    let user = crate::publish::publisher();
    let publish = |text: &[u8], code| {
        fs::write(user.path("about.md"), text).unwrap();
        finish(&mut user.qconv("publish made --to out --card-text about.md"), code)[1].clone()
    };
    publish(b"## About\n\nTuned on *recipes*.\n", 0);
    let card = fs::read_to_string(user.path("out/README.md")).unwrap();
    assert!(card.contains(".\n\n## About\n\nTuned on *recipes*.\n\n## Use\n"), "{card}");
    assert!(publish(b"\xef\xbb\xbf## About\r\n\r\nTuned on *recipes*.", 0).contains("already there"));
    let key = fs::read(user.path("keys/private.pem")).unwrap();
    let faults: [(&[u8], _); 4] = [
        (b"\xff\xfeH\0i\0", "not UTF-8"),
        (b"---\nlicense: mit\n---\nHi", "YAML header"),
        (&key, "private key"),
        (&[b'a'; 2 << 20], "larger than 1 MiB"),
    ];
    for (text, cause) in faults {
        assert!(publish(text, 2).contains(cause), "{cause}");
    }
}
