//! The planner, on shapes alone.

use fastrand::Rng;
use qconv_format::TensorSource;
use qconv_kernels::KvType;
use qconv_model::plan::{Gpu, MemoryPlan, ServingNeeds, Sizes, Split, largest_fit, plan};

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
            parallel: rng.usize(1..3),
            kv_type: [KvType::Q8, KvType::F32][rng.usize(..2)],
            split: [Split::Layer, Split::Tensor][rng.usize(..2)],
            prefill_rows: Some(8),
            ..ServingNeeds::default()
        };
        match plan(source.architecture(), Sizes::Stored(source), &gpus(&sizes), &needs) {
            Ok(plan) => {
                assert_fits(&plan);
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
        for split in [Split::Layer, Split::Tensor] {
            let needs = ServingNeeds { split, ..ServingNeeds::default() };
            let made = plan(architecture, Sizes::Bits(4.5), &gpus, &needs).unwrap();
            assert_fits(&made);
            assert!(made.context >= least_context && (made.devices.len() > gpus.len()) == offloads, "{made:?}");
            // Experts go to the CPU before any whole layer does.
            assert!(made.placement.layers.iter().all(|shares| shares[0].device < gpus.len()));
            let longer = ServingNeeds { context: Some(made.context + 512), ..needs.clone() };
            let on_host = |plan: &MemoryPlan| plan.devices.get(gpus.len()).map_or(0, |host| host.weights);
            assert!(
                made.context == 262_144
                    || on_host(&plan(architecture, Sizes::Bits(4.5), &gpus, &longer).unwrap()) > on_host(&made)
            );

            let bits = largest_fit(architecture, Sizes::Bits, &gpus, &needs).unwrap().unwrap();
            let needs = ServingNeeds { context: Some(16_384), ..needs };
            let on_host_at = |bits| on_host(&plan(architecture, Sizes::Bits(bits), &gpus, &needs).unwrap());
            assert!(on_host_at(bits) == 0 && on_host_at(1.1 * bits) > 0, "{bits}");
        }
    }
    let needs = ServingNeeds { context: Some(262_144), host_memory: Some(1 << 30), ..ServingNeeds::default() };
    let message = plan(&dense, Sizes::Bits(4.5), &gpus(&[28 << 10]), &needs).unwrap_err().to_string();
    assert!(
        ["needs 3", "28.00 GiB is free", "--context 1", "--kv-cache q8"].iter().all(|part| message.contains(part)),
        "{message}"
    );
}
