//! What the user asks for.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use qconv_error::{Error, invalid};
use qconv_format::Provenance;
use qconv_kernels::{DType, Search};
use regex::Regex;
use serde_json::{Value, json};

use crate::{Codec, TextSource, parse_type};

/// The options that decide an artifact's bytes.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    pub target: Target,
    /// For a target that is a size.
    pub codec: Codec,
    /// Types for single tensors. The last rule that matches a name wins.
    pub set: Vec<SetRule>,
    /// Each supplies an equal share of the tokens. With none, the built-in text is used.
    pub calibration: Vec<TextSource>,
    /// The default follows the model's widths and the device.
    pub calibration_tokens: Option<usize>,
    /// One length for every calibration sequence, in place of a mix of short and long ones.
    pub sequence_length: Option<usize>,
    /// An importance matrix in llama.cpp's format, in place of one measured on the calibration text.
    pub imatrix: Option<PathBuf>,
    pub effort: Effort,
    /// How many chunks of the held-out text the closing evaluation scores, if not the usual number, which for a
    /// job without calibration is none.
    pub evaluation_chunks: Option<usize>,
}

impl Recipe {
    /// At 8 bits, calibration gains too little for its time. So `--type q8_0` has none unless an option asks for it.
    pub fn rounds_to_nearest(&self) -> bool {
        let Self { target, set, calibration, calibration_tokens, sequence_length, imatrix, effort, .. } = self;
        let has_text = !calibration.is_empty() || calibration_tokens.or(*sequence_length).is_some();
        *target == Target::Type(DType::Q8_0)
            && set.iter().all(|rule| rule.dtype == DType::Q8_0 || !rule.dtype.is_quantized())
            && !(has_text || imatrix.is_some() || *effort == Effort::Max)
    }

    /// Whether any matrix may get a trellis type.
    pub fn has_trellis(&self) -> bool {
        let is_the_type = matches!(self.target, Target::Type(dtype) if dtype.is_trellis());
        self.codec == Codec::Trellis || is_the_type || self.set.iter().any(|rule| rule.dtype.is_trellis())
    }

    /// Adds the options to a source's provenance, with those that say what the job is `calibrated` on.
    pub(crate) fn record(&self, source: &Provenance, calibrated: &[(&'static str, Value)]) -> Provenance {
        let target = match self.target {
            Target::Default => ("size", json!("default")),
            Target::Bits(bits) => ("bits", json!(bits)),
            Target::Size(bytes) => ("size", json!(bytes)),
            Target::Type(dtype) => ("type", json!(dtype)),
        };
        let set = ("set", self.set.iter().map(ToString::to_string).collect());
        let effort = ("effort", json!(self.effort.to_string()));
        let has_codec = self.codec != Codec::default() && !matches!(self.target, Target::Type(_));
        let codec = ("codec", json!(has_codec.then(|| self.codec.to_string())));
        let options =
            [&[target, codec, set, effort], calibrated, &[("evaluation_chunks", json!(self.evaluation_chunks))]]
                .concat();
        let mut provenance = source.clone();
        provenance
            .recipe
            .extend(options.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.into(), value)));
        provenance
    }
}

/// How large the language model may be, its MTP head included.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Target {
    /// 4.5 bits per weight, or 6 below a billion parameters.
    #[default]
    Default,
    /// Bits per weight.
    Bits(f64),
    /// Bytes.
    Size(u64),
    /// This type for every large matrix, or the nearest that fits its rows.
    Type(DType),
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => write!(formatter, "the default size"),
            Self::Bits(bits) => write!(formatter, "--bits {bits}"),
            Self::Size(bytes) => write!(formatter, "--size {bytes}"),
            Self::Type(dtype) => write!(formatter, "--type {dtype}"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive, parse_err_ty = Error, parse_err_fn = unknown_effort)]
pub enum Effort {
    /// Rounding weighted by the importance matrix.
    Fast,
    /// Activation-aware scaling, asymmetric calibration and GPTQ error feedback.
    #[default]
    Normal,
    /// `Normal` with more tokens and a wider search for scales.
    Max,
}

impl Effort {
    pub(crate) fn search(self) -> Search {
        if self == Self::Max { Search::Thorough } else { Search::Normal }
    }
}

fn unknown_effort(text: &str) -> Error {
    invalid!("`{text}` is not an effort", hint = "use fast, normal or max")
}

/// `REGEX=TYPE`: the type of every large matrix whose canonical name contains a match.
#[derive(Clone, Debug)]
pub struct SetRule {
    pub(crate) pattern: Regex,
    pub(crate) dtype: DType,
}

impl fmt::Display for SetRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}={}", self.pattern, self.dtype)
    }
}

impl FromStr for SetRule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let wrong = |cause: &dyn fmt::Display| {
            invalid!("--set `{text}`: {cause}", hint = "write REGEX=TYPE, such as 'attn_v=q8_0'")
        };
        let (pattern, dtype) = text.rsplit_once('=').ok_or_else(|| wrong(&"there is no `=`"))?;
        Ok(Self {
            pattern: Regex::new(pattern).map_err(|error| wrong(&error))?,
            dtype: parse_type(dtype.trim()).map_err(|error| error.context(format_args!("--set `{text}`")))?,
        })
    }
}
