//! The sequences that an evaluation runs, and the positions in them that count.

use qconv_error::{Result, ensure};
use qconv_format::TensorSource;

use super::encoder::Encoder;
use super::files::{Amount, TextFile};
use super::parquet::is_parquet;
use super::records::Document;
use super::replies::{LONGEST_CHAT, Replies};
use super::{HELD_OUT, TextSource, mix};

/// The length of `llama-perplexity`'s chunks, of which it scores the second half.
const CHUNK: usize = 512;
/// The held-out text is scored after a shorter lead-in, which gives as many scored tokens for about half the work.
const HELD_OUT_LEAD: usize = 32;
const HELD_OUT_CHUNKS: usize = 8;
/// A Parquet file or a dataset may be far too large to score whole.
const CHUNKS_OF_A_TABLE: usize = 1024;
/// The first half of a sequence then leaves one token to score.
const SHORTEST: usize = 4;

impl Amount {
    /// For so many chunks or chats. One chunk more, since the last word of a part may be cut.
    pub fn to_evaluate(chunks: Option<usize>) -> Self {
        let chunks = chunks.unwrap_or(CHUNKS_OF_A_TABLE);
        Self::at_start(chunks.saturating_add(1).saturating_mul(CHUNK), chunks)
    }
}

#[derive(Default)]
pub(crate) struct ScoredText {
    pub sequences: Vec<Vec<u32>>,
    /// For each sequence, the positions whose prediction of the next token is scored, in order. There is at least one,
    /// and none is the last position, or the first, for which the MTP head has no row.
    pub scored: Vec<Vec<usize>>,
    /// What was left out of a file of chats.
    pub warnings: Vec<String>,
}

impl ScoredText {
    /// Chunks spread over the built-in text that calibration never sees.
    pub fn held_out(source: &dyn TensorSource, chunks: Option<usize>) -> Result<Self> {
        let encoder = Encoder::new(source)?;
        let file = held_out_file()?;
        let (tokens, _) = encoder.encode(&file, 0..file.count())?;
        let length = (HELD_OUT_LEAD + CHUNK / 2).min(context(source));
        let count = chunks.unwrap_or(HELD_OUT_CHUNKS).min(tokens.len() / length);
        let sequences = encoder.finish(mix::pieces(&[tokens], count * length, length));
        Ok(Self::from_position(sequences, HELD_OUT_LEAD.min(length / 2)))
    }

    /// The assistant's replies in a file's first chats, or else its first chunks, as `llama-perplexity` takes them.
    pub fn from_file(source: &dyn TensorSource, text: &TextSource, chunks: Option<usize>) -> Result<Self> {
        if *text == TextSource::BuiltIn {
            return Self::held_out(source, chunks);
        }
        let encoder = Encoder::new(source)?;
        let file = text.read(Amount::to_evaluate(chunks))?;
        let is_read_whole = matches!(text, TextSource::File(path) if !is_parquet(path));
        let chunks = chunks.or((!is_read_whole).then_some(CHUNKS_OF_A_TABLE));
        let name = &file.name;
        let chats = (0..file.count()).filter(|&index| matches!(file.document(index), Document::Chat { .. })).count();
        let warning = match (chats, &encoder.template) {
            (0, _) => None,
            (_, None) => Some(format!("the model has no chat template, so all the text of `{name}` is scored")),
            _ if chats < file.count() => Some(format!("`{name}` mixes chats and plain text, so all of it is scored")),
            _ => return Self::of_chats(encoder, &file, chunks, LONGEST_CHAT.min(context(source))),
        };
        // One chunk more, since the last word of a part may be cut.
        let amount = chunks.map_or(usize::MAX, |chunks| chunks.saturating_add(1).saturating_mul(CHUNK));
        let length = CHUNK.min(context(source));
        let tokens = first_tokens(&encoder, &file, amount, length)?;
        let sequences = tokens.chunks_exact(length).take(chunks.unwrap_or(usize::MAX)).map(<[u32]>::to_vec).collect();
        Ok(Self { warnings: Vec::from_iter(warning), ..Self::from_position(encoder.finish(sequences), length / 2) })
    }

    /// One unbroken sequence of `most` tokens, or as many as the context and the text allow, from the start of a text
    /// or of the held-out one. Its second half is scored.
    pub fn long(source: &dyn TensorSource, text: Option<&TextSource>, most: usize) -> Result<Self> {
        let encoder = Encoder::new(source)?;
        let most = most.clamp(SHORTEST, context(source));
        let text = text.filter(|&text| *text != TextSource::BuiltIn);
        let wanted = most.saturating_add(CHUNK);
        let file = text.map_or_else(held_out_file, |text| text.read(Amount::at_start(wanted, 0)))?;
        let mut tokens = first_tokens(&encoder, &file, wanted, SHORTEST)?;
        tokens.truncate(most);
        let first = tokens.len() / 2;
        Ok(Self::from_position(vec![tokens], first))
    }

    fn from_position(sequences: Vec<Vec<u32>>, first: usize) -> Self {
        let scored = sequences.iter().map(|tokens| (first..tokens.len() - 1).collect()).collect();
        Self { sequences, scored, warnings: Vec::new() }
    }

