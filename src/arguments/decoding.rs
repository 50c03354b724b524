//! The flags of the commands that load a model and decode.

use std::path::PathBuf;

use clap::Args;
use qconv_error::{Result, ensure, invalid};
use qconv_kernels::DType;
use qconv_quantize::parse_type;
use qconv_runtime::{Hardware, ModelOptions, Shape};
use qconv_serve::engine::Draft;

use super::companions::CompanionFlags;
use super::gpus::{MemoryLayout, TokenLimits, shape};
use super::sharing::Trust;
use super::{between, count};
use crate::units::parse_size;

/// What every command that decodes takes.
#[derive(Args)]
pub struct ModelFlags {
    pub model: Option<String>,
    #[command(flatten)]
    pub trust: Trust,
    #[command(flatten)]
    pub companions: CompanionFlags,
    /// Tokens drafted per step: auto, or 0 to 8. It never changes a reply
    #[arg(long, default_value_t, value_name = "auto|N")]
    pub draft: Draft,
    #[command(flatten)]
    pub layout: MemoryLayout,
    /// Do not check that the loaded model gives its recorded answers
    #[arg(long)]
    pub skip_check: bool,
}

impl ModelFlags {
    pub fn options(&self, hardware: &Hardware) -> Result<ModelOptions> {
        let key = self.trust.read()?;
        let hint = "a signature does not cover another model's MTP head, so leave out one of them";
        ensure!(
            key.is_none() || self.companions.mtp_from.is_none(),
            invalid!("--key and --mtp-from conflict", hint = hint)
        );
        let companions = self.companions.read();
        Ok(ModelOptions {
            key,
            companions,
            draft: self.draft,
            skip_check: self.skip_check,
            ..self.layout.options(hardware)
        })
    }
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub flags: ModelFlags,
    #[command(flatten)]
    pub limits: TokenLimits,
    /// Answer this and stop [default: chat, a line at a time]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// A PNG, JPEG, WebP or GIF file to go with the first message; repeat it for several
    #[arg(long, value_name = "FILE")]
    pub image: Vec<PathBuf>,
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
    pub flags: ModelFlags,
    /// Further models. A request's `model` picks one, which is loaded when it is needed
    #[arg(value_name = "MORE")]
    pub more_models: Vec<String>,
    /// Serve every model that `qconv list` shows
    #[arg(long, conflicts_with_all = ["model", "name"])]
    pub all: bool,
    /// The name that clients see; repeat it for each of several models [default: the folder's or repository's]
    #[arg(long)]
    pub name: Vec<String>,
    /// The most models that are loaded at once [default: as many as memory holds]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    pub max_loaded: Option<usize>,
    /// Unload a model that has had no request for so long
    #[arg(long, value_name = "SECONDS", value_parser = count(1 << 30))]
    pub idle_unload: Option<usize>,
    /// A Jinja template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    #[command(flatten)]
    pub limits: TokenLimits,
    /// The address to listen on. Beyond loopback clients need a key, which is made if none is given
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    pub port: u16,
    /// Let this web origin's pages use the server, such as https://chat.example; `*` is any
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    pub allow_origin: Vec<String>,
    /// Answer to this name on loopback without a key, such as a proxy's; `*` is any
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    pub allow_host: Vec<String>,
    /// Fetch images that requests name by a URL on this host, such as images.example; `*` is any, private ones too
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    pub allow_image_host: Vec<String>,
    /// The key that clients must send
    #[arg(long, env = "QCONV_API_KEY", hide_env_values = true, value_name = "KEY")]
    pub api_key: Option<String>,
    /// Make no key beyond loopback, so that anyone who can reach the server can use it
    #[arg(long, conflicts_with = "api_key")]
    pub no_api_key: bool,
    /// Requests that run at once [default: 8, or 4 on GPUs]
    #[arg(long, value_name = "N", value_parser = count(4096))]
    pub parallel: Option<usize>,
    /// Requests that may wait; more get 429 [default: 64]
    #[arg(long, value_name = "N")]
    pub queue: Option<u32>,
    /// The most prompt tokens in one step [default: 256, or more on GPUs]
    #[arg(long, value_name = "N", value_parser = count(1 << 16))]
    pub prefill_chunk: Option<usize>,
    /// Keys and values of running requests [default: what the context needs, or a share of free memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub kv_memory: Option<u64>,
    /// Memory kept for later prompts; 0 turns the cache off [default: a share of free memory; 2GiB on GPUs]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub prompt_cache: Option<u64>,
    /// Keep the prompt cache in this folder too, so that it outlasts restarts and unloading
    #[arg(long, value_name = "DIR")]
    pub prompt_cache_dir: Option<PathBuf>,
    /// The most that this folder may hold [default: 16GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "prompt_cache_dir")]
    pub prompt_cache_disk: Option<u64>,
    /// Draft from every token, not only the likely ones
    #[arg(long)]
    pub full_draft_vocabulary: bool,
    /// How long running replies may go on after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    pub shutdown_grace: u32,
    #[command(flatten)]
    pub defaults: ReplyDefaults,
}

/// What a request gets for a field that it leaves out.
#[derive(Args)]
#[command(next_help_heading = "Defaults for requests")]
pub struct ReplyDefaults {
    /// Whether the model reasons before it answers
    #[arg(long, value_name = "on|off", value_parser = ["on", "off"], ignore_case = true, hide_possible_values = true)]
    pub reasoning: Option<String>,
    /// 0 always takes the best token
    #[arg(long, value_name = "T", value_parser = between(0.0, 100.0))]
    pub temperature: Option<f64>,
    /// Sample from so many of the likeliest tokens; 0 is all
    #[arg(long, value_name = "K")]
    pub top_k: Option<u32>,
    /// Sample from the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", value_parser = between(0.0, 1.0))]
    pub top_p: Option<f64>,
    /// Drop tokens with less than this share of the likeliest one's probability
    #[arg(long, value_name = "P", value_parser = between(0.0, 1.0))]
    pub min_p: Option<f64>,
    /// Lower the tokens that the reply already has
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = between(-2.0, 2.0))]
    pub presence_penalty: Option<f64>,
    /// `[serve.defaults]` of qconv.toml, which the flags overrule.
    #[arg(skip)]
    pub from_file: serde_json::Map<String, serde_json::Value>,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub flags: ModelFlags,
    /// Tokens in the timed prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count(1 << 30))]
    pub prefill: usize,
    /// Tokens in the timed replies
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count(1 << 30))]
    pub decode: usize,
    /// What the timed replies continue [default: random tokens]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// Time single steps of so many rows instead, such as 1,4,512
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = count(1 << 16))]
    #[arg(conflicts_with_all = ["prefill", "decode", "prompt", "draft"])]
    pub rows: Vec<usize>,
    /// Tokens in the context before those steps [default: 0]
    #[arg(long, value_name = "N", requires = "rows")]
    pub depth: Option<u32>,
    /// Time random weights of this model's shape, made in memory, in place of MODEL
    #[arg(long, value_name = "SHAPE", value_parser = shape(), ignore_case = true, conflicts_with_all = ["model", "key", "mmproj", "mtp_from", "vision_from", "adapter"])]
    pub generated: Option<Shape>,
    /// The layers of the generated model [default: as many as the real one has]
    #[arg(long, value_name = "N", value_parser = count(256), requires = "generated")]
    pub layers: Option<usize>,
    /// The type of the generated model's large matrices [default: q4_k]
    #[arg(long = "type", value_name = "TYPE", value_parser = parse_type, requires = "generated")]
    pub dtype: Option<DType>,
}
