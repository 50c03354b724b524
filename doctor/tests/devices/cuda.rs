use std::collections::BTreeSet;

use qconv_cuda::{Cuda, Program};
use qconv_doctor::{COPY, Check, checks};
use qconv_kernels::{DType, Inference, KvType};
use qconv_test_gpus::{compiler, emulated, is_exhaustive};

use crate::speeds;

const CHECKED: [u32; 5] = [60, 70, 75, 86, 120];

/// `QCONV_CHECKS` narrows a test to the checks or programs whose names hold that text.
fn wanted() -> String {
    std::env::var("QCONV_CHECKS").unwrap_or_default()
}

/// Types share their kernels and differ in their decoders. Compiling each for every generation would take many minutes.
/// So each of the rarer ones runs as one of these generations.
pub fn is_tried(dtype: DType, capability: u32) -> bool {
    let turn = CHECKED.iter().position(|&other| other == capability);
    // The rates of the trellis take every generation, and sm_120 one whose search is checked.
    let own_turn = dtype.trellis().map_or(dtype as usize, |code| code.bits + 4) % CHECKED.len();
    is_common(dtype) || is_exhaustive() || turn.is_none_or(|turn| turn == own_turn)
}

fn type_of(check: &Check) -> Option<DType> {
    check.name.trim_start_matches("solver rounding to ").split([':', ' ']).next()?.parse().ok()
}

fn is_common(dtype: DType) -> bool {
    [DType::F32, DType::Bf16, DType::Q8_0, DType::Q4K].contains(&dtype)
}

/// A 4-bit cache differs from an 8-bit one only in how a head is stored and loaded. So each head size runs as one
/// generation, and that of the published models as one for each kind of attention kernel.
fn is_q4_tried(queries: usize, head_size: usize, capability: u32) -> bool {
    let turns = [(1, 16, 86), (3, 80, 86), (3, 128, 86), (3, 64, 75), (4, 256, 120), (8, 256, 60)];
    is_exhaustive() || turns.contains(&(queries, head_size, capability))
}

fn is_due(check: &Check, capability: u32) -> bool {
    let numbers = check.name.split([' ', ',']).filter_map(|word| word.parse().ok());
    match Vec::<usize>::from_iter(numbers)[..] {
        [heads, kv_heads, size] if check.name.ends_with("Q4") => {
            is_q4_tried((heads / kv_heads).min(8), size, capability)
        }
        _ => type_of(check).is_none_or(|dtype| is_tried(dtype, capability)),
    }
}

