//! The commands and their flags, which are a contract.

mod sharing;

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};
use qconv_kernels::{DType, KvType};
use qconv_model::plan::Split;
use qconv_model::vision;
use qconv_quantize::{Effort, SetRule};
use qconv_serve::engine::Draft;

use crate::units::parse_size;
pub use sharing::{ExportFormat, Keygen, Publish, Rm, Trust};

const AFTER_HELP: &str = "\
SOURCE is a hub repository (owner/name[@revision], or its URL), a checkpoint folder or an unquantized artifact.
MODEL is an artifact folder, a published repository, or a SOURCE to run unquantized.
Left out, each comes from ./qconv.toml, or else from the previous command:

  qconv pull HuggingFaceTB/SmolLM2-135M-Instruct && qconv quantize && qconv serve";

/// Takes a Hugging Face Qwen3.5/3.6 checkpoint to a small, verified, fast-served model.
#[derive(Parser)]
#[command(name = "qconv", version, after_help = AFTER_HELP)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Where to compute: auto, cpu, cuda, or cards such as cuda:0,1
    #[arg(long, global = true, default_value = "auto", help_heading = "Options of every command")]
    pub device: String,
    /// How many processor threads to use [default: all]
    #[arg(long, global = true, value_name = "N", value_parser = count(4096), help_heading = "Options of every command")]
    pub threads: Option<usize>,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Options of every command")]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Download a checkpoint or a published artifact into the Hugging Face cache, checking every file
    Pull(Pull),
    /// Make a lossless artifact
    Convert(Convert),
    /// Measure an importance matrix, in llama.cpp's format
    Calibrate(Calibrate),
    /// Make a quantized artifact and measure its quality
    Quantize(Quantize),
    /// Measure how far a model's predictions are from its source's
    Eval(Eval),
    /// Show what an artifact holds
    Inspect(Inspect),
    /// Check every byte of an artifact against its hashes
    Verify(Verify),
    /// Write a model for llama.cpp, vLLM or SGLang, without quantizing it again
    Export(Export),
    /// Put an artifact, with a model card and checksums, into a hub repository or a folder
    Publish(Publish),
    /// Make a key pair for signing
    Keygen(Keygen),
    /// Show the models, downloads and unfinished work on disk
    List,
    /// Delete some of what `list` shows
    Rm(Rm),
    /// Get one reply, or chat in the terminal
    Run(Run),
    /// Serve an OpenAI-compatible API
    Serve(Serve),
    /// Measure a model's speed
    Bench(Bench),
    /// Show what would go on which card, from the config alone
    Plan(Plan),
    /// List the cards, and check and time every kernel on them
    Doctor(Doctor),
    /// Make an unquantized artifact of random weights, at a real model's widths
    Generate(Generate),
    /// Print a script that has a shell complete qconv's commands and flags
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct Pull {
    /// owner/name[@revision], or the URL of the model's page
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
    /// Take the MTP head from this model, for a fine-tune that lost its own
    #[arg(long, value_name = "SOURCE")]
    pub mtp_from: Option<String>,
    /// Replace a different artifact in the way
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct CalibrationText {
    /// Plain text or JSON Lines; may be repeated [default: the built-in text]
    #[arg(long, value_name = "FILE")]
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
    /// Bits per weight of the language model [default: 4.5, or 6 below a billion parameters]
    #[arg(long, group = "target")]
    pub bits: Option<f64>,
    /// Bytes of the language model, such as 16GiB
    #[arg(long, group = "target", value_parser = parse_size)]
    pub size: Option<u64>,
    /// One type for every large matrix, such as q4_k
    #[arg(long = "type", group = "target", value_name = "TYPE")]
    pub dtype: Option<DType>,
    /// The largest size that will be served wholly from this machine's cards, or from those of --gpu-memory
    #[arg(long, group = "target")]
    pub fit: bool,
    /// The type of the matrices whose GGUF name matches; may be repeated, and the last match wins
    #[arg(long, value_name = "REGEX=TYPE")]
    pub set: Vec<SetRule>,
    #[command(flatten)]
    pub text: CalibrationText,
    /// An importance matrix from `qconv calibrate` or llama-imatrix
    #[arg(long, value_name = "FILE")]
    pub imatrix: Option<PathBuf>,
    /// fast, normal or max
    #[arg(long, default_value_t)]
    pub effort: Effort,
    /// How many chunks of held-out text the closing evaluation scores [default: 8]
    #[arg(long, value_name = "N", value_parser = count(1 << 20))]
    pub eval_chunks: Option<usize>,
    /// Print the size, memory, disk and time needed, and stop
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten, next_help_heading = "The server that --fit is for")]
    pub serving: Serving,
}

#[derive(Args)]
pub struct Eval {
    /// A MODEL, or a GGUF file from any tool
    pub model: Option<String>,
    /// What to compare with [default: the model's own source]
    #[arg(long, value_name = "SOURCE")]
    pub base: Option<String>,
    /// Scored as llama-perplexity does, in chunks of 512 tokens [default: the built-in held-out text]
    #[arg(long, value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// Score at most this many chunks [default: all of --text, or 8]
    #[arg(long, value_name = "N", value_parser = count(1 << 20))]
    pub chunks: Option<usize>,
}

