//! Reads text as people save it: plain or JSON records, with any line ends, or Parquet.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{fs, io};

use qconv_error::{Error, Result, bail, ensure, error};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::encoder::BYTES_PER_TOKEN;
use super::parquet;
use super::records::{self, Document};

/// Plain text is cut into documents of about this many bytes, so that a part of a large file can be tokenized.
const DOCUMENT_BYTES: usize = 8192;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// So that a small amount is still chosen from many records.
const SMALLEST_SAMPLE: usize = 1 << 20;

/// How much to read of what is not read whole: a Parquet file's rows, and a dataset's files.
#[derive(Clone, Copy, Debug)]
pub struct Amount {
    pub(super) bytes: usize,
    pub(super) records: usize,
    /// From all over a file, and not from its start.
    pub(super) is_spread: bool,
}

impl Amount {
    pub fn to_calibrate(tokens: usize) -> Self {
        Self { bytes: tokens.saturating_mul(BYTES_PER_TOKEN).max(SMALLEST_SAMPLE), records: 0, is_spread: true }
    }

    /// From the start, with at least so many records.
    pub(super) fn at_start(tokens: usize, records: usize) -> Self {
        Self { records, is_spread: false, ..Self::to_calibrate(tokens) }
    }

    /// Whether these first files of a dataset hold it.
    pub fn is_in(self, paths: &[PathBuf]) -> Result<bool> {
        TextFile::read_parts("", paths, self).map(|file| self.is_met(&file.text, file.count()))
    }

    pub(super) fn is_met(self, text: &str, records: usize) -> bool {
        text.len() >= self.bytes && records >= self.records
    }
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
    pub fn read(path: &Path, amount: Amount) -> Result<Self> {
        let text = if parquet::is_parquet(path) { parquet::read(path, amount)? } else { read_text(path)? };
        Self::parse(path.display().to_string(), text)
    }

    /// As many of a dataset's files as hold the amount, as one. They are all of one kind.
    pub fn read_parts(name: &str, paths: &[PathBuf], amount: Amount) -> Result<Self> {
        let Some((first, others)) = paths.split_first() else { bail!("`{name}` has not been fetched") };
        let mut all = Self { name: name.into(), ..Self::read(first, amount)? };
        for path in others {
            if amount.is_met(&all.text, all.count()) {
                break;
            }
            let bytes = amount.bytes.saturating_sub(all.text.len());
            let part =
                Self::read(path, Amount { bytes, records: amount.records.saturating_sub(all.count()), ..amount })?;
            ensure!(
                part.has_records == all.has_records,
                "`{}` is not of the kind of the dataset's first file",
                part.name,
                hint = "name one file, as in `hf:owner/name:FILE`"
            );
            let offset = all.text.len();
            all.places.extend(part.places.iter().map(|place| offset + place.start..offset + place.end));
            all.text += &part.text;
        }
        Ok(all)
    }

    pub fn parse(name: String, text: String) -> Result<Self> {
        if text.trim().is_empty() {
            bail!("`{name}` holds no text", hint = "give a file of plain text or JSON records");
        }
        if !is_json(&name, &text) {
            return Ok(Self { has_records: false, places: paragraphs(&text), name, text });
        }
        let at_line = |at: usize, cause: Error| cause.context(format_args!("`{name}`, line {}", line_of(&text, at)));
        let mut reader = JsonReader { text: &text, at: 0 };
        let places = reader.records().map_err(|cause| {
            let hint = "correct the JSON. If it is meant as plain text, make it the `text` of a record";
            at_line(reader.at, error!("this is not valid JSON: {cause}", hint = hint))
        })?;
        ensure!(!places.is_empty(), "`{name}` holds no records", hint = records::HINT);
        for place in &places {
            record(&text[place.clone()])
                .map_err(|cause| at_line(place.start, error!("{cause}", hint = records::HINT)))?;
        }
        Ok(Self { has_records: true, places, name, text })
    }

    pub fn count(&self) -> usize {
        self.places.len()
    }

    pub fn document(&self, index: usize) -> Document {
        let text = &self.text[self.places[index].clone()];
        if self.has_records { record(text).expect("every record was checked") } else { Document::Text(text.into()) }
    }
}

