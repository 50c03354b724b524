//! From a checked request to its prompts, the limits on its replies, and the way to read them.

use anyhow::Result;

use super::{HEADER_TOKENS, Service};
use crate::engine::Pictures;
use crate::grammar::Grammar;
use crate::reply::{CALL_OPEN, ReasoningSplitter, ReplyParser, THINK_CLOSE, THINK_OPEN, ToolCallParser};
use crate::request::{self, Chat, Dialect, Field, Format, Image, Options, Tools};
use crate::sampling::Thinking;
use crate::{ErrorKind, RequestError};

/// What a request comes to, whatever its dialect.
pub(super) struct Plan {
    pub prompts: Vec<Vec<u32>>,
    /// Of a chat's one prompt.
    pub pictures: Pictures,
    /// Besides the model's own.
    pub more_stop_tokens: Vec<u32>,
    pub parser: ReplyParser,
    /// Set if a budget or a grammar has to know where the reasoning ends.
    pub thinking: Option<Thinking>,
    pub grammar: Option<Grammar>,
}

impl Service {
    /// The tokens that the model reads for a chat, and the pictures that some of them stand for.
    pub(crate) fn prompt(&self, chat: &Chat, dialect: Dialect) -> Result<(Vec<u32>, Pictures), RequestError> {
        let field = dialect.prompt_field();
        let template = self.template.as_ref().ok_or_else(|| {
            let message = "the model has no chat template\nhint: use /v1/completions, or an instruction-tuned model";
            RequestError::new(ErrorKind::Unsupported, Some(field), message)
        })?;
        let images: Vec<&Image> = chat.images().collect();
        self.images.admit(&images)?;
        let encode = || -> Result<Vec<u32>> {
            let opening = self.tokenizer.encode_plain(chat.opening.as_deref().unwrap_or_default())?;
            Ok([template.encode(&chat.conversation(), &self.tokenizer)?, opening].concat())
        };
        self.images.place(&images, encode().map_err(|error| RequestError::invalid(field, format!("{error:#}")))?)
    }

    pub(super) fn plan_chat(&self, chat: &Chat, dialect: Dialect, options: &Options) -> Result<Plan, RequestError> {
        let (prompt, pictures) = self.prompt(chat, dialect)?;
        // A prompt that is too long is refused for that, without the work of decoding.
        if prompt.len() < self.engine.context() {
            self.images.check(&chat.images().collect::<Vec<_>>(), &pictures)?;
        }
        let grammar = match (dialect, &chat.format, &chat.tools) {
            // Programs rely on such a request being served whatever its schemas are.
            (Dialect::Chat, None, tools @ Tools { required: false, only: None, .. }) => {
                self.grammars.compile_leniently(tools)
            }
            (_, format, tools) => self.grammars.compile(format.as_ref(), tools)?,
        };
        let prompt_end = self.tokenizer.decode(&prompt[prompt.len().saturating_sub(HEADER_TOKENS)..]);
        // A budget that the reply cannot reach is none.
        let room = self.engine.context().saturating_sub(prompt.len()).min(options.max_tokens.unwrap_or(usize::MAX));
        let budget = chat.reasoning.budget.filter(|&budget| budget < room);
        let has_tools = !chat.tools.offered.is_empty();
        let thinking = self.thinking(&prompt_end, budget, has_tools).filter(|_| budget.is_some() || grammar.is_some());

        let splitter = match (&grammar, &thinking) {
            (Some(_), Some(_)) => Some(ReasoningSplitter::after(&prompt_end).by_tokens()),
            (Some(_), None) => None,
            (None, _) => Some(ReasoningSplitter::after(&prompt_end)),
        };
        let tools = has_tools.then(|| {
            let definitions = chat.tools.offered.iter().map(|tool| tool.definition.clone()).collect();
            let exact = grammar.as_ref().map(|grammar| grammar.exact_tools.clone());
            ToolCallParser::new(definitions, chat.tools.parallel).with_exact(exact.unwrap_or_default())
        });
        let parser = ReplyParser::new(splitter, tools, &options.stop);
        Ok(Plan { prompts: vec![prompt], pictures, more_stop_tokens: Vec::new(), parser, thinking, grammar })
    }

    /// `None` if the model has no tokens for reasoning, or the prompt has closed the block.
    fn thinking(&self, prompt_end: &str, budget: Option<usize>, has_tools: bool) -> Option<Thinking> {
        let token = |text| self.tokenizer.added_token(text);
        let (open, close, prompt_end) = (token(THINK_OPEN)?, token(THINK_CLOSE)?, prompt_end.trim_end());
        let closing = self.tokenizer.encode(&format!("\n{THINK_CLOSE}\n\n")).ok()?;
        (!prompt_end.ends_with(THINK_CLOSE)).then(|| Thinking {
            open: (!prompt_end.ends_with(THINK_OPEN)).then_some(open),
            close,
            call: token(CALL_OPEN).filter(|_| has_tools),
            closing,
            budget,
            stop_tokens: self.tokenizer.stop_tokens().to_vec(),
        })
    }

    pub(super) fn plan_completion(&self, request: &Field, options: &Options) -> Result<Plan, RequestError> {
        Ok(Plan {
            prompts: request::prompts(request, &self.tokenizer)?,
            pictures: Pictures::default(),
            more_stop_tokens: request::filling_stop_tokens(request, &self.tokenizer)?,
            parser: ReplyParser::new(None, None, &options.stop),
            thinking: None,
            grammar: self.grammars.compile(Format::of_completion(request)?.as_ref(), &Tools::default())?,
        })
    }
}
