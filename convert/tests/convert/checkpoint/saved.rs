//! Small checkpoints as transformers saves them, to be changed and written by tests.
//!
//! The names and shapes are spelled out here on purpose, apart from the reader's own table.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Result;
use half::f16;
use qconv_convert::Checkpoint;
use qconv_kernels::blocks;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub const TEXT: &str = "model.language_model.";
pub const INDEX: &str = "model.safetensors.index.json";
pub const HIDDEN: usize = 40;
pub const EXPERTS: usize = 12;
pub const EXPERT_WIDTH: usize = 12;

#[derive(Clone)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// For FP8 and integer types, the bytes.
    pub values: Vec<f32>,
}

impl Tensor {
    pub fn zeros(dtype: Dtype, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into(), values: vec![0.0; shape.iter().product()] }
    }

    fn bytes(&self) -> Vec<u8> {
        match self.dtype {
            Dtype::BF16 => blocks::encode_bf16(&self.values),
            Dtype::F32 | Dtype::I32 => blocks::encode_f32(&self.values),
            Dtype::F16 => self.values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
            _ => self.values.iter().map(|&value| value as u8).collect(),
        }
    }
}

#[derive(Clone)]
pub struct Saved {
    pub config: Value,
    pub tensors: BTreeMap<String, Tensor>,
    random: fastrand::Rng,
}

impl Saved {
    fn new(config: Value) -> Self {
        Self { config, tensors: BTreeMap::new(), random: fastrand::Rng::with_seed(1) }
    }

    /// Random values that bf16 and f16 both hold exactly.
    pub fn add(&mut self, name: impl Into<String>, shape: &[usize]) {
        let mut tensor = Tensor::zeros(Dtype::BF16, shape);
        tensor.values.fill_with(|| f32::from(self.random.i8(..)) / 256.0);
        self.tensors.insert(name.into(), tensor);
    }

    fn add_all(&mut self, prefix: &str, tensors: &[(&str, &[usize])]) {
        tensors.iter().for_each(|(name, shape)| self.add(format!("{prefix}{name}"), shape));
    }

    /// A `llama`, `qwen2` or `qwen3` model of one layer, with a head of its own.
    pub fn decoder(model_type: &str) -> Self {
        let mut saved = Self::new(json!({
            "model_type": model_type, "hidden_size": HIDDEN, "vocab_size": 50, "intermediate_size": 24,
            "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
            "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "rope_scaling": null,
        }));
        saved.add_ends("model.");
        saved.add_layer("model.layers.0.", false);
        let attention = "model.layers.0.self_attn.";
        saved.add_attention(attention, 64);
        match model_type {
            "qwen2" => {
                saved.add_all(attention, &[("q_proj.bias", &[64]), ("k_proj.bias", &[32]), ("v_proj.bias", &[32])])
            }
            "qwen3" => saved.add_all(attention, &[("q_norm.weight", &[16]), ("k_norm.weight", &[16])]),
            _ => {}
        }
        saved
    }

