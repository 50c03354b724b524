//! The text that a publisher adds to the model card.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use qconv_error::{Result, ensure, invalid};
use qconv_format::{cannot_read, holds_private_key};

const MAX_BYTES: u64 = 1 << 20;

/// Markdown, with the line ends of the rest of the card.
pub fn read_card_text(path: &Path) -> Result<String> {
    let shown = path.display();
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(cannot_read(path, "give --card-text a Markdown file"))?;
    let refusal = |fault: &str, hint: &str| invalid!("`{shown}` {fault}", hint = hint);
    ensure!(bytes.len() as u64 <= MAX_BYTES, refusal("is larger than 1 MiB", "give --card-text a Markdown file"));
    ensure!(!holds_private_key(&bytes), refusal("holds a private key", "take the key out of the text"));
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| refusal("is not UTF-8 text", "save it as UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut lines = text.trim_start().lines().map(str::trim_end);
    let starts_header = lines.next() == Some("---") && lines.next().is_some_and(|line| line.contains(':'));
    ensure!(
        !(starts_header && lines.any(|line| line == "---")),
        refusal(
            "starts with a YAML header, and the card already has one",
            "remove it; --license and --base-model set what the card's own header says"
        )
    );
    Ok(text)
}
