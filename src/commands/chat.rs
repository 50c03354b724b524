//! `qconv run`.

use std::io::{BufRead, IsTerminal, stdin};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use qconv_error::{Context, Error, Kind, Result, bail, error, invalid};
use qconv_model::vision::EncodedImage;
use qconv_runtime::ModelOptions;
use qconv_serve::engine::Usage;
use qconv_serve::{Delta, Finish, Generation, Service};
use serde_json::{Value, json};

use super::Common;
use crate::arguments::Run;
use crate::output::{note, note_piece, print_piece};
use crate::prompt::{Entry, Prompt};

struct Chat {
    service: Service,
    /// A chat request with every message so far.
    request: Value,
    /// Content parts that go with the next message.
    images: Vec<Value>,
    json: bool,
    /// Set by Ctrl-C during a reply.
    interrupted: Arc<AtomicBool>,
}

pub(super) fn run(common: &Common, arguments: Run) -> Result<()> {
    let images: Vec<Value> = arguments.image.iter().map(|path| image_part(path)).collect::<Result<_>>()?;
    let mut options = arguments.limits.apply(arguments.flags.options(&common.hardware)?);
    if images.is_empty() {
        options.image_tokens = Some(0);
    }
    let options = ModelOptions { parallel: Some(1), absent_flags: &["--prompt-cache"], ..options };
    let system = arguments.system.map(|text| json!({"role": "system", "content": text}));
    let request = json!({
        "messages": Vec::from_iter(system),
        "max_tokens": arguments.max_tokens.map_or(-1, |count| count as i64),
        "temperature": arguments.temperature,
        "seed": arguments.seed,
        "reasoning_effort": arguments.no_think.then_some("none"),
    });
    let service = common.start_service(arguments.flags.model.as_deref(), &options)?;
    let mut chat = Chat { service, request, images, json: common.json, interrupted: Arc::default() };
    if !chat.images.is_empty() && !chat.service.takes_images() {
        bail!(invalid!(
            "--image needs a model with a vision tower and a chat template",
            hint = "leave out --image, or run a Qwen3.5 model with --image-tokens above 0"
        ));
    }
    if !chat.service.can_chat() {
        note("the model has no chat template, so it continues each text as it stands");
    }
    match arguments.prompt {
        Some(prompt) => chat.answer(&prompt).map(drop),
        None if stdin().is_terminal() => chat.converse(),
        None => chat.answer_lines(),
    }
}

/// Checked here, because the model can take minutes to load.
fn image_part(path: &Path) -> Result<Value> {
    let name = path.display();
    let file = std::fs::read(path).map_err(|error| error!("cannot read `{name}`: {error}", hint = "check --image"))?;
    let url = format!("data:;base64,{}", BASE64_STANDARD.encode(&file));
    let checked = EncodedImage::open(file).and_then(|image| image.check());
    checked.map_err(|error| Error::from(error).context(format_args!("cannot use `{name}`")))?;
    Ok(json!({"type": "image_url", "image_url": url}))
}

impl Chat {
    /// Each line of a pipe or a file is a message, and a refusal ends the run.
    fn answer_lines(&mut self) -> Result<()> {
        for line in stdin().lock().split(b'\n') {
            let line = line.context("cannot read standard input")?;
            let line = String::from_utf8_lossy(&line);
            match line.trim() {
                "" => {}
                "/clear" => self.clear(),
                _ if !self.answer(line.trim_end_matches('\r'))? => break,
                _ => {}
            }
        }
        Ok(())
    }

    fn converse(&mut self) -> Result<()> {
        let mut prompt = Prompt::new(&self.interrupted)?;
        while let Some(entry) = prompt.read()? {
            match entry {
                Entry::Clear => {
                    self.clear();
                    note("[a new conversation]");
                }
                Entry::Message(text) if !self.answer_or_explain(&text)? => break,
                Entry::Message(_) => {}
            }
        }
        Ok(())
    }

    /// A message that is refused leaves the conversation as it was.
    fn answer_or_explain(&mut self, text: &str) -> Result<bool> {
        let earlier = self.messages().len();
        let error = match self.answer(text) {
            Err(error) => Error::from(error),
            answered => return answered,
        };
        self.messages().truncate(earlier);
        let has_history = self.messages().iter().any(|message| message["role"] != "system");
        let error = match error.kind {
            Kind::ContextExceeded if has_history => error.with_hint("/clear starts a new conversation"),
            _ if error.kind.http_status().0 >= 500 => bail!(error),
            _ if !self.images.is_empty() => error.with_hint("/clear drops the images"),
            Kind::ContextExceeded => error.with_hint("shorten the message, or start again with a larger --context"),
            _ => error,
        };
        note(format_args!("error: {error}"));
        Ok(true)
    }

    fn messages(&mut self) -> &mut Vec<Value> {
        self.request["messages"].as_array_mut().expect("a list from the start")
    }

    fn clear(&mut self) {
        self.messages().retain(|message| message["role"] == "system");
        self.images.clear();
    }

    fn start(&mut self, text: &str) -> Result<Generation> {
        let started = if self.service.can_chat() {
            let content: Value = self.images.iter().cloned().chain([text.into()]).collect();
            self.messages().push(json!({"role": "user", "content": content}));
            self.service.chat(&self.request)
        } else {
            self.request["prompt"] = text.into();
            self.service.complete(&self.request)
        };
        Ok(started?)
    }

    /// Gives whether anyone still reads the output.
    fn answer(&mut self, text: &str) -> Result<bool> {
        let mut generation = self.start(text)?;
        let mut reply = Delta::default();
        let began = Instant::now();
        for update in &mut generation {
            let delta = update?.delta;
            if !self.json {
                let ends_reasoning =
                    !reply.reasoning.is_empty() && reply.content.is_empty() && !delta.content.is_empty();
                note_piece(&delta.reasoning);
                note_piece(if ends_reasoning { "\n\n" } else { "" });
                if !print_piece(&delta.content)? {
                    return Ok(false);
                }
            }
            reply.append(delta);
            if self.interrupted.load(Ordering::Relaxed) {
                break;
            }
        }
        self.images.clear();
        self.messages().push(reply.to_message());
        let Usage { prompt, cached, completion, accepted, rejected } = generation.usage();
        if self.json {
            let usage = json!({
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "prompt_tokens_details": {"cached_tokens": cached},
                "completion_tokens_details": {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected},
            });
            let finish = reply.finish.map(Finish::name);
            let fields = json!({"message": reply.to_message(), "finish_reason": finish, "usage": usage});
            return print_piece(&format!("{fields}\n"));
        }
        let is_read = print_piece("\n")?;
        let cut = match reply.finish {
            Some(Finish::Length) => "; cut off at the limit",
            Some(_) => "",
            None => "; stopped",
        };
        let seconds = began.elapsed().as_secs_f64();
        let drafts = accepted + rejected;
        note(format_args!("[{completion} tokens in {seconds:.1} s, {accepted} of {drafts} drafts accepted{cut}]"));
        Ok(is_read)
    }
}
