//! The flags of the commands that make, measure and export artifacts.

use std::path::PathBuf;

use clap::Args;
use qconv_kernels::DType;
use qconv_quantize::{Codec, Effort, SetRule, parse_type};

use super::companions::CompanionFlags;
use super::count;
use super::gpus::PlannedServer;
use super::sharing::{ExportFormat, OriginFlags, Trust};
use crate::units::parse_size;

#[derive(Args)]
pub struct Pull {
    /// owner/name[@revision], with :SIZE for one size of a ladder or :QUANT for one GGUF model, or the URL of the model's page
    pub repo: Option<String>,
    #[command(flatten)]
    pub trust: Trust,
}

#[derive(Args)]
pub struct Convert {
    pub source: Option<String>,
    /// The artifact's folder [default: under QCONV_HOME]
    #[arg(short, long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub companions: CompanionFlags,
    /// Replace a different artifact in the way
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct CalibrationText {
    /// A file of text, JSON or Parquet, a dataset as hf:OWNER/NAME[:CONFIG/SPLIT], `built-in`, or `generated` for text
    /// that the model writes; repeat it to mix equal shares [default: the built-in text]
    #[arg(long, value_name = "TEXT")]
    pub calibration: Vec<PathBuf>,
    /// How many tokens to calibrate on [default: follows the model's widths]
    #[arg(long, value_name = "N", value_parser = count(1 << 30))]
    pub calibration_tokens: Option<usize>,
    /// One length for every calibration sequence [default: a mix of 512 and 4096]
    #[arg(long, value_name = "N")]
    pub calibration_length: Option<usize>,
}

#[derive(Args)]
pub struct Calibrate {
    pub source: Option<String>,
    /// Merge this PEFT LoRA adapter into the checkpoint as it is read
    #[arg(long, value_name = "DIR|REPO")]
    pub adapter: Option<String>,
    #[command(flatten)]
    pub text: CalibrationText,
    /// The imatrix file
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,
    /// Replace a different file in the way
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Quantize {
    #[command(flatten)]
    pub artifact: Convert,
    /// Bits per weight of the language model. Several, as in 3.5,4.5,6, make a ladder: an artifact for each, in a
    /// subfolder of the output [default: 4.5, or 6 below a billion parameters]
    #[arg(long, group = "target", value_delimiter = ',')]
    pub bits: Option<Vec<f64>>,
    /// Bytes of the language model, such as 16GiB, or several for a ladder
    #[arg(long, group = "target", value_delimiter = ',', value_parser = parse_size)]
    pub size: Option<Vec<u64>>,
    /// One type for every large matrix, such as q4_k
    #[arg(long = "type", group = "target", value_name = "TYPE", value_parser = parse_type)]
    pub dtype: Option<DType>,
    /// The largest size that will be served wholly from this machine's GPUs, or from those of --gpu-memory,
    /// with a context of 16384 tokens unless --context gives another
    #[arg(long, group = "target")]
    pub fit: bool,
    /// gguf, whose types can be exported, or trellis, which is better but runs only in qconv [default: gguf]
    #[arg(long)]
    pub codec: Option<Codec>,
    /// The type of the matrices whose GGUF name matches; may be repeated, and the last match wins
    #[arg(long, value_name = "REGEX=TYPE")]
    pub set: Vec<SetRule>,
    #[command(flatten)]
    pub text: CalibrationText,
    /// An importance matrix from `qconv calibrate` or llama-imatrix
    #[arg(long, value_name = "FILE")]
    pub imatrix: Option<PathBuf>,
    /// fast, normal or max [default: normal]
    #[arg(long)]
    pub effort: Option<Effort>,
    /// How many chunks of held-out text the closing evaluation scores [default: 8, or none for --type q8_0]
    #[arg(long, value_name = "N", value_parser = count(1 << 20))]
    pub eval_chunks: Option<usize>,
    /// Print the size, memory, disk and time needed, and stop
    #[arg(long)]
    pub dry_run: bool,
    /// Start even if the estimate of memory is more than is free
    #[arg(long)]
    pub overcommit: bool,
    #[command(flatten, next_help_heading = "The server that --fit is for")]
    pub server: PlannedServer,
}

#[derive(Args)]
pub struct Eval {
    /// Artifacts, ladders or GGUF models. The base runs once for them all
    #[arg(value_name = "MODEL")]
    pub models: Vec<String>,
    #[command(flatten)]
    pub companions: CompanionFlags,
    /// What to compare with [default: the model's own source]
    #[arg(long, value_name = "SOURCE")]
    pub base: Option<String>,
    /// A file or hf:OWNER/NAME[:CONFIG/SPLIT]. Text is scored as llama-perplexity does, in chunks of 512 tokens, and
    /// chats on the assistant's tokens [default: the built-in held-out text]
    #[arg(long, value_name = "TEXT")]
    pub text: Option<PathBuf>,
    /// Score at most this many chunks or chats [default: all of --text, 1024 of Parquet or a dataset, or 8]
    #[arg(long, value_name = "N", value_parser = count(1 << 20))]
    pub chunks: Option<usize>,
    /// Also score the second half of one sequence of this many tokens; 0 leaves that out
    /// [default: 4096, or 512 for each of --chunks]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=1 << 20))]
    pub long_context: Option<u32>,
    #[command(flatten)]
    pub caches: super::gpus::EvaluatedCaches,
    /// Also write a page that plots KL divergence against size
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Replace a different file in the way
    #[arg(long, requires = "html")]
    pub force: bool,
}

#[derive(Args)]
pub struct Inspect {
    pub model: Option<String>,
    #[command(flatten)]
    pub companions: CompanionFlags,
    /// Write a page that charts every tensor's type and error [default: to standard output]
    #[arg(long, value_name = "FILE", num_args = 0..=1, conflicts_with = "json")]
    pub html: Option<Option<PathBuf>>,
    /// Replace a different file in the way
    #[arg(long, requires = "html")]
    pub force: bool,
}

#[derive(Args)]
pub struct Verify {
    pub model: Option<String>,
    #[command(flatten)]
    pub trust: Trust,
}

#[derive(Args)]
pub struct Export {
    pub model: Option<String>,
    #[command(flatten)]
    pub companions: CompanionFlags,
    /// The GGUF file, beside which a vision tower goes as mmproj-FILE; or the checkpoint's folder
    #[arg(short, long, value_name = "FILE|DIR")]
    pub output: PathBuf,
    /// What to write
    #[arg(long, default_value = "gguf", ignore_case = true)]
    pub format: ExportFormat,
    /// Write the quantized matrices as the bf16 values that they decode to
    #[arg(long)]
    pub dequantize: bool,
    /// Leave out the MTP head, which older readers reject
    #[arg(long)]
    pub no_mtp: bool,
    #[command(flatten)]
    pub origin: OriginFlags,
    /// Replace a different file in the way
    #[arg(long)]
    pub force: bool,
}