/// A file in UTF-8 or in what its byte order mark names, without that mark and with `\n` for every line end.
pub fn read_text(path: &Path) -> Result<String> {
    const HINT: &str = "save it as UTF-8 text";
    let name = path.display();
    let hint = "give the path of a text file, or hf:owner/name for a dataset";
    let bytes = read_bytes(path).map_err(|error| error!("cannot read `{name}`: {error}", hint = hint))?;
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!text.contains('\0'), "`{name}` is not text: it holds NUL characters", hint = HINT);
    if is_malformed {
        let line = line_of(&text, text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
        bail!("`{name}`, line {line}: this is not valid {}", encoding.name(), hint = HINT);
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() })
}

/// A pipe gives its bytes only once, and a job reads its text for several purposes.
fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    static PIPED: Mutex<BTreeMap<PathBuf, Vec<u8>>> = Mutex::new(BTreeMap::new());
    if path.is_file() {
        return fs::read(path);
    }
    let mut piped = PIPED.lock().unwrap_or_else(PoisonError::into_inner);
    if !piped.contains_key(path) {
        piped.insert(path.into(), fs::read(path)?);
    }
    Ok(piped[path].clone())
}

fn line_of(text: &str, at: usize) -> usize {
    1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count()
}

/// Files that were joined with `cat` have a byte order mark where each began.
fn is_blank(c: char) -> bool {
    c.is_whitespace() || c == BYTE_ORDER_MARK
}

/// A file that begins like records counts even if it is broken later on, so that it cannot pass for plain text.
fn is_json(name: &str, text: &str) -> bool {
    let name = name.to_lowercase();
    let start: String = text.chars().filter(|&c| !is_blank(c)).take(4).collect();
    [".json", ".jsonl", ".ndjson"].iter().any(|extension| name.ends_with(extension))
        || start.trim_start_matches('[').starts_with("{\"")
        || start.starts_with('[') && serde_json::from_str::<IgnoredAny>(text).is_ok()
}

fn record(text: &str) -> Result<Document> {
    records::document(serde_json::from_str(text)?)
}

/// Finds the records in JSON without holding more than one of them.
#[derive(Clone, Copy)]
struct JsonReader<'a> {
    text: &'a str,
    /// After an error, this is on the line at fault.
    at: usize,
}

impl JsonReader<'_> {
    /// Those that follow one another, as in JSON Lines, and those in arrays. An array of messages is one record.
    fn records(&mut self) -> Result<Vec<Range<usize>>> {
        let mut places = Vec::new();
        while self.has_more() {
            let mut ahead = *self;
            let is_chat = ahead.take('[') && ahead.value::<Value>().is_ok_and(|first| records::is_message(&first));
            if is_chat || !self.take('[') {
                places.push(self.place()?);
            } else if !self.take(']') {
                places.push(self.place()?);
                while self.take(',') {
                    places.push(self.place()?);
                }
                ensure!(self.take(']'), "expected `,` or `]`");
            }
        }
        Ok(places)
    }

    fn has_more(&mut self) -> bool {
        self.at = self.text.len() - self.text[self.at..].trim_start_matches(is_blank).len();
        self.at < self.text.len()
    }

    fn take(&mut self, punctuation: char) -> bool {
        let is_next = self.has_more() && self.text[self.at..].starts_with(punctuation);
        self.at += usize::from(is_next);
        is_next
    }

    fn place(&mut self) -> Result<Range<usize>> {
        self.has_more();
        let start = self.at;
        self.value::<IgnoredAny>().map(|_| start..self.at)
    }

    fn value<T: DeserializeOwned>(&mut self) -> Result<T> {
        let rest = &self.text[self.at..];
        let mut values = serde_json::Deserializer::from_str(rest).into_iter();
        match values.next() {
            Some(Ok(value)) => {
                self.at += values.byte_offset();
                Ok(value)
            }
            Some(Err(error)) => {
                self.at += rest.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum::<usize>();
                // Its own position counts from the start of this value.
                bail!("{}", error.to_string().split(" at line ").next().unwrap_or_default())
            }
            None => bail!("the file ends too early"),
        }
    }
}

