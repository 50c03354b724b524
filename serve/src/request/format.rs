//! What an answer must be: JSON of a schema, or the text of a regular expression or a grammar.

use qconv_error::ensure;
use serde_json::{Value, json};

use super::{Field, Result};

type Reader = fn(&Field) -> Result<Language>;

/// The fields of llama.cpp, vLLM, SGLang and TabbyAPI. A dot leads into an object.
const FIELDS: [(&str, Reader); 15] = [
    ("json_schema", bare_schema),
    ("guided_json", bare_schema),
    ("structured_outputs.json", bare_schema),
    ("structured_outputs.json_object", |_| Ok(Language::any_object())),
    ("regex", regex),
    ("regex_pattern", regex),
    ("guided_regex", regex),
    ("structured_outputs.regex", regex),
    ("guided_choice", choice),
    ("structured_outputs.choice", choice),
    ("grammar", grammar),
    ("grammar_string", grammar),
    ("guided_grammar", grammar),
    ("structured_outputs.grammar", grammar),
    ("ebnf", grammar),
];

/// Where Responses and Messages have their formats.
pub(super) const DIALECT_PATHS: [&str; 3] = ["text.format", "output_config.format", "output_format"];

/// Where every dialect takes a format.
pub(super) fn paths() -> impl Iterator<Item = &'static str> {
    FIELDS.into_iter().map(|(path, _)| path).chain(["response_format"])
}

/// Their other demands on a reply, each with what to do instead.
const UNSUPPORTED: [(&str, &str); 16] = [
    ("structural_tag", "use strict tools"),
    ("structured_outputs.structural_tag", "use strict tools"),
    ("grammar_lazy", "use a grammar for the whole answer"),
    ("allowed_token_ids", "use `logit_bias` or a grammar"),
    ("allowed_tokens", "use `logit_bias` or a grammar"),
    ("guided_decoding", "use `structured_outputs`"),
    ("banned_token_ids", "use `logit_bias`"),
    ("suppress_tokens", "use `logit_bias`"),
    ("bad_words", "use `logit_bias`"),
    ("banned_strings", "use `logit_bias`"),
    ("banned_tokens", "use `logit_bias`"),
    ("custom_token_bans", "use `logit_bias`"),
    ("stop_regex", "use `stop`"),
    ("min_tokens", "use `ignore_eos` with `max_tokens`"),
    ("min_new_tokens", "use `ignore_eos` with `max_tokens`"),
    ("min_length", "use `ignore_eos` with `max_tokens`"),
];

/// A set of texts.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Language {
    /// With `strict`, a keyword that cannot be enforced is an error.
    Json {
        schema: Value,
        strict: bool,
    },
    /// It matches the whole text.
    Regex(String),
    Choice(Vec<String>),
    /// In GBNF or Lark.
    Grammar(String),
}

impl Language {
    fn any_object() -> Self {
        Self::Json { schema: json!({"type": "object"}), strict: true }
    }

    fn looseness(&self) -> u8 {
        match self {
            Self::Json { schema, .. } if *schema == json!({}) => 3,
            _ if *self == Self::any_object() => 2,
            Self::Json { strict: false, .. } => 1,
            _ => 0,
        }
    }

    /// Whether `looser` adds nothing to this.
    fn implies(&self, looser: &Self) -> bool {
        match (self, looser) {
            (_, Self::Json { schema, .. }) if *schema == json!({}) => true,
            (Self::Json { schema, .. }, Self::Json { schema: other, .. }) => {
                schema == other || *looser == Self::any_object()
            }
            _ => self == looser,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Format {
    pub language: Language,
    /// Where the request has it.
    pub field: String,
}

impl Format {
    /// `own` is the dialect's field, which is `strict` unless it says otherwise. Every dialect takes the others' too.
    pub fn read(request: &Field, own: &Field, strict: bool) -> Result<Option<Self>> {
        refuse_unsupported(request)?;
        let mut formats = Vec::new();
        for (path, reader) in FIELDS {
            let field = request.at(path);
            if !field.is_blank() {
                formats.push(Self::of(&field, reader(&field)?));
            }
        }
        formats.extend(match own.is_absent() {
            true => Self::typed(&request.get("response_format"), false)?,
            false => Self::typed(own, strict)?,
        });
        // Clients give one format under several servers' names, or fill the others with what says least.
        formats.sort_by_key(|format| format.language.looseness());
        let mut formats = formats.into_iter();
        let Some(first) = formats.next() else { return Ok(None) };
        match formats.find(|other| !first.language.implies(&other.language)) {
            Some(other) => {
                let feature = format!("a second format beside `{}`", first.field);
                Err(Field::named(&other.field).unsupported(&feature, "give one of them"))
            }
            None => Ok(Some(first)),
        }
    }

    fn of(field: &Field, language: Language) -> Self {
        Self { language, field: field.path.clone() }
    }

    /// An object with a `type`. Only chat completions put the schema one level down.
    fn typed(format: &Field, strict: bool) -> Result<Option<Self>> {
        if format.object()?.is_none() {
            return Ok(None);
        }
        let settings = format.inner("json_schema");
        let schema = settings.get("schema");
        let strict = settings.get("strict").flag()?.unwrap_or(strict);
        Ok(match format.get("type").required_text()? {
            "text" => None,
            "json_object" if schema.is_absent() => Some(Self::of(format, Language::any_object())),
            "json_object" | "json_schema" => {
                let object = schema.object()?.ok_or_else(|| schema.invalid("is required"))?;
                Some(Self::of(&schema, Language::Json { schema: object.clone().into(), strict }))
            }
            _ => return Err(format.get("type").invalid("must be text, json_object or json_schema")),
        })
    }
}

fn refuse_unsupported(request: &Field) -> Result<()> {
    for (path, hint) in UNSUPPORTED {
        let field = request.at(path);
        let is_met = path.starts_with("min_") && request.value["ignore_eos"] == true;
        ensure!(field.is_blank() || is_met, field.unsupported("a limit on the reply's tokens", hint));
    }
    Ok(())
}

/// vLLM's clients may send it as JSON text.
fn bare_schema(field: &Field) -> Result<Language> {
    let schema = match field.value {
        Value::String(text) => serde_json::from_str(text).ok(),
        other => Some(other.clone()),
    };
    let schema = schema.filter(Value::is_object).ok_or_else(|| field.invalid("must be an object"))?;
    Ok(Language::Json { schema, strict: false })
}

fn regex(field: &Field) -> Result<Language> {
    Ok(Language::Regex(field.required_text()?.into()))
}

fn choice(field: &Field) -> Result<Language> {
    field.items()?.map(|item| Ok(item.required_text()?.to_owned())).collect::<Result<_>>().map(Language::Choice)
}

fn grammar(field: &Field) -> Result<Language> {
    Ok(Language::Grammar(field.required_text()?.into()))
}
