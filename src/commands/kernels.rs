//! `qconv doctor` and `compile`.

use std::time::{Duration, Instant};

use qconv_doctor::{COPY, Speed, Unit};
use qconv_error::{Result, ensure};
use qconv_format::size;
use qconv_runtime::doctor::{DeviceFindings, DoctorOptions, Findings, examine};
use qconv_runtime::{Companions, KernelSet, Location, destination, outline};
use serde_json::json;

use super::Common;
use crate::arguments::{Compile, Doctor};
use crate::output::Table;
use crate::own_program;

pub(super) fn compile(common: &Common, Compile { target, models, only, output, pack, force }: Compile) -> Result<()> {
    let mut architectures = Vec::new();
    let mut inputs = Vec::new();
    for model in models {
        let model = outline(&Location::parse(&model)?, &Companions::default(), common)?;
        architectures.push(model.tensors.architecture().clone());
        inputs.extend(model.paths);
    }
    output.iter().try_for_each(|output| destination::check(output, &inputs, None))?;
    pack.iter().try_for_each(|pack| destination::check(pack, &inputs, Some(force)))?;
    let kernels = KernelSet::new(target, &architectures, &only)?;
    let path = match pack {
        Some(path) => kernels.write_pack(&path, force).map(|()| path)?,
        None => kernels.write_folder(output)?,
    };
    let path = path.to_string_lossy();
    let programs = kernels.names();
    let targets = Vec::from_iter(kernels.targets().iter().map(|target| format!("sm_{target}")));
    common.print(
        json!({"path": path, "targets": targets, "programs": programs}),
        Table::default().add("path", &path).add("programs", format!("{} for {}", programs.len(), targets.join(", "))),
    )
}

pub(super) fn doctor(common: &Common, arguments: Doctor) -> Result<()> {
    let options = DoctorOptions {
        checks: (!arguments.skip_checks).then_some(arguments.only),
        timings: (!arguments.skip_timing).then_some(arguments.time),
        keeps_outputs: arguments.outputs,
        timeout: Duration::from_secs(arguments.timeout.into()),
        deadline: arguments.max_seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds.into())),
        launcher: || own_program::command("doctor-worker"),
    };
    let findings = examine(&common.hardware, &options, common)?;
    common.print(&findings, report(&findings))?;
    let faults = findings.problems.len() + findings.devices.iter().flat_map(failures).count();
    let hint = "the report above names each, and is all that a bug report needs";
    ensure!(faults == 0, "{faults} things are wrong", hint = hint);
    Ok(())
}

fn report(findings: &Findings) -> String {
    let mut lines = vec![format!("qconv {}", findings.version)];
    lines.extend(findings.driver_descriptions.clone());
    lines.extend(findings.gpus.iter().chain(&findings.links).cloned());
    for device in &findings.devices {
        lines.push(format!("\n{}", device.name));
        lines.extend(device_lines(device).iter().map(|line| format!("  {line}")));
    }
    lines.extend(findings.problems.iter().map(|problem| format!("\n{problem}")));
    lines.join("\n") + "\n"
}

fn failures(device: &DeviceFindings) -> impl Iterator<Item = String> {
    let verdicts = device.checks.iter().map(|check| &check.verdict);
    verdicts.filter_map(|verdict| Some(format!("FAILED {}: {}", verdict.name, verdict.failure.as_ref()?)))
}

fn device_lines(device: &DeviceFindings) -> Vec<String> {
    let mut lines = Vec::from_iter(device.free_bytes.map(|bytes| format!("{} free", size(bytes as u64))));
    lines.extend(device.built_in_kernels.as_ref().map(|target| format!("built-in kernels for {target}")));
    lines.extend(device.nvrtc.as_ref().map(|nvrtc| format!("NVRTC {nvrtc}")));
    if let all @ 1.. = device.checks.len() {
        lines.push(format!("{} of {all} checks pass", all - failures(device).count()));
    }
    let [cubins, others] = [&device.kernels_from_cubins, &device.kernels_from_ptx].map(|kernels| kernels.len());
    if cubins + others > 0 {
        lines.push(format!("{cubins} kernels from cubins and {others} from PTX ran alone and inside graphs"));
    }
    lines.extend(failures(device));
    let width = device.speeds.iter().map(|speed| speed.name.len()).max().unwrap_or(0);
    let copy = device.speeds.iter().find(|speed| speed.name == COPY);
    lines.extend(device.speeds.iter().map(|Speed { name, rate, unit, .. }| match (unit, copy) {
        (Unit::Gigabytes, Some(copy)) => {
            format!("{name:width$} {rate:9.1} GB/s    {:4.0}% of a copy", 100.0 * rate / copy.rate)
        }
        (Unit::Gigabytes, None) => format!("{name:width$} {rate:9.1} GB/s"),
        (Unit::Teraflops, _) => format!("{name:width$} {rate:9.3} TFLOP/s"),
    }));
    lines
}
