//! `qconv doctor`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use qconv_cuda::{Compiler, Cuda, CudaError, LinkReport};
use qconv_doctor::{Check, Speed, Unit, Verdict, checks, speeds};
use qconv_kernels::Device;
use serde::Serialize;

use super::Common;
use crate::arguments::Doctor;
use crate::devices::{self, Choice};
use crate::output::{note, print, print_json};
use crate::units;

/// Several times the largest cache of any card.
const MOST_TIMED_BYTES: usize = 512 << 20;
const TIMED_BYTES_ON_CPU: usize = 64 << 20;

#[derive(Default, Serialize)]
struct Findings {
    version: &'static str,
    /// The newest CUDA that the driver runs.
    driver: Option<String>,
    cards: Vec<String>,
    /// Why a card, or every card, cannot be used.
    problems: Vec<String>,
    links: Vec<String>,
    devices: Vec<Examined>,
}

#[derive(Serialize)]
struct Examined {
    name: String,
    free_bytes: Option<usize>,
    nvrtc: Option<String>,
    checks: Vec<Verdict>,
    speeds: Vec<Speed>,
}

pub(super) fn doctor(common: &Common, arguments: Doctor) -> Result<()> {
    let driver = qconv_cuda::driver_version().ok().map(|(major, minor)| format!("{major}.{minor}"));
    let mut findings = Findings { version: env!("CARGO_PKG_VERSION"), driver, ..Findings::default() };
    let compiler = devices::compiler()?;
    let cards = open_cards(&common.device, &compiler, &mut findings);
    match devices::connect(&cards) {
        Ok(links) => findings.links = links.iter().map(describe_link).collect(),
        Err(error) => findings.problems.push(error.to_string()),
    }
    let nvrtc = |card: &Cuda| compiler.describe(card.info().capability).ok();
    let mut all: Vec<(Arc<dyn Device>, _)> = cards.iter().map(|card| (card.clone() as _, nvrtc(card))).collect();
    if all.is_empty() {
        all.push((common.cpu(), None));
    }
    let mut checks = checks(&*all[0].0);
    checks.retain(|check| arguments.only.as_ref().is_none_or(|text| check.name.contains(text)));
    ensure!(!checks.is_empty(), "no check has that text in its name\nhint: `qconv doctor --json` lists them");
    for (device, nvrtc) in all {
        let examined = examine(&*device, &checks, !arguments.skip_timing, &mut findings.problems);
        findings.devices.push(Examined { nvrtc, ..examined });
    }
    if common.json {
        print_json(&findings)?
    } else {
        print(&findings.to_text()).map(drop)?
    }
    let verdicts = findings.devices.iter().flat_map(|device| &device.checks);
    let faults = findings.problems.len() + verdicts.filter(|verdict| verdict.failure.is_some()).count();
    ensure!(
        faults == 0,
        "{faults} things are wrong\nhint: the report above names each, and is all that a bug report needs"
    );
    Ok(())
}

/// A machine without cards has no problem, unless one was asked for.
fn open_cards(choice: &Choice, compiler: &Arc<Compiler>, findings: &mut Findings) -> Vec<Arc<Cuda>> {
    let found = qconv_cuda::cards();
    findings.cards = found.iter().flatten().map(ToString::to_string).collect();
    let indices = match (choice, found) {
        (Choice::Cpu, _) | (Choice::Auto, Err(CudaError::NoDriver | CudaError::NoCards)) => Vec::new(),
        (_, Err(error)) => {
            findings.problems.push(error.to_string());
            Vec::new()
        }
        (Choice::Cuda(Some(indices)), _) => indices.clone(),
        (_, Ok(cards)) => (0..cards.len()).collect(),
    };
    let open = |index| {
        Cuda::open(index, compiler.clone())
            .map_err(|error| findings.problems.push(format!("cuda:{index}: {error}")))
            .ok()
    };
    indices.into_iter().filter_map(open).map(Arc::new).collect()
}

fn describe_link(LinkReport { from, to, is_direct, is_faulty }: &LinkReport) -> String {
    let way = match (is_direct, is_faulty) {
        (true, _) => "direct",
        (_, true) => "through the host, because direct copies arrive damaged",
        _ => "through the host",
    };
    format!("cuda:{from} to cuda:{to}: {way}")
}

fn examine(device: &dyn Device, checks: &[Check], is_timed: bool, problems: &mut Vec<String>) -> Examined {
    let (name, free_bytes) = (device.name(), device.memory().map(|memory| memory.free));
    note(format_args!("running {} checks on {name}", checks.len()));
    let checks = checks.iter().map(|check| check.run(device)).collect();
    let time = || {
        note(format_args!("timing the kernels on {name}"));
        // As in serving, buffers then cost no call to the driver.
        device.reserve(free_bytes.map_or(0, |free| (free / 4 * 3).min(6 * MOST_TIMED_BYTES)))?;
        speeds(device, free_bytes.map_or(TIMED_BYTES_ON_CPU, |free| (free / 8).min(MOST_TIMED_BYTES)))
    };
    let speeds =
        is_timed.then(time).and_then(|speeds| speeds.map_err(|error| problems.push(format!("{error:#}"))).ok());
    Examined { name, free_bytes, nvrtc: None, checks, speeds: speeds.unwrap_or_default() }
}

impl Findings {
    fn to_text(&self) -> String {
        let mut lines = vec![format!("qconv {}", self.version)];
        lines.push(
            self.driver
                .as_ref()
                .map_or("no NVIDIA driver".into(), |version| format!("NVIDIA driver for CUDA {version}")),
        );
        lines.extend(self.cards.iter().chain(&self.links).cloned());
        for Examined { name, free_bytes, nvrtc, checks, speeds } in &self.devices {
            lines.push(format!("\n{name}"));
            lines.extend(free_bytes.map(|bytes| format!("  {} free", units::size(bytes as u64))));
            lines.extend(nvrtc.as_ref().map(|nvrtc| format!("  NVRTC {nvrtc}")));
            let failures =
                checks.iter().filter_map(|check| Some(format!("  FAILED {}: {}", check.name, check.failure.as_ref()?)));
            let failures: Vec<String> = failures.collect();
            lines.push(format!("  {} of {} checks pass", checks.len() - failures.len(), checks.len()));
            lines.extend(failures);
            let width = speeds.iter().map(|speed| speed.name.len()).max().unwrap_or(0);
            lines.extend(speeds.iter().map(|Speed { name, rate, unit }| match unit {
                Unit::Gigabytes => {
                    format!("  {name:width$} {rate:9.1} GB/s    {:4.0}% of a copy", 100.0 * rate / speeds[0].rate)
                }
                Unit::Teraflops => format!("  {name:width$} {rate:9.3} TFLOP/s"),
            }));
        }
        lines.extend(self.problems.iter().map(|problem| format!("\n{problem}")));
        lines.join("\n") + "\n"
    }
}
