//! `qconv run`.

use std::io::{BufRead, IsTerminal, stdin};
use std::path::Path;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use qconv_error::{Context, Error, Result, bail, error, invalid};
use qconv_model::vision::EncodedImage;
use qconv_runtime::ModelOptions;
use qconv_serve::engine::Usage;
use qconv_serve::{Delta, Finish, Generation, Service};
use serde_json::{Value, json};

use super::Common;
use crate::arguments::Run;
use crate::output::{note, note_piece, print_piece};

struct Chat {
    service: Service,
    /// A chat request with every message so far.
    request: Value,
    /// Content parts that go with the next message.
    images: Vec<Value>,
    json: bool,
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
    let mut chat = Chat { service, request, images, json: common.json };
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
        None => chat.converse(),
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
    fn converse(&mut self) -> Result<()> {
        let ask = || note_piece(if stdin().is_terminal() { "> " } else { "" });
        if stdin().is_terminal() {
            note("Type a message and press Enter. Ctrl-D ends the chat.");
        }
        ask();
        for line in stdin().lock().split(b'\n') {
            let line = line.context("cannot read standard input")?;
            let line = String::from_utf8_lossy(&line);
            if !line.trim().is_empty() && !self.answer(line.trim_end_matches('\r'))? {
                break;
            }
            ask();
        }
        Ok(())
    }

    fn append(&mut self, message: Value) {
        self.request["messages"].as_array_mut().expect("a list from the start").push(message);
    }

    fn start(&mut self, text: &str) -> Result<Generation> {
        let started = if self.service.can_chat() {
            let content: Value = self.images.drain(..).chain([text.into()]).collect();
            self.append(json!({"role": "user", "content": content}));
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
        }
        self.append(reply.to_message());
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
        let cut = if reply.finish == Some(Finish::Length) { "; cut off at the limit" } else { "" };
        let seconds = began.elapsed().as_secs_f64();
        let drafts = accepted + rejected;
        note(format_args!("[{completion} tokens in {seconds:.1} s, {accepted} of {drafts} drafts accepted{cut}]"));
        Ok(is_read)
    }
}
