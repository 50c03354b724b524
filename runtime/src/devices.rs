//! Chooses devices and opens them, whatever their backend.

use std::cmp::Reverse;
use std::sync::Arc;

use qconv_error::{Error, Kind, Result, bail, ensure, error, invalid};
use qconv_format::size;
use qconv_kernels::{Cpu, Device};
use qconv_model::plan::Gpu;
use qconv_quantize::GpuBytes;
use qconv_serve::engine::FreeMemory;

use crate::backend::{BACKENDS, OpenDevice};
use crate::cores::usable_cores;
use crate::observer::Observer;

/// Why a device is not used, after its name. There is no name if a whole backend has failed.
type Unused = Vec<(Option<String>, Error)>;

/// What may be used of this machine. The default is `auto`, every GPU that works or else the CPU, with a thread for
/// each physical core.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hardware {
    backend: Option<&'static str>,
    /// In this order. Without a list, all of the backend's devices.
    indices: Option<Vec<usize>>,
    threads: Option<usize>,
}

impl Hardware {
    /// Reads what `--device` names, and checks `QCONV_MAX_ISA`.
    pub fn parse(text: &str, threads: Option<usize>) -> Result<Self, Error> {
        qconv_kernels::check_isa_cap()?;
        let wrong = || invalid!("`{text}` is not a device", hint = "use auto, cpu, cuda, or GPUs such as cuda:0,1");
        let lower = text.trim().to_ascii_lowercase();
        let backend = BACKENDS.iter().map(|backend| backend.name()).find(|&name| name == lower);
        if backend.is_some() || lower == "auto" {
            return Ok(Self { backend, indices: None, threads });
        }
        let (name, list) = lower.split_once(':').ok_or_else(wrong)?;
        let backend = BACKENDS.iter().find(|backend| backend.is_gpu() && backend.name() == name).ok_or_else(wrong)?;
        let mut indices = Vec::new();
        for entry in list.split(',').map(str::trim) {
            let index = entry.strip_prefix(&format!("{name}:")).unwrap_or(entry).parse().map_err(|_| wrong())?;
            let twice = invalid!("`{text}` names {name}:{index} twice", hint = "name each GPU once");
            ensure!(!indices.contains(&index), twice);
            indices.push(index);
        }
        Ok(Self { backend: Some(backend.name()), indices: Some(indices), threads })
    }

    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(usable_cores)
    }

    pub fn cpu(&self) -> Arc<dyn Device> {
        Arc::new(Cpu::new(self.threads()))
    }

    pub(crate) fn is_auto(&self) -> bool {
        self.backend.is_none()
    }

    pub(crate) fn lists_gpus(&self) -> bool {
        self.indices.is_some()
    }

    /// The chosen devices that open, of the first backend that has any, and why others do not.
    pub(crate) fn try_open(&self, only_gpus: bool) -> Result<(Vec<OpenDevice>, Unused)> {
        let mut devices = Vec::new();
        let mut unused = Vec::new();
        for backend in BACKENDS.into_iter().filter(|backend| backend.is_gpu() || !only_gpus) {
            if !devices.is_empty() || self.backend.is_some_and(|name| name != backend.name()) {
                continue;
            }
            let indices = match backend.list() {
                Ok(all) => self.indices.clone().unwrap_or_else(|| (0..all.len()).collect()),
                Err(error) => {
                    unused.extend((error.kind != Kind::NoDriver || !self.is_auto()).then_some((None, error)));
                    continue;
                }
            };
            for (index, opened) in indices.iter().zip(backend.open(&indices, self.threads())?) {
                match opened {
                    Ok(device) => devices.push(device),
                    Err(error) => unused.push((Some(format!("{}:{index}", backend.name())), error)),
                }
            }
        }
        Ok((devices, unused))
    }

    /// None, for the CPU. Only `auto` passes over a GPU that does not open.
    pub(crate) fn open_gpus(&self, observer: &dyn Observer) -> Result<Vec<OpenDevice>> {
        let (gpus, mut unused) = self.try_open(true)?;
        ensure!(self.is_auto() || unused.is_empty(), unused.remove(0).1);
        warn_of_unused(unused, !gpus.is_empty(), observer);
        Ok(gpus)
    }

    /// The devices of a job that holds one layer at a time: the main one, and then those that only help it to round.
    /// Unless GPUs were listed, the one with the most free memory is first, and those without room are passed over; if
    /// that leaves none, `auto` takes the CPU. A dry run reserves nothing, and only warns where the job would be
    /// refused.
    pub fn for_job(&self, bytes: GpuBytes, is_dry_run: bool, observer: &dyn Observer) -> Result<Vec<Arc<dyn Device>>> {
        let mut gpus = self.open_gpus(observer)?;
        if !self.lists_gpus() {
            gpus.sort_by_cached_key(|gpu| Reverse(gpu.free_bytes()));
        }
        gpus.truncate(if bytes.helper == 0 { 1 } else { usize::MAX });
        let mut chosen = Vec::new();
        let mut unused = Vec::new();
        for gpu in gpus {
            let needed = if chosen.is_empty() { bytes.lead } else { bytes.helper };
            let is_wanted = self.lists_gpus() || (chosen.is_empty() && !self.is_auto());
            match shortage(&gpu, needed) {
                Some(shortage) if !is_wanted => {
                    unused.push((Some(gpu.id()), shortage));
                    continue;
                }
                Some(shortage) if is_dry_run => observer.warn(&shortage),
                Some(shortage) => bail!(shortage),
                // Asking the driver for each matrix would make the host wait for the GPU each time.
                None => gpu.reserve(if is_dry_run { 0 } else { needed })?,
            }
            chosen.push(gpu);
        }
        warn_of_unused(unused, !chosen.is_empty(), observer);
        if !is_dry_run {
            connect(&chosen, observer).try_for_each(|links| links.map(drop))?;
        }
        Ok(if chosen.is_empty() { vec![self.cpu()] } else { chosen.into_iter().map(|gpu| gpu as _).collect() })
    }
}

