//! Separates the `<think>` block that opens a reply from the answer.

use super::take_until;

pub(crate) const THINK_OPEN: &str = "<think>";
const THINK_CLOSE: &str = "</think>";

#[derive(Clone, Copy)]
enum State {
    /// The model may open a block itself, as Qwen3 does.
    Undecided,
    BeforeReasoning,
    Reasoning,
    BeforeAnswer,
    Answer,
}

#[derive(Clone)]
pub(crate) struct ReasoningSplitter {
    state: State,
    held: String,
}

impl ReasoningSplitter {
    /// For the reply to a prompt that ends so. Qwen3.5's template opens the block in the prompt.
    pub fn after(prompt_end: &str) -> Self {
        let is_open = prompt_end.trim_end().ends_with(THINK_OPEN);
        Self { state: if is_open { State::BeforeReasoning } else { State::Undecided }, held: String::new() }
    }

    /// The new reasoning and the new answer.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, String) {
        self.held += text;
        let mut reasoning = String::new();
        loop {
            let next = match self.state {
                State::Undecided => self.decide(is_last),
                State::BeforeReasoning => self.skip_blank_lines().then_some(State::Reasoning),
                State::Reasoning => {
                    let (before, marker) = take_until(&mut self.held, THINK_CLOSE, is_last);
                    reasoning += &before;
                    marker.map(|_| State::BeforeAnswer)
                }
                State::BeforeAnswer => self.skip_blank_lines().then_some(State::Answer),
                State::Answer => return (reasoning, std::mem::take(&mut self.held)),
            };
            let Some(next) = next else { return (reasoning, String::new()) };
            self.state = next;
        }
    }

    fn decide(&mut self, is_last: bool) -> Option<State> {
        let start = self.held.trim_start();
        if let Some(rest) = start.strip_prefix(THINK_OPEN) {
            self.held = rest.to_owned();
            return Some(State::BeforeReasoning);
        }
        (is_last || !THINK_OPEN.starts_with(start)).then_some(State::Answer)
    }

    /// Whether text follows them.
    fn skip_blank_lines(&mut self) -> bool {
        self.held = self.held.trim_start_matches('\n').to_owned();
        !self.held.is_empty()
    }
}
