//! The tokenizer and chat template of a synthetic model.

use qconv_format::{Family, QWEN2_WORDS, QWEN35_WORDS};
use serde_json::{Map, Value, json};

use crate::export::LLAMA3_WORDS;

const SPECIAL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];

const TEMPLATE: &str = r#"{%- for tool in tools or [] -%}
    {{- "<|im_start|>tools\n" ~ (tool | tojson) ~ "<|im_end|>\n" -}}
{%- endfor -%}
{%- for turn in messages -%}
    {{- "<|im_start|>" ~ turn.role ~ "\n" ~ (turn.content or "") -}}
    {%- for call in turn.tool_calls or [] -%}
        {{- call.function | tojson -}}
    {%- endfor -%}
    {{- "<|im_end|>\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- "<|im_start|>assistant\n" -}}
{%- endif -%}
"#;

pub(super) fn file(name: &str, family: Family) -> Option<String> {
    match name {
        "tokenizer.json" => Some(tokenizer(family).to_string()),
        "tokenizer_config.json" => Some(json!({"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}).to_string()),
        "chat_template.jinja" => Some(TEMPLATE.to_owned()),
        _ => None,
    }
}

/// Byte-level BPE spells printable bytes as themselves, and the others as the characters from U+0100 on.
fn byte_characters() -> impl Iterator<Item = char> {
    let mut stand_ins = '\u{100}'..;
    (0..=u8::MAX).filter_map(move |byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff => Some(char::from(byte)),
        _ => stand_ins.next(),
    })
}

/// A byte's id is its value. The special tokens follow, then one merge, because llama.cpp wants at least one.
fn tokenizer(family: Family) -> Value {
    let tokens = byte_characters().map(String::from).chain(SPECIAL_TOKENS.map(String::from)).chain(["~~".into()]);
    let vocab: Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let added = SPECIAL_TOKENS.map(|token| {
        json!({
            "id": vocab[token], "content": token, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let split =
        json!({"type": "Split", "pattern": {"Regex": split_pattern(family)}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    json!({
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": ["~ ~"]},
    })
}

/// The family's own way to split words, so that a GGUF export can name it.
fn split_pattern(family: Family) -> &'static str {
    match family {
        Family::Qwen35 => QWEN35_WORDS,
        Family::Qwen3 | Family::Qwen2 => QWEN2_WORDS,
        Family::Llama => LLAMA3_WORDS,
    }
}
