//! Prompts that ask for a gap in a text to be filled (fill-in-the-middle).

use qconv_model::Tokenizer;

use super::completion::suffix;
use super::{Dialect, Field, Result};

/// The tokens before the prefix, the suffix and the middle: Qwen's and StarCoder's.
const MARKERS: [[&str; 3]; 2] =
    [["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]];
/// The tokens before a repository's name, and before the name of each of its files.
const REPOSITORY_MARKERS: [[&str; 2]; 2] = [["<|repo_name|>", "<|file_sep|>"], ["<repo_name>", "<file_sep>"]];
const PADDING: [&str; 2] = ["<|fim_pad|>", "<fim_pad>"];
/// The tokens that other files leave for the reply.
const REPLY_ROOM: usize = 256;

/// The first row whose tokens the model has.
fn known<const N: usize>(rows: &[[&str; N]], tokenizer: &Tokenizer) -> Option<[u32; N]> {
    rows.iter()
        .find_map(|names| Vec::from_iter(names.iter().filter_map(|it| tokenizer.added_token(it))).try_into().ok())
}

pub(crate) fn can_fill_gaps(tokenizer: &Tokenizer) -> bool {
    known(&MARKERS, tokenizer).is_some()
}

/// The tokens that go before and after the text that precedes the gap. `text` is the one that follows it.
pub(super) fn around_prefix(
    field: &Field,
    text: &str,
    tokenizer: &Tokenizer,
    context: usize,
) -> Result<(Vec<u32>, Vec<u32>)> {
    let feature = "a gap to be filled by a model without tokens for that";
    let [prefix, suffix, middle] =
        known(&MARKERS, tokenizer).ok_or_else(|| field.unsupported(feature, "leave it out, or serve a Qwen model"))?;
    let unusable = |error| field.untokenized(error, context);
    let before = [tokenizer.encode_prompt("", None).map_err(unusable)?, vec![prefix]].concat();
    Ok((before, [vec![suffix], tokenizer.encode_plain(text, Some(context)).map_err(unusable)?, vec![middle]].concat()))
}

/// The prompt for llama.cpp's `/infill`, whose `prompt` is the part of the cursor's line that precedes the gap.
pub(crate) fn infill_prompt(request: &Field, tokenizer: &Tokenizer, context: usize) -> Result<Vec<u32>> {
    let suffix = request.get("input_suffix");
    let (mut start, after) = around_prefix(&suffix, suffix.required_text()?, tokenizer, context)?;
    let field = request.get("input_prefix");
    let text = field.required_text()?.to_owned() + request.get("prompt").text()?.unwrap_or_default();
    let prefix = tokenizer.encode_plain(&text, Some(context)).map_err(|error| field.untokenized(error, context))?;
    let marker = start.split_off(start.len() - 1);
    let file = [marker, prefix, after].concat();
    let room = context.saturating_sub(start.len() + file.len() + REPLY_ROOM);
    Ok([start, other_files(&request.get("input_extra"), tokenizer, room)?, file].concat())
}

/// As many of the last files as fit in `room`, laid out as in training, up to the name of the file with the gap.
fn other_files(field: &Field, tokenizer: &Tokenizer, mut room: usize) -> Result<Vec<u32>> {
    let markers = known(&REPOSITORY_MARKERS, tokenizer);
    let mut section = |marker: Option<u32>, text: &str| {
        let ids = Vec::from_iter(marker.into_iter().chain(tokenizer.encode_plain(text, Some(room)).ok()?));
        room = room.checked_sub(ids.len())?;
        Some(ids)
    };
    let [repository, separator] = markers.map_or([None; 2], |markers| markers.map(Some));
    // The request names neither the repository nor the file with the gap.
    let frame = section(repository, "project\n").zip(section(separator, "file\n"));
    let mut sections = Vec::new();
    for file in Vec::from_iter(field.items()?).iter().rev() {
        let name = file.get("filename").text()?.unwrap_or("other");
        let Some(ids) = section(separator, &format!("{name}\n{}", file.get("text").required_text()?)) else { break };
        sections.push(ids);
    }
    let Some((opening, closing)) = frame.filter(|_| !sections.is_empty()) else { return Ok(Vec::new()) };
    Ok(opening.into_iter().chain(sections.into_iter().rev().flatten()).chain(closing).collect())
}

/// The tokens that end this request's reply besides the model's own: what follows a filled gap in training data.
pub(crate) fn filling_stop_tokens(request: &Field, dialect: Dialect, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let has_gap = dialect == Dialect::Infill || suffix(request)?.is_some();
    let names = MARKERS.iter().flatten().chain(REPOSITORY_MARKERS.iter().flatten()).chain(&PADDING);
    Ok(names.filter(|_| has_gap).filter_map(|name| tokenizer.added_token(name)).collect())
}
