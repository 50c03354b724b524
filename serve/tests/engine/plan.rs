//! The planner, on shapes alone.

use fastrand::Rng;
use qconv_format::TensorSource;
use qconv_kernels::KvType;
use qconv_model::plan::{Gpu, MemoryPlan, Saving, ServingNeeds, Sizes, Split, largest_fit, plan};
use qconv_model::vision::DEFAULT_TOKENS;

use crate::placement::*;
use crate::support::*;

fn gpus(mebibytes: &[usize]) -> Vec<Gpu> {
    mebibytes
        .iter()
        .enumerate()
        .map(|(index, size)| Gpu { name: format!("cuda:{index}"), memory: size << 20 })
        .collect()
}

fn assert_fits(plan: &MemoryPlan) {
    assert!(plan.devices.iter().all(|it| it.memory.is_none_or(|memory| it.total() + it.margin <= memory)), "{plan:?}");
    assert!(plan.placement.room.unwrap().pages * 16 >= plan.context);
}

#[test]
fn any_plan_fits_its_gpus_and_loads() {
    let mut rng = Rng::with_seed(1);
    let mut made = 0;
    let mut offloaded = 0;
    let sources = [false, true].map(|has_experts| Cached::new(many_heads(has_experts)));
    let cpus: Devices = (0..4).map(|_| std::sync::Arc::new(qconv_kernels::Cpu::new(1)) as _).collect();
    for _ in 0..60 {
        let source = &sources[rng.usize(..2)];
        let sizes = Vec::from_iter((0..rng.usize(1..4)).map(|_| rng.usize(3..12)));
        let needs = ServingNeeds {
            context: Some(rng.usize(16..2000)),
            parallel: [None, Some(1), Some(2)][rng.usize(..3)],
            kv_type: [KvType::Q4, KvType::Q8, KvType::F32][rng.usize(..3)],
            split: [Split::Layer, Split::Tensor][rng.usize(..2)],
            prefill_rows: Some(8),
            ..ServingNeeds::default()
        };
        match plan(source.architecture(), Sizes::Stored(source), &gpus(&sizes), &needs) {
            Ok(plan) => {
                assert_fits(&plan);
                assert!(needs.parallel.is_none_or(|asked| asked == plan.parallel));
                load_placed(&cpus[..plan.devices.len()], &plan.placement, source);
                made += 1;
                offloaded += usize::from(plan.devices.len() > sizes.len());
            }
            Err(error) => assert!(error.to_string().contains("\nhint: "), "{error}"),
        }
    }
    assert!(made > 20 && offloaded > 2 && made < 60, "{made}, {offloaded}");
}

#[test]
fn heads_that_do_not_allow_a_tensor_split_get_the_layer_split_offered() {
    let architecture = qconv_convert::synthetic::tiny_moe();
    let needs = ServingNeeds { split: Split::Tensor, ..ServingNeeds::default() };
    let message = plan(&architecture, Sizes::Bits(4.5), &gpus(&[999; 3]), &needs).unwrap_err().to_string();
    assert!(message.contains("2 key heads") && message.ends_with("use --split layer"), "{message}");
}