#[derive(Args)]
pub struct Inspect {
    pub model: Option<String>,
    /// Write a page that pictures every tensor's type and error [default: to standard output]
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
    /// The GGUF file, beside which a vision tower goes as mmproj-FILE; or the checkpoint's folder
    #[arg(short, long, value_name = "FILE|DIR")]
    pub output: PathBuf,
    /// What to write
    #[arg(long, default_value = "gguf", ignore_case = true)]
    pub format: ExportFormat,
    /// Leave out the MTP head, which older readers reject
    #[arg(long)]
    pub no_mtp: bool,
    /// Replace a different file in the way
    #[arg(long)]
    pub force: bool,
}

/// What every command that decodes takes.
#[derive(Args)]
pub struct Decoding {
    pub model: Option<String>,
    #[command(flatten)]
    pub trust: Trust,
    /// Tokens drafted per step: auto, or 0 to 8. It never changes a reply
    #[arg(long, default_value_t, value_name = "auto|N")]
    pub draft: Draft,
    #[command(flatten)]
    pub cards: Cards,
    /// Do not check that the loaded model gives its recorded answers
    #[arg(long)]
    pub skip_check: bool,
}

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

#[derive(Args)]
pub struct ImageSize {
    /// The most tokens of one image, each 32 x 32 pixels; larger images are scaled down. 0 leaves out the vision tower
    #[arg(long, value_name = "N", default_value_t = vision::DEFAULT_TOKENS, value_parser = RangedU64ValueParser::<usize>::from(0..=16_384))]
    pub image_tokens: usize,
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

#[derive(Args)]
pub struct ContextLength {
    /// The most tokens of a prompt and its reply together [default: the most that fit; on the CPU, in 4 GiB]
    #[arg(long, value_name = "N")]
    pub context: Option<usize>,
    /// Stretch the model's limit by this factor with YaRN, which costs some quality on short texts
    #[arg(long, value_name = "FACTOR", value_parser = between(1.0, 64.0))]
    pub yarn: Option<f64>,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub decoding: Decoding,
    #[command(flatten)]
    pub length: ContextLength,
    /// Answer this and stop [default: chat, a line at a time]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// A PNG, JPEG, WebP or GIF file to go with the first message; repeat it for several
    #[arg(long, value_name = "FILE")]
    pub image: Vec<PathBuf>,
    #[command(flatten)]
    pub images: ImageSize,
    /// A system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// The most tokens of a reply
    #[arg(long, value_name = "N", value_parser = count(1 << 30))]
    pub max_tokens: Option<usize>,
    /// 0 always takes the best token [default: the model's own]
    #[arg(long, value_parser = between(0.0, 100.0))]
    pub temperature: Option<f64>,
    /// The same seed gives the same reply
    #[arg(long)]
    pub seed: Option<u64>,
    /// Answer without reasoning first
    #[arg(long)]
    pub no_think: bool,
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub decoding: Decoding,
    #[command(flatten)]
    pub length: ContextLength,
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    pub port: u16,
    /// Let this web origin's pages use the server, such as https://chat.example; `*` is any
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    pub allow_origin: Vec<String>,
    /// Fetch images that requests name by a URL on this host, such as images.example; `*` is any, private ones too
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    pub allow_image_host: Vec<String>,
    #[command(flatten)]
    pub images: ImageSize,
    /// The key that clients must send
    #[arg(long, env = "QCONV_API_KEY", hide_env_values = true, value_name = "KEY")]
    pub api_key: Option<String>,
    /// Requests that run at once [default: 8, or 4 on cards]
    #[arg(long, value_name = "N", value_parser = count(4096))]
    pub parallel: Option<usize>,
    /// Requests that may wait; more get 429 [default: 64]
    #[arg(long, value_name = "N")]
    pub queue: Option<u32>,
    /// The most prompt tokens in one step [default: 256, or more on cards]
    #[arg(long, value_name = "N", value_parser = count(1 << 16))]
    pub prefill_chunk: Option<usize>,
    /// Keys and values of running requests [default: 4GiB, or what --context needs]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub kv_memory: Option<u64>,
    /// Memory kept for later prompts; 0 turns the cache off [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub prompt_cache: Option<u64>,
    /// Draft from every token, not only the likely ones
    #[arg(long)]
    pub full_draft_vocabulary: bool,
    /// How long running replies may go on after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    pub shutdown_grace: u32,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub decoding: Decoding,
    /// Tokens in the timed prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count(1 << 30))]
    pub prefill: usize,
    /// Tokens in the timed replies
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count(1 << 30))]
    pub decode: usize,
    /// What the timed replies continue [default: random tokens]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
}

fn count(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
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

fn between(least: f64, most: f64) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("expected a number from {least} to {most}"))
    }
}