    /// A DeltaNet layer with two key and six value heads, an attention layer, an MTP head and a vision tower.
    pub fn qwen35(moe: bool) -> Self {
        let mut saved = Self::new(json!({
            "model_type": if moe { "qwen3_5_moe" } else { "qwen3_5" },
            "tie_word_embeddings": false,
            "text_config": {
                "hidden_size": HIDDEN, "vocab_size": 50, "intermediate_size": 24, "max_position_embeddings": 4096,
                "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
                "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "mtp_num_hidden_layers": 1,
                "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 4,
                "linear_key_head_dim": 32, "linear_value_head_dim": 32,
                "num_experts": EXPERTS, "num_experts_per_tok": 2,
                "moe_intermediate_size": EXPERT_WIDTH, "shared_expert_intermediate_size": 24,
                "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
            },
            "vision_config": {
                "depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 12, "patch_size": 4,
                "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 9,
            },
        }));
        saved.add_ends(TEXT);
        saved.add_layer(&format!("{TEXT}layers.0."), moe);
        saved.add_delta_net(&format!("{TEXT}layers.0.linear_attn."));
        for layer in [&format!("{TEXT}layers.1."), "mtp.layers.0."] {
            saved.add_layer(layer, moe);
            saved.add_attention(&format!("{layer}self_attn."), 128);
            saved.add_all(layer, &[("self_attn.q_norm.weight", &[16]), ("self_attn.k_norm.weight", &[16])]);
        }
        saved.add("mtp.fc.weight", &[HIDDEN, 2 * HIDDEN]);
        for norm in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"] {
            saved.add(format!("mtp.{norm}.weight"), &[HIDDEN]);
        }
        saved.add_vision();
        saved
    }

    fn add_ends(&mut self, prefix: &str) {
        self.add_all(prefix, &[("embed_tokens.weight", &[50, HIDDEN]), ("norm.weight", &[HIDDEN])]);
        self.add("lm_head.weight", &[50, HIDDEN]);
    }

    fn add_layer(&mut self, layer: &str, moe: bool) {
        self.add_all(layer, &[("input_layernorm.weight", &[HIDDEN]), ("post_attention_layernorm.weight", &[HIDDEN])]);
        let mlp = format!("{layer}mlp.{}", if moe { "shared_expert." } else { "" });
        self.add_all(&mlp, &[("gate_proj.weight", &[24, HIDDEN]), ("up_proj.weight", &[24, HIDDEN])]);
        self.add(mlp + "down_proj.weight", &[HIDDEN, 24]);
        if moe {
            self.add(format!("{layer}mlp.gate.weight"), &[EXPERTS, HIDDEN]);
            self.add(format!("{layer}mlp.shared_expert_gate.weight"), &[1, HIDDEN]);
            self.add(format!("{layer}mlp.experts.gate_up_proj"), &[EXPERTS, 2 * EXPERT_WIDTH, HIDDEN]);
            self.add(format!("{layer}mlp.experts.down_proj"), &[EXPERTS, HIDDEN, EXPERT_WIDTH]);
        }
    }

    fn add_attention(&mut self, prefix: &str, query_rows: usize) {
        self.add_all(prefix, &[("q_proj.weight", &[query_rows, HIDDEN]), ("o_proj.weight", &[HIDDEN, 64])]);
        self.add_all(prefix, &[("k_proj.weight", &[32, HIDDEN]), ("v_proj.weight", &[32, HIDDEN])]);
    }

    fn add_delta_net(&mut self, prefix: &str) {
        self.add_all(prefix, &[("in_proj_qkv.weight", &[320, HIDDEN]), ("conv1d.weight", &[320, 1, 4])]);
        self.add_all(prefix, &[("in_proj_z.weight", &[192, HIDDEN]), ("out_proj.weight", &[HIDDEN, 192])]);
        self.add_all(prefix, &[("in_proj_a.weight", &[6, HIDDEN]), ("in_proj_b.weight", &[6, HIDDEN])]);
        self.add_all(prefix, &[("A_log", &[6]), ("dt_bias", &[6]), ("norm.weight", &[32])]);
    }

    fn add_vision(&mut self) {
        self.add("model.visual.pos_embed.weight", &[9, 8]);
        let modules: [(&str, &[usize]); 10] = [
            ("patch_embed.proj", &[8, 3, 2, 4, 4]),
            ("blocks.0.norm1", &[8]),
            ("blocks.0.norm2", &[8]),
            ("blocks.0.attn.qkv", &[24, 8]),
            ("blocks.0.attn.proj", &[8, 8]),
            ("blocks.0.mlp.linear_fc1", &[12, 8]),
            ("blocks.0.mlp.linear_fc2", &[8, 12]),
            ("merger.norm", &[8]),
            ("merger.linear_fc1", &[32, 32]),
            ("merger.linear_fc2", &[HIDDEN, 32]),
        ];
        for (module, shape) in modules {
            self.add_all(&format!("model.visual.{module}"), &[(".weight", shape), (".bias", &shape[..1])]);
        }
    }

    fn full_name(&self, ending: &str) -> String {
        let names: Vec<_> = self.tensors.keys().filter(|name| name.ends_with(ending)).collect();
        assert_eq!(names.len(), 1, "{ending} matches {names:?}");
        names[0].clone()
    }

    /// The one tensor whose name has this ending.
    pub fn get(&self, ending: &str) -> &Tensor {
        &self.tensors[&self.full_name(ending)]
    }

    pub fn get_mut(&mut self, ending: &str) -> &mut Tensor {
        self.tensors.get_mut(&self.full_name(ending)).unwrap()
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn renamed(mut self, from: &str, to: &str) -> Self {
        assert!(self.tensors.keys().any(|name| name.contains(from)));
        self.tensors = self.tensors.into_iter().map(|(name, tensor)| (name.replace(from, to), tensor)).collect();
        self
    }

    pub fn without(self, part: &str) -> Self {
        self.with(|saved| saved.tensors.retain(|name, _| !name.contains(part)))
    }

    /// Stores the experts of the layers under `prefix` one by one.
    pub fn unfused(mut self, prefix: &str) -> Self {
        let fused = |name: &String, _: &mut Tensor| name.starts_with(prefix) && name.contains(".experts.");
        for (name, tensor) in self.tensors.extract_if(.., fused).collect::<Vec<_>>() {
            let (experts, projection) = name.rsplit_once('.').unwrap();
            let parts: &[&str] = if projection == "down_proj" { &["down_proj"] } else { &["gate_proj", "up_proj"] };
            let shape = vec![tensor.shape[1] / parts.len(), tensor.shape[2]];
            for (index, values) in tensor.values.chunks(shape[0] * shape[1]).enumerate() {
                let name = format!("{experts}.{}.{}.weight", index / parts.len(), parts[index % parts.len()]);
                self.tensors.insert(name, Tensor { dtype: tensor.dtype, shape: shape.clone(), values: values.into() });
            }
        }
        self
    }

    /// Deals the tensors out over `files`, so that every layer spans them all, and writes an index.
    pub fn write_shards(&self, files: &[&str]) -> TempDir {
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join("config.json"), self.config.to_string()).unwrap();
        let mut weight_map = Map::new();
        for (number, file) in files.iter().enumerate() {
            let share = self.tensors.iter().skip(number).step_by(files.len());
            let share: Vec<_> = share.map(|(name, tensor)| (name, tensor, tensor.bytes())).collect();
            weight_map.extend(share.iter().map(|(name, ..)| (name.to_string(), json!(file))));
            let views = share.iter().map(|(name, tensor, bytes)| {
                (name, TensorView::new(tensor.dtype, tensor.shape.clone(), bytes).unwrap())
            });
            fs::write(dir.path().join(file), safetensors::serialize(views, None).unwrap()).unwrap();
        }
        let index = json!({"metadata": {"total_size": 71_903_645_408.0}, "weight_map": weight_map});
        fs::write(dir.path().join(INDEX), index.to_string()).unwrap();
        dir
    }

    pub fn write(&self) -> TempDir {
        let dir = self.write_shards(&["model.safetensors"]);
        fs::remove_file(dir.path().join(INDEX)).unwrap();
        dir
    }

    /// The folder is deleted at once; the maps keep the tensors readable.
    pub fn open(&self) -> Result<Checkpoint> {
        Checkpoint::open(self.write())
    }
}

pub fn edit(path: impl AsRef<Path>, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(&path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}
