//! GGUF files are published under names that carry their sizes, for qconv, llama.cpp and Ollama.

use qconv_convert::gguf::{Gguf, Value as Key};
use qconv_test_hub::TestHub;

use crate::gguf::GREEDY;
use crate::peers::{python, with_shared};
use crate::publish::{contents, online, reader};
use crate::publish_ladder::{add_size, card, fetched, with_ladder};
use crate::*;

const ALONE: &str = "publish ladder --gguf-only --base-model test/tiny --sign keys/private.pem";

#[test]
fn gguf_alone_is_split_named_signed_and_pulled_by_size() {
    let hub = TestHub::start();
    let user = with_ladder(&hub);
    let publish = format!("{ALONE} --to test/Small-GGUF --split-size 5MB");
    user.run(&publish);
    let mut held = hub.files("test/Small-GGUF", "main").unwrap();
    let large = ["Small-8.5bit-Q8_0-00001-of-00002.gguf", "Small-8.5bit-Q8_0-00002-of-00002.gguf"];
    let companions = ["mmproj-BF16.gguf", "model.sig", "mtp-Small-8.5bit-Q8_0.gguf"];
    assert!(large.iter().all(|part| held[*part].len() <= 5_000_000) && held.keys().all(|name| !name.contains('/')));
    let small = Gguf::parse(&held["Small-4.5bit-Q4_0.gguf"]).unwrap();
    let keys =
        [("name", "Small-GGUF"), ("license", "mit"), ("base_model.0.repo_url", "https://huggingface.co/test/tiny")];
    for (key, value) in keys {
        assert!(small.metadata.contains(&(format!("general.{key}"), Key::from(value))), "{key}");
    }

    let other = reader(&hub, &user);
    hub.clear_requests();
    let [reply, logged] = other.run(&format!("run test/Small-GGUF:8.5bit --key key.pem {GREEDY}"));
    assert_eq!(reply, user.run(&format!("run ladder/8.5bit {GREEDY}"))[0]);
    assert!(logged.contains("taking the MTP head") && logged.contains("taking the vision tower"), "{logged}");
    assert!(fetched(&hub).iter().eq(large.iter().chain(&companions)));
    assert_eq!(other.json("verify --key key.pem")["signed_by"], user.json("keygen -o keys")["fingerprint"]);
    assert_eq!(
        other.json("inspect test/Small-GGUF:q4_0")["architecture"],
        user.json("inspect ladder/4.5bit")["architecture"]
    );

    add_size(&user, "5.5bit");
    hub.clear_requests();
    user.run(&publish);
    // That size's model and its MTP head.
    assert_eq!(hub.requests("/storage/").len(), 2);
    fs::remove_dir_all(user.path("ladder/4.5bit")).unwrap();
    user.refused(&publish, 1, "its GGUF model `4.5bit` would be removed");
    user.refused(&format!("{ALONE} --to test/other --split-size 1KB"), 2, "give a --split-size of at least");

    *held.get_mut("Small-4.5bit-Q4_0.gguf").unwrap().last_mut().unwrap() ^= 1;
    hub.add_repo("test/Small-GGUF", held);
    other.refused("pull test/Small-GGUF:4.5bit --key key.pem", 1, "is not the file that was signed");
}

#[test]
fn one_artifact_goes_to_a_folder_as_gguf_alone_and_a_ladder_can_have_both() {
    let hub = TestHub::start();
    let user = with_ladder(&hub);
    let publish = "publish ladder/8.5bit --to out --gguf-only";
    user.run(publish);
    finish(user.program("sha256sum", "-c SHA256SUMS").current_dir(user.path("out")), 0);
    let files = contents(user.path("out"));
    assert!(files.keys().any(|name| name.starts_with("model-8.") && name.ends_with("bit-Q8_0.gguf")));
    assert!(!files.contains_key("qconv.json") && user.json(publish)["already_there"] == true);
    user.refused("publish ladder/4.5bit --to out --gguf-only", 1, "would be removed");

    user.run("publish ladder --to test/both --gguf --sign keys/private.pem");
    hub.clear_requests();
    user.run("pull test/both:4.5bit --key keys/public.pem");
    assert!(hub.requests(".gguf").is_empty());
    user.run("verify --key keys/public.pem");
    let pulled = user.json("pull test/both:Q8_0 --key keys/public.pem");
    assert!(pulled["path"].as_str().unwrap().ends_with("8.5bit/both-8.5bit-Q8_0.gguf"));

    user.run("export ladder/4.5bit -o Mine.gguf --base-model test/tiny");
    let bytes = fs::read(user.path("Mine.gguf")).unwrap();
    for (key, value) in [("name", "Mine"), ("license", "mit"), ("base_model.0.name", "tiny")] {
        assert!(Gguf::parse(&bytes).unwrap().metadata.contains(&(format!("general.{key}"), value.into())), "{key}");
    }
}