#[test]
#[ignore = "needs QCONV_SHARED"]
fn real_models_get_sensible_plans() {
    let moe = real("Qwen3.6-35B-A3B");
    let dense = real("Qwen3.6-27B");
    for (architecture, gibibytes, least_context, offloads) in [
        (&moe, &[16, 32][..], 262_144, false),
        (&moe, &[10, 8], 16_384, true),
        (&moe, &[16, 12], 131_072, false),
        (&dense, &[24], 65_536, false),
        (&dense, &[16, 16], 131_072, false),
    ] {
        let gpus = gpus(&gibibytes.iter().map(|size| size << 10).collect::<Vec<_>>());
        let on_host = |plan: &MemoryPlan| plan.devices.get(gpus.len()).map_or(0, |host| host.weights);
        for split in [Split::Layer, Split::Tensor] {
            let needs = ServingNeeds { split, ..ServingNeeds::default() };
            let made = plan(architecture, Sizes::Bits(4.5), &gpus, &needs).unwrap();
            assert_fits(&made);
            assert!(made.context >= least_context && (made.devices.len() > gpus.len()) == offloads, "{made:?}");
            // Experts go to the CPU before any whole layer does.
            assert!(made.placement.layers.iter().all(|shares| shares[0].device < gpus.len()));
            let longer = ServingNeeds { context: Some(made.context + 512), ..needs.clone() };
            let cost = |plan: &MemoryPlan| (on_host(plan), plan.savings.len());
            assert!(
                made.context == 262_144
                    || cost(&plan(architecture, Sizes::Bits(4.5), &gpus, &longer).unwrap()) > cost(&made)
            );

            let bits = largest_fit(architecture, Sizes::Bits, &gpus, &needs).unwrap().unwrap();
            let needs = ServingNeeds { context: Some(16_384), ..needs };
            let [fitted, larger] =
                [bits, 1.1 * bits].map(|bits| plan(architecture, Sizes::Bits(bits), &gpus, &needs).unwrap());
            assert!(on_host(&fitted) == 0 && fitted.savings.iter().all(|&it| it == Saving::HostEmbedding), "{bits}");
            assert!(on_host(&larger) > 0 || larger.savings.len() > 1, "{bits}");
        }
    }
    let needs = ServingNeeds { context: Some(262_144), host_memory: Some(1 << 30), ..ServingNeeds::default() };
    let message = plan(&dense, Sizes::Bits(4.5), &gpus(&[28 << 10]), &needs).unwrap_err().to_string();
    assert!(
        ["needs 3", "28.00 GiB is free", "--context 2", "--kv-cache q8"].iter().all(|part| message.contains(part)),
        "{message}"
    );
}

/// With 10 and 8 GiB, ExLlama holds a 35B-A3B of 3.54 bits with this.
pub fn tight_needs() -> ServingNeeds {
    ServingNeeds { context: Some(55_040), kv_type: KvType::Q8, image_tokens: DEFAULT_TOKENS, ..ServingNeeds::default() }
}

#[test]
#[ignore = "needs QCONV_SHARED"]
fn a_tight_fit_gives_up_only_what_it_must_and_nothing_that_was_asked_for() {
    let architecture = real("Qwen3.6-35B-A3B");
    let planned = |sizes, needs: &ServingNeeds| plan(&architecture, sizes, &gpus(&[10 << 10, 8 << 10]), needs).unwrap();
    for sizes in [Sizes::Bits(3.54), Sizes::TrellisBits(3.54)] {
        let tight = planned(sizes, &tight_needs());
        assert_fits(&tight);
        let [main, other] = &tight.devices[..] else { panic!("{tight:?}") };
        assert!(main.mtp_head > 0 && main.vision > 0 && other.margin == 512 << 20 && tight.host_embedding > 0);
        assert!(!tight.savings.contains(&Saving::TwoSnapshots), "{:?}", tight.savings);

        let roomy = planned(sizes, &ServingNeeds { margin: Some(64 << 20), ..tight_needs() });
        assert_eq!((roomy.parallel, roomy.devices.len(), roomy.devices[1].margin), (4, 2, 64 << 20));
        assert!(roomy.savings.len() < tight.savings.len());
        let asked = planned(sizes, &ServingNeeds { parallel: Some(16), prefill_rows: Some(4096), ..tight_needs() });
        assert_eq!((asked.parallel, asked.placement.room.unwrap().prefill_rows, asked.devices.len()), (16, 4096, 3));
    }
    assert_eq!(planned(Sizes::Bits(3.0), &tight_needs()).savings, []);
    let no_host = ServingNeeds { host_memory: Some(1 << 20), context: None, ..tight_needs() };
    assert_eq!(planned(Sizes::Bits(3.3), &no_host).host_embedding, 0);
}
