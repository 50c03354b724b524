use qconv_doctor::{COPY, checks};
use qconv_kernels::{Cpu, Inference};

use crate::speeds;

#[test]
fn every_instruction_set_passes_and_threads_change_no_bit() {
    let threaded = Cpu::every_variant(3);
    let single = Cpu::every_variant(1);
    for check in checks(&threaded[0]) {
        for (cpu, single) in threaded.iter().zip(&single) {
            let results = check.results(cpu);
            assert!(results.as_ref().ok() == check.results(single).ok().as_ref(), "{} depends on threads", check.name);
            assert_eq!(check.judge(results).failure, None, "{} on {}", check.name, cpu.name());
        }
    }
}

#[test]
fn a_wrong_result_fails_every_check() {
    let cpu = Cpu::new(1);
    for check in checks(&cpu).iter().step_by(7) {
        let right = check.results(&cpu).unwrap();
        let scaled: Vec<f32> = right.iter().map(|value| value * 1.05).collect();
        for wrong in [scaled, [&[f32::NAN], &right[1..]].concat(), right[1..].to_vec()] {
            assert!(check.repeat(&cpu, &wrong).is_err(), "{}", check.name);
            assert!(check.judge(Ok(wrong)).failure.is_some(), "{}", check.name);
        }
    }
}

#[test]
fn every_kernel_is_timed_after_the_copy() {
    let speeds = speeds(&Cpu::new(1), 1 << 16, |_| true);
    assert_eq!(speeds[0].name, COPY);
    assert!(speeds.iter().all(|speed| speed.rate.is_finite() && speed.rate > 0.0), "{speeds:?}");
}
