//! `./qconv.toml`: which model a folder is about, and how to quantize and serve it.

mod command_line;
mod serve;
mod serve_schema;

use std::fmt::Display;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

pub use command_line::arguments;
use qconv_error::{Error, Result, bail, invalid};
use qconv_kernels::DType;
use qconv_quantize::{Codec, Effort, SetRule, parse_type, read_text};
use qconv_runtime::destination::RECIPE_FILE as FILE;
use qconv_runtime::location::{Location, expand_home};
use qconv_runtime::spelling::did_you_mean;
use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::arguments::{CalibrationText, Quantize};
use crate::output::note;
use crate::units::parse_size;

/// A qconv recipe. The options are those of `qconv quantize`, whose flags overrule them.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "qconv.toml", extend("not" = {"anyOf": [
    {"required": ["bits", "size"]}, {"required": ["bits", "type"]}, {"required": ["size", "type"]},
]}))]
pub struct RecipeFile {
    /// For pull, convert, calibrate and quantize: `owner/name[@revision]`, or a checkpoint folder.
    pub source: Option<String>,
    /// For the other commands. Without it they take what was last made from `source`.
    pub model: Option<String>,
    /// The quantized artifact's folder.
    output: Option<PathBuf>,
    /// Bits per weight of the language model. A list makes a ladder.
    bits: Option<OneOrMore<f64>>,
    /// Bytes of the language model, such as "16GiB". A list makes a ladder.
    size: Option<OneOrMore<Size>>,
    /// One type for every large matrix.
    #[serde(rename = "type")]
    #[schemars(with = "Option<String>", extend("enum" = Vec::from_iter(DType::made())))]
    dtype: Option<Parsed<TypeName>>,
    /// The family of types that a size is met with.
    #[schemars(with = "Option<String>", extend("enum" = ["gguf", "trellis"]))]
    codec: Option<Parsed<Codec>>,
    /// "REGEX=TYPE" for the matrices whose GGUF name matches. The last match wins.
    #[schemars(with = "Option<Vec<String>>")]
    set: Option<Vec<Parsed<SetRule>>>,
    /// Texts to mix in equal shares: files, datasets as `hf:owner/name`, `built-in` and `generated`.
    calibration: Option<Vec<PathBuf>>,
    /// How many tokens to calibrate on.
    calibration_tokens: Option<NonZeroU32>,
    /// One length for every calibration sequence.
    calibration_length: Option<NonZeroU32>,
    /// An importance matrix from `qconv calibrate` or llama-imatrix.
    imatrix: Option<PathBuf>,
    /// How hard rounding works.
    #[schemars(with = "Option<String>", extend("enum" = ["fast", "normal", "max"]))]
    effort: Option<Parsed<Effort>>,
    /// How many chunks of held-out text the closing evaluation scores.
    eval_chunks: Option<NonZeroU32>,
    /// A PEFT LoRA adapter to merge into the source.
    pub adapter: Option<String>,
    /// The model to take the MTP head from.
    mtp_from: Option<String>,
    /// The model to take the vision tower from.
    vision_from: Option<String>,
    /// The flags of `qconv serve`. The command line and the environment overrule them.
    #[serde(default, skip_serializing)]
    #[schemars(schema_with = "serve_schema::schema")]
    serve: toml::Table,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a number, a size in quotes such as \"16GiB\", or a list of them")]
#[schemars(inline)]
enum OneOrMore<T> {
    One(T),
    More(#[schemars(length(min = 1))] Vec<T>),
}

impl<T> OneOrMore<T> {
    fn all(&self) -> &[T] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::More(more) => more,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum Size {
    Bytes(u64),
    Text(String),
}

struct TypeName(DType);

impl std::str::FromStr for TypeName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse_type(text).map(Self)
    }
}

/// A string that is read as the flag of the same name is.
struct Parsed<T>(T);

