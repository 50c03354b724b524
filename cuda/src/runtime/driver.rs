//! Finding the driver and its cards.

use std::ffi::CStr;
use std::fmt;

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};

use crate::CudaError;

/// A call that the driver refused.
#[derive(Clone, Copy, Debug)]
pub(super) struct Refusal {
    pub call: &'static str,
    pub code: CUresult,
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} gives {:?}", self.call, self.code)
    }
}

impl From<Refusal> for CudaError {
    fn from(refusal: Refusal) -> Self {
        Self::Driver(refusal.to_string())
    }
}

/// Calls the driver, which [`driver_version`] must have found.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: every use passes handles that the driver made and has not destroyed, and host pointers that are
        // valid for as long as the driver uses them. A wrong address on the card is an error, not undefined behaviour.
        let code = unsafe { cudarc::driver::sys::$name($($argument),*) };
        match code {
            cudarc::driver::sys::CUresult::CUDA_SUCCESS => Ok(()),
            code => Err($crate::runtime::driver::Refusal { call: stringify!($name), code }),
        }
    }};
}
pub(super) use call;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CardInfo {
    pub index: usize,
    pub name: String,
    /// Such as 86.
    pub capability: u32,
    pub total_bytes: usize,
    pub(super) device: sys::CUdevice,
}

impl fmt::Display for CardInfo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { index, name, capability, total_bytes, .. } = self;
        write!(formatter, "cuda:{index} ({name}, sm_{capability}, {:.1} GiB)", *total_bytes as f64 / f64::from(1 << 30))
    }
}

/// The newest CUDA that the driver runs.
pub fn driver_version() -> Result<(u32, u32), CudaError> {
    // SAFETY: this only tries to open the library. cudarc panics on any call if that fails.
    if !unsafe { sys::is_culib_present() } {
        return Err(CudaError::NoDriver);
    }
    let mut version = 0;
    call!(cuDriverGetVersion(&mut version))?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// At least one.
pub fn cards() -> Result<Vec<CardInfo>, CudaError> {
    match driver_version()? {
        (0, _) => return Err(CudaError::NoDriver),
        // cudarc would panic on the first function that such a driver lacks.
        (major @ ..12, minor) => return Err(CudaError::OldDriver(format!("{major}.{minor}"))),
        _ => {}
    }
    let mut count = 0;
    match call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) {
        Ok(()) if count > 0 => (0..count).map(|index| Ok(describe(index)?)).collect(),
        Ok(()) | Err(Refusal { code: CUresult::CUDA_ERROR_NO_DEVICE, .. }) => Err(CudaError::NoCards),
        Err(refusal) => Err(refusal.into()),
    }
}

fn describe(index: i32) -> Result<CardInfo, Refusal> {
    let (mut device, mut name, mut total_bytes, mut major, mut minor) = (0, [0u8; 256], 0, 0, 0);
    call!(cuDeviceGet(&mut device, index))?;
    call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
    call!(cuDeviceTotalMem_v2(&mut total_bytes, device))?;
    call!(cuDeviceGetAttribute(&mut major, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))?;
    call!(cuDeviceGetAttribute(&mut minor, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))?;
    let name = CStr::from_bytes_until_nul(&name).map_or_else(|_| String::new(), |name| name.to_string_lossy().into());
    Ok(CardInfo { index: index as usize, name, capability: (10 * major + minor) as u32, total_bytes, device })
}
