//! The prompt of `qconv run` in a terminal: line editing, history and commands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use qconv_error::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use crate::output::note;

const HELP: &str = "\
/clear      start a new conversation, with the same system message
/help       show this
/exit       end the chat, as Ctrl-D does
Up, Down    earlier messages; Ctrl-R searches them
Ctrl-C      stop a reply, or drop what is typed
Pasted lines stay one message, which Enter sends.";

pub enum Entry {
    Message(String),
    Clear,
}

/// The history stays in memory, so that nothing typed reaches the disk.
pub struct Prompt {
    editor: DefaultEditor,
    interrupted: Arc<AtomicBool>,
}

impl Prompt {
    /// From now on, Ctrl-C between two reads sets `interrupted`, and a second one ends the process.
    pub fn new(interrupted: &Arc<AtomicBool>) -> Result<Self> {
        flag::register_conditional_default(SIGINT, interrupted.clone())?;
        flag::register(SIGINT, interrupted.clone())?;
        // Standard output may be a file, and holds only replies.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
        let editor = DefaultEditor::with_config(config).context("cannot use the terminal")?;
        note("Type a message and press Enter. /help lists the commands, and Ctrl-D ends the chat.");
        Ok(Self { editor, interrupted: interrupted.clone() })
    }

    /// `None` at the end of the chat.
    pub fn read(&mut self) -> Result<Option<Entry>> {
        loop {
            let line = self.editor.readline("> ");
            self.interrupted.store(false, Ordering::Relaxed);
            let line = match line {
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Interrupted) => {
                    note("[Ctrl-D or /exit ends the chat]");
                    continue;
                }
                line => line.context("cannot read from the terminal")?,
            };
            match line.trim() {
                "" => {}
                "/exit" => return Ok(None),
                "/clear" => return Ok(Some(Entry::Clear)),
                "/help" => note(HELP),
                word if is_like_a_command(word) => note(format_args!("{word} is none of /clear, /help and /exit")),
                _ => return Ok(Some(Entry::Message(line))),
            }
        }
    }
}

/// A path, or a message that begins with `/think`, is not.
fn is_like_a_command(text: &str) -> bool {
    text.strip_prefix('/').is_some_and(|name| name.chars().all(|c| c.is_ascii_alphabetic() || c == '?'))
}
