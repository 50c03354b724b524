//! Uploads through Xet, to the local server of Xet's own repository.

use std::process::Stdio;

use qconv_test_hub::{Fault, TestHub, XET_GRANT};
use serde_json::json;

use crate::publish::{SHARD, online, publisher, reader, wait_until};
use crate::*;

const PUBLISH: &str = "publish made --to test/small --license mit --base-model test/tiny";
/// Where the chunks themselves go.
const CHUNKS: &str = "/xorb-uploads/";

fn with_xet(grant_seconds: u64) -> (TestHub, User) {
    let hub = TestHub::start();
    hub.offer_xet(grant_seconds);
    let mut user = online(&hub, publisher());
    let unset = ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy", "HF_HUB_DISABLE_XET"];
    user.variables.extend(unset.map(|name| (name, String::new())));
    user.variables.push(("HF_XET_CACHE", user.path("xet").display().to_string()));
    (hub, user)
}

fn sent(hub: &TestHub, path_part: &str) -> usize {
    hub.requests(path_part).iter().map(|request| request.body.len()).sum()
}

#[test]
fn files_go_through_xet_and_only_their_new_chunks_and_no_telemetry() {
    let (hub, mut user) = with_xet(3600);
    user.variables.push(("HF_XET_TELEMETRY_ENABLED", "1".into()));
    user.run("generate tiny --layers 8 -o large");
    let publish = "publish large --to test/large --gguf --base-model test/tiny --sign keys/private.pem";
    let [_, logged] = user.run(&format!("{publish} --license mit"));
    assert!(
        logged
            .lines()
            .all(|line| ["exporting", "checking", "sending", "published"].iter().any(|start| line.starts_with(start))),
        "{logged}"
    );
    reader(&hub, &user).run("pull test/large --key key.pem");
    assert!(hub.requests("/storage/").is_empty() && hub.requests("telemetry").is_empty());
    assert!(!hub.requests("/v2/shards").is_empty());
    for request in hub.requests("").iter().filter(|request| request.to_storage) {
        let expected = (!request.path.contains(CHUNKS)).then_some(XET_GRANT);
        assert_eq!(request.token.as_deref(), expected, "{}", request.path);
    }

    // Another licence changes only the GGUF file's header.
    hub.clear_requests();
    user.run(&format!("{publish} --license apache-2.0"));
    user.run("export large -o large.gguf --license apache-2.0 --base-model test/tiny");
    let held = hub.files("test/large", "main").unwrap().remove("large.gguf").unwrap();
    assert!(held == fs::read(user.path("large.gguf")).unwrap());
    println!("{} of {} bytes went up", sent(&hub, CHUNKS), held.len());
    assert!((1..held.len() / 4).contains(&sent(&hub, CHUNKS)));
    hub.clear_requests();
    assert_eq!(user.json(&format!("{publish} --license apache-2.0"))["already_there"], true);
    assert!(hub.requests("xet-write-token").is_empty());
}

#[test]
fn a_grant_is_renewed_and_a_failure_is_tried_again_or_commits_nothing() {
    // Xet renews a grant half a minute before its end.
    let (hub, user) = with_xet(1);
    hub.inject("/shards", Fault::Status(403), 1);
    let [_, logged] = finish(&mut user.qconv(PUBLISH), 1);
    assert!(
        logged.contains(&format!("uploading `{SHARD}` through Xet failed")) && logged.contains("\nhint: "),
        "{logged}"
    );
    assert!(!logged.contains(XET_GRANT) && !logged.contains("hf_writer"), "{logged}");
    assert!(hub.files("test/small", "main").unwrap().keys().eq([".gitattributes"]));

    hub.clear_requests();
    hub.inject("/shards", Fault::Status(503), 1);
    user.run(PUBLISH);
    assert!(hub.requests("xet-write-token").len() > 1 && hub.requests("/shards").len() == 2);
    assert!(
        hub.requests("").iter().all(|request| request.to_storage != (request.token.as_deref() == Some("hf_writer")))
    );
    reader(&hub, &user).run("pull test/small");
}

#[test]
fn a_killed_xet_upload_leaves_the_repository_as_it_was_and_sends_no_chunk_twice() {
    let (hub, user) = with_xet(3600);
    hub.inject("/shards", Fault::Ignore, 1);
    let mut process = user.qconv(PUBLISH).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| !hub.requests("/shards").is_empty());
    process.kill().unwrap();
    process.wait().unwrap();
    assert!(hub.files("test/small", "main").unwrap().keys().eq([".gitattributes"]) && sent(&hub, CHUNKS) > 0);
    hub.clear_requests();
    user.run(PUBLISH);
    assert_eq!(sent(&hub, CHUNKS), 0);
    reader(&hub, &user).run("pull test/small");
}

#[test]
fn lfs_is_used_where_xet_is_off_or_unsafe_and_a_folder_is_no_storage() {
    for name in ["HF_HUB_DISABLE_XET", "HTTP_PROXY"] {
        let (hub, mut user) = with_xet(3600);
        let proxy = TestHub::start();
        user.variables.push((name, if name == "HTTP_PROXY" { proxy.url() } else { "1" }.into()));
        user.run(PUBLISH);
        assert!(
            hub.requests("/storage/").len() == 1 && hub.requests("xet").is_empty() && proxy.requests("").is_empty()
        );
    }
    let (hub, user) = with_xet(3600);
    let folder = user.path("storage");
    let grant = json!({"casUrl": format!("local://{}", folder.display()), "accessToken": "t", "exp": u32::MAX});
    hub.inject("xet-write-token", Fault::Body(grant.to_string()), 1);
    user.refused(PUBLISH, 1, "an insecure address");
    assert!(!folder.exists());
}
