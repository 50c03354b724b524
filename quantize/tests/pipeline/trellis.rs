//! Jobs with the trellis codec.

use qconv_format::{Artifact, Attention, DeltaNet, FeedForward, Role};

use crate::resume::interrupt;
use crate::*;

/// One of every kind of tensor, in rows of a short block, or of a whole one and a short one.
fn odd_widths(vocab_size: usize) -> Source {
    let base = tiny_moe();
    random(Architecture {
        hidden_size: 320,
        vocab_size,
        layers: vec![LayerKind::DeltaNet],
        attention: Attention { heads: 2, kv_heads: 1, head_size: 64, ..base.attention },
        delta_net: Some(DeltaNet { key_heads: 1, value_heads: 1, head_size: 128, conv_kernel: 4 }),
        feed_forward: FeedForward::Experts { count: 4, active: 1, width: 64, shared_width: 64 },
        ..base
    })
}

pub fn trial(source: Source, target: Target) -> Trial {
    let mut trial = Trial::new(source, target, Effort::Normal);
    trial.job.recipe.codec = Codec::Trellis;
    trial
}

#[test]
fn on_the_fixture_it_beats_gguf_s_types_at_the_same_size() {
    let [gguf, trellis] = [Codec::Gguf, Codec::Trellis].map(|codec| {
        let mut trial = trial(fixture(), Target::Bits(3.5));
        (trial.job.recipe.codec, trial.job.recipe.calibration_tokens) = (codec, Some(1024));
        let manifest = trial.run();
        assert!((3.465..=3.5).contains(&manifest.bits_per_weight()), "{codec}: {}", manifest.bits_per_weight());
        manifest.quality.unwrap().kld
    });
    assert!(trellis < 0.8 * gguf, "{trellis} against {gguf}");
}

#[test]
fn it_covers_every_large_matrix_and_neither_threads_nor_kills_change_a_byte() {
    let source = odd_widths(272);
    let [whole, mut stopped] = [(); 2].map(|()| trial(source.clone(), Target::Bits(3.0)));
    let manifest = whole.run();
    assert!(manifest.requires == ["trellis"] && manifest.provenance.calibration.as_ref().unwrap().pooled_experts > 0);
    for tensor in &manifest.tensors {
        assert_eq!(tensor.dtype.is_trellis(), tensor.role.is_quantizable(), "{}", tensor.name);
        assert!(tensor.role.is_quantizable() || tensor.dtype == source.dtype(&tensor.spec()), "{}", tensor.name);
    }
    stopped.job.device = Arc::new(Cpu::new(2));
    // Four sections in each of three stages.
    for _ in 0..12 {
        assert!(interrupt(&stopped, 1, |event| matches!(event, Event::Advanced { .. })));
    }
    assert!(stopped.run() == manifest);
}

#[test]
fn it_mixes_with_gguf_s_types_where_a_rule_or_a_shape_asks_for_them() {
    let mut trial = trial(odd_widths(270), Target::Type(DType::Trellis5));
    trial.job.recipe.set = vec!["attn_gate|ffn_up_exps=q5_0".parse().unwrap()];
    let manifest = trial.run();
    assert!(trial.warnings().contains("does not fit"), "{}", trial.warnings());
    let types =
        ["token_embd", "blk.0.attn_qkv", "blk.0.attn_gate"].map(|name| type_of(&manifest, &format!("{name}.weight")));
    assert_eq!(types, [DType::Q5_0, DType::Trellis5, DType::Q5_0]);
    assert!(manifest.tensors.iter().filter_map(|tensor| tensor.error).all(|error| error < 0.06));

    // Rows can be read in any range, though they are coded in sixteens.
    let artifact = Artifact::open(&trial.job.destination).unwrap();
    let spec = manifest.tensors.iter().find(|tensor| tensor.role == Role::ExpertGate).unwrap().spec();
    assert_eq!(artifact.read_rows_f32(&spec, 15..33).unwrap(), artifact.read_f32(&spec).unwrap()[15 * 320..33 * 320]);

    trial.job.recipe.set = vec!["token_embd=trellis4".parse().unwrap()];
    assert!(trial.estimate().unwrap_err().to_string().contains("270 rows, and trellis4 needs a multiple of 16"));
}
