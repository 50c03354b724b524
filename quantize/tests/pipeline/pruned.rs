//! A mixture whose MTP head has more experts than its layers.

use qconv_convert::synthetic::tiny_moe;
use qconv_format::{Architecture, FeedForward, LayerKind, Role, Section};
use qconv_kernels::DType;
use qconv_quantize::{Effort, Target};

use super::{Trial, random};

#[test]
fn every_expert_of_a_head_that_was_not_pruned_is_rounded() {
    let feed_forward = FeedForward::Experts { count: 2, active: 2, width: 32, shared_width: 32 };
    let layers = vec![LayerKind::Attention];
    let source = random(Architecture { hidden_size: 64, layers, feed_forward, ..tiny_moe() }.with_mtp(Some(5)));
    for (target, effort) in [(Target::Type(DType::Q8_0), Effort::Fast), (Target::Bits(10.0), Effort::default())] {
        let manifest = Trial::new(source.clone(), target, effort).run();
        assert_eq!(manifest.requires, ["mtp_experts"]);
        let mut in_head = manifest.tensors.iter().filter(|tensor| tensor.section == Section::Mtp);
        let experts = in_head.find(|tensor| tensor.role == Role::ExpertDown).unwrap();
        assert!(experts.shape[0] == 5 && experts.dtype.is_quantized() && experts.error.unwrap() < 0.1, "{experts:?}");
    }
}