/// With a trained model's ladder, whose smaller label is the end of the larger, and its expected chats.
fn with_trained(hub: &TestHub, model: &str) -> (User, PathBuf) {
    let (user, chats) = with_shared(model);
    let user = online(hub, user);
    user.run(&format!("quantize tiny -o ladder/4.8bit --type q4_0 {QUICKLY}"));
    user.run(&format!("quantize tiny -o ladder/8bit --type q8_0 {QUICKLY}"));
    (user, chats)
}

#[test]
#[ignore = "needs QCONV_SHARED, QCONV_PYTHON and QCONV_LLAMA_CPP"]
fn llama_cpp_picks_a_size_by_the_cards_name_and_drafts_for_its_split_file() {
    let hub = TestHub::start();
    let (user, chats) = with_trained(&hub, "tiny-dense");
    user.run("publish ladder --to test/tiny-GGUF --gguf-only --split-size 1.5MB");
    let card = card(&hub, "test/tiny-GGUF");
    let name = card.lines().find_map(|line| line.strip_prefix("llama-server -hf ")?.split(' ').next()).unwrap();
    for (name, label) in [(name, "-8bit-"), ("test/tiny-GGUF:4.8bit", "-4.8bit-"), ("test/tiny-GGUF:Q8_0", "-8bit-")] {
        hub.clear_requests();
        let cache = tempfile::tempdir().unwrap();
        let arguments = format!("-hf {name} -p Hello -n 1 -t 1 -c 256 -no-cnv");
        let mut llama = user.program(setting("QCONV_LLAMA_CPP").join("llama-completion"), &arguments);
        llama.env_clear().env("HOME", cache.path()).env("MODEL_ENDPOINT", hub.url()).env("HF_ENDPOINT", hub.url());
        finish(&mut llama, 0);
        let parts = Vec::from_iter(fetched(&hub).into_iter().filter(|name| name.starts_with("tiny-")));
        assert!(parts.len() > 1 && parts.iter().all(|part| part.contains(label)), "{name}: {parts:?}");
    }

    let first = PathBuf::from(user.json("pull test/tiny-GGUF:8bit")["path"].as_str().unwrap());
    let check = |flag: &str| {
        let mut check = python(&user, "peers/llama_chats.py");
        check.args([&setting("QCONV_LLAMA_CPP"), &first, &chats]).arg(flag);
        check
    };
    // Two runs, because llama-server crashes on an image while it drafts.
    let head = first.with_file_name("mtp-tiny-8bit-Q8_0.gguf");
    print!("{}", finish(check("--mtp").env("LLAMA_ARG_SPEC_DRAFT_MODEL", head), 0)[0]);
    print!("{}", finish(check("--mmproj").arg(first.with_file_name("mmproj-BF16.gguf")), 0)[0]);
}

#[test]
#[ignore = "needs QCONV_SHARED, QCONV_PYTHON and QCONV_OLLAMA"]
fn ollama_gives_the_known_chats_from_a_published_gguf_by_the_cards_command() {
    for model in ["tiny-dense", "tiny-moe"] {
        let hub = TestHub::start();
        let (user, chats) = with_shared(model);
        let user = online(&hub, user);
        user.run(&format!("quantize tiny -o ladder/8bit --type q8_0 {QUICKLY}"));
        user.run("publish ladder --to test/tiny-GGUF --gguf-only");
        let pulled = PathBuf::from(user.json("pull test/tiny-GGUF:8bit")["path"].as_str().unwrap());
        fs::copy(&pulled, user.path("").join(pulled.file_name().unwrap())).unwrap();
        let card = card(&hub, "test/tiny-GGUF");
        let create = card.lines().find(|line| line.contains("ollama create")).unwrap();
        let mut check = python(&user, "peers/ollama_chats.py");
        print!("{}", finish(check.arg(setting("QCONV_OLLAMA")).arg(create).arg(chats), 0)[0]);
    }
}