impl<'de, T: std::str::FromStr<Err = Error>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parsed = String::deserialize(deserializer)?.trim().parse();
        parsed.map(Self).map_err(|Error { message, hint, .. }| {
            D::Error::custom(Vec::from_iter([message].into_iter().chain(hint)).join("; "))
        })
    }
}

fn wrong(cause: impl Display, hint: impl Display) -> Error {
    invalid!("{FILE}: {cause}", hint = hint)
}

fn top_level_keys() -> Vec<String> {
    let schema = schemars::schema_for!(RecipeFile);
    schema.as_value()["properties"].as_object().into_iter().flatten().map(|(key, _)| key.clone()).collect()
}

/// Names the line and its key. toml's own message would quote the whole line, which may hold an API key.
fn explain(error: &toml::de::Error, text: &str) -> Error {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let index = before.matches('\n').count();
    let key = text.lines().nth(index).and_then(|line| line.split_once('=')).map(|(key, _)| key.trim());
    let key = key.filter(|key| key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)));
    let column = before.chars().rev().take_while(|&c| c != '\n').count();
    let place = format!("line {}, column {}", index + 1, column + 1);
    let Some((unknown, _)) = error.message().strip_prefix("unknown field `").and_then(|rest| rest.split_once('`'))
    else {
        let hint = match before.rsplit('\n').next().is_some_and(|line| line.contains('\\')) {
            true => r"put a path with backslashes in single quotes, as in `source = 'C:\models\mine'`",
            false => r#"write lines such as `source = "owner/name"`, `bits = 4.5` and `set = ["attn_v=q8_0"]`"#,
        };
        return wrong(
            format_args!("{place}{}: {}", key.map(|key| format!(", `{key}`")).unwrap_or_default(), error.message()),
            hint,
        );
    };
    let cause = format!("{place}: unknown field `{unknown}`");
    if unknown == serve::DEFAULTS {
        return wrong(cause, "call that table `[serve.defaults]`");
    }
    if serve::Definition::new().keys().any(|(key, _)| key == unknown) {
        return wrong(cause, "that is a setting of the server; put a line `[serve]` above it");
    }
    let keys = top_level_keys();
    let nearest = did_you_mean(unknown, keys.iter().map(String::as_str));
    let plain = Vec::from_iter(keys.into_iter().filter(|key| key != "serve")).join(", ");
    wrong(cause, format_args!("{nearest}The keys, which go in no table, are {plain}. The server's go under `[serve]`"))
}

fn count(value: Option<NonZeroU32>) -> Option<usize> {
    value.map(|value| value.get() as usize)
}

impl RecipeFile {
    /// An empty one if there is no file.
    pub fn read() -> Result<Self> {
        if Path::new(FILE).exists() { Self::parse(&read_text(Path::new(FILE))?) } else { Ok(Self::default()) }
    }

    fn parse(text: &str) -> Result<Self> {
        let recipe: Self = toml::from_str(text).map_err(|error| explain(&error, text))?;
        if [recipe.bits.is_some(), recipe.size.is_some(), recipe.dtype.is_some()].iter().filter(|&&set| set).count() > 1
        {
            bail!(wrong("`bits`, `size` and `type` each say how large the model is", "keep one of them"));
        }
        let [bits, sizes] =
            [recipe.bits.as_ref().map(|bits| bits.all().len()), recipe.sizes()?.map(|sizes| sizes.len())];
        if bits.or(sizes) == Some(0) {
            bail!(wrong("the list of sizes is empty", "write one such as `bits = [3.5, 4.5, 6]`"));
        }
        Ok(recipe)
    }

    fn sizes(&self) -> Result<Option<Vec<u64>>, Error> {
        let in_bytes = |size: &Size| {
            let (text, shown) = match size {
                Size::Text(text) => (text.clone(), format!("{text:?}")),
                Size::Bytes(bytes) => (bytes.to_string(), bytes.to_string()),
            };
            parse_size(&text).map_err(|hint| wrong(format!("`size` is {shown}"), hint))
        };
        self.size.as_ref().map(|sizes| sizes.all().iter().map(in_bytes).collect()).transpose()
    }

