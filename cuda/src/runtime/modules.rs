//! The programs that a card has loaded.

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::api::{Refusal, call};
use super::context::Context;
use crate::{Compiled, Compiler, CudaError, Program};

/// A program, and the name of one of its kernels.
pub(crate) type Kernel = (Program, &'static str);

#[derive(Clone, Copy)]
pub(super) struct Function {
    pub handle: usize,
    /// The size of its struct.
    pub argument_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UsedKernel {
    pub program: Program,
    pub name: &'static str,
    /// Otherwise the driver refused the cubin, and assembled the PTX itself.
    pub is_cubin: bool,
}

pub(super) enum LoadError {
    /// The card works on, and a later try may succeed.
    OutOfMemory {
        code_bytes: usize,
    },
    Other(CudaError),
}

impl<E: Into<CudaError>> From<E> for LoadError {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

impl LoadError {
    fn of(refusal: Refusal, code_bytes: usize) -> Self {
        if refusal.is_out_of_memory() { Self::OutOfMemory { code_bytes } } else { refusal.into() }
    }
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
    /// A card that the cubin is not for gets the PTX, which its driver assembles.
    fn load(Compiled { cubin, ptx, .. }: Compiled) -> Result<Self, LoadError> {
        let mut handle = ptr::null_mut();
        let mut loaded = call!(cuModuleLoadData(&mut handle, cubin.as_ptr().cast()));
        let is_cubin = loaded.is_ok();
        // On a full card another try would fail too, and its error, such as PTX that is too new, would hide the cause.
        if loaded.is_err_and(|refusal| !refusal.is_out_of_memory()) {
            let terminated = [ptx.as_bytes(), &[0]].concat();
            loaded = call!(cuModuleLoadData(&mut handle, terminated.as_ptr().cast()));
        }
        loaded.map_err(|refusal| LoadError::of(refusal, cubin.len()))?;
        Ok(Self { handle, ptx, is_cubin, code_bytes: cubin.len() })
    }

    /// A driver that loads lazily takes the kernel's memory only now.
    fn function(&self, name: &str) -> Result<Function, LoadError> {
        let (mut handle, c_name) = (ptr::null_mut(), CString::new(name).expect("a kernel's name"));
        call!(cuModuleGetFunction(&mut handle, self.handle, c_name.as_ptr()))
            .map_err(|refusal| LoadError::of(refusal, self.code_bytes))?;
        let size = self.ptx.split_once(&format!(" {name}_param_0[")).and_then(|(_, rest)| rest.split_once(']'));
        let argument_bytes = size.and_then(|(size, _)| size.parse().ok()).expect("a kernel takes one struct");
        Ok(Function { handle: handle.expose_provenance(), argument_bytes })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let _ = call!(cuModuleUnload(self.handle));
    }
}

pub(super) struct Modules {
    compiler: Arc<Compiler>,
    capability: u32,
    modules: HashMap<Program, Module>,
    functions: HashMap<Kernel, Function>,
}

impl Modules {
    pub(super) fn new(compiler: Arc<Compiler>, capability: u32) -> Self {
        Self { compiler, capability, modules: HashMap::new(), functions: HashMap::new() }
    }

    pub(super) fn function(&mut self, context: &Context, (program, name): Kernel) -> Result<Function, LoadError> {
        if let Some(&function) = self.functions.get(&(program, name)) {
            return Ok(function);
        }
        context.enter()?;
        if !self.modules.contains_key(&program) {
            // The cache may have been filled by an NVRTC that is too new for this driver.
            let module = match Module::load(self.compiler.get(program, self.capability)?) {
                Err(LoadError::Other(_)) => Module::load(self.compiler.compile(program, self.capability)?)?,
                result => result?,
            };
            self.modules.insert(program, module);
        }
        let function = self.modules[&program].function(name)?;
        self.functions.insert((program, name), function);
        Ok(function)
    }

    pub(super) fn used(&self) -> Vec<UsedKernel> {
        let used = |&(program, name): &Kernel| UsedKernel { program, name, is_cubin: self.modules[&program].is_cubin };
        self.functions.keys().map(used).collect()
    }
}
