//! The flags that place a model on cards, and those of the commands that try cards out.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use qconv_kernels::KvType;
use qconv_model::plan::Split;
use qconv_serve::engine::Draft;

use super::{ImageSize, between, count};
use crate::units::parse_size;

/// How a model lies in memory.
#[derive(Args)]
pub struct Cards {
    /// How keys and values are stored
    #[arg(long, default_value = "bf16", value_parser = kv_type(), ignore_case = true)]
    pub kv_cache: KvType,
    /// Whether each card gets whole layers, or a share of every layer
    #[arg(long, default_value = "layer", value_parser = split(), ignore_case = true)]
    pub split: Split,
    /// The most to use of each card, such as 16GiB,12GiB [default: what is free]
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = parse_size)]
    pub gpu_memory: Vec<u64>,
}

/// The server that a plan is for.
#[derive(Args)]
pub struct Serving {
    #[command(flatten)]
    pub cards: Cards,
    #[command(flatten)]
    pub images: ImageSize,
    /// The most tokens of a prompt and its reply together [default: the most that fit; 16384 for --fit]
    #[arg(long, value_name = "N")]
    pub context: Option<usize>,
    /// Requests that run at once [default: 4]
    #[arg(long, value_name = "N", value_parser = count(4096))]
    pub parallel: Option<usize>,
    /// The most memory kept for later prompts [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub prompt_cache: Option<u64>,
}

#[derive(Args)]
pub struct Plan {
    pub source: Option<String>,
    #[command(flatten)]
    pub serving: Serving,
    /// Bits per weight [default: an artifact's own types, or else what `quantize` would take]
    #[arg(long, value_parser = between(1.0, 32.0))]
    pub bits: Option<f64>,
    /// 0 leaves out the MTP head
    #[arg(long, default_value_t, value_name = "auto|N")]
    pub draft: Draft,
}

#[derive(Args)]
pub struct Doctor {
    /// Run only the checks whose names hold this text
    #[arg(long, value_name = "TEXT")]
    pub only: Option<String>,
    /// Check the kernels, but do not time them
    #[arg(long)]
    pub skip_timing: bool,
}

#[derive(Args)]
pub struct Generate {
    /// Whose widths to take
    #[arg(ignore_case = true)]
    pub shape: Shape,
    /// Every fourth is attention, and the rest are DeltaNet
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count(256))]
    pub layers: usize,
    /// The artifact's folder
    #[arg(short, long, value_name = "DIR")]
    pub output: PathBuf,
    /// Replace a different artifact in the way
    #[arg(long)]
    pub force: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Shape {
    Tiny,
    TinyMoe,
    #[value(name = "0.8B")]
    Small,
    #[value(name = "27B")]
    Dense,
    #[value(name = "35B-A3B")]
    Moe,
}

fn kv_type() -> impl TypedValueParser<Value = KvType> {
    PossibleValuesParser::new(["bf16", "q8", "f32"]).map(|name| match name.to_lowercase().as_str() {
        "q8" => KvType::Q8,
        "f32" => KvType::F32,
        _ => KvType::Bf16,
    })
}

fn split() -> impl TypedValueParser<Value = Split> {
    PossibleValuesParser::new(["layer", "tensor"])
        .map(|name| if name.eq_ignore_ascii_case("layer") { Split::Layer } else { Split::Tensor })
}
