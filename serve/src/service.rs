//! Text in, text out, with no transport: what the HTTP routes and the terminal chat both call.

use std::sync::Arc;

use anyhow::Result;
use qconv_format::TensorSource;
use qconv_model::{ChatTemplate, Model, Tokenizer};
use serde_json::Value;

use crate::engine::{Engine, EngineConfig, Request, SubmitError};
use crate::reply::{ReasoningSplitter, ReplyParser, THINK_OPEN, ToolCallParser};
use crate::request::{self, DEFAULT_COMPLETION_TOKENS, Field, MAX_CHOICES, Options};
use crate::sampling::SamplingParams;
use crate::{ErrorKind, Generation, RequestError};

/// The most tokens from the end of one message to the end of the next one's header, or in an opened `<think>` block.
const HEADER_TOKENS: usize = 8;

/// A running model. Requests are OpenAI's JSON objects, as `docs/api.md` describes them.
///
/// Starting a request renders and tokenizes its prompt, so async code should do it on a blocking thread.
pub struct Service {
    name: String,
    engine: Engine,
    tokenizer: Arc<Tokenizer>,
    template: Option<ChatTemplate>,
    defaults: SamplingParams,
    /// More replies than this would not fit the queue even when it is empty.
    max_choices: usize,
}

impl Service {
    /// Starts an engine for `model`, which was loaded from `source`.
    pub fn new(
        name: impl Into<String>,
        model: Arc<Model>,
        source: &dyn TensorSource,
        mut config: EngineConfig,
    ) -> Result<Self> {
        let tokenizer = Tokenizer::from_source(source)?;
        let ids = 0..tokenizer.vocab_size() as u32;
        config.ids_without_token = ids.filter(|&id| tokenizer.token_bytes(id).is_none()).collect();
        Ok(Self {
            name: name.into(),
            tokenizer: Arc::new(tokenizer),
            template: ChatTemplate::from_source(source)?,
            defaults: request::model_defaults(source)?,
            max_choices: MAX_CHOICES.min(config.parallel.saturating_add(config.queue_limit)),
            engine: Engine::start(model, config)?,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Whether the model has a chat template, which [`chat`](Self::chat) needs.
    pub fn can_chat(&self) -> bool {
        self.template.is_some()
    }

    /// Starts the assistant's reply to the request's `messages`.
    pub fn chat(&self, request: &Value) -> Result<Generation, RequestError> {
        let request = Field::root(request)?;
        let options = Options::read(&request, &self.defaults, None, &self.tokenizer)?;
        let logprobs = request::chat_logprobs(&request)?;
        let parallel_calls = request.get("parallel_tool_calls").flag()?.unwrap_or(true);
        let conversation = request::conversation(&request)?;
        let template = self.template.as_ref().ok_or_else(|| {
            let message = "the model has no chat template\nhint: use /v1/completions, or an instruction-tuned model";
            RequestError::new(ErrorKind::Unsupported, Some("messages"), message)
        })?;
        let prompt = template.encode(&conversation, &self.tokenizer);
        let prompt = prompt.map_err(|error| RequestError::invalid("messages", format!("{error:#}")))?;

        let prompt_end = self.tokenizer.decode(&prompt[prompt.len().saturating_sub(HEADER_TOKENS)..]);
        let tools = Some(conversation.tools).filter(|tools| !tools.is_empty());
        let tools = tools.map(|tools| ToolCallParser::new(tools.into(), parallel_calls));
        let parser = ReplyParser::new(Some(ReasoningSplitter::after(&prompt_end)), tools, &options.stop);
        self.start(vec![prompt], "messages", &options, logprobs, &parser)
    }

    /// Starts to continue the request's `prompt` as it is.
    pub fn complete(&self, request: &Value) -> Result<Generation, RequestError> {
        let request = Field::root(request)?;
        let options = Options::read(&request, &self.defaults, Some(DEFAULT_COMPLETION_TOKENS), &self.tokenizer)?;
        let logprobs = request::completion_logprobs(&request)?;
        let prompts = request::prompts(&request, &self.tokenizer)?;
        self.start(prompts, "prompt", &options, logprobs, &ReplyParser::new(None, None, &options.stop))
    }

    fn start(
        &self,
        prompts: Vec<Vec<u32>>,
        prompt_field: &str,
        options: &Options,
        logprobs: Option<usize>,
        parser: &ReplyParser,
    ) -> Result<Generation, RequestError> {
        let (count, limit) = (prompts.len() * options.choices, self.max_choices);
        if count > limit {
            let message = format!("the request asks for {count} replies, but the limit is {limit}\nhint: split it up");
            return Err(RequestError::invalid(if options.choices > 1 { "n" } else { prompt_field }, message));
        }
        let refused = |error| RequestError::refused(error, prompt_field);
        let mut requests = Vec::with_capacity(count);
        for prompt in prompts {
            // The engine checks this too, but only after the prompt has been copied for each choice.
            if prompt.len() >= self.engine.context() {
                return Err(refused(SubmitError::TooLong { prompt: prompt.len(), context: self.engine.context() }));
            }
            let stop_tokens = self.tokenizer.stop_tokens();
            let checkpoints = checkpoints(&prompt, stop_tokens, self.tokenizer.added_token(THINK_OPEN));
            requests.extend((0..options.choices as u64).map(|choice| Request {
                prompt: prompt.clone(),
                max_tokens: options.max_tokens,
                sampling: SamplingParams {
                    seed: options.sampling.seed.map(|seed| seed.wrapping_add(choice)),
                    ..options.sampling.clone()
                },
                stop_tokens: if options.ignore_eos { Vec::new() } else { stop_tokens.to_vec() },
                checkpoints: checkpoints.clone(),
                logprobs,
            }));
        }
        let replies = self.engine.submit_all(requests).map_err(refused)?;
        Ok(Generation::new(replies, options.choices, parser, self.tokenizer.clone()))
    }
}

/// Where a later prompt may part from this one: after each message, and after each assistant header that a
/// `<think>` block follows, because Qwen's templates remove that block at the next question.
fn checkpoints(prompt: &[u32], message_ends: &[u32], think: Option<u32>) -> Vec<usize> {
    let mut checkpoints = Vec::new();
    for end in (1..=prompt.len()).filter(|&end| message_ends.contains(&prompt[end - 1])) {
        checkpoints.push(end);
        let mut header = prompt[end..].iter().take(HEADER_TOKENS).take_while(|id| !message_ends.contains(id));
        checkpoints.extend(header.position(|&id| Some(id) == think).map(|length| end + length));
    }
    checkpoints
}

#[cfg(test)]
mod tests {
    #[test]
    fn checkpoints_follow_messages_and_assistant_headers() {
        const END: u32 = 1;
        const THINK: u32 = 2;
        let prompt = [0, 0, END, 0, END, 0, 0, THINK, 0, THINK, END, 0, 0, 0, 0, 0, 0, 0, 0, THINK];
        assert_eq!(super::checkpoints(&prompt, &[END], Some(THINK)), [3, 5, 7, 11]);
    }
}