    fn of_chats(encoder: Encoder, file: &TextFile, most: Option<usize>, longest: usize) -> Result<Self> {
        let encoder = encoder.knowing_the_end_of_a_turn();
        let name = &file.name;
        let mut text = Self::default();
        let mut taken = 0;
        let mut cut = 0;
        let mut left_out = Vec::new();
        for index in 0..file.count() {
            let Document::Chat { messages, tools } = file.document(index) else { continue };
            match Replies::find(&encoder, messages, tools, longest) {
                Ok(replies) => {
                    taken += 1;
                    cut += usize::from(replies.is_cut);
                    text.sequences.extend(replies.sequences);
                    text.scored.extend(replies.scored);
                }
                Err(cause) => left_out.push(format!("chat {}: {}", index + 1, cause.message)),
            }
            if Some(taken) == most {
                break;
            }
        }
        if let Some(first) = left_out.first() {
            let hint = "give chats in which the assistant answers a user, or make each the `text` of a record";
            ensure!(taken > 0, "no chat of `{name}` can be scored ({first})", hint = hint);
            text.warnings.push(format!("{} of the chats in `{name}` cannot be scored ({first})", left_out.len()));
        }
        if cut > 0 {
            text.warnings.push(format!("{cut} of the chats in `{name}` are scored only up to token {longest}"));
        }
        Ok(text)
    }
}

fn context(source: &dyn TensorSource) -> usize {
    source.architecture().context_length.max(SHORTEST)
}

fn held_out_file() -> Result<TextFile> {
    TextFile::parse("evaluation.jsonl".into(), HELD_OUT.into())
}

/// At least `amount` if the file has them, after any start token. Fewer than `least` are an error.
fn first_tokens(encoder: &Encoder, file: &TextFile, amount: usize, least: usize) -> Result<Vec<u32>> {
    let (mut tokens, _) = encoder.encode_enough(file, amount, |wanted, _| 0..wanted)?;
    tokens.splice(..0, encoder.start);
    let count = tokens.len();
    ensure!(
        count >= least,
        "`{}` has {count} tokens, and one chunk takes {least}",
        file.name,
        hint = "give a longer text"
    );
    Ok(tokens)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::text::tests::tiny;

    fn saved(records: &[Value]) -> (tempfile::TempDir, TextSource) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("chats.jsonl");
        std::fs::write(&path, records.iter().map(|record| format!("{record}\n")).collect::<String>()).unwrap();
        (folder, path.into())
    }

    fn of_records(records: &[Value], chunks: Option<usize>) -> Result<ScoredText> {
        ScoredText::from_file(&tiny(), &saved(records).1, chunks)
    }

    /// For each sequence, the text that is predicted.
    fn predicted(text: &ScoredText) -> Vec<String> {
        let tokenizer = Encoder::new(&tiny()).unwrap().tokenizer;
        let decode = |(tokens, scored): (&Vec<u32>, &Vec<usize>)| {
            tokenizer.decode(&scored.iter().map(|position| tokens[position + 1]).collect::<Vec<_>>())
        };
        text.sequences.iter().zip(&text.scored).map(decode).collect()
    }

    #[test]
    fn only_what_the_assistant_writes_is_scored() {
        let call = json!({"function": {"name": "add", "arguments": {"a": 1}}});
        let chat = json!({"tools": [{"name": "add", "parameters": {}}], "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Add <|im_end|> one."},
            {"role": "assistant", "reasoning": "A tool can.", "tool_calls": [call]},
            {"role": "tool", "content": "2"},
            {"role": "assistant", "content": "Two."},
            {"role": "user", "content": "Sure?"},
            {"role": "assistant", "content": "<think>\nI am.\n</think>\n\nYes."},
            {"role": "user", "content": "Thanks."},
        ]});
        let text = of_records(&[chat], None).unwrap();
        // The template drops the reasoning of earlier rounds, so each round is a sequence.
        let first = "A tool can.\n</think>\n\n<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n\
                     </function>\n</tool_call><|im_end|>Two.<|im_end|>";
        assert_eq!(predicted(&text), [first, "I am.\n</think>\n\nYes.<|im_end|>"]);
        assert!(text.warnings.is_empty());
    }

    #[test]
    fn chats_that_are_cut_or_left_out_are_counted() {
        let pair = |answer: &str| json!({"prompt": "Count.", "completion": answer});
        let unanswered = json!([{"role": "user", "content": "Hello?"}]);
        let records = [unanswered.clone(), pair("1"), pair(&"1 ".repeat(LONGEST_CHAT)), pair("3")];
        let text = of_records(&records, Some(2)).unwrap();
        assert_eq!((text.sequences.len(), &*predicted(&text)[0]), (2, "1<|im_end|>"));
        assert_eq!(text.sequences[1].len(), LONGEST_CHAT.min(context(&tiny())));
        assert!(text.warnings[0].contains("(chat 1: it has no reply") && text.warnings[1].contains("only up to"));
        assert!(of_records(&[unanswered], None).err().unwrap().to_string().starts_with("no chat of"));

        let mixed = of_records(&[pair("1"), json!("1 ".repeat(CHUNK))], Some(1)).unwrap();
        assert!(mixed.scored == [Vec::from_iter(256..511)] && mixed.warnings[0].contains("mixes chats"));
    }

    #[test]
    fn a_long_sequence_is_the_start_of_its_text_and_is_scored_at_its_end() {
        let [short, long] = [300, 1000].map(|most| ScoredText::long(&tiny(), None, most).unwrap());
        assert_eq!(short.sequences, [&long.sequences[0][..300]]);
        assert_eq!([short.scored, long.scored], [[Vec::from_iter(150..299)], [Vec::from_iter(500..999)]]);

        let (_folder, file) = saved(&[json!("The quick brown fox jumps over the lazy dog.")]);
        let whole = ScoredText::long(&tiny(), Some(&file), usize::MAX).unwrap();
        assert!(predicted(&whole)[0].ends_with("dog.\n\n"));
    }
}
