//! The programs that a card has loaded.

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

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

struct Module {
    handle: sys::CUmodule,
    ptx: String,
}

// SAFETY: a module may be used from any thread that has entered its context.
unsafe impl Send for Module {}

impl Module {
    /// A card that the cubin is not for gets the PTX, which its driver assembles.
    fn load(Compiled { cubin, ptx, .. }: Compiled) -> Result<Self, Refusal> {
        let (mut handle, terminated) = (ptr::null_mut(), [ptx.as_bytes(), &[0]].concat());
        match call!(cuModuleLoadData(&mut handle, cubin.as_ptr().cast())) {
            Err(refusal) if other_code_may_load(refusal) => {
                call!(cuModuleLoadData(&mut handle, terminated.as_ptr().cast()))?;
            }
            result => result?,
        }
        Ok(Self { handle, ptx })
    }

    fn function(&self, name: &str) -> Result<Function, Refusal> {
        let (mut handle, c_name) = (ptr::null_mut(), CString::new(name).expect("a kernel's name"));
        call!(cuModuleGetFunction(&mut handle, self.handle, c_name.as_ptr()))?;
        let size = self.ptx.split_once(&format!(" {name}_param_0[")).and_then(|(_, rest)| rest.split_once(']'));
        let argument_bytes = size.and_then(|(size, _)| size.parse().ok()).expect("a kernel takes one struct");
        Ok(Function { handle: handle.expose_provenance(), argument_bytes })
    }
}

/// On a full card another try would fail too, and its error, such as PTX that is too new, would hide the cause.
fn other_code_may_load(refusal: Refusal) -> bool {
    !refusal.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY)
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

    pub(super) fn function(&mut self, context: &Context, (program, name): Kernel) -> Result<Function, CudaError> {
        if let Some(&function) = self.functions.get(&(program, name)) {
            return Ok(function);
        }
        context.enter()?;
        if !self.modules.contains_key(&program) {
            // The cache may have been filled by an NVRTC that is too new for this driver.
            let module = match Module::load(self.compiler.get(program, self.capability)?) {
                Err(refusal) if other_code_may_load(refusal) => {
                    Module::load(self.compiler.compile(program, self.capability)?)?
                }
                result => result?,
            };
            self.modules.insert(program, module);
        }
        let function = self.modules[&program].function(name)?;
        self.functions.insert((program, name), function);
        Ok(function)
    }
}
