//! From a request's JSON to its prompts, the constraint on its replies, and the parser that reads them.

use std::sync::{Arc, OnceLock};

use qconv_error::{Kind, bail, error, invalid};

use super::{Admission, Purpose, Service};
use crate::engine::{PromptImages, Readout, Request};
use crate::error::{RequestError, Result};
use crate::grammar::Grammar;
use crate::images::Files;
use crate::reply::{CALL_OPEN, ReasoningSplitter, ReplyParser, THINK_CLOSE, THINK_OPEN, ToolCallParser};
use crate::request::{self, Chat, Dialect, Field, Format, MAX_CHOICES, Mode, ReplyOptions, Tools};
use crate::sampling::{Constraint, SamplingParams, Thinking};
use crate::{Generation, RequestDefaults};

/// The most tokens from the end of one message to the end of the next one's header, or in an opened `<think>` block.
const HEADER_TOKENS: usize = 8;

/// One request on its way to the engine.
pub(crate) struct Preparation<'a> {
    pub service: &'a Service,
    pub request: Field<'a>,
    pub dialect: Dialect,
    /// The request has all but those of the reasoning.
    pub defaults: &'a RequestDefaults,
    /// Fails once the client has left. It is asked before each costly step.
    pub check_wanted: &'a dyn Fn() -> Result<()>,
}

/// What a request comes to, whatever its dialect.
struct TokenizedRequest {
    prompts: Vec<Vec<u32>>,
    /// Of a chat's one prompt.
    images: PromptImages,
    /// Besides the model's own.
    more_stop_tokens: Vec<u32>,
    mode: Mode,
    parser: ReplyParser,
    constraint: Option<Arc<Constraint>>,
}

