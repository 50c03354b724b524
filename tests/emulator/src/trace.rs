//! What the emulator tells the outside: JSON lines in `EMULATED_TRACE`, and explanations on stderr.

use std::{
    env,
    fmt::Arguments,
    fs::File,
    io::{Write, stderr},
    sync::LazyLock,
};

static FILE: LazyLock<Option<File>> = LazyLock::new(|| {
    let path = env::var_os("EMULATED_TRACE").filter(|path| !path.is_empty())?;
    let file = File::options().create(true).append(true).open(&path);
    file.inspect_err(|error| explain(&format!("cannot open the trace {}: {error}", path.display()))).ok()
});

pub fn is_on() -> bool {
    FILE.is_some()
}

/// Appends an event. `fields` is the inside of a JSON object.
pub fn record(event: &str, device: usize, fields: Arguments) {
    let Some(mut file) = FILE.as_ref() else { return };
    // One write to a line, so that threads and processes can share the file.
    let line = format!("{{\"event\":\"{event}\",\"device\":{device},{fields}}}\n");
    if let Err(error) = file.write_all(line.as_bytes()) {
        explain(&format!("cannot write the trace: {error}"));
    }
}

/// Text as a JSON string.
pub fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' | ..' ' => format!("\\u{:04x}", c as u32),
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

pub fn explain(message: &str) {
    // Unlike `eprintln!`, this cannot panic.
    let _ = stderr().write_all(format!("emulator: {message}\n").as_bytes());
}
