//! The driver's functions.
//!
//! cudarc only lends its declarations. Its own loader prefers `libcuda.so`, which may be a toolkit's stub, panics on a
//! missing function, and returns results as an enum that lacks the codes of newer drivers.

#![allow(non_upper_case_globals, reason = "the functions keep the driver's names")]

use std::ffi::{CStr, c_char, c_void};
use std::sync::LazyLock;
use std::{fmt, ptr};

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction, CUgraph, CUgraphExec, CUmodule, CUresult,
    CUstream, CUstreamCaptureMode,
};
use libloading::Library;
use qconv_error::{Error, error};

pub(crate) static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(open_driver);

#[cfg(unix)]
fn open_driver() -> Option<Library> {
    // SAFETY: the name is that of NVIDIA's driver, whose initializers have no preconditions.
    unsafe { Library::new("libcuda.so.1") }.ok()
}

/// Only where the driver installs it. The usual search would also run a file of that name in the current folder.
#[cfg(windows)]
fn open_driver() -> Option<Library> {
    use libloading::os::windows::{self, LOAD_LIBRARY_SEARCH_SYSTEM32};
    // SAFETY: the name is that of NVIDIA's driver, whose initializers have no preconditions.
    unsafe { windows::Library::load_with_flags("nvcuda.dll", LOAD_LIBRARY_SEARCH_SYSTEM32) }.ok().map(Library::from)
}

/// # Safety
/// `F` is the function's type.
unsafe fn find<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller's promise. The library is never closed, so the pointer stays valid.
    unsafe { LIBRARY.as_ref()?.get::<F>(name.as_bytes()) }.ok().map(|function| *function)
}

macro_rules! functions {
    ($($name:ident($($type:ty),*);)*) => {$(
        const _: unsafe fn($($type),*) -> CUresult = sys::$name;
        pub(crate) static $name: LazyLock<Option<unsafe extern "system" fn($($type),*) -> u32>> = LazyLock::new(|| {
            // SAFETY: the constant above compiles only if the parameters are those of cuda.h.
            unsafe { find(stringify!($name)) }
        });
    )*};
}

// Every driver for CUDA 12.0 has them all.
functions! {
    cuCtxEnablePeerAccess(CUcontext, u32);
    cuCtxSetCurrent(CUcontext);
    cuDeviceCanAccessPeer(*mut i32, CUdevice, CUdevice);
    cuDeviceGet(*mut CUdevice, i32);
    cuDeviceGetAttribute(*mut i32, CUdevice_attribute, CUdevice);
    cuDeviceGetCount(*mut i32);
    cuDeviceGetName(*mut c_char, i32, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDriverGetVersion(*mut i32);
    cuEventCreate(*mut CUevent, u32);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuFuncSetAttribute(CUfunction, sys::CUfunction_attribute, i32);
    cuGraphDestroy(CUgraph);
    cuGraphExecDestroy(CUgraphExec);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuInit(u32);
    cuLaunchKernelEx(*const sys::CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFreeHost(*mut c_void);
    cuMemFree_v2(u64);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemHostAlloc(*mut *mut c_void, usize, u32);
    cuMemcpyDtoDAsync_v2(u64, u64, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, CUstream);
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, CUstream);
    cuMemcpyPeerAsync(u64, CUcontext, u64, CUcontext, usize, CUstream);
    cuMemsetD8Async(u64, u8, usize, CUstream);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    cuStreamCreate(*mut CUstream, u32);
    cuStreamDestroy_v2(CUstream);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, u32);
}

/// Calls the driver. A function that it lacks gives `CUDA_ERROR_NOT_FOUND`.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        let code = match *$crate::driver::api::$name {
            // SAFETY: every use passes handles that the driver made and has not destroyed, and host pointers that are
            // valid for as long as the driver uses them. A wrong address on the GPU is only an error.
            Some(function) => unsafe { function($($argument),*) },
            None => cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_FOUND as u32,
        };
        if code == 0 { Ok(()) } else { Err($crate::driver::api::Refusal { call: stringify!($name), code }) }
    }};
}
pub(crate) use call;

/// A call that the driver refused.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal {
    pub call: &'static str,
    pub code: u32,
}

impl Refusal {
    pub(crate) fn is(self, result: CUresult) -> bool {
        self.code == result as u32
    }

    pub(crate) fn is_out_of_memory(self) -> bool {
        self.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY)
    }

    /// Only the driver knows all of its codes.
    fn name(self) -> Option<&'static CStr> {
        let mut name = ptr::null();
        // SAFETY: this is the signature in cuda.h, and a success points `name` at a constant string.
        unsafe {
            let get_name = find::<unsafe extern "system" fn(u32, *mut *const c_char) -> u32>("cuGetErrorName")?;
            (get_name(self.code, &mut name) == 0 && !name.is_null()).then(|| CStr::from_ptr(name))
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => write!(formatter, "{} gives {}", self.call, name.to_string_lossy()),
            None => write!(formatter, "{} gives error {}", self.call, self.code),
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        error!("the NVIDIA driver fails: {refusal}", hint = "check `nvidia-smi`, or use --device cpu")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_that_nobody_knows_is_given_as_a_number() {
        assert_eq!(Refusal { call: "cuInit", code: 12_345 }.to_string(), "cuInit gives error 12345");
    }
}
