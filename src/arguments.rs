//! The commands and their flags, which are a contract.

mod companions;
mod decoding;
mod gpus;
mod making;
mod sharing;

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Parser, Subcommand};
pub use companions::CompanionFlags;
pub use decoding::{Bench, ReplyDefaults, Run, Serve};
pub use gpus::{Compile, Doctor, Generate, Plan};
pub use making::{Calibrate, CalibrationText, Convert, Eval, Export, Inspect, Pull, Quantize, Verify};
pub use sharing::{ExportFormat, Keygen, Publish, Rm, whole_repository};

const AFTER_HELP: &str = "\
SOURCE is a hub repository (owner/name[@revision], or its URL), a checkpoint folder or an unquantized artifact.
MODEL is an artifact folder, a published repository, or a SOURCE to run as it is.
Either can be a GGUF model, as a file or as owner/name:QUANT:

  qconv serve unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-IQ4_NL

Left out, each comes from ./qconv.toml, or else from the previous command:

  qconv pull HuggingFaceTB/SmolLM2-135M-Instruct && qconv quantize && qconv serve";

/// Takes a Hugging Face Qwen3.5/3.6 checkpoint to a small, verified, fast-served model.
#[derive(Parser)]
#[command(name = "qconv", version, after_help = AFTER_HELP)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Where to compute: auto, cpu, cuda, or GPUs such as cuda:0,1
    #[arg(long, global = true, default_value = "auto", help_heading = "Options of every command")]
    pub device: String,
    /// How many processor threads to use [default: one for each physical core that qconv may use]
    #[arg(long, global = true, value_name = "N", value_parser = count(4096), help_heading = "Options of every command")]
    pub threads: Option<usize>,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Options of every command")]
    pub json: bool,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one in a process")]
pub enum Command {
    /// Download a checkpoint, a GGUF model or an artifact into the Hugging Face cache, checking every file
    Pull(Pull),
    /// Make a lossless artifact
    Convert(Convert),
    /// Measure an importance matrix, in llama.cpp's format
    Calibrate(Calibrate),
    /// Make a quantized artifact and measure its quality
    Quantize(Quantize),
    /// Measure how far a model's predictions are from its source's
    Eval(Eval),
    /// Show what an artifact or a GGUF model holds
    Inspect(Inspect),
    /// Check every byte of an artifact against its hashes
    Verify(Verify),
    /// Write a model for llama.cpp, vLLM or SGLang, without quantizing it again
    Export(Export),
    /// Put an artifact or a ladder, with a model card and checksums, into a hub repository or a folder
    Publish(Publish),
    /// Make a key pair for signing
    Keygen(Keygen),
    /// Show the models, downloads and unfinished work on disk
    List,
    /// Delete some of what `list` shows
    Rm(Rm),
    /// Get one reply, or chat in the terminal
    Run(Run),
    /// Serve OpenAI's and Anthropic's APIs, and a chat page
    Serve(Serve),
    /// Measure a model's speed
    Bench(Bench),
    /// Show what would go on which GPU, without reading any weights
    Plan(Plan),
    /// List the GPUs, and check and time every kernel on them
    Doctor(Doctor),
    /// Compile the kernels ahead of time, for a machine without NVRTC
    Compile(Compile),
    /// Make an unquantized artifact of random weights, at a real model's widths
    Generate(Generate),
    /// Print a script that has a shell complete qconv's commands and flags
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    TemplateWorker,
    #[command(hide = true)]
    DoctorWorker,
}

fn count(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
}

/// Reads one of the names, in any case.
fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    values: [(&'static str, T); N],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(values.map(|(name, _)| name))
        .map(move |text| values.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text)).expect("a listed name").1)
}

fn between(least: f64, most: f64) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("expected a number from {least} to {most}"))
    }
}
