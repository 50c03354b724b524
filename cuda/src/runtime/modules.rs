//! The programs that a GPU has loaded.

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;
use foldhash::fast::FixedState;
use qconv_error::{Error, Kind};

use super::context::Context;
use crate::compile::OVERLAP;
use crate::driver::api::{Refusal, call};
use crate::{Compiled, Compiler, Program, driver_version};

/// A program, and the name of one of its kernels.
pub(crate) type Kernel = (Program, &'static str);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Function {
    pub handle: usize,
    /// The size of its struct, in 8 bytes.
    pub argument_words: usize,
    /// What it asks of `dynamic_shared`.
    pub shared_bytes: u32,
    /// It calls `await_inputs`, so it may start before the kernel ahead of it has ended.
    pub awaits_inputs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UsedKernel {
    pub program: Program,
    pub name: &'static str,
    /// Otherwise the driver refused the cubin, and assembled the PTX itself.
    pub is_cubin: bool,
}

struct Module {
    handle: sys::CUmodule,
    ptx: String,
    is_cubin: bool,
    code_bytes: usize,
}

// SAFETY: a module may be used from any thread that has entered its context.
unsafe impl Send for Module {}

impl Module {
    /// A GPU that the cubin is not for gets the PTX, which its driver assembles.
    fn load(Compiled { cubin, ptx, .. }: &Compiled) -> Result<Self, Refusal> {
        let mut handle = ptr::null_mut();
        let mut loaded = call!(cuModuleLoadData(&mut handle, cubin.as_ptr().cast()));
        let is_cubin = loaded.is_ok();
        // On a full GPU another try would fail too, and its error, such as PTX that is too new, would hide the cause.
        if loaded.is_err_and(|refusal| !refusal.is_out_of_memory()) {
            let terminated = [ptx.as_bytes(), &[0]].concat();
            loaded = call!(cuModuleLoadData(&mut handle, terminated.as_ptr().cast()));
        }
        loaded.map(|()| Self { handle, ptx: ptx.clone(), is_cubin, code_bytes: cubin.len() })
    }

    /// A driver that loads lazily takes the kernel's memory only now.
    fn function(&self, name: &str, may_overlap: bool) -> Result<Function, Refusal> {
        let mut handle = ptr::null_mut();
        let c_name = CString::new(name).expect("a kernel's name");
        call!(cuModuleGetFunction(&mut handle, self.handle, c_name.as_ptr()))?;
        let ptx = self.ptx.split(".entry ").find(|entry| entry.starts_with(&format!("{name}("))).unwrap_or_default();
        let argument_words = number_after(ptx, "_param_0[").expect("a kernel takes one struct").div_ceil(8) as usize;
        let shared_bytes = number_after(ptx, "// dynamic shared bytes: ").unwrap_or(0);
        if shared_bytes > 48 << 10 {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(handle, limit, shared_bytes as i32))?;
        }
        let awaits_inputs = may_overlap && ptx.contains("griddepcontrol.wait");
        Ok(Function { handle: handle.expose_provenance(), argument_words, shared_bytes, awaits_inputs })
    }
}

fn number_after(text: &str, label: &str) -> Option<u32> {
    text.split_once(label)?.1.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
}

impl Drop for Module {
    fn drop(&mut self) {
        let _ = call!(cuModuleUnload(self.handle));
    }
}

pub(crate) struct Modules {
    compiler: Arc<Compiler>,
    capability: u32,
    may_overlap: bool,
    modules: HashMap<Program, Module>,
    /// Every launch looks here, so the hash is a fast one.
    functions: HashMap<Kernel, Function, FixedState>,
}

impl Modules {
    pub(super) fn new(compiler: Arc<Compiler>, capability: u32) -> Self {
        // Older drivers cannot put programmatic dependent launches in a graph.
        let may_overlap =
            driver_version().is_ok_and(|version| version >= (12, 3)) && compiler.tuning.get(OVERLAP) != Some(0);
        Self { compiler, capability, may_overlap, modules: HashMap::new(), functions: Default::default() }
    }

    /// `full` makes the error for code of so many bytes that finds no room. A later try may then succeed.
    pub(super) fn function(
        &mut self,
        context: &Context,
        kernel: Kernel,
        full: impl Fn(usize) -> Error,
    ) -> Result<Function, Error> {
        if let Some(&function) = self.functions.get(&kernel) {
            return Ok(function);
        }
        let (program, name) = kernel;
        let failed = |refusal: Refusal, bytes| if refusal.is_out_of_memory() { full(bytes) } else { refusal.into() };
        let load =
            |compiled: Compiled| Module::load(&compiled).map_err(|refusal| failed(refusal, compiled.cubin.len()));
        context.enter()?;
        if !self.modules.contains_key(&program) {
            // The cache may have been filled by an NVRTC that is too new for this driver.
            let module = match load(self.compiler.get(program, self.capability)?) {
                Err(refusal) if refusal.kind != Kind::OutOfMemory => {
                    let compiled = self.compiler.get_uncached(program, self.capability);
                    load(compiled.map_err(|error| error.context(refusal.message))?)?
                }
                result => result?,
            };
            self.modules.insert(program, module);
        }
        let module = &self.modules[&program];
        let function = module.function(name, self.may_overlap).map_err(|refusal| failed(refusal, module.code_bytes))?;
        self.functions.insert(kernel, function);
        Ok(function)
    }

    /// The compiler's release and target, as the program that is loaded first states them.
    pub(crate) fn toolchain(&self) -> String {
        let lines = self.modules.get(&Program::Rows).into_iter().flat_map(|module| module.ptx.lines());
        let prefixes = ["// Cuda compilation tools, ", ".target "];
        let facts = lines.filter_map(|line| prefixes.iter().find_map(|prefix| line.strip_prefix(prefix)));
        Vec::from_iter(facts.take(prefixes.len())).join(", ")
    }

    pub(crate) fn used(&self) -> Vec<UsedKernel> {
        let used = |&(program, name): &Kernel| UsedKernel { program, name, is_cubin: self.modules[&program].is_cubin };
        self.functions.keys().map(used).collect()
    }
}
