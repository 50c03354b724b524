//! The flags that place a model on GPUs, and those of the commands that try GPUs out.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{RangedU64ValueParser, TypedValueParser};
use qconv_kernels::KvType;
use qconv_model::plan::Split;
use qconv_quantize::Codec;
use qconv_runtime::{Hardware, ModelOptions, Shape};
use qconv_serve::engine::Draft;

use super::companions::CompanionFlags;
use super::{between, count, one_of};
use crate::units::parse_size;

const KV_TYPES: [(&str, KvType); 4] =
    [("bf16", KvType::Bf16), ("q8", KvType::Q8), ("q4", KvType::Q4), ("f32", KvType::F32)];
const SPLITS: [(&str, Split); 2] = [("layer", Split::Layer), ("tensor", Split::Tensor)];

#[derive(Args, Clone)]
pub struct MemoryLayout {
    /// How keys and values are stored
    #[arg(long, default_value = "bf16", value_parser = one_of(KV_TYPES), ignore_case = true)]
    pub kv_cache: KvType,
    /// Whether each GPU gets whole layers, or a share of every layer
    #[arg(long, default_value = "layer", value_parser = one_of(SPLITS), ignore_case = true)]
    pub split: Split,
    /// The most to use of each GPU, such as 16GiB,12GiB [default: what is free]
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = parse_size)]
    pub gpu_memory: Vec<u64>,
    /// What to leave of each GPU for its driver's kernels and graphs [default: 512MiB, or an eighth of a small GPU]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub gpu_margin: Option<u64>,
}

impl MemoryLayout {
    pub fn options(&self, hardware: &Hardware) -> ModelOptions {
        let Self { kv_cache: kv_type, split, gpu_memory, gpu_margin } = self.clone();
        ModelOptions { hardware: hardware.clone(), kv_type, split, gpu_memory, gpu_margin, ..ModelOptions::default() }
    }
}

#[derive(Args)]
pub struct EvaluatedCaches {
    /// Measure each model with each of these KV caches, such as q8,q4, against the base with bf16 [default: exact ones]
    #[arg(long, value_name = "TYPES", value_delimiter = ',', value_parser = one_of(KV_TYPES), ignore_case = true)]
    pub kv_cache: Vec<KvType>,
}

#[derive(Args)]
pub struct TokenLimits {
    /// The most tokens of a prompt and its reply together [default: the most that fit in free memory]
    #[arg(long, value_name = "N")]
    pub context: Option<usize>,
    /// Extend the model's limit by this factor with YaRN, which costs some quality on short texts
    #[arg(long, value_name = "FACTOR", value_parser = between(1.0, 64.0))]
    pub yarn: Option<f64>,
    /// The most tokens of one image, each 32 x 32 pixels; larger images are scaled down. 0 leaves out the vision tower
    /// [default: 2048, or half of a shorter context]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::from(0..=16_384))]
    pub image_tokens: Option<usize>,
}

impl TokenLimits {
    pub fn apply(&self, options: ModelOptions) -> ModelOptions {
        ModelOptions { context: self.context, yarn: self.yarn, image_tokens: self.image_tokens, ..options }
    }
}

#[derive(Args)]
pub struct PlannedServer {
    #[command(flatten)]
    pub layout: MemoryLayout,
    #[command(flatten)]
    pub limits: TokenLimits,
    /// 0 leaves out the MTP head
    #[arg(long, default_value_t, value_name = "auto|N")]
    pub draft: Draft,
    /// Requests that run at once [default: 4, or fewer if GPU memory is short]
    #[arg(long, value_name = "N", value_parser = count(4096))]
    pub parallel: Option<usize>,
    /// The most memory kept for later prompts [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub prompt_cache: Option<u64>,
}

impl PlannedServer {
    pub fn options(&self, hardware: &Hardware) -> ModelOptions {
        let Self { draft, parallel, prompt_cache, .. } = *self;
        self.limits.apply(ModelOptions { draft, parallel, prompt_cache, ..self.layout.options(hardware) })
    }