fn paragraphs(text: &str) -> Vec<Range<usize>> {
    let mut places = Vec::new();
    let mut start = 0;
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
        fs::write(folder.path().join(name), bytes)?;
        let file = TextFile::read(&folder.path().join(name), Amount::to_calibrate(0))?;
        Ok((0..file.count()).map(|index| file.document(index)).collect())
    }

    #[test]
    fn every_way_of_saving_reads_the_same() {
        let chat = r#"{"messages": [{"role": "user", "content": "Grüße 🌊"}]}"#;
        for text in ["Zwölf Boxkämpfer\n海 🌊\n".to_owned(), format!("{{\"text\": \"海\"}}\n\n{chat}\n")] {
            let expected = read("a.txt", text.as_bytes()).unwrap();
            let windows = text.replace('\n', "\r\n");
            let marked = format!("\u{feff}{windows}");
            let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [windows.as_bytes(), marked.as_bytes(), &little, &big] {
                assert_eq!(read("a.txt", bytes).unwrap(), expected);
            }
        }
    }

    #[test]
    fn records_read_the_same_as_lines_or_arrays_under_any_name() {
        let shapes = [
            serde_json::json!({"text": "a], [\n"}),
            serde_json::json!({"instruction": "Count.", "input": "", "output": "1 2 3"}),
            serde_json::json!({"conversations": [{"from": "human", "value": "b"}]}),
            serde_json::json!({"prompt": "{\"c\"", "completion": "海"}),
        ];
        let mut random = fastrand::Rng::with_seed(2);
        for round in 0..50 {
            let records: Vec<Value> = (0..random.usize(1..6)).map(|_| shapes[random.usize(..4)].clone()).collect();
            let mut saved = String::new();
            for group in records.chunks(random.usize(1..6)) {
                let value = if group.len() == 1 && random.bool() { group[0].clone() } else { group.into() };
                saved += &if random.bool() { format!("{value}") } else { format!("{value:#}") };
                saved += ["\n", "\r\n \n", "\n\u{feff}", "\n[]\n"][random.usize(..4)];
            }
            let expected: Vec<_> = records.into_iter().map(|record| records::document(record).unwrap()).collect();
            assert_eq!(read(["a.json", "a.jsonl", "a.txt"][round % 3], saved.as_bytes()).unwrap(), expected, "{saved}");
        }
    }

    #[test]
    fn a_list_of_messages_is_one_chat_and_a_list_of_strings_is_texts() {
        let chat = r#"[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]"#;
        let expected = record(&format!(r#"{{"messages": {chat}}}"#)).unwrap();
        for saved in [format!("{chat}\n{chat}"), format!("[{chat}, {chat}]")] {
            assert_eq!(read("a", saved.as_bytes()).unwrap(), [expected.clone(), expected.clone()]);
        }
        assert_eq!(read("a", br#"["a", "b"]"#).unwrap(), ["a\n\n", "b\n\n"].map(|text| Document::Text(text.into())));
    }

    #[test]
    fn prose_that_begins_with_a_bracket_is_plain_text() {
        for prose in ["[1] A footnote.", "[package]\nname = 1", "{{Infobox}} Paris", "[\"Hello\", he said.]"] {
            assert_eq!(read("a.txt", prose.as_bytes()).unwrap(), [Document::Text(prose.into())]);
        }
    }

    #[test]
    fn bad_files_are_named_with_their_cause() {
        let cases: [(&str, &[u8], &str); 14] = [
            ("a.txt", b" \n", "holds no text"),
            ("a.txt", b"one\ncaf\xe9 au lait", "line 2: this is not valid UTF-8"),
            ("a.txt", b"GGUF\x03\0\0\0", "not text"),
            ("a.txt", b"a\0b\0", "not text"),
            ("a.txt", b"\xff\xfea\0b", "not valid UTF-16"),
            ("a.txt", b"{\"text\": \"a\"}\n{\"text\": \"b", "line 2: this is not valid JSON"),
            ("a.txt", b"[\n{\"text\": \"a\"},\n{\n\"text\": b}]", "line 4: this is not valid JSON: expected value\n"),
            ("a.txt", b"[{\"text\": \"a\"},", "ends too early"),
            ("a.txt", b"[{\"text\": \"a\"}", "expected `,` or `]`"),
            ("a.txt", b"[1, 2]", "`1` is not a record"),
            ("a.txt", b"{\n \"data\": [{\"text\": \"a\"}]\n}", "line 1: a record with `data` is of no known kind"),
            ("a.json", b"[]", "holds no records"),
            ("a.json", b"Hello", "not valid JSON"),
            ("a.jsonl", b"{\"text\": \"a\"}\n\n{\"messages\": [3]}", "line 3: a message"),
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
}
