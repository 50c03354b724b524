//! Weights and texts at the edge of what the numbers can take.

use std::sync::atomic::{AtomicBool, Ordering};

use qconv_convert::synthetic::tiny;
use qconv_format::{Artifact, Family, FeedForward, Role};
use qconv_quantize::Stage;

use crate::*;

fn assert_finite(trial: &Trial) -> Manifest {
    let manifest = trial.run();
    let artifact = Artifact::open(&trial.job.destination).unwrap();
    for spec in manifest.architecture.tensors() {
        assert!(artifact.read_f32(&spec).unwrap().iter().all(|value| value.is_finite()), "{}", spec.name);
    }
    assert!(manifest.quality.as_ref().unwrap().kld.is_finite());
    manifest
}

#[test]
fn zeros_specks_outliers_and_huge_activations_give_finite_blocks() {
    let source = edited(everything(), |spec, row, values| match (spec.role, row % 7) {
        (Role::MixerNorm | Role::FfnNorm, _) => (values[3], values[4]) = (2e5, 0.0),
        (role, _) if !role.is_quantizable() => {}
        _ if spec.name == "blk.1.attn_v.weight" => values.fill(0.0),
        (_, 0) => values.fill(0.0),
        (_, 1) => values.iter_mut().for_each(|value| *value *= 1e-30),
        (_, 2) => values[row % 200] = 3e3,
        _ => {}
    });
    for effort in [Effort::Fast, Effort::Normal] {
        assert_finite(&Trial::new(source.clone(), Target::Bits(4.0), effort));
    }
}

#[test]
fn one_repeated_token_gives_finite_blocks_and_the_unseen_experts_are_reported() {
    let feed_forward = FeedForward::Experts { count: 16, active: 2, width: 32, shared_width: 32 };
    let source =
        random(Architecture { layers: vec![LayerKind::Attention], delta_net: None, feed_forward, ..tiny_moe() });
    for effort in [Effort::Fast, Effort::Normal] {
        let mut trial = Trial::new(source.clone(), Target::Type(DType::Iq4Nl), effort);
        trial.job.recipe.calibration = vec![trial.folder.path().join("text.txt").into()];
        std::fs::write(&trial.job.recipe.calibration[0].paths()[0], "a".repeat(300)).unwrap();
        let calibration = assert_finite(&trial).provenance.calibration.unwrap();
        assert_eq!(calibration.pooled_experts, 2 * 14);
        assert!(calibration.uncalibrated.contains(&"blk.0.ffn_down_exps.weight (14 of 16 experts)".into()));
        assert!(trial.warnings().contains("no calibration data reached blk.0.ffn_down_exps.weight"));
    }
}

#[test]
fn a_nan_names_its_tensor_and_the_layers_before_it_are_kept() {
    static BROKEN: AtomicBool = AtomicBool::new(true);
    let source = edited(random(tiny(Family::Llama)), |spec, row, values| {
        if spec.name == "blk.1.ffn_up.weight" && row == 9 && BROKEN.load(Ordering::Relaxed) {
            values[5] = f32::NAN;
        }
    });
    let trial = Trial::new(source, Target::Type(DType::Q4K), Effort::Fast);
    assert!(trial.error().starts_with("`blk.1.ffn_up.weight` holds a NaN"));
    BROKEN.store(false, Ordering::Relaxed);
    trial.run();
    assert!(trial.events.lock().unwrap().contains(&Event::Started { stage: Stage::Importance, done: 2, total: 4 }));
}

#[test]
fn an_overflow_names_the_tensor_where_it_began() {
    let source = edited(random(tiny(Family::Llama)), |spec, _, values| {
        if ["blk.1.ffn_up.weight", "blk.1.ffn_gate.weight"].contains(&spec.name.as_str()) {
            values.iter_mut().for_each(|value| *value *= 1e25);
        }
    });
    let message = Trial::new(source, Target::Default, Effort::Normal).error();
    assert!(message.contains("first appeared in the input of `blk.1.ffn_down.weight`"), "{message}");
}

#[test]
fn texts_of_a_token_or_two_are_enough_to_go_on() {
    let mut trial = Trial::new(random(tiny(Family::Llama)), Target::Default, Effort::Normal);
    for (name, text) in [("one", "a"), ("two", "ab"), ("more", "one two three")] {
        std::fs::write(trial.folder.path().join(name), text).unwrap();
        trial.job.recipe.calibration.push(trial.folder.path().join(name).into());
    }
    trial.job.recipe.calibration_tokens = Some(2);
    assert_eq!(assert_finite(&trial).provenance.calibration.unwrap().tokens, 2);
}
