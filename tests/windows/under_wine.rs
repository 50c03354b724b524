//! What a user of Windows does.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use qconv_test_hub::Fault;
use serde_json::json;

use crate::server::Server;
use crate::*;

const QUICKLY: &str = "--effort fast --calibration-tokens 256 --eval-chunks 1";

fn kill(mut process: Child) {
    process.kill().unwrap();
    process.wait().unwrap();
}

/// Wine turns the signal into the console's event.
fn press_ctrl_c(process: &Child) {
    finish(Command::new("sh").arg("-c").arg(format!("kill -INT {}", process.id())), 0);
}

/// Wine keeps an access list as a mode, in which the user's entry stands for both the owner and the group.
fn is_closed(path: &Path) -> bool {
    path.metadata().unwrap().mode() & 0o007 == 0
}

fn chat(text: &str) -> Value {
    json!({"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 40})
}

/// Without the ids of tool calls, and with nothing for an empty text.
fn gist(message: &Value) -> Value {
    let text = |field: &str| message[field].as_str().unwrap_or_default();
    let call = |call: &Value| {
        let arguments = &call["function"]["arguments"];
        let parsed = arguments.as_str().map_or(arguments.clone(), |text| serde_json::from_str(text).unwrap());
        json!([call["function"]["name"], parsed])
    };
    let calls = Vec::from_iter(message["tool_calls"].as_array().into_iter().flatten().map(call));
    json!([text("content"), text("reasoning_content"), calls])
}

#[test]
#[ignore = "needs tests/windows/run"]
fn it_pulls_and_quantizes_despite_kills_and_then_verifies_and_serves_the_known_chats() {
    let user = User::new();
    user.hub.inject("/model.safetensors", Fault::Stall { after: 3_000_000 }, 1);
    let pull = user.qconv("pull test/tiny").stderr(Stdio::null()).spawn().unwrap();
    let is_stalled = |path: &str| fs::metadata(path).is_ok_and(|file| file.len() == 3_000_000);
    let mut waits = (0..1200).map(|_| sleep(Duration::from_millis(100)));
    assert!(waits.any(|()| user.leftovers().lines().any(is_stalled)));
    kill(pull);
    let pulled = user.json("pull test/tiny");
    assert_eq!(user.hub.requests("/model.safetensors").last().unwrap().range_start, Some(3_000_000));
    assert!(pulled["path"].as_str().unwrap().starts_with(&on_drive(&user.path("my home/cache/hub"))), "{pulled}");

    let quantize = format!("quantize test/tiny --type q8_0 --set ffn_up=q6_k {QUICKLY}");
    let mut job = user.qconv(&quantize).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(job.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("layer 1: ")));
    kill(job);
    assert!(user.leftovers().contains(".qconv-work"));
    let [_, logged] = user.run(&quantize);
    assert!(logged.contains("layer 3: ") && !logged.contains("layer 0: "), "{logged}");
    assert_eq!(user.leftovers(), "");
    let made = user.path("my home/models/test--tiny-q8_0-fast");
    assert_eq!(user.json("verify")["path"], on_drive(&made));

    user.run(&format!("{quantize} -o unbroken"));
    let shards = [made, user.path("unbroken")].map(|folder| qconv_format::Manifest::read(&folder).unwrap().shards);
    assert_eq!(shards[0], shards[1]);

    let chats = fs::read(setting("QCONV_SHARED").join("models/tiny-dense/expected/chats.json")).unwrap();
    let chats: Vec<Value> = serde_json::from_slice(&chats).unwrap();
    assert!(!chats.is_empty());
    let server = Server::start(&user, "");
    for chat in chats {
        let reply = server.post("chat/completions", &chat["request"]);
        assert_eq!(gist(&reply["choices"][0]["message"]), gist(&chat["message"]), "{}", chat["name"]);
    }
}

#[test]
#[ignore = "needs tests/windows/run"]
fn the_cache_works_offline_and_finds_damage_at_a_path_past_260_characters() {
    let mut user = User::new();
    user.home = ["a folder with quite a long name, one of several"; 6].join("/");
    let commit = user.json("pull test/tiny")["commit"].take();
    user.is_offline = true;
    let made = user.json("convert")["path"].take();
    assert!(made.as_str().unwrap().len() > 300 && user.json("verify")["path"] == made);
    assert_eq!(user.json("keygen")["already_there"], false);

    // The second model is loaded on request, from the cache alone.
    let server = Server::start(&user, "made test/tiny");
    let mut request = chat("What is the capital of France?");
    request["model"] = "test/tiny".into();
    let reply = server.post("chat/completions", &request);
    assert_eq!(reply["choices"][0]["message"]["content"], "The capital of France is Paris.");
    assert_eq!(server.get("models")["data"].as_array().unwrap().len(), 2);
    drop(server);

    let snapshot = user.path(&user.home).join("cache/hub/models--test--tiny/snapshots").join(commit.as_str().unwrap());
    let mut weights = fs::read(snapshot.join("model.safetensors")).unwrap();
    weights[1 << 20] ^= 1;
    fs::write(snapshot.join("model.safetensors"), weights).unwrap();
    user.refused("pull test/tiny", 1, "`model.safetensors` of `test/tiny` is damaged");
    user.is_offline = false;
    user.run("pull test/tiny");
    user.run("rm test/tiny test--tiny-exact");
    assert_eq!(user.json("list")["items"], json!([]));
}

#[test]
#[ignore = "needs tests/windows/run"]
fn a_folder_is_replaced_unless_another_program_has_something_in_it_open() {
    let user = User::new();
    fs::create_dir(user.path("out")).unwrap();
    user.run("publish made --to out");
    fs::create_dir(user.path("out/notes")).unwrap();
    let manifest = || fs::read(user.path("out/qconv.json")).unwrap();
    let before = manifest();

    // Like a terminal, this holds its working folder open. Its answer shows that it has started.
    let mut holder = Command::new("wine");
    holder.arg("cmd").current_dir(user.path("out/notes")).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut holder = holder.spawn().unwrap();
    let mut greeting = BufReader::new(holder.stdout.take().unwrap());
    assert!(greeting.read_line(&mut String::new()).unwrap() > 0);
    user.refused("convert tiny -o out --force", 1, "close any program");
    assert!(manifest() == before && user.leftovers().is_empty());
    kill(holder);
    user.run("convert tiny -o out --force");
    assert!(manifest() != before && user.path("out/notes").is_dir());

    user.run("publish out --to copy");
    user.run("publish out --to copy --gguf");
    user.run("export made -o out.gguf");
    user.run("export out -o out.gguf --force");
    assert_eq!(user.leftovers(), "");
    assert_eq!(user.path("my home/publishing").read_dir().unwrap().count(), 0);
}

#[test]
#[ignore = "needs tests/windows/run"]
fn drives_and_backslashes_are_paths_and_a_colon_after_a_repository_is_a_size() {
    let user = User::new();
    let made = on_drive(&user.path("made"));
    for spelling in [made.clone(), made.replace('\\', "/"), made.to_uppercase(), r".\made\".into(), "Z:made".into()] {
        let [printed, _] = finish(user.qconv("verify --json").arg(spelling), 0);
        assert!(serde_json::from_str::<Value>(&printed).unwrap()["path"].as_str().unwrap().ends_with(r"\made"));
    }
    for missing in ["C:/no/model", "C:no/model", "/no/model", r"no\such/model"] {
        user.refused(&format!("verify {missing}"), 2, "there is no folder");
    }
    user.refused("run C:/no/model.gguf", 2, "there is no file");
    for output in ["out:4bit", "nul.gguf", "con/out.gguf"] {
        user.refused(&format!("export made -o {output}"), 2, "Windows does not allow");
    }
    assert!(user.hub.requests("").is_empty());

    fs::create_dir_all(user.path("my home/models/ladder")).unwrap();
    fs::rename(user.path("made"), user.path("my home/models/ladder/4bit")).unwrap();
    assert_eq!(user.json("list")["items"][0]["name"], "ladder/4bit");
    assert_eq!(user.json(r"verify ladder\4bit"), user.json("verify ladder/4bit"));
    user.hub.add_folder("test/ladder", user.path("my home/models/ladder"));
    assert!(user.json("verify test/ladder:4bit")["path"].as_str().unwrap().ends_with(r"\4bit"));

    let index = json!({"weight_map": {"a": "aux.safetensors"}}).to_string().into_bytes();
    let config = fs::read(user.path("tiny/config.json")).unwrap();
    user.hub.add_repo("test/device", [("config.json", config), ("model.safetensors.index.json", index)]);
    user.refused("pull test/device", 1, "`aux.safetensors`, which is not a path");
    fs::write(user.path("qconv.toml"), r#"source = "C:\models\mine""#).unwrap();
    user.refused("convert", 2, "single quotes");
}

#[test]
#[ignore = "needs tests/windows/run"]
fn state_lies_in_the_usual_folders_and_free_memory_and_disk_are_known() {
    let user = User::new();
    let in_the_profile = |arguments: &str| {
        let [printed, _] =
            finish(user.qconv(arguments).arg("--json").env_remove("QCONV_HOME").env_remove("HF_HOME"), 0);
        serde_json::from_str::<Value>(&printed).unwrap()
    };
    let is_within =
        |path: &Value, folder| path.as_str().is_some_and(|it| it.starts_with(r"C:\users\") && it.contains(folder));
    assert!(is_within(&in_the_profile("pull test/tiny")["path"], r"\.cache\huggingface\hub\"));
    assert!(is_within(&in_the_profile("keygen")["private_key"], r"\AppData\Local\qconv\keys\"));
    in_the_profile("rm test/tiny");

    vast::write_checkpoint(&user.path("vast"));
    for (flag, what) in [("", "memory"), ("--overcommit", "disk space")] {
        let [_, logged] = user.run(&format!("quantize vast --type bf16 -o out --dry-run {flag}"));
        assert!(logged.contains(&format!(" GiB of {what}, and ")) && logged.contains("iB is free"), "{logged}");
    }
}

#[test]
#[ignore = "needs tests/windows/run"]
fn keys_and_the_prompt_cache_are_private_and_ctrl_c_lets_a_reply_finish() {
    let user = User::new();
    user.run("keygen -o keys");
    assert!(is_closed(&user.path("keys/private.pem")) && !is_closed(&user.path("keys/public.pem")));
    user.run("publish made --to signed --sign keys/private.pem");
    user.run("verify signed --key keys/public.pem");
    user.refused("serve tiny --port 0 --prompt-cache-dir keys", 1, "other users can enter it");

    let keeping = "tiny --prompt-cache-dir kept";
    let mut request = chat(&"The sheep jumps. ".repeat(40));
    let mut server = Server::start(&user, keeping);
    request["stream"] = true.into();
    let streaming = server.send("chat/completions", &request);
    press_ctrl_c(&server.process);
    let events = streaming.text().unwrap();
    assert!(events.ends_with("data: [DONE]\n\n") && !events.contains("\"error\""), "{events}");
    assert!(server.process.wait().unwrap().success() && is_closed(&user.path("kept")));
    request["stream"] = false.into();
    let reply = Server::start(&user, keeping).post("chat/completions", &request);
    assert!(reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(100), "{reply}");
}

#[test]
#[ignore = "needs tests/windows/run"]
fn a_template_that_exhausts_the_memory_or_the_stack_fails_only_its_request() {
    let user = User::new();
    let faults = [
        // Wine 8 ends only the thread whose stack overflows, so there the time limit ends the process.
        ("{% set ns = namespace() %}{% set ns.a = ns %}{{ ns ~ '' }}", "takes more than 60 s"),
        ("{{ '{:>3000000000}'.format('x') }}", "1024 MiB of memory"),
    ];
    let branch = |(index, (source, _))| format!("{{%- if fault == {index} %}}{source}{{% endif -%}}");
    let template = user.path("tiny/chat_template.jinja");
    let branches = String::from_iter(faults.into_iter().enumerate().map(branch));
    fs::write(&template, branches + &fs::read_to_string(&template).unwrap()).unwrap();
    let server = Server::start(&user, "tiny");
    for (index, (_, cause)) in faults.into_iter().enumerate() {
        let mut request = chat("Hello!");
        request["chat_template_kwargs"] = json!({"fault": index});
        let refusal = server.send("chat/completions", &request).text().unwrap();
        assert!(refusal.contains(cause), "{refusal}");
        let reply = server.post("chat/completions", &chat("Hello!"));
        assert_eq!(reply["choices"][0]["message"]["content"], "Hello! How can I help you today?");
    }
}

#[test]
#[ignore = "needs tests/windows/run"]
fn the_driver_is_loaded_from_the_system_folder_only() {
    let user = User::new();
    let driver = setting("WINEPREFIX").with_file_name("nvcuda.dll");
    let installed = setting("WINEPREFIX").join("drive_c/windows/system32/nvcuda.dll");
    let attempt =
        || String::from_utf8(user.qconv("run made --device cuda --prompt a").output().unwrap().stderr).unwrap();
    fs::copy(&driver, &installed).unwrap();
    let with_driver = attempt();
    fs::remove_file(installed).unwrap();
    assert!(with_driver.contains("the NVIDIA driver is for CUDA 11.8"), "{with_driver}");
    fs::copy(&driver, user.path("nvcuda.dll")).unwrap();
    let without = attempt();
    assert!(without.contains("no NVIDIA driver") || without.contains("no driver"), "{without}");
}
