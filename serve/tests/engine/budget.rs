//! The defaults that come from free memory.

use qconv_convert::synthetic::Synthetic;
use qconv_format::{Family, TensorSource};
use qconv_kernels::{KvType, PAGE_TOKENS};
use qconv_serve::engine::{Draft, EngineConfig, SHORT_CONTEXT};

use crate::support::{load, miniature, start};

#[test]
fn the_context_and_the_prompt_cache_follow_free_memory_and_keep_within_it() {
    let model = load(&miniature(Family::Qwen35, 64));
    let limit = model.architecture().context_length;
    let page_bytes = model.page_bytes(KvType::Bf16);
    let whole_context = limit / PAGE_TOKENS * page_bytes;
    let base = EngineConfig { parallel: 2, draft: Draft::Fixed(0), ..EngineConfig::default() };
    let with_free = |free: usize, config: &EngineConfig| {
        let config = EngineConfig { host_memory: Some(free), ..config.clone() };
        let engine = start(&model, config.clone());
        assert_eq!(config.context_for(&model).unwrap(), engine.context());
        let stats = engine.stats();
        let taken = stats.pages.total * page_bytes + stats.slots.total * model.slot_bytes();
        assert!(taken <= free - free / 5, "{taken} of {free}");
        (engine.context(), stats.slots.total - base.parallel)
    };
    let [tight, middling, roomy] = [11, 14, 80].map(|tenths| with_free(whole_context * tenths / 10, &base));
    assert!(SHORT_CONTEXT < tight.0 && tight.0 < middling.0 && middling.0 < roomy.0 && roomy.0 == limit);
    assert!(0 < tight.1 && tight.1 < roomy.1, "{tight:?}, {roomy:?}");

    // What one of the two is given or spared, the other loses or gains.
    let free = whole_context * 14 / 10;
    assert_eq!(with_free(free, &EngineConfig { prompt_cache_memory: Some(0), ..base.clone() }), (limit, 0));
    assert!(with_free(free, &EngineConfig { context: Some(limit), ..base.clone() }).1 < middling.1);
    assert_eq!(start(&model, EngineConfig { host_memory: Some(0), ..base }).context(), SHORT_CONTEXT);
}

#[test]
fn a_large_machine_gives_a_context_of_more_than_4_gib() {
    let mut architecture = miniature(Family::Qwen35, 64).architecture().clone();
    architecture.context_length = 1 << 26;
    let model = load(&Synthetic::new(architecture, 7));
    let context = EngineConfig { host_memory: Some(16 << 30), ..EngineConfig::default() }.context_for(&model).unwrap();
    let bytes = context / PAGE_TOKENS * model.page_bytes(KvType::Bf16);
    assert!((9 << 30..10 << 30).contains(&bytes), "{context} tokens in {bytes} bytes");
}