    /// One of its flags that was given another value than the default.
    pub fn given_flag(&self) -> Option<&'static str> {
        let flags = [
            ("--gpu-memory", !self.layout.gpu_memory.is_empty()),
            ("--gpu-margin", self.layout.gpu_margin.is_some()),
            ("--kv-cache", self.layout.kv_cache != KvType::default()),
            ("--split", self.layout.split != Split::default()),
            ("--image-tokens", self.limits.image_tokens.is_some()),
            ("--context", self.limits.context.is_some()),
            ("--yarn", self.limits.yarn.is_some()),
            ("--draft", self.draft != Draft::default()),
            ("--parallel", self.parallel.is_some()),
            ("--prompt-cache", self.prompt_cache.is_some()),
        ];
        flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }
}

#[derive(Args)]
pub struct Plan {
    pub source: Option<String>,
    #[command(flatten)]
    pub companions: CompanionFlags,
    #[command(flatten)]
    pub server: PlannedServer,
    /// Bits per weight [default: an artifact's or a GGUF file's own types, or else what `quantize` would take]
    #[arg(long, value_parser = between(0.0, 32.0))]
    pub bits: Option<f64>,
    /// Plan for the model that `quantize` would make with this codec, not for the stored types: gguf or trellis
    #[arg(long)]
    pub codec: Option<Codec>,
}

#[derive(Args)]
pub struct Doctor {
    /// Run only the checks whose names hold this text; repeat it for several
    #[arg(long, value_name = "TEXT")]
    pub only: Vec<String>,
    /// Time only the copy and the groups whose names hold this text, such as q4_k or attention; repeat it for several
    #[arg(long, value_name = "TEXT", conflicts_with = "skip_timing")]
    pub time: Vec<String>,
    /// Check the kernels, but do not time them
    #[arg(long)]
    pub skip_timing: bool,
    /// Time the kernels, but do not check them
    #[arg(long, conflicts_with_all = ["skip_timing", "only", "outputs"])]
    pub skip_checks: bool,
    /// How long one check or one group of timings may take
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    pub timeout: u32,
    /// Stop after this long, and report the rest as not reached
    #[arg(long, value_name = "SECONDS")]
    pub max_seconds: Option<u32>,
    /// With --json, add a hash and a sample of each check's results, to compare with another run
    #[arg(long)]
    pub outputs: bool,
}

#[derive(Args)]
pub struct Compile {
    /// The GPU's compute capability, such as sm_86 or 8.6, or `all` for those of a release
    #[arg(value_parser = target)]
    pub target: Target,
    /// Models whose shapes to add to the published ones
    #[arg(value_name = "MODEL")]
    pub models: Vec<String>,
    /// Compile only the programs whose names hold this text; repeat it for several
    #[arg(long, value_name = "TEXT")]
    pub only: Vec<String>,
    /// A folder for QCONV_KERNELS to name [default: where this machine keeps its kernels]
    #[arg(short, long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Write one compressed file, to append to qconv's executable
    #[arg(long, value_name = "FILE", conflicts_with = "output")]
    pub pack: Option<PathBuf>,
    /// Replace a different file in the way
    #[arg(long, requires = "pack")]
    pub force: bool,
}

/// A compute capability, or `None` for all.
type Target = Option<u32>;

#[derive(Args)]
pub struct Generate {
    /// Whose widths to take
    #[arg(value_parser = shape(), ignore_case = true)]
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

pub fn shape() -> impl TypedValueParser<Value = Shape> {
    one_of(Shape::ALL.map(|shape| (shape.name, shape)))
}

fn target(text: &str) -> Result<Target, String> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(None);
    }
    let digits = text.trim().to_ascii_lowercase().trim_start_matches("sm").trim_start_matches('_').replacen('.', "", 1);
    let number = digits.parse().ok().filter(|number| (60..1000).contains(number));
    number.map(Some).ok_or_else(|| "expected a compute capability from sm_60 on, such as sm_86 or 8.6, or all".into())
}
