//! [`Inference`](qconv_kernels::Inference) on NVIDIA GPUs.
//!
//! The driver and NVRTC are loaded at run time, so building needs no toolkit. Operations only record commands, which
//! go to the GPU together when a result is asked for: as one graph, if the same commands have been seen before.

mod compile;
mod driver;
mod ops;
mod runtime;

use std::sync::Arc;

use compile::Tuning;
pub use compile::{Compiled, Compiler, Packed, Program, TARGETS};
pub use driver::{GpuInfo, driver_version, gpus};
use qconv_error::{Error, bail, ensure};
use runtime::{Gpu, Tables};
pub use runtime::{LinkReport, UsedKernel};

/// One GPU, with a stream of its own. A failure is reported once, to whoever asks for a result next.
pub struct Cuda {
    gpu: Arc<Gpu>,
    tables: Tables,
    tuning: Tuning,
    /// Whether linear layers of float types round their factors to TF32, for tensor cores. Only calibration does.
    in_tf32: bool,
}

impl Cuda {
    /// Fails unless kernels can be loaded.
    pub fn open(index: usize, compiler: Arc<Compiler>) -> Result<Self, Error> {
        let all = gpus()?;
        let Some(info) = all.get(index) else {
            let gpus = all.iter().map(GpuInfo::to_string).collect::<Vec<_>>().join(", ");
            bail!("there is no cuda:{index}; the GPUs are {gpus}", hint = "give --device one of those");
        };
        ensure!(info.capability >= 60, "{info} is older than Pascal (sm_60)", hint = "use --device cpu");
        let tuning = compiler.tuning.clone();
        let gpu = Arc::new(Gpu::open(info.clone(), compiler)?);
        Ok(Self { gpu, tables: Tables::default(), tuning, in_tf32: false })
    }

    pub fn info(&self) -> &GpuInfo {
        &self.gpu.info
    }

    /// For checks: from now on every kernel runs inside a graph, and a graph that cannot be made is a failure.
    pub fn always_use_graphs(&self) {
        self.gpu.always_use_graphs();
    }

    /// The kernels that it has loaded so far.
    pub fn used_kernels(&self) -> Vec<UsedKernel> {
        runtime::lock(&self.gpu.modules).used()
    }

    /// Tests the way from each GPU to each other with a known pattern, and uses peer access wherever that passes.
    /// GPUs that were never connected copy through the host.
    pub fn connect(gpus: &[&Self]) -> Result<Vec<LinkReport>, Error> {
        let pairs = gpus.iter().flat_map(|from| gpus.iter().map(move |to| (&from.gpu, &to.gpu)));
        pairs.filter(|(from, to)| !Arc::ptr_eq(from, to)).map(|(from, to)| runtime::connect(from, to)).collect()
    }
}