fn pass_every_check(gpus: Vec<Cuda>) {
    for check in checks(&gpus[0]).iter().filter(|check| check.name.contains(&wanted())) {
        for gpu in gpus.iter().filter(|gpu| is_due(check, gpu.info().capability)) {
            let verdict = check.run(gpu);
            println!("{} on {}: {:?}", check.name, gpu.name(), verdict.error);
            assert_eq!(verdict.failure, None, "{} on {}", check.name, gpu.name());
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn gpus_without_integer_tensor_cores_pass_every_check() {
    emulated("60:256,70:256").or_real(pass_every_check);
}

#[test]
#[ignore = "needs NVRTC"]
fn gpus_with_integer_tensor_cores_pass_every_check() {
    // The next test is sm_120's.
    emulated(if is_exhaustive() { "86:256,75:256,90:256" } else { "86:256,75:256" }).or_real(pass_every_check);
}

#[test]
#[ignore = "needs NVRTC"]
fn the_checks_run_every_kernel_and_pass_inside_graphs() {
    // From sm_90 on kernels overlap, and the emulator checks that each waits for its inputs.
    emulated("120:256").or_real(|gpus| {
        let gpu = &gpus[0];
        gpu.reserve(192 << 20).unwrap();
        gpu.always_use_graphs();
        for check in checks(gpu).iter().filter(|check| check.name.contains(&wanted()) && is_due(check, 120)) {
            assert_eq!(check.run(gpu).failure, None, "{}", check.name);
        }
        let used: BTreeSet<_> =
            gpu.used_kernels().iter().map(|kernel| format!("{}: {}", kernel.program, kernel.name)).collect();
        let is_due = |program: &Program| match *program {
            Program::Linear(dtype) | Program::Rounding(dtype) => is_tried(dtype, 120),
            Program::Attention { head_size, queries, kv_type: KvType::Q4 } => is_q4_tried(queries, head_size, 120),
            _ => true,
        };
        let unused = Program::usual().into_iter().filter(is_due).flat_map(|program| {
            let compiled = compiler().get(program, gpu.info().capability).unwrap();
            Vec::from_iter(compiled.kernels().map(|name| format!("{program}: {name}")))
        });
        let unused: Vec<_> = unused.filter(|kernel| !used.contains(kernel)).collect();
        assert!(unused.is_empty() || !wanted().is_empty(), "no check runs {unused:#?}");
    });
}

/// The generations that the checks run as get their programs, and their near relatives take the programs in turn.
/// Attention has a program for each shape and cache type, and those take both in turn.
#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_assembles_for_every_generation_without_spills() {
    let compiler = compiler();
    let mut spills = Vec::new();
    let relatives = [61, 80, 89, 90, 100];
    for (index, program) in
        Program::usual().into_iter().enumerate().filter(|(_, it)| it.to_string().contains(&wanted()))
    {
        let capabilities = match program {
            _ if is_exhaustive() => [CHECKED, relatives].concat(),
            Program::Linear(dtype) | Program::Rounding(dtype) if !is_common(dtype) => {
                CHECKED.into_iter().filter(|&it| is_tried(dtype, it)).collect()
            }
            Program::Attention { head_size, queries, kv_type: KvType::Q4 } => {
                CHECKED.into_iter().filter(|&it| is_q4_tried(queries, head_size, it)).collect()
            }
            Program::Attention { .. } => vec![CHECKED[index % 5], relatives[index % 5]],
            _ => [&CHECKED[..], &[relatives[index % 5]]].concat(),
        };
        for capability in capabilities {
            let compiled = compiler.get(program, capability).unwrap();
            assert!(
                compiled.cubin.starts_with(b"\x7fELF") && compiled.ptx.contains(&format!(".target sm_{capability}"))
            );
            let reports: Vec<&str> = compiled.log.split("Function properties for ").skip(1).collect();
            assert_eq!(reports.len(), compiled.ptx.matches(".entry").count(), "{}", compiled.log);
            let is_clean =
                |report: &&&str| report.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
            spills.extend(
                reports
                    .iter()
                    .filter(|report| !is_clean(report))
                    .map(|report| format!("sm_{capability} {program:?} {report}")),
            );
        }
    }
    assert!(spills.is_empty(), "{}", spills.concat());
}

/// As an RTX 5090 does with NVRTC before 12.8: it gets the code for sm_90, but has less shared memory.
#[test]
#[ignore = "needs NVRTC"]
fn a_gpu_that_the_compiler_does_not_know_gets_kernels_that_fit_its_shared_memory() {
    let ptx = compiler().get(Program::Linear(DType::Q8_0), 95).unwrap().ptx;
    let size = |rest: &str| rest.split(|letter: char| !letter.is_ascii_digit()).next()?.parse::<usize>().ok();
    let largest = ptx.split("// dynamic shared bytes: ").skip(1).filter_map(size).max().unwrap();
    assert!(ptx.contains(".target sm_90") && largest <= 99 << 10, "{largest}");
}

#[test]
#[ignore = "needs NVRTC"]
fn the_timed_launches_are_within_the_limits_at_full_size() {
    emulated(if is_exhaustive() { "60:8192,86:8192" } else { "86:8192" }).with("EMULATED_EXECUTE", "0").run(|gpus| {
        for gpu in &gpus {
            let dtype = |name: &str| name.trim_start_matches("linear ").parse().ok();
            let is_wanted = |name: &str| dtype(name).is_none_or(|dtype| is_tried(dtype, gpu.info().capability));
            assert_eq!(speeds(gpu, 256 << 20, is_wanted)[0].name, COPY);
        }
    });
}

/// On Windows the driver would grant it, and page to the host's memory.
#[test]
#[ignore = "needs NVRTC"]
fn more_than_a_gpu_has_free_is_refused_without_asking_the_driver() {
    let outcome = emulated("86:16").isolate(false, || {
        let gpu = Cuda::open(0, compiler()).unwrap();
        let refusals = [gpu.reserve(20 << 20).unwrap_err(), gpu.download(&gpu.zeros(20, 1 << 18)).unwrap_err()];
        assert!(refusals.iter().all(|error| error.message.contains("20 MiB more are needed")), "{refusals:?}");
        gpu.reserve(8 << 20).unwrap();
        String::new()
    });
    // The emulator names each call that it refuses.
    assert!(outcome.is_some_and(|outcome| !outcome.stderr.contains("cuMemAlloc")));
}
