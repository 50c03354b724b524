//! Lists the GPUs, and checks and times every kernel on each device.

mod findings;
mod supervisor;
mod worker;

use std::process::Command;
use std::time::{Duration, Instant};

use findings::Checked;
pub use findings::{DeviceFindings, Findings};
use qconv_doctor::{COPY, Check, Timing, checks, timings};
use qconv_error::{Error, Result, bail, ensure, invalid};
use supervisor::Supervisor;
pub use worker::answer_tasks;
use worker::{CheckAnswer, Task, TimingAnswer};

use crate::backend::{BACKENDS, OpenDevice};
use crate::devices::{Hardware, connect};
use crate::observer::Observer;
use crate::spelling::is_picked;

/// Several times the largest cache of any GPU.
const MOST_TIMED_BYTES: usize = 512 << 20;
const TIMED_BYTES_ON_CPU: usize = 64 << 20;

pub struct DoctorOptions {
    /// Texts that pick checks by name; empty for all of them, and `None` for none.
    pub checks: Option<Vec<String>>,
    /// The same for timings.
    pub timings: Option<Vec<String>>,
    pub keeps_outputs: bool,
    /// For one check or one group of timings.
    pub timeout: Duration,
    pub deadline: Option<Instant>,
    /// Gives a command that calls [`answer_tasks`] with the `--device` and `--threads` that are added to it.
    pub launcher: fn() -> Command,
}

pub fn examine(hardware: &Hardware, options: &DoctorOptions, observer: &dyn Observer) -> Result<Findings> {
    let is_timed = |timing: &Timing| is_picked(&timing.name, options.timings.as_deref().unwrap_or_default());
    if !timings().iter().any(is_timed) {
        let names = Vec::from_iter(timings().into_iter().map(|timing| timing.name)).join(", ");
        bail!(invalid!("--time names nothing", hint = "give part of one of {names}"));
    }
    let (devices, unused) = hardware.try_open(false)?;
    let gpu_backends = || BACKENDS.into_iter().filter(|backend| backend.is_gpu());
    let mut findings = Findings {
        version: env!("CARGO_PKG_VERSION"),
        driver: gpu_backends().find_map(|backend| backend.driver_version()),
        driver_descriptions: gpu_backends().filter_map(|backend| backend.describe_driver()).collect(),
        gpus: gpu_backends().flat_map(|backend| backend.list().unwrap_or_default()).collect(),
        ..Findings::default()
    };
    let describe = |(name, error): (Option<String>, Error)| name.into_iter().fold(error, Error::context).to_string();
    findings.problems.extend(unused.into_iter().map(describe));
    for links in connect(&devices, observer) {
        match links {
            Ok(links) => findings.links.extend(links),
            Err(error) => findings.problems.push(error.to_string()),
        }
    }
    // Every device is closed before a worker opens one, since a GPU may take one process at a time.
    let close = |device: OpenDevice| {
        let found = DeviceFindings {
            name: device.name(),
            free_bytes: device.memory().map(|memory| memory.free),
            built_in_kernels: device.built_in_kernels(),
            nvrtc: device.compiler(),
            ..Default::default()
        };
        (device.id(), checks(&*device), found)
    };
    for (id, mut checks, mut device) in Vec::from_iter(devices.into_iter().map(close)) {
        let mut supervisor = Supervisor { device: &id, threads: hardware.threads(), options, worker: None };
        if let Some(texts) = &options.checks {
            checks.retain(|check| is_picked(&check.name, texts));
            let none = invalid!("no check has that text in its name", hint = "`qconv doctor --json` lists them");
            ensure!(!checks.is_empty(), none);
            observer.note(&format_args!("running {} checks on {}", checks.len(), device.name));
            checks.iter().for_each(|check| run_check(&mut supervisor, check, &mut device, observer));
        }
        if options.timings.is_some() {
            observer.note(&format_args!("timing the kernels on {}", device.name));
            supervisor.worker = None;
            for timing in timings().iter().filter(|timing| timing.name == COPY || is_timed(timing)) {
                findings.problems.extend(run_timing(&mut supervisor, &timing.name, &mut device));
            }
        }
        findings.devices.push(device);
    }
    Ok(findings)
}

fn run_check(supervisor: &mut Supervisor, check: &Check, device: &mut DeviceFindings, observer: &dyn Observer) {
    let task = Task::Check { name: check.name.clone(), keeps_outputs: supervisor.options.keeps_outputs };
    let CheckAnswer { checked, kernels } = supervisor.ask(&task).unwrap_or_else(|error| CheckAnswer {
        checked: Checked { verdict: check.judge(Err(error)), outputs: None },
        kernels: Vec::new(),
    });
    for (kernel, is_cubin) in kernels {
        if is_cubin { &mut device.kernels_from_cubins } else { &mut device.kernels_from_ptx }.insert(kernel);
    }
    if let Some(failure) = &checked.verdict.failure {
        // At once, in case the run is cut off before its report.
        observer.note(&format_args!("{} fails: {failure}", check.name));
        supervisor.worker = None;
    }
    device.checks.push(checked);
}

/// Gives the failure, if there is one.
fn run_timing(supervisor: &mut Supervisor, name: &str, device: &mut DeviceFindings) -> Option<String> {
    let bytes = device.free_bytes.map_or(TIMED_BYTES_ON_CPU, |free| (free / 8).min(MOST_TIMED_BYTES));
    let failed = |error| TimingAnswer { speeds: Vec::new(), failure: Some(Error::from(error).to_string()) };
    let answer = supervisor.ask(&Task::Timing { name: name.into(), bytes }).unwrap_or_else(failed);
    device.speeds.extend(answer.speeds);
    let failure = answer.failure?;
    supervisor.worker = None;
    Some(format!("{}: the timing of `{name}` fails: {failure}", device.name))
}
