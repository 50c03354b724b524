//! Reads text as people save it: plain or JSON Lines, UTF-8 or UTF-16, with any line ends.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Map, Value};

/// Plain text is cut into documents of about this many bytes, so that a part of a large file can be tokenized.
const DOCUMENT_BYTES: usize = 8192;
const BYTE_ORDER_MARK: char = '\u{feff}';

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Document {
    /// Text as it stands, with whatever separates it from the next document.
    Text(String),
    Chat {
        messages: Vec<Value>,
        tools: Vec<Value>,
    },
}

/// One file's documents. They are made as they are asked for, so a large file is in memory only once.
pub(crate) struct TextFile {
    pub name: String,
    /// The decoded text, which identifies the file however it was saved.
    pub text: String,
    /// Where each document is in the text.
    places: Vec<Range<usize>>,
    has_records: bool,
}

impl TextFile {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path.display().to_string(), read_text(path)?)
    }

    pub fn parse(name: String, text: String) -> Result<Self> {
        if text.trim().is_empty() {
            bail!("`{name}` holds no text\nhint: give a file of plain text or JSON Lines");
        }
        // An array of other objects is plain text.
        let array = json_array(&text).filter(|places| record(&text[places[0].clone()]).is_ok());
        let records = array.or_else(|| is_json_lines(&name, &text).then(|| lines(&text)));
        let hint = r#"hint: make each line {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}"#;
        for place in records.iter().flatten() {
            let line = || 1 + text[..place.start].matches('\n').count();
            record(&text[place.clone()]).map_err(|cause| anyhow!("`{name}`, line {}: {cause:#}\n{hint}", line()))?;
        }
        Ok(Self { has_records: records.is_some(), places: records.unwrap_or_else(|| paragraphs(&text)), name, text })
    }

    pub fn count(&self) -> usize {
        self.places.len()
    }

    pub fn document(&self, index: usize) -> Document {
        let text = &self.text[self.places[index].clone()];
        if self.has_records { record(text).expect("every record was checked") } else { Document::Text(text.into()) }
    }
}

/// A UTF-8 or UTF-16 file, without its byte order mark and with `\n` for every line end.
pub fn read_text(path: &Path) -> Result<String> {
    let name = path.display();
    let bytes = std::fs::read(path)
        .map_err(|error| anyhow!("cannot read `{name}`: {error}\nhint: give the path of a text file"))?;
    let text = decode(bytes).map_err(|cause| anyhow!("`{name}` {cause}\nhint: save it as UTF-8 text"))?;
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let mut text = match bytes[..] {
        // Without a byte order mark, UTF-16 shows in the zero half of its first character.
        [0xFF, 0xFE, ..] | [1..=0xFF, 0, ..] => utf16(&bytes, u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] | [0, 1..=0xFF, ..] => utf16(&bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes)
            .map_err(|error| format!("is neither UTF-8 nor UTF-16: see byte {}", error.utf8_error().valid_up_to()))?,
    };
    text.drain(..text.len() - text.trim_start_matches(BYTE_ORDER_MARK).len());
    if text.contains('\0') { Err("is not text: it holds NUL characters".into()) } else { Ok(text) }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, rest) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
    text.ok().filter(|_| rest.is_empty()).ok_or_else(|| "starts as UTF-16, but is damaged or cut short".into())
}

fn is_json_lines(name: &str, text: &str) -> bool {
    let first = text.trim_start().lines().next().unwrap_or_default();
    let name = name.to_lowercase();
    name.ends_with(".jsonl") || name.ends_with(".ndjson") || serde_json::from_str::<Map<_, _>>(first).is_ok()
}

/// Those that are not blank. Files that were joined with `cat` have a byte order mark where each began.
fn lines(text: &str) -> Vec<Range<usize>> {
    let lines = text.lines().map(|line| line.trim_start_matches(BYTE_ORDER_MARK).trim());
    let start = |line: &str| line.as_ptr().addr() - text.as_ptr().addr();
    lines.filter(|line| !line.is_empty()).map(|line| start(line)..start(line) + line.len()).collect()
}

/// The objects of a text that is one JSON array of them, as data sets are often saved.
fn json_array(text: &str) -> Option<Vec<Range<usize>>> {
    let (mut places, mut rest) = (Vec::new(), text.trim_start().strip_prefix('[')?);
    loop {
        rest = Some(rest.trim_start()).filter(|rest| rest.starts_with('{'))?;
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<serde::de::IgnoredAny>();
        values.next()?.ok()?;
        let start = text.len() - rest.len();
        places.push(start..start + values.byte_offset());
        rest = rest[values.byte_offset()..].trim_start();
        match rest.strip_prefix(',') {
            Some(more) => rest = more,
            None => return (rest.trim_end() == "]").then_some(places),
        }
    }
}