fn shortage(gpu: &OpenDevice, needed: usize) -> Option<Error> {
    let gpu = Gpu { name: gpu.name(), memory: gpu.free_bytes() };
    let [bytes, margin, free] = [needed, gpu.margin(), gpu.memory].map(|bytes| size(bytes as u64));
    let error = error!(
        "the job needs {bytes} of {}, and the driver {margin} more, but {free} is free",
        gpu.name,
        hint = "close other programs that use the GPU, name another with --device, or use --device cpu"
    );
    (needed + gpu.margin() > gpu.memory).then_some(error)
}

/// A warning that keeps its cause's hint.
pub(crate) fn because(effect: &str, cause: Error) -> Error {
    Error { message: format!("{effect}, because {}", cause.message), ..cause }
}

/// Says why `auto` passes over some GPUs. With none left, the last one's reason is why it takes the CPU.
fn warn_of_unused(mut unused: Unused, has_gpu_left: bool, observer: &dyn Observer) {
    let last = if has_gpu_left { None } else { unused.pop() };
    for (name, cause) in unused {
        observer.warn(&because(&format!("not using {}", name.as_deref().unwrap_or("some GPUs")), cause));
    }
    last.into_iter().for_each(|(_, cause)| observer.fell_back_to_cpu(because("using the CPU", cause)));
}

/// Connects each pair of devices, as the iterator reaches it.
pub(crate) fn connect(all: &[OpenDevice], observer: &dyn Observer) -> impl Iterator<Item = Result<Vec<String>, Error>> {
    (0..all.len()).flat_map(move |last| all[..last].iter().map(move |first| first.connect(&*all[last], observer)))
}

/// Memory and swap that can still be taken, within the limit of a container or a service.
pub fn free_host_memory() -> Option<u64> {
    FreeMemory::now().map(|free| free.with_swap)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_read_in_every_usual_spelling() {
        for text in ["cuda:1,0", "CUDA:1, 0", "cuda:1,cuda:0"] {
            let expected = Hardware { backend: Some("cuda"), indices: Some(vec![1, 0]), threads: None };
            assert_eq!(Hardware::parse(text, None), Ok(expected), "{text}");
        }
        for text in ["", "gpu", "cuda:", "cuda:0,", "cuda:0,0", "cuda:-1", "cuda0", "cpu:0"] {
            assert!(Hardware::parse(text, None).is_err(), "{text}");
        }
    }
}
