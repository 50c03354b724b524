//! NVIDIA GPUs.

use std::any::Any;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use qconv_cuda::{Compiler, Cuda, LinkReport, Packed, Program, TARGETS};
use qconv_error::{Error, Result, ensure, error, invalid};
use qconv_format::{Architecture, StagedFile};
use qconv_kernels::vision::MAX_HEAD_SIZE;
use qconv_kernels::{AttentionShape, KvType};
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

    fn built_in_kernels(&self) -> Option<String> {
        compiler().ok()?.built_in_target(self.info().capability).map(|target| format!("sm_{target}"))
    }

    fn always_use_graphs(&self) {
        Cuda::always_use_graphs(self);
    }

    fn used_kernels(&self) -> Vec<(String, bool)> {
        let kernels = Cuda::used_kernels(self).into_iter();
        kernels.map(|kernel| (format!("{}: {}", kernel.program, kernel.name), kernel.is_cubin)).collect()
    }
}

/// Programs to compile ahead of time, each with the compute capability of a GPU that need not be in this machine.
pub struct KernelSet(Vec<(u32, Program)>);

impl KernelSet {
    /// What the doctor, the published shapes and these `models` need. Without a capability, on every target.
    pub fn new(capability: Option<u32>, models: &[Architecture], only: &[String]) -> Result<Self> {
        let mut programs = [Program::usual(), programs_of_checks()].concat();
        programs.extend(Shape::ALL.iter().flat_map(|shape| programs_of_model(&shape.architecture(None))));
        programs.extend(models.iter().flat_map(programs_of_model));
        let targets = capability.as_ref().map_or(&TARGETS[..], std::slice::from_ref);
        let on = |&target: &u32| programs.iter().map(move |program| (target, program.on(target)));
        let mut set = Vec::from_iter(targets.iter().flat_map(on));
        set.sort_by_cached_key(|&(target, program)| (target, program.to_string()));
        set.dedup();
        set.retain(|(_, program)| is_picked(&program.to_string(), only));
        let none = invalid!("no program has that text in its name", hint = "without --only, --json lists them");
        ensure!(!set.is_empty(), none);
        Ok(Self(set))
    }

    pub fn targets(&self) -> BTreeSet<u32> {
        self.0.iter().map(|&(target, _)| target).collect()
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.0.iter().map(|(_, program)| program.to_string()).collect()
    }

    /// Gives the folder that it wrote to, which is the cache unless there is an `output`.
    pub fn write_folder(&self, output: Option<PathBuf>) -> Result<PathBuf> {
        let compiler = compiler()?;
        let folder = output.unwrap_or_else(|| compiler.folder().to_owned());
        self.0.par_iter().try_for_each(|&(target, program)| compiler.export(program, target, &folder))?;
        Ok(folder)
    }

    pub fn write_pack(&self, path: &Path, force: bool) -> Result<()> {
        let compiler = compiler()?;
        let packed = self.0.par_iter().map(|&(target, program)| compiler.pack(program, target));
        let bytes = Packed::join(&packed.collect::<Result<Vec<_>, _>>()?);
        let mut file = StagedFile::create(path, bytes.len() as u64, force)?;
        file.write(&bytes)?;
        file.commit().map(drop)
    }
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
    // In tensor parallel, a GPU may get any number of the query heads that share a KV head.
    let shares = (1..=shape.heads / shape.kv_heads).map(|heads| AttentionShape { heads, kv_heads: 1, ..shape });
    let attention = |share| KvType::ALL.map(|kv_type| Program::attention(share, kv_type));
    let mut programs = Vec::from_iter(shares.flat_map(attention));
    programs.extend(architecture.delta_net.map(|delta| Program::DeltaNet { head_size: delta.head_size }));
    let vision_head = architecture.vision.map(|tower| tower.width / tower.heads).filter(|&size| size <= MAX_HEAD_SIZE);
    programs.extend(vision_head.map(|head_size| Program::VisionAttention { head_size }));
    programs
}