impl Preparation<'_> {
    pub fn start(&self, admission: Admission) -> Result<Generation> {
        let Service { name, tokenizer, description, .. } = self.service;
        description.check(Purpose::Text, name)?;
        let options = ReplyOptions::read(&self.request, self.dialect, tokenizer.vocab_size())?;
        let is_raw = matches!(self.dialect, Dialect::Completion | Dialect::Infill);
        let tokenized = if is_raw { self.completion(&options) } else { self.chat(&options) }?;
        let sampling = description.sampling.read(&self.request, tokenized.mode, tokenizer)?;
        (self.check_wanted)()?;
        // The engine counts it from here on.
        drop(admission);
        self.submit(tokenized, &options, &sampling)
    }

    /// The tokens that the model reads for a chat, however many they are.
    pub fn chat_tokens(&self) -> Result<Vec<u32>> {
        let (chat, files) = self.read_chat()?;
        Ok(self.prompt(&chat, &files, usize::MAX)?.0)
    }

    fn read_chat(&self) -> Result<(Chat, Files)> {
        let mut chat = self.dialect.read_chat(&self.request)?;
        chat.reasoning.complete(&self.defaults.reasoning);
        let files = self.service.images.open(&mut chat, self.check_wanted)?;
        (self.check_wanted)().map(|()| (chat, files))
    }

    /// The tokens of a chat, and the images that some of them stand for. Tokenizing stops past `limit`.
    fn prompt(&self, chat: &Chat, files: &Files, limit: usize) -> Result<(Vec<u32>, PromptImages)> {
        let Service { template, tokenizer, images, .. } = self.service;
        let field = Field::named(self.dialect.prompt_field());
        let Some(template) = template else {
            let error =
                error!("the model has no chat template", hint = "use /v1/completions, or an instruction-tuned model");
            bail!(RequestError::new(&field.path, error.with_kind(Kind::Unsupported)));
        };
        let unusable = |error| field.untokenized(error, limit);
        let opening =
            tokenizer.encode_plain(chat.opening.as_deref().unwrap_or_default(), Some(limit)).map_err(unusable)?;
        let turns = template.encode(&chat.conversation(), tokenizer, Some(limit)).map_err(unusable)?;
        images.place(chat, files, [turns, opening].concat())
    }

    fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        self.service.engine.check_prompt(prompt).map_err(|error| RequestError::new(self.dialect.prompt_field(), error))
    }

    fn chat(&self, options: &ReplyOptions) -> Result<TokenizedRequest> {
        let context = self.service.engine.context();
        let (mut chat, files) = self.read_chat()?;
        let (mut prompt, mut images) = self.prompt(&chat, &files, context)?;
        self.check_prompt(&prompt)?;
        (self.check_wanted)()?;
        let grammar = self.service.grammars.compile(chat.format.as_ref(), &chat.tools)?;
        if self.service.images.decode(&mut chat, &files, self.check_wanted)? {
            (prompt, images) = self.prompt(&chat, &files, context)?;
        }
        let prompt_end = self.service.tokenizer.decode(&prompt[prompt.len().saturating_sub(HEADER_TOKENS)..]);
        // A budget that the reply cannot reach is none.
        let room = context.saturating_sub(prompt.len()).min(options.max_tokens.unwrap_or(usize::MAX));
        let budget = chat.reasoning.budget.filter(|&budget| budget < room);
        let has_tools = !chat.tools.offered.is_empty();
        // Only a budget or a grammar has to know where the reasoning ends.
        let thinking = self.thinking(&prompt_end, budget, has_tools).filter(|_| budget.is_some() || grammar.is_some());

        let splitter = match (&grammar, &thinking) {
            (Some(_), Some(_)) => Some(ReasoningSplitter::after(&prompt_end).by_tokens()),
            (Some(_), None) => None,
            (None, _) => Some(ReasoningSplitter::after(&prompt_end)),
        };
        let tools = has_tools.then(|| {
            let definitions = chat.tools.offered.iter().map(|tool| tool.definition.clone()).collect();
            let enforced = grammar.as_ref().map(|grammar| grammar.tools.clone());
            ToolCallParser::new(definitions, chat.tools.parallel, enforced.unwrap_or_default())
        });
        let parser = ReplyParser::new(splitter, tools, &options.stop.texts);
        let mode = if prompt_end.trim_end().ends_with(THINK_OPEN) { Mode::Thinking } else { Mode::NonThinking };
        let constraint = constraint(thinking, grammar);
        Ok(TokenizedRequest { prompts: vec![prompt], images, more_stop_tokens: Vec::new(), mode, parser, constraint })
    }

    /// `None` if the model has no tokens for reasoning, or the prompt has closed the block.
    fn thinking(&self, prompt_end: &str, budget: Option<usize>, has_tools: bool) -> Option<Thinking> {
        let token = |text| self.service.tokenizer.added_token(text);
        let open = token(THINK_OPEN)?;
        let close = token(THINK_CLOSE)?;
        let prompt_end = prompt_end.trim_end();
        let closing = self.service.tokenizer.encode(&format!("\n{THINK_CLOSE}\n\n"), None).ok()?;
        (!prompt_end.ends_with(THINK_CLOSE)).then(|| Thinking {
            open: (!prompt_end.ends_with(THINK_OPEN)).then_some(open),
            close,
            call: token(CALL_OPEN).filter(|_| has_tools),
            closing,
            budget,
            stop_tokens: self.service.tokenizer.stop_tokens().to_vec(),
        })
    }

    fn completion(&self, options: &ReplyOptions) -> Result<TokenizedRequest> {
        let Self { service, request, .. } = self;
        let format = Format::read(request, &request.get("response_format"), false)?;
        let context = service.engine.context();
        let prompts = match self.dialect {
            Dialect::Infill => vec![request::infill_prompt(request, &service.tokenizer, context)?],
            _ => request::prompts(request, &service.tokenizer, context)?,
        };
        Ok(TokenizedRequest {
            prompts,
            images: PromptImages::default(),
            more_stop_tokens: request::filling_stop_tokens(request, self.dialect, &service.tokenizer)?,
            mode: Mode::Completion,
            parser: ReplyParser::new(None, None, &options.stop.texts),
            constraint: constraint(None, service.grammars.compile(format.as_ref(), &Tools::default())?),
        })
    }

    fn submit(
        &self,
        request: TokenizedRequest,
        options: &ReplyOptions,
        sampling: &SamplingParams,
    ) -> Result<Generation> {
        let Service { engine, tokenizer, .. } = self.service;
        let TokenizedRequest { prompts, images, more_stop_tokens, parser, constraint, .. } = request;
        let count = prompts.len() * options.choices;
        // More would not fit the queue even when it is empty.
        let limit = MAX_CHOICES.min(engine.capacity);
        if count > limit {
            let error =
                invalid!("the request asks for {count} replies, but the limit is {limit}", hint = "split it up");
            bail!(RequestError::new(if options.choices > 1 { "n" } else { self.dialect.prompt_field() }, error));
        }
        let mut stop_tokens = options.stop.tokens.clone();
        if !options.ignore_eos {
            stop_tokens.extend(tokenizer.stop_tokens().iter().chain(&more_stop_tokens));
        }
        let mut requests = Vec::with_capacity(count);
        for prompt in prompts {
            // The engine checks this too, but only after the prompt has been copied for each choice.
            self.check_prompt(&prompt)?;
            let save_points = save_points(&prompt, tokenizer.stop_tokens(), tokenizer.added_token(THINK_OPEN));
            let seeds = (0..options.choices as u64).map(|choice| sampling.seed.map(|seed| seed.wrapping_add(choice)));
            requests.extend(seeds.map(|seed| Request {
                prompt: prompt.clone(),
                images: images.clone(),
                max_tokens: options.max_tokens,
                sampling: SamplingParams { seed, ..sampling.clone() },
                constraint: constraint.clone(),
                stop_tokens: stop_tokens.clone(),
                save_points: save_points.clone(),
                logprobs: options.logprobs,
                readout: options.logprobs.filter(|_| options.echo).map_or(Readout::Nothing, Readout::Logprobs),
            }));
        }
        let prompts =
            requests.iter().map(|Request { prompt, .. }| (prompt.len(), options.echo.then(|| prompt.clone())));
        let prompts = Vec::from_iter(prompts);
        let replies = engine.submit(requests)?.into_iter().zip(prompts);
        Ok(Generation::new(replies, options.choices, &parser, tokenizer, constraint))
    }
}

