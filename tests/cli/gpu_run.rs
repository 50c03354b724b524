//! The scripts in `benchmarks/gpu`, on the emulator at small sizes.

use std::path::PathBuf;
use std::process::Command;

use qconv_test_gpus::{Gpus, emulated, is_exhaustive};

use crate::{User, finish, in_tests, setting};

const QCONV: &str = env!("CARGO_BIN_EXE_qconv");

/// NVIDIA's tools need a real driver, so this only logs their options and runs the program.
const STAND_IN: &str = r#"
options=$*
while [ "${1##*/}" != qconv ]; do
    [ "$1" = --log-file ] && echo "$options" >"$2"
    shift
done
exec "$@"
"#;

fn script(name: &str) -> PathBuf {
    in_tests("../benchmarks/gpu").join(name)
}

fn python(user: &User, gpus: &Gpus, program: PathBuf, arguments: &str) -> Command {
    let mut command = gpus.command("python3");
    command.arg("-B").arg(program).args(arguments.split_whitespace()).current_dir(&user.folder);
    command
}

/// The prepared folder's script, on a machine without NVRTC.
fn run(user: &User, gpus: &Gpus, arguments: &str) -> Command {
    let mut command = python(user, gpus, user.path("folder/run.py"), &format!("--small {arguments}"));
    command.env("QCONV_NVRTC", "/nowhere");
    command
}

/// Each step's name, after its status.
fn steps(printed: &str) -> Vec<(&str, &str)> {
    let lines = printed.lines().filter_map(|line| line.split_once(" s  "));
    lines.map(|(status, rest)| (status[..11].trim(), rest.split(' ').next().unwrap())).collect()
}

/// One test, as preparing takes a while.
#[test]
#[ignore = "needs NVRTC, PyTorch and QCONV_SHARED"]
fn all_parts_run_to_the_end_and_a_fault_stops_only_its_own_steps() {
    let user = User::new();
    let gpu = emulated("86:128");
    finish(python(&user, &gpu, script("prepare.py"), "sm_86 --small -o folder --binary").arg(QCONV), 0);
    let table = |archives| finish(&mut python(&user, &gpu, script("table.py"), archives), 0)[0].clone();

    ["compute-sanitizer", "ncu"].iter().for_each(|tool| user.install_script(tool, STAND_IN));
    let mut healthy = run(&user, &gpu, "-o healthy.zip --torch-python");
    healthy.arg(setting("QCONV_TORCH_PYTHON")).env("PATH", user.path_with_scripts());
    let [printed, _] = finish(&mut healthy, 0);
    assert!(steps(&printed).len() > 15 && steps(&printed).iter().all(|step| step.0 == "ok"), "{printed}");
    let markdown = table("healthy.zip");
    for part in ["2 checks pass", "KL divergence", "of PyTorch's matmul", "of the copy", "`LARGE_TOKENS=64`"] {
        assert!(markdown.contains(part) && !markdown.contains("Outcome"), "{part}:\n{markdown}");
    }

    let faulty = gpu.clone().with("EMULATED_FAULT", "crash:rms_norm");
    let [printed, _] = finish(&mut run(&user, &faulty, "-o faulty.zip correctness tuning"), 1);
    let outcomes = steps(&printed);
    assert_eq!(outcomes[..2], [("failed", "correctness/kernels"), ("failed", "correctness/chats-tiny-moe")]);
    assert_eq!(outcomes.last(), Some(&("ok", "tuning/linear-LARGE_TOKENS-64")));
    let markdown = table("faulty.zip");
    let row = markdown.lines().find(|line| line.starts_with("| correctness/kernels | failed |")).expect(&markdown);
    assert!(row.contains("row operations") && row.contains("ILLEGAL_ADDRESS"), "{row}");

    let hanging = gpu.clone().with("EMULATED_FAULT", "hang:rms_norm");
    let [printed, _] = finish(&mut run(&user, &hanging, "-o hanging.zip --seconds 4 --only tiny-moe correctness"), 1);
    assert!(steps(&printed).iter().map(|step| step.0).take(2).eq(["timed out", "not reached"]), "{printed}");

    if is_exhaustive() {
        // What the doctor found before a hang used up the step's time is kept.
        let hanging = gpu.clone().with("EMULATED_FAULT", "hang:attend");
        finish(&mut run(&user, &hanging, "-o cut.zip --seconds 16 --only kernels speed"), 1);
        let markdown = table("cut.zip");
        assert!(markdown.contains("| speed/kernels | timed out |") && markdown.contains("| Copy, read"), "{markdown}");
        finish(&mut run(&user, &gpu, "-o again.zip --only LARGE_TOKENS tuning"), 0);
    }

    let replay =
        |gpus: &Gpus| finish(python(&user, gpus, script("replay.py"), "").args([QCONV, "healthy.zip"]), 0)[0].clone();
    assert_eq!(replay(&gpu), "2 of 2 checks give the same bits\n");
    let differing = replay(&gpu.clone().with("EMULATED_FAULT", "miscompute:0:rms_norm"));
    assert!(differing.contains("sampled values differ") && differing.contains("1 of 2 checks"), "{differing}");
}
