//! The kinds of device. A new one implements the two traits, and joins [`BACKENDS`].

mod cuda;

use std::any::Any;
use std::sync::Arc;

pub use cuda::KernelSet;
use qconv_error::{Error, Result};
use qconv_kernels::{Cpu, Device};

use crate::observer::Observer;

/// In the order in which `auto` tries them.
pub const BACKENDS: [&dyn Backend; 2] = [&cuda::CudaBackend, &CpuBackend];

pub type OpenDevice = Arc<dyn BackendDevice>;

pub trait Backend {
    /// As `--device` names it.
    fn name(&self) -> &'static str;

    fn is_gpu(&self) -> bool {
        true
    }

    fn driver_version(&self) -> Option<String> {
        None
    }

    fn describe_driver(&self) -> Option<String> {
        None
    }

    /// Describes each device. The error is of the kind `NoDriver` if the machine has none to speak of.
    fn list(&self) -> Result<Vec<String>, Error>;

    /// Each device can fail alone. `threads` is how many of the host's it may use.
    fn open(&self, indices: &[usize], threads: usize) -> Result<Vec<Result<OpenDevice, Error>>>;
}

/// What choosing and examining a device needs, beyond its operations.
pub trait BackendDevice: Device + Any {
    /// As `--device` names it.
    fn id(&self) -> String;

    fn free_bytes(&self) -> usize {
        self.memory().map_or(0, |memory| memory.free)
    }

    /// Tests the links to and from another device, and describes them.
    fn connect(&self, _peer: &dyn BackendDevice, _observer: &dyn Observer) -> Result<Vec<String>, Error> {
        Ok(Vec::new())
    }

    /// Describes what compiles its kernels at run time.
    fn compiler(&self) -> Option<String> {
        None
    }

    /// The target of the kernels that came with the executable, if they serve it.
    fn built_in_kernels(&self) -> Option<String> {
        None
    }

    /// From now on every kernel runs inside a graph.
    fn always_use_graphs(&self) {}

    /// Each kernel that it has loaded, and whether that came as machine code.
    fn used_kernels(&self) -> Vec<(String, bool)> {
        Vec::new()
    }
}

struct CpuBackend;

impl Backend for CpuBackend {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn is_gpu(&self) -> bool {
        false
    }

    fn list(&self) -> Result<Vec<String>, Error> {
        Ok(vec![self.name().into()])
    }

    fn open(&self, _: &[usize], threads: usize) -> Result<Vec<Result<OpenDevice, Error>>> {
        Ok(vec![Ok(Arc::new(Cpu::new(threads)))])
    }
}

impl BackendDevice for Cpu {
    fn id(&self) -> String {
        CpuBackend.name().into()
    }
}
