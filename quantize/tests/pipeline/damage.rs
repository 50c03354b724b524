//! Where the damage of a model is said to be.

use qconv_format::{Role, Section};

use crate::*;

#[test]
fn damage_is_found_where_it_was_done() {
    let trial = Trial::new(fixture(), Target::Default, Effort::Fast);
    let report = |section: Section, factor: f32| {
        let model = edited(fixture(), move |spec, row, values| {
            let is_target = spec.section == section && matches!(spec.role, Role::Down | Role::OutputNorm);
            if is_target && row % 2 == 0 {
                values.iter_mut().step_by(2).for_each(|value| *value *= factor);
            }
        });
        trial.measure(&*model, Some(1)).damage_report()
    };
    assert_eq!(report(Section::Layer(1), 0.9), None);
    let layer = report(Section::Layer(1), -30.0).unwrap();
    assert!(
        layer.contains("worst in: layer 1 (") && layer.ends_with("% off).") && layer.matches("off)").count() == 1,
        "{layer}"
    );
    let head = report(Section::Output, -1.0).unwrap();
    assert!(head.contains("mostly in the output head"), "{head}");
}
