//! `adapter_config.json`, read as PEFT reads it.

use fancy_regex::Regex;
use qconv_error::{Result, bail, ensure, error};
use serde_json::{Map, Value};

use crate::config::{Fields, RESTORE_HINT, parse_object};

pub(super) const MERGE_HINT: &str = "merge it with PEFT's `merge_and_unload`, and give qconv the saved model";

/// Those that leave the base's weights as they are.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// PEFT names its variants of LoRA `use_*` or `*_config`. These are merged here, or matter only to training.
const KNOWN_VARIANTS: [&str; 9] = [
    "use_dora",
    "use_rslora",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
];
const OTHER_VARIANTS: [&str; 2] = ["alora_invocation_tokens", "layer_replication"];
/// Before this release, PEFT had the two factors of the experts' matrices the other way round.
const EXPERTS_SINCE: [u32; 3] = [0, 19, 1];

pub(super) struct AdapterConfig {
    pub base: Option<String>,
    pub revision: Option<String>,
    pub uses_dora: bool,
    pub ensures_tying: bool,
    /// The `peft_version`, if it is one with the former layout of experts.
    pub old_version: Option<String>,
    /// The endings of the modules that have a LoRA in every layer. Empty if the config picks layers.
    pub targets_in_every_layer: Vec<String>,
    rank: PerModule,
    alpha: PerModule,
    uses_rslora: bool,
    modules_to_save: Vec<String>,
    target_parameters: Vec<String>,
    /// By the ending of a module's name.
    token_ids: Vec<(String, Vec<usize>)>,
}

/// A number, and the patterns that give some modules another. The first that matches counts.
struct PerModule {
    usual: f64,
    patterns: Vec<(Regex, f64)>,
}

impl PerModule {
    fn parse(fields: &Fields, usual: &str, patterns: &str) -> Result<Self> {
        let compile = |(pattern, number): (&String, &Value)| {
            let wrong = |cause: &dyn std::fmt::Display| {
                error!("`{}` in `{patterns}` is unusable: {cause}", pattern.escape_debug(), hint = RESTORE_HINT)
            };
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|error| wrong(&error))?;
            anyhow::Ok((regex, number.as_f64().ok_or_else(|| wrong(&format_args!("{number} is not a number")))?))
        };
        let patterns = fields.optional::<&Map<String, Value>>(patterns)?.into_iter().flatten().map(compile);
        Ok(Self { usual: fields.optional(usual)?.unwrap_or(8.0), patterns: patterns.collect::<Result<_>>()? })
    }

    fn of(&self, module: &str) -> Result<f64> {
        for (regex, number) in &self.patterns {
            let failed = |error| error!("cannot match `{regex}` with `{module}`: {error}", hint = MERGE_HINT);
            if regex.is_match(module).map_err(failed)? {
                return Ok(*number);
            }
        }
        Ok(self.usual)
    }
}

