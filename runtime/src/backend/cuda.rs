//! NVIDIA GPUs.

use std::any::Any;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use qconv_cuda::{Compiler, Cuda, LinkReport, Program};
use qconv_error::{Error, Result, ensure, error, invalid};
use qconv_format::Architecture;
use qconv_kernels::KvType;
use qconv_kernels::vision::MAX_HEAD_SIZE;
use rayon::prelude::*;

use super::{Backend, BackendDevice, OpenDevice};
use crate::observer::Observer;
use crate::shapes::Shape;
use crate::spelling::is_picked;
use crate::store;

pub struct CudaBackend;

/// The open GPUs share one. A second would find the NVRTC that is already loaded, and not know its path.
fn compiler() -> Result<Arc<Compiler>> {
    static SHARED: Mutex<Weak<Compiler>> = Mutex::new(Weak::new());
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    let compiler = shared.upgrade().map_or_else(|| Result::<_>::Ok(Arc::new(Compiler::new(&store::home()?)?)), Ok)?;
    *shared = Arc::downgrade(&compiler);
    Ok(compiler)
}

impl Backend for CudaBackend {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn driver_version(&self) -> Option<String> {
        qconv_cuda::driver_version().ok().map(|(major, minor)| format!("{major}.{minor}"))
    }

    fn describe_driver(&self) -> Option<String> {
        Some(
            self.driver_version()
                .map_or("no NVIDIA driver".into(), |version| format!("NVIDIA driver for CUDA {version}")),
        )
    }

    fn list(&self) -> Result<Vec<String>, Error> {
        Ok(qconv_cuda::gpus()?.iter().map(ToString::to_string).collect())
    }

    fn open(&self, indices: &[usize], _: usize) -> Result<Vec<Result<OpenDevice, Error>>> {
        let compiler = compiler()?;
        Ok(indices.iter().map(|&index| Ok(Arc::new(Cuda::open(index, compiler.clone())?) as _)).collect())
    }
}

impl BackendDevice for Cuda {
    fn id(&self) -> String {
        format!("cuda:{}", self.info().index)
    }

    fn connect(&self, peer: &dyn BackendDevice, observer: &dyn Observer) -> Result<Vec<String>, Error> {
        let Some(peer) = (peer as &dyn Any).downcast_ref() else { return Ok(Vec::new()) };
        let describe = |LinkReport { from, to, is_direct, is_faulty }| {
            let link = format!("cuda:{from} to cuda:{to}");
            if is_faulty {
                observer.warn(&error!(
                    "direct copies from {link} arrive damaged, so they go through the host",
                    hint = "an IOMMU or the board's ACS setting is the usual cause"
                ));
                return format!("{link}: through the host, because direct copies arrive damaged");
            }
            format!("{link}: {}", if is_direct { "direct" } else { "through the host" })
        };
        Ok(Cuda::connect(&[self, peer])?.into_iter().map(describe).collect())
    }

    fn compiler(&self) -> Option<String> {
        compiler().ok()?.describe(self.info().capability).ok()
    }

    fn always_use_graphs(&self) {
        Cuda::always_use_graphs(self);
    }

    fn used_kernels(&self) -> Vec<(String, bool)> {
        let kernels = Cuda::used_kernels(self).into_iter();
        kernels.map(|kernel| (format!("{}: {}", kernel.program, kernel.name), kernel.is_cubin)).collect()
    }
}

/// Compiles ahead of time, for a GPU that need not be in this machine: what the doctor, the published shapes and the
/// `models` in these folders need. Gives the folder that it wrote to, and the programs' names.
pub fn compile_kernels(
    capability: u32,
    models: &[Architecture],
    only: &[String],
    output: Option<PathBuf>,
) -> Result<(PathBuf, Vec<String>)> {
    let mut programs = [Program::usual(), programs_of_checks()].concat();
    programs.extend(Shape::ALL.iter().flat_map(|shape| programs_of_model(&shape.architecture(None))));
    programs.extend(models.iter().flat_map(programs_of_model));
    programs.iter_mut().for_each(|program| *program = program.on(capability));
    programs.sort_by_cached_key(Program::to_string);
    programs.dedup();
    programs.retain(|program| is_picked(&program.to_string(), only));
    let none = invalid!("no program has that text in its name", hint = "without --only, --json lists them");
    ensure!(!programs.is_empty(), none);
    let compiler = compiler()?;
    let folder = output.unwrap_or_else(|| compiler.folder().to_owned());
    programs.par_iter().try_for_each(|&program| compiler.export(program, capability, &folder))?;
    Ok((folder, programs.iter().map(Program::to_string).collect()))
}

fn programs_of_checks() -> Vec<Program> {
    let shapes = qconv_doctor::shapes();
    let attention = shapes.attention.into_iter().map(|(shape, kv_type)| Program::attention(shape, kv_type));
    let delta_net = shapes.delta_net_head_sizes.into_iter().map(|head_size| Program::DeltaNet { head_size });
    let vision = shapes.vision_head_sizes.into_iter().map(|head_size| Program::VisionAttention { head_size });
    attention.chain(delta_net).chain(vision).collect()
}

/// Those that depend on a model's shape.
fn programs_of_model(architecture: &Architecture) -> Vec<Program> {
    let shape = architecture.attention.shape();
    let mut programs = Vec::from(KvType::ALL.map(|kv_type| Program::attention(shape, kv_type)));
    programs.extend(architecture.delta_net.map(|delta| Program::DeltaNet { head_size: delta.head_size }));
    let vision_head = architecture.vision.map(|tower| tower.width / tower.heads).filter(|&size| size <= MAX_HEAD_SIZE);
    programs.extend(vision_head.map(|head_size| Program::VisionAttention { head_size }));
    programs
}
