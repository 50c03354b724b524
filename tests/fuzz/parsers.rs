//! Feeds libFuzzer's inputs to the parser that `PARSER` names, in the folder that `run` has prepared.

#![no_main]

// The parser is private to its crate, and needs nothing else of it.
#[allow(dead_code, unused_imports)]
#[path = "../../serve/src/reply/mod.rs"]
mod reply;

use std::io::Write;
use std::sync::LazyLock;
use std::{env, fs};

use qconv_convert::gguf::Gguf;
use qconv_convert::{GgufModel, Imatrix};
use qconv_format::{Artifact, MODEL_FILES, TensorSource};
use reply::{Delta, Enforced, Finish, ReasoningSplitter, ReplyParser, ToolCallParser};
use serde_json::{Value, json};

static PARSER: LazyLock<fn(&[u8])> = LazyLock::new(|| match env::var("PARSER").as_deref() {
    Ok("manifest") => manifest,
    Ok("gguf") => gguf,
    Ok("gguf_model") => gguf_model,
    Ok("imatrix") => imatrix,
    Ok("reply") => reply,
    other => panic!("PARSER is {other:?}"),
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| PARSER(bytes));

/// Whatever opens can be read to its end.
fn manifest(bytes: &[u8]) {
    fs::write("artifact/qconv.json", bytes).unwrap();
    let Ok(artifact) = Artifact::open("artifact") else { return };
    assert!(artifact.manifest().bits_per_weight() <= 32.0);
    for spec in artifact.architecture().tensors() {
        assert_eq!(artifact.read(&spec).unwrap().len(), spec.bytes(artifact.dtype(&spec)));
    }
}

fn gguf(bytes: &[u8]) {
    for tensor in Gguf::parse(bytes).iter().flat_map(|file| file.tensors.values()) {
        let elements = tensor.shape.iter().product();
        assert!(tensor.data().is_none_or(|(dtype, data)| data.len() == dtype.row_bytes(elements)));
    }
}

/// The input is a header, and the weights after it are zeros. It is tried as a model and as the projector of one.
fn gguf_model(bytes: &[u8]) {
    let mut file = fs::File::create("input.gguf").unwrap();
    file.write_all(bytes).and_then(|()| file.set_len(64 << 20)).unwrap();
    let open = |name: &str| GgufModel::open(name.as_ref(), &Default::default());
    let as_projector = |error| {
        if !bytes.windows(5).any(|word| word == b"clip.") {
            return Err(error);
        }
        let mut model = open("seeing.gguf").unwrap();
        model.add_projector("input.gguf".as_ref(), &Default::default()).map(|()| model)
    };
    let Ok(model) = open("input.gguf").or_else(as_projector) else { return };
    for spec in model.architecture().tensors() {
        let last_row = model.read_rows(&spec, spec.rows() - 1..spec.rows()).unwrap();
        assert_eq!(last_row.len(), model.dtype(&spec).row_bytes(spec.columns()));
    }
    for name in MODEL_FILES.iter().filter(|name| name.ends_with(".json")) {
        assert!(model.file(name).ok().flatten().is_none_or(|json| serde_json::from_slice::<Value>(&json).is_ok()));
    }
}

fn imatrix(bytes: &[u8]) {
    fs::write("imatrix.gguf", bytes).unwrap();
    let Ok(imatrix) = Imatrix::read("imatrix.gguf") else { return };
    for entry in imatrix.entries.values() {
        assert!(entry.columns() > 0 && entry.sums.len() == entry.columns() * entry.counts.len());
    }
    assert!(imatrix.entries.values().map(|entry| 4 * entry.sums.len()).sum::<usize>() <= bytes.len());
}

/// The reply is the same in any pieces, and the calls of one that says it made calls can be run.
fn reply(bytes: &[u8]) {
    let [options, text @ ..] = bytes else { return };
    let properties = json!({"text": {"type": "string"}, "count": {"type": "integer"}});
    let tools = [json!({"function": {"name": "f", "parameters": {"properties": properties}}})];
    let enforced = if options & 2 == 0 { Enforced::Schema } else { Enforced::Nothing };
    let calls = ToolCallParser::new(tools.into(), options & 1 == 0, vec![enforced]);
    let reasoning = ReasoningSplitter::after(if options & 4 == 0 { "assistant\n" } else { "<think>\n" });
    let parser = ReplyParser::new(Some(reasoning), Some(calls), &[]);
    let [whole, in_pieces] = [usize::MAX, 1 + usize::from(options >> 5)].map(|size| {
        let mut parser = parser.clone();
        let mut reply = Delta::default();
        for piece in text.chunks(size).map(Some).chain([None]) {
            if reply.finish.is_none() {
                reply.append(match piece {
                    Some(piece) => parser.push(piece),
                    None => parser.finish(Finish::Stop),
                });
            }
        }
        reply.tool_calls.iter_mut().for_each(|call| call.id.clear());
        reply
    });
    assert_eq!(whole, in_pieces);
    for call in whole.tool_calls.iter().filter(|_| whole.finish == Some(Finish::ToolCalls)) {
        assert!(serde_json::from_str(&call.arguments).is_ok_and(|arguments: Value| arguments.is_object()), "{call:?}");
    }
}
