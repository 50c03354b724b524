//! Several models against one base, and long contexts.

use qconv_convert::synthetic::tiny;
use qconv_format::{Family, Role};
use qconv_kernels::KvType;

use crate::*;

#[test]
fn models_that_are_measured_together_get_the_figures_that_they_get_alone() {
    let base = everything();
    let trial = Trial::new(base.clone(), Target::Default, Effort::Fast);
    let scaled = |factor: f32| edited(base.clone(), move |_, _, values| values[0] *= factor);
    let shallow = random(Architecture { layers: vec![LayerKind::Attention], mtp: None, ..tiny_moe() });
    let models = [scaled(0.9), shallow, base.clone(), scaled(1.1), scaled(0.8)];
    let models = models.each_ref().map(|model| &**model);
    let Job { device, progress, .. } = &trial.job;
    let text = EvaluationText { chunks: Some(1), ..EvaluationText::default() };
    let together = evaluate(device, &models, &*base, &text, progress).unwrap();
    assert_eq!(together, models.map(|model| trial.measure(model, Some(1))));
    assert!(together[0].kld > together[0].kld_error.unwrap() && together[1].mtp_acceptance.is_none());
}

#[test]
fn each_cache_type_is_measured_against_the_default_one() {
    let base = random(Architecture { layers: vec![LayerKind::Attention], mtp: None, ..tiny(Family::Qwen35) });
    let Job { device, progress, .. } = Trial::new(base.clone(), Target::Default, Effort::Fast).job;
    let kv_types = vec![KvType::Q4, KvType::Bf16, KvType::Q8];
    let text = EvaluationText { chunks: Some(1), kv_types, ..EvaluationText::default() };
    let klds = Vec::from_iter(evaluate(&device, &[&*base], &*base, &text, &progress).unwrap().iter().map(|it| it.kld));
    // Steps that are 16 times as large make the divergence some 250 times as large.
    assert!(matches!(klds[..], [q4, 0.0, q8] if q8 > 0.0 && (50.0..1000.0).contains(&(q4 / q8))), "{klds:?}");
}

#[test]
fn harm_that_builds_up_in_a_recurrent_state_shows_at_the_long_context() {
    let source = random(Architecture { layers: vec![LayerKind::DeltaNet], mtp: None, ..tiny(Family::Qwen35) });
    // One state never fades, and the other does over some thousand tokens. Neither is overwritten much.
    let [base, model] = [-1e-9, -1e-3].map(|rate| {
        edited(source.clone(), move |spec, _, values| match spec.role {
            Role::DeltaDecayRate => values.fill(rate),
            Role::DeltaAlpha => values.fill(0.0),
            _ => {}
        })
    });
    let Job { device, progress, .. } = Trial::new(base.clone(), Target::Default, Effort::Fast).job;
    let text = EvaluationText { chunks: Some(2), long_context: Some(1500), ..EvaluationText::default() };
    let quality = evaluate(&device, &[&*model], &*base, &text, &progress).unwrap().remove(0);
    let long = quality.long_context.unwrap();
    assert_eq!((quality.tokens, long.context, long.tokens), (510, 1500, 749));
    assert!(long.kld > 3.0 * quality.kld, "{} and {}", long.kld, quality.kld);
}