fn record(line: &str) -> Result<Document> {
    let mut record: Map<String, Value> = serde_json::from_str(line).context("not a JSON object")?;
    match (record.remove("messages"), record.remove("text")) {
        (Some(Value::Array(mut messages)), _) => {
            for message in &mut messages {
                message["role"] =
                    message["role"].as_str().context("a message has no `role`")?.trim().to_lowercase().into();
                parse_arguments(message);
            }
            let tools = record.get("tools").and_then(Value::as_array).cloned().unwrap_or_default();
            Ok(Document::Chat { messages, tools })
        }
        (_, Some(Value::String(text))) => Ok(Document::Text(text + "\n\n")),
        _ => bail!("there is no `text` string and no `messages` list"),
    }
}

/// OpenAI's logs hold a tool call's arguments as a string of JSON, and templates want the object.
fn parse_arguments(message: &mut Value) {
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments")
            && let Some(parsed) = arguments.as_str().and_then(|text| serde_json::from_str(text).ok())
        {
            *arguments = Value::Object(parsed);
        }
    }
}

fn paragraphs(text: &str) -> Vec<Range<usize>> {
    let (mut places, mut start) = (Vec::new(), 0);
    while start < text.len() {
        let [least, most] = [1, 2].map(|times| text.ceil_char_boundary(start + times * DOCUMENT_BYTES));
        let end = text[least..most].find('\n').map_or(most, |end| least + end + 1);
        places.push(start..end);
        start = end;
    }
    places
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, bytes: &[u8]) -> Result<Vec<Document>> {
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join(name), bytes)?;
        let file = TextFile::read(&folder.path().join(name))?;
        Ok((0..file.count()).map(|index| file.document(index)).collect())
    }

    #[test]
    fn every_way_of_saving_reads_the_same() {
        let chat = r#"{"messages": [{"role": "user", "content": "Grüße 🌊"}]}"#;
        for text in ["Zwölf Boxkämpfer\n海 🌊\n".to_owned(), format!("{{\"text\": \"海\"}}\n\n{chat}\n")] {
            let expected = read("a.txt", text.as_bytes()).unwrap();
            let windows = text.replace('\n', "\r\n");
            for text in [windows.clone(), format!("\u{feff}{windows}")] {
                let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
                let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
                for bytes in [text.as_bytes(), &little, &big] {
                    assert_eq!(read("a.txt", bytes).unwrap(), expected);
                }
            }
        }
    }

    #[test]
    fn records_read_the_same_joined_in_an_array_or_with_other_capitals() {
        let (text, chat) = (r#"{"text": "a"}"#, r#"{"messages": [{"role": "user", "content": "b"}]}"#);
        let expected = read("a.jsonl", format!("{text}\n{chat}").as_bytes()).unwrap();
        assert!(matches!(expected[..], [Document::Text(_), Document::Chat { .. }]));
        for saved in [
            format!("\n\u{feff}{text}\n \n\u{feff}{}\n", chat.replace("user", "User")),
            format!("[{text},{chat}]"),
            format!("[\n  {text},\n  {}\n]\n", chat.replace(", ", ",\n")),
        ] {
            assert_eq!(read("a.jsonl", saved.as_bytes()).unwrap(), expected, "{saved}");
        }
        let prose = format!("[{text}] is a list.");
        assert_eq!(read("a.txt", prose.as_bytes()).unwrap(), [Document::Text(prose)]);
        let others = r#"[{"instruction": "Count.", "output": "1 2 3"}]"#;
        assert_eq!(read("a.json", others.as_bytes()).unwrap(), [Document::Text(others.into())]);
    }

    #[test]
    fn bad_files_are_named_with_their_cause() {
        let cases: [(&str, &[u8], &str); 7] = [
            ("a.txt", b" \n", "holds no text"),
            ("a.txt", b"caf\xe9 au lait", "byte 3"),
            ("a.txt", b"GGUF\x03\0\0\0", "not text"),
            ("a.txt", b"\xff\xfea\0b", "cut short"),
            ("a.txt", b"{\"text\": \"a\"}\n{\"text\": \"b", "line 2: not a JSON object"),
            ("a.jsonl", b"{\"body\": \"a\"}", "line 1: there is no `text`"),
            ("a.jsonl", b"{\"messages\": [3]}", "no `role`"),
        ];
        for (name, bytes, cause) in cases {
            let error = read(name, bytes).unwrap_err().to_string();
            assert!(error.contains(name) && error.contains(cause) && error.contains("\nhint: "), "{error}");
        }
    }

    #[test]
    fn cutting_plain_text_loses_nothing() {
        let mut random = fastrand::Rng::with_seed(1);
        for alphabet in [&['a', 'é', '海', '\n'][..], &['海', '🌊']] {
            let text: String = (0..30_000).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let places = paragraphs(&text);
            assert!(places.len() > 3 && places.into_iter().map(|place| &text[place]).collect::<String>() == text);
        }
    }

    #[test]
    fn arguments_given_as_a_string_become_an_object() {
        let line =
            r#"{"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{\"n\": 1}"}}]}]}"#;
        let Document::Chat { messages, .. } = record(line).unwrap() else { panic!("not a chat") };
        assert_eq!(messages[0]["tool_calls"][0]["function"]["arguments"]["n"], 1);
    }
}