impl AdapterConfig {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let object = parse_object(bytes)?;
        let fields = Fields::new(&object);
        refuse_other_methods(&object, &fields)?;
        let text = |key| {
            let text = fields.optional::<&str>(key)?.map(str::trim);
            anyhow::Ok(text.filter(|text| !text.is_empty()).map(String::from))
        };
        let switch = |key| anyhow::Ok(fields.optional(key)?.unwrap_or(false));
        let names = |names: Option<Vec<&str>>| names.into_iter().flatten().map(String::from).collect();
        let picks_layers = ["layers_to_transform", "exclude_modules"].iter().any(|key| is_set(object.get(*key)));
        // A single string is a regular expression, which may pick layers too.
        let targets = fields.optional("target_modules").ok().flatten().filter(|_| !picks_layers);
        Ok(Self {
            base: text("base_model_name_or_path")?,
            revision: text("revision")?,
            uses_dora: switch("use_dora")?,
            ensures_tying: switch("ensure_weight_tying")?,
            old_version: text("peft_version")?.filter(|version| is_before(version, EXPERTS_SINCE)),
            targets_in_every_layer: names(targets),
            rank: PerModule::parse(&fields, "r", "rank_pattern")?,
            alpha: PerModule::parse(&fields, "lora_alpha", "alpha_pattern")?,
            uses_rslora: switch("use_rslora")?,
            modules_to_save: names(fields.optional("modules_to_save")?),
            target_parameters: names(fields.optional("target_parameters")?),
            token_ids: token_ids(&fields)?,
        })
    }

    /// The rank of a module's LoRA, and the factor of its product. `module` is spelled as it was in training.
    pub fn rank_and_scale(&self, module: &str) -> Result<(usize, f32)> {
        // PEFT matches the patterns with the name of what was targeted, which for a router is its parameter.
        let weight = format!("{module}.weight");
        let is_target = |ending: &String| weight == *ending || weight.ends_with(&format!(".{ending}"));
        let module = if self.target_parameters.iter().any(is_target) { &weight } else { module };
        let rank = self.rank.of(module)?;
        ensure!(
            rank.fract() == 0.0 && (1.0..=f64::from(u32::MAX)).contains(&rank),
            "its config gives `{module}` the rank {rank}",
            hint = RESTORE_HINT
        );
        let divisor = if self.uses_rslora { rank.sqrt() } else { rank };
        Ok((rank as usize, (self.alpha.of(module)? / divisor) as f32))
    }

    /// Whether a copy of the module was trained in its place.
    pub fn trains_whole(&self, module: &str) -> bool {
        self.modules_to_save.iter().any(|ending| module.ends_with(ending))
    }

    /// The tokens whose rows of a module were trained.
    pub fn token_ids(&self, module: &str) -> Option<&[usize]> {
        self.token_ids.iter().find(|(ending, _)| module.ends_with(ending)).map(|(_, ids)| &ids[..])
    }
}

fn refuse_other_methods(object: &Map<String, Value>, fields: &Fields) -> Result<()> {
    let method: &str = fields.required("peft_type")?;
    ensure!(method == "LORA", "its method is {}, and qconv merges only LoRA", method.escape_debug(), hint = MERGE_HINT);
    let is_variant = |key: &str| key.starts_with("use_") || key.ends_with("_config") || OTHER_VARIANTS.contains(&key);
    let is_unknown = |key: &&String| is_variant(key) && !KNOWN_VARIANTS.contains(&key.as_str());
    if let Some(key) = object.keys().filter(is_unknown).find(|key| is_set(object.get(*key))) {
        bail!("`{}` asks for a variant of LoRA that qconv does not merge", key.escape_debug(), hint = MERGE_HINT);
    }
    match object.get("init_lora_weights").and_then(Value::as_str) {
        Some(init) if !PLAIN_INITS.contains(&&*init.to_lowercase()) => bail!(
            "its initialization, `{}`, changed the base's weights, so it does not fit the base as that is stored",
            init.escape_debug(),
            hint = "convert it to a plain LoRA with `path_initial_model_for_weight_conversion` of PEFT's \
                    `save_pretrained`, or {MERGE_HINT}"
        ),
        _ => Ok(()),
    }
}

fn is_set(value: Option<&Value>) -> bool {
    match value {
        None | Some(Value::Null | Value::Bool(false)) => false,
        Some(Value::Array(items)) => !items.is_empty(),
        Some(_) => true,
    }
}

/// False for what is not a version.
fn is_before(version: &str, release: [u32; 3]) -> bool {
    let numbers = Vec::from_iter(version.split(['.', '@']).map_while(|part| part.parse::<u32>().ok()));
    !numbers.is_empty() && numbers[..] < release[..]
}

/// A plain list is for the embedding, and for a head that is tied to it.
fn token_ids(fields: &Fields) -> Result<Vec<(String, Vec<usize>)>> {
    const KEY: &str = "trainable_token_indices";
    let Some(by_module) = fields.optional::<&Value>(KEY)?.and_then(Value::as_object) else {
        return Ok(Vec::from_iter(fields.optional(KEY)?.map(|ids| (String::new(), ids))));
    };
    by_module.keys().map(|module| Ok((module.clone(), Fields::new(by_module).required(module)?))).collect()
}
