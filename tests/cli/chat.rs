//! `qconv run` as a conversation.

use crate::*;

#[test]
fn clear_forgets_all_but_the_system_message_in_piped_input_too() {
    let user = User::with_checkpoint();
    fs::write(user.path("typed"), "Hello!\nHello!\n/clear\r\nHello!\n/exit\n").unwrap();
    let mut run = user.qconv("run tiny --system Rhyme. --temperature 0 --max-tokens 3 --skip-check --json");
    let [printed, _] = finish(run.stdin(fs::File::open(user.path("typed")).unwrap()), 0);
    let prompt = |line| serde_json::from_str::<Value>(line).unwrap()["usage"]["prompt_tokens"].as_u64().unwrap();
    let lengths = Vec::from_iter(printed.lines().map(prompt));
    assert!(lengths.len() == 4 && lengths[1] > lengths[0] && lengths[2] == lengths[0], "{lengths:?}");
}

#[cfg(unix)]
#[test]
#[ignore = "needs QCONV_PYTHON"]
fn a_terminal_has_editing_history_pasting_and_commands() {
    let user = User::with_checkpoint();
    let mut shell = user.shell(r#"exec "$1" "$2" "$0" tiny"#);
    finish(shell.arg(setting("QCONV_PYTHON")).arg(in_tests("peers/terminal_chat.py")), 0);
}
