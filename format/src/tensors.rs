//! The canonical tensors of an architecture: GGUF's names, shapes in row-major order.

use std::ops::Range;

use qconv_kernels::{DType, WeightShape, trellis};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Architecture, Family, FeedForward, LayerKind, Section};

/// What a tensor does. Outside the vision tower, a section has at most one tensor of each role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Embedding,
    OutputNorm,
    OutputHead,
    MixerNorm,
    Query,
    Key,
    Value,
    QueryBias,
    KeyBias,
    ValueBias,
    QueryNorm,
    KeyNorm,
    AttentionOutput,
    DeltaQkv,
    DeltaGate,
    DeltaAlpha,
    DeltaBeta,
    DeltaConv,
    DeltaDecayRate,
    DeltaDtBias,
    DeltaNorm,
    DeltaOutput,
    FfnNorm,
    /// `Gate`, `Up` and `Down` are the dense feed-forward network, or the shared expert of an MoE.
    Gate,
    Up,
    Down,
    Router,
    SharedExpertGate,
    ExpertGate,
    ExpertUp,
    ExpertDown,
    MtpEmbeddingNorm,
    MtpHiddenNorm,
    MtpProjection,
    MtpOutputNorm,
    Vision,
}

impl Role {
    /// Whether tensors of this role are the large matrices that rounding applies to. The rest stay exact.
    pub fn is_quantizable(self) -> bool {
        use Role::*;
        matches!(self, Embedding | OutputHead | MtpProjection)
            || matches!(self, Query | Key | Value | AttentionOutput | DeltaQkv | DeltaGate | DeltaOutput)
            || matches!(self, Gate | Up | Down | ExpertGate | ExpertUp | ExpertDown)
    }

    /// Whether tensors of this role are always `f32`: norms, biases and decay rates.
    pub fn is_always_f32(self) -> bool {
        use Role::*;
        !self.is_quantizable()
            && !matches!(self, DeltaAlpha | DeltaBeta | DeltaConv | Router | SharedExpertGate | Vision)
    }