    /// The options belong to the file's own source, so a command that names another gets none.
    pub fn for_source(given: Option<&str>) -> Result<Self> {
        let recipe = Self::read()?;
        let place = |text: &str| Some(Location::parse(text.trim()).ok()?.without_revision());
        let is_other = given.zip(recipe.source.as_deref()).is_some_and(|(given, own)| place(given) != place(own));
        Ok(if is_other { Self::default() } else { recipe })
    }

    /// Fills in what the command line left out, and gives the keys for [`announce`].
    pub fn complete_text(&self, text: &mut CalibrationText) -> Vec<Option<&'static str>> {
        let files = self.calibration.clone().filter(|_| text.calibration.is_empty());
        vec![
            files.map(|files| text.calibration = files.iter().map(expand_home).collect()).map(|()| "calibration"),
            fill("calibration_tokens", &mut text.calibration_tokens, count(self.calibration_tokens)),
            fill("calibration_length", &mut text.calibration_length, count(self.calibration_length)),
        ]
    }

    /// Fills in what the command line left out. Its `--set` rules come after the file's, and so win.
    pub fn complete(self, arguments: &mut Quantize) -> Result<()> {
        let mut taken = self.complete_text(&mut arguments.text);
        // A --type on the command line overrules the file's codec too.
        if arguments.dtype.is_none() {
            taken.push(fill("codec", &mut arguments.codec, self.codec.as_ref().map(|&Parsed(codec)| codec)));
        }
        if arguments.bits.is_none() && arguments.size.is_none() && arguments.dtype.is_none() && !arguments.fit {
            taken.push(fill("bits", &mut arguments.bits, self.bits.as_ref().map(|bits| bits.all().to_vec())));
            taken.push(fill("size", &mut arguments.size, self.sizes()?));
            taken.push(fill("type", &mut arguments.dtype, self.dtype.map(|Parsed(TypeName(dtype))| dtype)));
        }
        if let Some(rules) = self.set {
            arguments.set.splice(..0, rules.into_iter().map(|rule| rule.0));
            taken.push(Some("set"));
        }
        taken.extend([
            fill("effort", &mut arguments.effort, self.effort.map(|Parsed(effort)| effort)),
            fill("imatrix", &mut arguments.imatrix, self.imatrix.map(expand_home)),
            fill("eval_chunks", &mut arguments.eval_chunks, count(self.eval_chunks)),
            fill("adapter", &mut arguments.artifact.companions.adapter, self.adapter),
            fill("mtp_from", &mut arguments.artifact.companions.mtp_from, self.mtp_from),
            fill("vision_from", &mut arguments.artifact.companions.vision_from, self.vision_from),
            fill("output", &mut arguments.artifact.output, self.output.map(expand_home)),
        ]);
        announce(taken);
        Ok(())
    }
}

/// Gives the key if the file's value was taken.
fn fill<T>(key: &'static str, flag: &mut Option<T>, value: Option<T>) -> Option<&'static str> {
    *flag = Some(value.filter(|_| flag.is_none())?);
    Some(key)
}

pub fn announce(taken: Vec<Option<&str>>) {
    let keys: Vec<_> = taken.into_iter().flatten().collect();
    if !keys.is_empty() {
        note(format_args!("taking {} from {FILE}", keys.join(", ")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_recipes_schema_is_current() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("schemas/recipe.schema.json");
        let generated = serde_json::to_string_pretty(&schemars::schema_for!(RecipeFile)).unwrap() + "\n";
        if std::env::var_os("QCONV_UPDATE_SCHEMAS").is_some() {
            std::fs::write(&path, &generated).unwrap();
        }
        let is_current = std::fs::read_to_string(path).unwrap() == generated;
        assert!(is_current, "the schema is stale; run `QCONV_UPDATE_SCHEMAS=1 cargo test --bin qconv schema`");
    }
}
