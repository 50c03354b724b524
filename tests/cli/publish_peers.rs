//! What we publish, in front of Python's hub client and the official signing tool.

use std::collections::BTreeSet;

use qconv_test_hub::TestHub;

use crate::publish::{contents, online, publisher};
use crate::signatures::signed;
use crate::*;

fn hub_client(user: &User, arguments: &str) -> String {
    let mut python = user.program(setting("QCONV_PYTHON"), "");
    python.arg(in_tests("peers/hub_client.py")).args(arguments.split(' ')).envs(user.variables.clone());
    python.env("HF_HOME", user.path("python")).env_remove("HF_HUB_CACHE").env_remove("HF_HUB_OFFLINE");
    finish(python.env("HF_HUB_DISABLE_XET", "1").env("HF_HUB_DISABLE_TELEMETRY", "1"), 0)[0].clone()
}

fn model_signing(user: &User, arguments: &str, code: i32) -> String {
    finish(&mut user.program(setting("QCONV_PYTHON"), &format!("-m model_signing {arguments}")), code).concat()
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn python_downloads_the_same_files_and_reads_the_card() {
    let hub = TestHub::start();
    let user = online(&hub, publisher());
    user.run("publish made --to test/small --gguf --sign keys/private.pem --license mit --base-model test/tiny");
    hub_client(&user, "download test/small fetched");
    user.run("verify fetched --key keys/public.pem");
    model_signing(&user, "verify key fetched --signature fetched/model.sig --public_key keys/public.pem", 0);
    fs::remove_dir_all(user.path("fetched/.cache")).unwrap();
    let fetched = contents(user.path("fetched"));
    let mut made = contents(user.path("made"));
    made.remove("SHA256SUMS");
    assert!(
        fetched == hub.files("test/small", "main").unwrap() && made.iter().all(|(name, bytes)| fetched[name] == *bytes)
    );
    let card: Value = serde_json::from_str(&hub_client(&user, "card test/small")).unwrap();
    assert!(
        card["base_model"] == "test/tiny" && card["base_model_relation"] == "quantized" && card["license"] == "mit"
    );
}

/// The real hub cannot be written to, so what its own client sends is the reference.
#[test]
#[ignore = "needs QCONV_PYTHON"]
fn we_send_what_pythons_client_sends() {
    let mut user = publisher();
    user.run("publish made --to out --gguf --license mit --base-model test/model");
    let [ours, theirs] = [true, false].map(|is_ours| {
        let hub = TestHub::start();
        // The shard goes whole and the export in parts.
        hub.set_part_size(user.path("out/model.gguf").metadata().unwrap().len() - 1);
        user.variables = online(&hub, User::new()).variables;
        if is_ours {
            user.variables.push(("HF_HUB_DISABLE_XET", "1".into()));
            user.run("publish made --to test/model --gguf --license mit --base-model test/model");
            fs::write(user.path("out/README.md"), &hub.files("test/model", "main").unwrap()["README.md"]).unwrap();
            fs::write(user.path("out/SHA256SUMS"), &hub.files("test/model", "main").unwrap()["SHA256SUMS"]).unwrap();
        } else {
            hub_client(&user, "upload test/model out");
        }
        let mut facts = BTreeSet::new();
        for request in hub.requests("").iter().filter(|request| request.method != "GET") {
            let head = format!("{} {} {:?}", request.method, request.path, request.content_type);
            let body =
                if request.method == "PUT" { qconv_format::hash_bytes(&request.body).into() } else { request.json() };
            flatten(&head, &body, &mut facts);
        }
        facts
    });
    // Ours spells out a default and has its own summary, and Python has the card checked beforehand.
    let is_free = |fact: &&String| ["summary=", ".type=", "validate-yaml"].iter().any(|free| fact.contains(free));
    let differences: Vec<_> = ours.symmetric_difference(&theirs).filter(|fact| !is_free(fact)).collect();
    assert!(differences.is_empty() && ours.iter().any(|fact| fact.contains("partNumber=2")), "{differences:#?}");
}

/// One line for each value, with the keys that lead to it. Lists may be in any order, and cut up between requests.
fn flatten(path: &str, value: &Value, facts: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => fields.iter().for_each(|(key, value)| flatten(&format!("{path}.{key}"), value, facts)),
        Value::Array(items) => items.iter().for_each(|item| flatten(path, item, facts)),
        _ => drop(facts.insert(format!("{path}={value}"))),
    }
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn the_official_tool_and_qconv_accept_each_others_signatures() {
    let user = signed();
    let verify = "verify key out --signature out/model.sig --public_key keys/public.pem";
    model_signing(&user, verify, 0);
    user.edit("out/README.md", |bytes| bytes[0] ^= 1);
    assert!(model_signing(&user, verify, 1).contains("README.md"));

    finish(&mut user.program("openssl", "ecparam -name prime256v1 -genkey -out private.pem"), 0);
    finish(&mut user.program("openssl", "ec -in private.pem -pubout -out public.pem"), 0);
    user.run("publish made --to again --sign private.pem");
    model_signing(&user, "verify key again --signature again/model.sig --public_key public.pem", 0);

    fs::create_dir(user.path("made/docs")).unwrap();
    fs::write(user.path("made/docs/notes.txt"), "Signed too.").unwrap();
    model_signing(&user, "sign key made --signature made/model.sig --private_key keys/private.pem", 0);
    user.run("verify made --key keys/public.pem");
    user.edit("made/docs/notes.txt", |bytes| bytes[0] ^= 1);
    user.refused("verify made --key keys/public.pem", 1, "`docs/notes.txt` is not the file that was signed");
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn the_official_tool_accepts_a_whole_ladder_and_each_size() {
    let hub = TestHub::start();
    let user = crate::publish_ladder::with_ladder(&hub);
    user.run("publish ladder --to test/small --sign keys/private.pem");
    hub_client(&user, "download test/small fetched");
    let verify =
        |folder: &str| format!("verify key {folder} --signature {folder}/model.sig --public_key keys/public.pem");
    model_signing(&user, &verify("fetched"), 0);
    model_signing(&user, &verify("fetched/4.5bit"), 0);
    user.edit("fetched/kld.svg", |bytes| bytes[0] ^= 1);
    assert!(model_signing(&user, &verify("fetched"), 1).contains("kld.svg"));
}
