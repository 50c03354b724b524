//! The name table: what a checkpoint calls each canonical tensor, and the shape it has there.
//!
//! Names here are short: without the `model.` and `language_model.` wrappers, which differ between savers.

use qconv_format::{Architecture, Role, Section, TensorSpec};

pub(super) const EMBEDDING: &str = "embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";
pub(super) const ROUTER: &str = "mlp.gate.weight";
pub(super) const MTP_PREFIX: &str = "mtp.";
pub(super) const VISION_PREFIX: &str = "visual.";

pub(super) fn short_name(mut name: &str) -> String {
    while let Some(rest) = name.strip_prefix("model.").or_else(|| name.strip_prefix("language_model.")) {
        name = rest;
    }
    // Fused experts are bare parameters, but some savers name them like a layer's weight.
    name.replace("experts.gate_up_proj.weight", "experts.gate_up_proj")
        .replace("experts.down_proj.weight", "experts.down_proj")
}

/// Whether a checkpoint's tensor, under its full name, belongs to the MTP head.
pub fn is_mtp_tensor(name: &str) -> bool {
    short_name(name).starts_with(MTP_PREFIX)
}

/// Whether a checkpoint's tensor, under its full name, belongs to the vision tower.
pub fn is_vision_tensor(name: &str) -> bool {
    short_name(name).starts_with(VISION_PREFIX)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ExpertLayout {
    Fused,
    OneByOne,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Expected {
    pub name: String,
    pub shape: Vec<usize>,
}

/// What the names of a section's layer start with.
pub(super) fn layer_prefix(section: Section) -> String {
    match section {
        Section::Layer(index) => format!("layers.{index}."),
        _ => format!("{MTP_PREFIX}layers.0."),
    }
}

/// The checkpoint tensors that `spec` is made from: one, or one per expert.
pub(super) fn expected(architecture: &Architecture, spec: &TensorSpec, layout: ExpertLayout) -> Vec<Expected> {
    let mut shape = spec.shape.clone();
    let layer = |name: &str| layer_prefix(spec.section) + name;
    let shared = if spec.name.contains("_shexp") { "shared_expert." } else { "" };
    let name = match spec.role {
        Role::Embedding => EMBEDDING.into(),
        Role::OutputNorm => "norm.weight".into(),
        Role::OutputHead => HEAD.into(),
        Role::MixerNorm => layer("input_layernorm.weight"),
        Role::Query => layer("self_attn.q_proj.weight"),
        Role::Key => layer("self_attn.k_proj.weight"),
        Role::Value => layer("self_attn.v_proj.weight"),
        Role::QueryBias => layer("self_attn.q_proj.bias"),
        Role::KeyBias => layer("self_attn.k_proj.bias"),
        Role::ValueBias => layer("self_attn.v_proj.bias"),
        Role::QueryNorm => layer("self_attn.q_norm.weight"),
        Role::KeyNorm => layer("self_attn.k_norm.weight"),
        Role::AttentionOutput => layer("self_attn.o_proj.weight"),
        Role::DeltaQkv => layer("linear_attn.in_proj_qkv.weight"),
        Role::DeltaGate => layer("linear_attn.in_proj_z.weight"),
        Role::DeltaAlpha => layer("linear_attn.in_proj_a.weight"),
        Role::DeltaBeta => layer("linear_attn.in_proj_b.weight"),
        Role::DeltaConv => layer("linear_attn.conv1d.weight"),
        Role::DeltaDecayRate => layer("linear_attn.A_log"),
        Role::DeltaDtBias => layer("linear_attn.dt_bias"),
        Role::DeltaNorm => layer("linear_attn.norm.weight"),
        Role::DeltaOutput => layer("linear_attn.out_proj.weight"),
        Role::FfnNorm => layer("post_attention_layernorm.weight"),
        Role::Gate => layer(&format!("mlp.{shared}gate_proj.weight")),
        Role::Up => layer(&format!("mlp.{shared}up_proj.weight")),
        Role::Down => layer(&format!("mlp.{shared}down_proj.weight")),
        Role::Router => layer(ROUTER),
        Role::SharedExpertGate => layer("mlp.shared_expert_gate.weight"),
        Role::ExpertGate => return experts(spec, "gate_proj", layout),
        Role::ExpertUp => return experts(spec, "up_proj", layout),
        Role::ExpertDown => return experts(spec, "down_proj", layout),
        Role::MtpEmbeddingNorm => "mtp.pre_fc_norm_embedding.weight".into(),
        Role::MtpHiddenNorm => "mtp.pre_fc_norm_hidden.weight".into(),
        Role::MtpProjection => "mtp.fc.weight".into(),
        Role::MtpOutputNorm => "mtp.norm.weight".into(),
        Role::Vision => vision_name(spec),
    };
    match (spec.role, architecture.vision) {
        (Role::DeltaConv, _) => shape.insert(1, 1),
        (Role::SharedExpertGate, _) => shape.insert(0, 1),
        (_, Some(vision)) if patch_frame(spec).is_some() => shape.insert(2, vision.temporal_patch_size),
        _ => {}
    }
    vec![Expected { name, shape }]
}

fn experts(spec: &TensorSpec, projection: &str, layout: ExpertLayout) -> Vec<Expected> {
    let prefix = layer_prefix(spec.section) + "mlp.experts.";
    let mut shape = spec.shape.clone();
    match layout {
        ExpertLayout::OneByOne => (0..shape[0])
            .map(|expert| Expected { name: format!("{prefix}{expert}.{projection}.weight"), shape: shape[1..].into() })
            .collect(),
        ExpertLayout::Fused if spec.role == Role::ExpertDown => vec![Expected { name: prefix + projection, shape }],
        ExpertLayout::Fused => {
            shape[1] *= 2;
            vec![Expected { name: prefix + "gate_up_proj", shape }]
        }
    }
}

/// Where one expert's part of `spec` starts among the rows of the fused tensor.
pub(super) fn first_fused_row(spec: &TensorSpec, expert: usize) -> usize {
    match spec.role {
        Role::ExpertGate => 2 * expert * spec.shape[1],
        Role::ExpertUp => (2 * expert + 1) * spec.shape[1],
        Role::ExpertDown => expert * spec.shape[1],
        _ => 0,
    }
}

/// Which frame of the patch embedding a tensor is, if it is one.
pub(super) fn patch_frame(spec: &TensorSpec) -> Option<usize> {
    match spec.name.strip_prefix("v.patch_embd.weight")? {
        "" => Some(0),
        suffix => suffix[1..].parse().ok(),
    }
}

fn vision_name(spec: &TensorSpec) -> String {
    const RENAMES: [(&str, &str); 12] = [
        ("v.patch_embd.", "patch_embed.proj."),
        ("v.position_embd.", "pos_embed."),
        ("v.blk.", "blocks."),
        (".ln1.", ".norm1."),
        (".ln2.", ".norm2."),
        (".attn_qkv.", ".attn.qkv."),
        (".attn_out.", ".attn.proj."),
        (".ffn_up.", ".mlp.linear_fc1."),
        (".ffn_down.", ".mlp.linear_fc2."),
        ("v.post_ln.", "merger.norm."),
        ("mm.0.", "merger.linear_fc1."),
        ("mm.2.", "merger.linear_fc2."),
    ];
    let canonical = if patch_frame(spec).is_some() { "v.patch_embd.weight" } else { &spec.name };
    let renamed = RENAMES.iter().fold(canonical.to_owned(), |name, (from, to)| name.replace(from, to));
    format!("{VISION_PREFIX}{renamed}")
}
