//! `serve --prompt-cache-dir`.

use std::thread;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::server::Server;
use crate::*;

const KEEPING: &str = "--threads 1 --prompt-cache-dir kept";

fn chat(content: Value) -> Value {
    json!({"messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0, "logprobs": true})
}

fn story(sentences: usize) -> Value {
    chat((0..sentences).map(|number| format!("The sheep number {number} jumps. ")).collect())
}

/// The reply with its log-probabilities, and the share of the prompt that was cached.
fn ask(server: &Server, request: &Value) -> (Value, f64) {
    let reply = server.post("chat/completions", request);
    let usage = &reply["usage"];
    let counts = [&usage["prompt_tokens_details"]["cached_tokens"], &usage["prompt_tokens"]];
    let [cached, all] = counts.map(|count| count.as_f64().unwrap());
    (reply["choices"].clone(), cached / all)
}

fn stop(user: &User, mut server: Server) {
    finish(user.program("sh", "-c").arg(format!("kill -TERM {}", server.process.id())), 0);
    assert!(server.process.wait().unwrap().success());
}

/// Starts a server for one request, and stops it cleanly.
fn ask_once(user: &User, arguments: &str, request: &Value) -> (Value, f64) {
    let server = Server::start(user, &format!("{KEEPING} {arguments}"));
    let answer = ask(&server, request);
    stop(user, server);
    answer
}

#[test]
fn a_restart_finds_the_prompt_cached_unless_the_weights_or_the_image_differ() {
    let user = User::with_checkpoint();
    let with_image = |name: &str| {
        let file = fs::read(in_tests("fixtures/tiny-dense/expected").join(name)).unwrap();
        let url = format!("data:;base64,{}", BASE64_STANDARD.encode(file));
        chat(json!([{"type": "image_url", "image_url": url}, "What is in this image?"]))
    };
    let image = with_image("image.png");
    // Scaled otherwise, the same file begins with the same placeholders, but with other keys and values.
    ask_once(&user, "tiny --image-tokens 40", &image);
    let (reply, share) = ask_once(&user, "tiny", &image);
    assert_eq!(share, 0.0);
    let server = Server::start(&user, &format!("tiny {KEEPING}"));
    let (again, share) = ask(&server, &image);
    assert!(again == reply && share > 0.95, "{share}");
    assert_eq!(ask(&server, &with_image("image_other.png")).1, 0.0);
    drop(server);

    // Of an artifact it is the weights that count, not the place.
    user.run("convert tiny -o first");
    assert_eq!(ask_once(&user, "first", &story(8)).1, 0.0);
    fs::rename(user.path("first"), user.path("moved")).unwrap();
    assert!(ask_once(&user, "moved", &story(8)).1 > 0.9);
    user.edit("tiny/model.safetensors", |bytes| *bytes.iter_mut().nth_back(1).unwrap() ^= 1);
    user.run("convert tiny -o second");
    assert_eq!([ask_once(&user, "tiny", &image).1, ask_once(&user, "second", &story(8)).1], [0.0; 2]);
}

#[test]
fn a_kill_during_a_write_loses_only_the_newest_turn() {
    let user = User::with_checkpoint();
    let first = story(40);
    let mut second = first.clone();
    let later = [json!({"role": "assistant", "content": "Yes."}), story(12)["messages"][0].clone()];
    second["messages"].as_array_mut().unwrap().extend(later);
    ask_once(&user, "tiny", &first);
    let files = || user.path("kept").read_dir().unwrap().count();
    let before = files();

    let mut server = Server::start(&user, &format!("tiny {KEEPING}"));
    let mut streamed = second.clone();
    streamed["stream"] = true.into();
    let unread = server.send("chat/completions", &streamed);
    while files() == before {
        thread::sleep(Duration::from_micros(100));
    }
    server.process.kill().unwrap();
    drop((server, unread));

    let (reply, share) = ask_once(&user, "tiny", &second);
    assert!(share > 0.7 && !user.path("kept/qconv-cache.partial").exists(), "{share}");
    assert_eq!(reply, ask(&Server::start(&user, "tiny --threads 1"), &second).0);
    let (again, share) = ask_once(&user, "tiny", &second);
    assert!(again == reply && share > 0.95, "{share}");
}

#[test]
fn a_folder_that_cannot_be_used_is_refused_and_a_failed_write_is_one_warning() {
    let user = User::with_checkpoint();
    user.refused("serve tiny --port 0 --prompt-cache-dir tiny/config.json", 1, "it is not a folder");
    user.refused(&format!("serve tiny --port 0 {KEEPING} --prompt-cache 0"), 2, "turns off");

    // A limit on the size of files stands for a full disk.
    let script = format!("trap '' XFSZ; ulimit -f 16; exec \"$0\" serve tiny --port 0 --json {KEEPING} 2>log");
    let server = Server::spawn(user.shell(&script));
    let replies = [8, 9, 8].map(|sentences| ask(&server, &story(sentences)).0);
    stop(&user, server);
    assert_eq!(replies[0], replies[2]);
    let log = fs::read_to_string(user.path("log")).unwrap();
    assert_eq!(log.matches("cannot write the prompt cache").count(), 1, "{log}");
    assert_eq!(user.path("kept").read_dir().unwrap().count(), 1, "only the lock is left");
}
