//! The programs in `examples/`.

#[expect(dead_code, reason = "its `main` only reads the arguments")]
#[path = "../../examples/library.rs"]
mod library;

use crate::server::Server;
use crate::*;

#[test]
fn the_library_example_quantizes_and_answers() {
    let user = User::with_checkpoint();
    let answer = library::quantize_and_ask(&user.path("tiny"), &user.path("small"), "What is the capital of France?");
    assert_eq!(answer.unwrap(), "The capital of France is Paris.");
    user.run("verify small");
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn the_client_example_streams_calls_a_tool_and_gets_json() {
    let user = User::with_checkpoint();
    let server = Server::start(&user, "tiny");
    let mut python = user.program(setting("QCONV_PYTHON"), "");
    let [printed, _] = finish(python.arg(in_tests("../examples/client.py")).arg(&server.url), 0);
    let lines: Vec<_> = printed.lines().collect();
    assert_eq!(lines[0], "The capital of France is Paris.");
    assert!(lines[1].starts_with("get_weather {"), "{printed}");
    assert!(["in Europe: True", "in Europe: False"].contains(&lines[2]), "{printed}");
}