    /// Whether a tensor of this role can be stored and run in a type. llama.cpp rounds more roles than qconv does.
    pub fn takes(self, dtype: DType) -> bool {
        match self {
            Self::DeltaAlpha | Self::DeltaBeta | Self::Vision => !dtype.is_trellis(),
            _ if self.is_always_f32() => dtype == DType::F32,
            _ => self.is_quantizable() || !dtype.is_quantized(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub name: String,
    pub section: Section,
    pub role: Role,
    pub shape: Vec<usize>,
}

impl TensorSpec {
    /// Length of the last axis.
    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// Product of the other axes, so all experts' rows together.
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether its shape can be stored in a type.
    pub fn fits(&self, dtype: DType) -> bool {
        self.weight_shape().takes(dtype)
    }

    pub fn bytes(&self, dtype: DType) -> usize {
        self.rows() * dtype.row_bytes(self.columns())
    }

    /// The rows in ranges of whole tiles and about four million values, for going through a tensor in little memory.
    pub fn slabs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = self.rows();
        let step = (1usize << 22).div_ceil(self.columns()).next_multiple_of(trellis::TILE_ROWS);
        (0..rows).step_by(step).map(move |start| start..rows.min(start + step))
    }

    pub fn weight_shape(&self) -> WeightShape {
        match self.shape[..] {
            [experts, rows, columns] => WeightShape { experts, rows, columns },
            _ => WeightShape::dense(self.rows(), self.columns()),
        }
    }
}

struct SpecList {
    section: Section,
    prefix: String,
    specs: Vec<TensorSpec>,
}

impl SpecList {
    fn add(&mut self, role: Role, name: &str, shape: &[usize]) {
        let name = format!("{}{name}", self.prefix);
        self.specs.push(TensorSpec { name, section: self.section, role, shape: shape.to_vec() });
    }
}

impl Architecture {
    /// The sections that the model has, in storage order.
    pub fn sections(&self) -> Vec<Section> {
        let mut sections = vec![Section::Embedding];
        sections.extend((0..self.layers.len()).map(Section::Layer));
        sections.push(Section::Output);
        sections.extend(self.mtp.map(|_| Section::Mtp));
        sections.extend(self.vision.map(|_| Section::Vision));
        sections
    }

    /// Every tensor, in storage order.
    pub fn tensors(&self) -> Vec<TensorSpec> {
        self.sections().into_iter().flat_map(|section| self.section_tensors(section)).collect()
    }

    pub fn tensor(&self, section: Section, role: Role) -> Option<TensorSpec> {
        self.section_tensors(section).into_iter().find(|spec| spec.role == role)
    }

    /// The tensor that turns hidden states into logits: the embedding, when tied.
    pub fn head(&self) -> TensorSpec {
        let (section, role) = if self.tied_embeddings {
            (Section::Embedding, Role::Embedding)
        } else {
            (Section::Output, Role::OutputHead)
        };
        self.tensor(section, role).expect("every model has an embedding, and an untied one a head")
    }

    /// The kind of layer in a section, if it has one.
    pub fn layer_kind(&self, section: Section) -> Option<LayerKind> {
        match section {
            Section::Layer(index) => self.layers.get(index).copied(),
            Section::Mtp => self.mtp.map(|mtp| mtp.layer),
            _ => None,
        }
    }

    pub fn section_tensors(&self, section: Section) -> Vec<TensorSpec> {
        let hidden = self.hidden_size;
        let prefix = match section {
            Section::Layer(index) => format!("blk.{index}."),
            Section::Mtp => format!("blk.{}.", self.layers.len()),
            _ => String::new(),
        };
        let mut list = SpecList { section, prefix, specs: Vec::new() };
        if let Some(kind) = self.layer_kind(section) {
            list.add(Role::MixerNorm, "attn_norm.weight", &[hidden]);
            match kind {
                LayerKind::Attention => self.add_attention(&mut list),
                LayerKind::DeltaNet => self.add_delta_net(&mut list),
            }
            self.add_feed_forward(&mut list);
        }
        match section {
            Section::Embedding => list.add(Role::Embedding, "token_embd.weight", &[self.vocab_size, hidden]),
            Section::Output => {
                list.add(Role::OutputNorm, "output_norm.weight", &[hidden]);
                if !self.tied_embeddings {
                    list.add(Role::OutputHead, "output.weight", &[self.vocab_size, hidden]);
                }
            }
            Section::Mtp if self.mtp.is_some() => {
                list.add(Role::MtpEmbeddingNorm, "nextn.enorm.weight", &[hidden]);
                list.add(Role::MtpHiddenNorm, "nextn.hnorm.weight", &[hidden]);
                list.add(Role::MtpProjection, "nextn.eh_proj.weight", &[hidden, 2 * hidden]);
                list.add(Role::MtpOutputNorm, "nextn.shared_head_norm.weight", &[hidden]);
            }
            Section::Vision => self.add_vision(&mut list),
            Section::Layer(_) | Section::Mtp => {}
        }
        list.specs
    }

    fn add_attention(&self, list: &mut SpecList) {
        let hidden = self.hidden_size;
        let attention = self.attention;
        let inner = attention.heads * attention.head_size;
        let kv = attention.kv_heads * attention.head_size;
        let query = if attention.gated { 2 * inner } else { inner };
        list.add(Role::Query, "attn_q.weight", &[query, hidden]);
        list.add(Role::Key, "attn_k.weight", &[kv, hidden]);
        list.add(Role::Value, "attn_v.weight", &[kv, hidden]);
        if attention.qkv_bias {
            list.add(Role::QueryBias, "attn_q.bias", &[query]);
            list.add(Role::KeyBias, "attn_k.bias", &[kv]);
            list.add(Role::ValueBias, "attn_v.bias", &[kv]);
        }
        if attention.qk_norm {
            list.add(Role::QueryNorm, "attn_q_norm.weight", &[attention.head_size]);
            list.add(Role::KeyNorm, "attn_k_norm.weight", &[attention.head_size]);
        }
        list.add(Role::AttentionOutput, "attn_output.weight", &[hidden, inner]);
    }

    fn add_delta_net(&self, list: &mut SpecList) {
        let Some(delta) = self.delta_net else { return };
        let hidden = self.hidden_size;
        let inner = delta.value_heads * delta.head_size;
        let channels = 2 * delta.key_heads * delta.head_size + inner;
        list.add(Role::DeltaQkv, "attn_qkv.weight", &[channels, hidden]);
        list.add(Role::DeltaGate, "attn_gate.weight", &[inner, hidden]);
        list.add(Role::DeltaAlpha, "ssm_alpha.weight", &[delta.value_heads, hidden]);
        list.add(Role::DeltaBeta, "ssm_beta.weight", &[delta.value_heads, hidden]);
        list.add(Role::DeltaConv, "ssm_conv1d.weight", &[channels, delta.conv_kernel]);
        list.add(Role::DeltaDecayRate, "ssm_a", &[delta.value_heads]);
        list.add(Role::DeltaDtBias, "ssm_dt.bias", &[delta.value_heads]);
        list.add(Role::DeltaNorm, "ssm_norm.weight", &[delta.head_size]);
        list.add(Role::DeltaOutput, "ssm_out.weight", &[hidden, inner]);
    }

    fn add_feed_forward(&self, list: &mut SpecList) {
        let hidden = self.hidden_size;
        let norm = if self.family == Family::Qwen35 { "post_attention_norm.weight" } else { "ffn_norm.weight" };
        list.add(Role::FfnNorm, norm, &[hidden]);
        let (suffix, width) = match self.feed_forward_in(list.section) {
            FeedForward::Dense { width } => ("", width),
            FeedForward::Experts { count, width, shared_width, .. } => {
                list.add(Role::Router, "ffn_gate_inp.weight", &[count, hidden]);
                list.add(Role::SharedExpertGate, "ffn_gate_inp_shexp.weight", &[hidden]);
                list.add(Role::ExpertGate, "ffn_gate_exps.weight", &[count, width, hidden]);
                list.add(Role::ExpertUp, "ffn_up_exps.weight", &[count, width, hidden]);
                list.add(Role::ExpertDown, "ffn_down_exps.weight", &[count, hidden, width]);
                ("_shexp", shared_width)
            }
        };
        list.add(Role::Gate, &format!("ffn_gate{suffix}.weight"), &[width, hidden]);
        list.add(Role::Up, &format!("ffn_up{suffix}.weight"), &[width, hidden]);
        list.add(Role::Down, &format!("ffn_down{suffix}.weight"), &[hidden, width]);
    }

    /// The patch embedding is one tensor per frame, as in llama.cpp's mmproj files.
    fn add_vision(&self, list: &mut SpecList) {
        let Some(vision) = self.vision else { return };
        let width = vision.width;
        let merged = vision.width * vision.merge_size * vision.merge_size;
        let patch = [width, vision.channels, vision.patch_size, vision.patch_size];
        list.add(Role::Vision, "v.patch_embd.weight", &patch);
        for frame in 1..vision.temporal_patch_size {
            list.add(Role::Vision, &format!("v.patch_embd.weight.{frame}"), &patch);
        }
        list.add(Role::Vision, "v.patch_embd.bias", &[width]);
        list.add(Role::Vision, "v.position_embd.weight", &[vision.positions, width]);
        let mut add_with_bias = |name: &str, shape: &[usize]| {
            list.add(Role::Vision, &format!("{name}.weight"), shape);
            list.add(Role::Vision, &format!("{name}.bias"), &shape[..1]);
        };
        for block in 0..vision.depth {
            add_with_bias(&format!("v.blk.{block}.ln1"), &[width]);
            add_with_bias(&format!("v.blk.{block}.attn_qkv"), &[3 * width, width]);
            add_with_bias(&format!("v.blk.{block}.attn_out"), &[width, width]);
            add_with_bias(&format!("v.blk.{block}.ln2"), &[width]);
            add_with_bias(&format!("v.blk.{block}.ffn_up"), &[vision.ffn_width, width]);
            add_with_bias(&format!("v.blk.{block}.ffn_down"), &[width, vision.ffn_width]);
        }
        add_with_bias("v.post_ln", &[width]);
        add_with_bias("mm.0", &[merged, merged]);
        add_with_bias("mm.2", &[self.hidden_size, merged]);
    }
}