fn constraint(thinking: Option<Thinking>, grammar: Option<Grammar>) -> Option<Arc<Constraint>> {
    let grammar = grammar.map(|grammar| (grammar.matcher, grammar.field));
    (thinking.is_some() || grammar.is_some()).then(|| Constraint { thinking, grammar, failure: OnceLock::new() }.into())
}

/// Where a later prompt may part from this one: after each message, and after each assistant header that a
/// `<think>` block follows, because Qwen's templates remove that block at the next question.
fn save_points(prompt: &[u32], message_ends: &[u32], think: Option<u32>) -> Vec<usize> {
    let mut save_points = Vec::new();
    for end in (1..=prompt.len()).filter(|&end| message_ends.contains(&prompt[end - 1])) {
        save_points.push(end);
        let mut header = prompt[end..].iter().take(HEADER_TOKENS).take_while(|id| !message_ends.contains(id));
        save_points.extend(header.position(|&id| Some(id) == think).map(|length| end + length));
    }
    save_points
}

#[cfg(test)]
mod tests {
    #[test]
    fn save_points_follow_messages_and_assistant_headers() {
        const END: u32 = 1;
        const THINK: u32 = 2;
        let prompt = [0, 0, END, 0, END, 0, 0, THINK, 0, THINK, END, 0, 0, 0, 0, 0, 0, 0, 0, THINK];
        assert_eq!(super::save_points(&prompt, &[END], Some(THINK)), [3, 5, 7, 11]);
    }
}
