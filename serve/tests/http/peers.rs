//! The server in front of programs that we did not write, driven by the scripts in `tests/clients`.

use std::path::Path;
use std::process::Command;

use qconv_serve::ServerOptions;
use qconv_serve::engine::{Draft, EngineConfig};

use crate::reference::{folder, path_from, serve};
use crate::server::{SHARED, Server, config};

fn url(server: &Server) -> String {
    format!("http://{}", server.address)
}

/// Gives what the script wrote, as the error if it failed.
fn run(script: &str, server: &Server, arguments: &[&str]) -> Result<String, String> {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/clients").join(script);
    let output = Command::new(path_from("QCONV_PYTHON")).arg(script).arg(url(server)).args(arguments).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{text}");
    if output.status.success() { Ok(text) } else { Err(text) }
}

#[test]
#[ignore = "needs QCONV_SHARED and QCONV_PYTHON"]
fn the_official_clients_get_the_reference_chats_in_every_dialect() {
    for model in ["tiny-dense", "tiny-moe"] {
        let server = serve(model, config());
        let chats = folder(model).join("expected/chats.json");
        for script in ["openai_chats.py", "dialect_chats.py"] {
            assert!(run(script, &server, &["--chats", chats.to_str().unwrap()]).unwrap().contains("17 chats"));
        }
    }
    let wrong = ["--ask", "What is the capital of France?", "--expect", "Oslo"];
    let errors = run("openai_chats.py", &serve("tiny-dense", config()), &wrong).unwrap_err();
    assert!(errors.contains("The capital of France is Paris."), "{errors}");
}

#[test]
#[ignore = "needs QCONV_SHARED and QCONV_PYTHON"]
fn sampled_replies_fit_their_schema_and_do_not_depend_on_drafting() {
    let [drafting, plain] =
        [3, 0].map(|depth| serve("tiny-dense", EngineConfig { draft: Draft::Fixed(depth), ..config() }));
    run("structured_replies.py", &drafting, &["--without-drafts", &url(&plain)]).unwrap();
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn every_member_of_the_official_request_types_is_served_or_refused_as_documented() {
    run("sdk_members.py", &SHARED, &[]).unwrap();
}

#[test]
#[ignore = "needs QCONV_PYTHON and Chromium"]
fn the_page_works_in_a_browser() {
    let key = "secret-ключ";
    let options = ServerOptions { api_key: Some(key.into()), ..ServerOptions::default() };
    let server = Server::with(EngineConfig { context: Some(16_384), ..config() }, options);
    run("chat_page", &server, &["--api-key", key]).unwrap();
    server.wait_for(|stats| stats.running == 0);
}

#[test]
#[ignore = "needs QCONV_SHARED and QCONV_PYTHON"]
fn schemathesis_finds_no_server_error_and_no_undocumented_response() {
    // The short context ends the replies to nonsense.
    let server = serve("tiny-dense", EngineConfig { context: Some(96), ..config() });
    let program = path_from("QCONV_PYTHON").with_file_name("schemathesis");
    let scratch = tempfile::tempdir().unwrap();
    let checks = "not_a_server_error,content_type_conformance,response_schema_conformance";
    let output = Command::new(program)
        .args(["run", &format!("{}/openapi.json", url(&server)), "--checks", checks, "--phases", "fuzzing"])
        .args(["--max-examples", "15", "--seed", "1", "--suppress-health-check", "all", "--request-timeout", "60"])
        .envs([("NO_PROXY", "127.0.0.1"), ("PYTHONHASHSEED", "0")])
        .current_dir(&scratch)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    assert_ne!(server.service.engine().stats().steps, 0);
}
