//! What the efforts achieve, and what they must leave alone.

use qconv_convert::synthetic::tiny;
use qconv_format::{Artifact, Family, FeedForward, Role, Section};

use crate::*;

fn normal_beats_fast(source: Source) {
    let [fast, normal] = [Effort::Fast, Effort::Normal].map(|effort| {
        let mut trial = Trial::new(source.clone(), Target::Bits(3.5), effort);
        (trial.job.recipe.calibration_tokens, trial.job.recipe.evaluation_chunks) = (Some(4096), Some(4));
        trial.run().quality.unwrap()
    });
    println!("fast: {fast:?}\nnormal: {normal:?}");
    assert!(normal.kld < fast.kld);
    assert!(normal.mtp_acceptance.unwrap() > normal.base_mtp_acceptance.unwrap() - 0.05);
}

#[test]
fn on_the_fixture_normal_beats_fast_and_the_head_still_drafts() {
    normal_beats_fast(fixture());
}

#[test]
#[ignore = "needs QCONV_SHARED"]
fn on_the_tiny_mixture_normal_beats_fast_and_the_head_still_drafts() {
    normal_beats_fast(shared("tiny-moe"));
}

#[test]
fn folding_keeps_what_every_family_computes() {
    // Columns of very different sizes call for scales far from one.
    let uneven = |spec: &TensorSpec, _, values: &mut [f32]| {
        if spec.role.is_quantizable() {
            values.iter_mut().enumerate().for_each(|(column, value)| *value *= [0.1, 1.0, 1.7][column % 3]);
        }
    };
    let others = [Family::Llama, Family::Qwen2, Family::Qwen3].map(|family| random(tiny(family)));
    // With every expert active, no route can flip and pass for an error of the scaling.
    let feed_forward = FeedForward::Experts { count: 2, active: 2, width: 256, shared_width: 256 };
    for source in others.into_iter().chain([random(Architecture { feed_forward, ..tiny_moe() })]) {
        let trial = Trial::new(edited(source, uneven), Target::Type(DType::Q8_0), Effort::Normal);
        let manifest = trial.run();
        assert!(manifest.tensors.iter().any(|tensor| tensor.reason.contains("activation-aware scales")));
        let kld = manifest.quality.unwrap().kld;
        assert!(kld < 0.01, "{:?}: {kld}", manifest.architecture.family);
    }
}

#[test]
fn sensitive_tensors_lose_no_bit() {
    let source = everything();
    let trial = Trial::new(source.clone(), Target::Type(DType::Q2K), Effort::Normal);
    let manifest = trial.run();
    assert!(manifest.tensors.iter().any(|tensor| tensor.section == Section::Mtp && tensor.dtype == DType::Q2K));
    assert_eq!(manifest.provenance.calibration.unwrap().uncalibrated, ["token_embd.weight"]);
    let artifact = Artifact::open(&trial.job.destination).unwrap();
    for spec in source.architecture().tensors().iter().filter(|spec| !spec.role.is_quantizable()) {
        assert_eq!(artifact.dtype(spec), source.dtype(spec), "{}", spec.name);
        let [before, after] = [source.read_f32(spec).unwrap(), artifact.read_f32(spec).unwrap()];
        match spec.role {
            Role::Router | Role::SharedExpertGate | Role::DeltaAlpha | Role::DeltaBeta => {
                let without_exponent = |value: &f32| value.to_bits() & 0x807f_ffff;
                assert!(before.iter().map(without_exponent).eq(after.iter().map(without_exponent)), "{}", spec.name);
            }
            Role::MixerNorm | Role::FfnNorm | Role::MtpEmbeddingNorm | Role::MtpHiddenNorm => {}
            _ => assert_eq!(before, after, "{}", spec.name),
        }
    }
}

#[test]
fn the_recorded_quality_is_that_of_the_stored_weights() {
    let trial = Trial::new(everything(), Target::Type(DType::Q3K), Effort::Max);
    let recorded = trial.run().quality.unwrap();
    let job = &trial.job;
    let against_source = |model: &dyn TensorSource| trial.measure(model, Some(1));
    assert_eq!(against_source(&Artifact::open(&job.destination).unwrap()), recorded);
    let own = against_source(&*job.source);
    assert!(recorded.kld > 0.001 && recorded.kld_p99 > recorded.kld);
    assert_eq!((own.kld, own.top1, own.perplexity), (0.0, 1.0, recorded.base_perplexity));
}
