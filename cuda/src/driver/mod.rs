//! Finding the driver and its GPUs.

pub(crate) mod api;

use std::ffi::CStr;
use std::path::Path;
use std::{fmt, fs};

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use qconv_error::{Error, Kind, bail, ensure, error};

use api::{LIBRARY, Refusal, call};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuInfo {
    pub index: usize,
    pub name: String,
    /// Such as 86.
    pub capability: u32,
    pub total_bytes: usize,
    pub(crate) multiprocessors: usize,
    /// Whether it shares the host's memory.
    pub(crate) is_integrated: bool,
    pub(crate) device: sys::CUdevice,
}

impl fmt::Display for GpuInfo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { index, name, capability, total_bytes, .. } = self;
        write!(formatter, "cuda:{index} ({name}, sm_{capability}, {:.1} GiB)", *total_bytes as f64 / f64::from(1 << 30))
    }
}

/// The newest CUDA that the driver runs.
pub fn driver_version() -> Result<(u32, u32), Error> {
    LIBRARY.as_ref().ok_or_else(no_driver)?;
    let mut version = 0;
    call!(cuDriverGetVersion(&mut version))?;
    ensure!(version > 0, no_driver());
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

fn no_driver() -> Error {
    if has_nvidia_gpu(Path::new("/sys/bus/pci/devices")) {
        let hint = "install NVIDIA's, from version 525 on; a container needs to be started with --gpus all";
        return error!("this machine has an NVIDIA GPU, but no driver for it").with_hint(hint);
    }
    error!("there is no NVIDIA driver", hint = "install one, from version 525 on, or use --device cpu")
        .with_kind(Kind::NoDriver)
}

/// At least one.
pub fn gpus() -> Result<Vec<GpuInfo>, Error> {
    let (major, minor) = driver_version()?;
    ensure!(
        major >= 12,
        "the NVIDIA driver is for CUDA {major}.{minor}, and 12.0 is the oldest that works",
        hint = "install one from version 525 on"
    );
    let mut count = 0;
    match call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) {
        Ok(()) if count > 0 => (0..count).map(|index| Ok(describe(index)?)).collect(),
        Err(refusal) if !refusal.is(CUresult::CUDA_ERROR_NO_DEVICE) => Err(refusal.into()),
        _ => bail!(
            "the NVIDIA driver finds no GPU",
            hint = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --device cpu"
        ),
    }
}

/// Whether Linux lists a display or 3D controller of NVIDIA's, which it does without any driver.
fn has_nvidia_gpu(pci_devices: &Path) -> bool {
    pci_devices.read_dir().into_iter().flatten().flatten().any(|device| {
        let starts = |file, start| fs::read_to_string(device.path().join(file)).is_ok_and(|id| id.starts_with(start));
        starts("vendor", "0x10de") && starts("class", "0x03")
    })
}

fn describe(index: i32) -> Result<GpuInfo, Refusal> {
    let mut device = 0;
    let mut name = [0u8; 256];
    let mut total_bytes = 0;
    call!(cuDeviceGet(&mut device, index))?;
    call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
    call!(cuDeviceTotalMem_v2(&mut total_bytes, device))?;
    let attribute = |attribute| {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as u32)
    };
    let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let multiprocessors = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
    let name = CStr::from_bytes_until_nul(&name).map_or_else(|_| String::new(), |name| name.to_string_lossy().into());
    let is_integrated = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
    let capability = 10 * major + minor;
    Ok(GpuInfo { index: index as usize, name, capability, total_bytes, multiprocessors, is_integrated, device })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nvidias_graphics_controllers_count_as_gpus() {
        let bus = tempfile::tempdir().unwrap();
        assert!(!has_nvidia_gpu(&bus.path().join("missing")));
        // Intel's graphics, the sound of an NVIDIA board, and a Tesla.
        let devices =
            [("0x8086\n", "0x030000\n", false), ("0x10de\n", "0x040300\n", false), ("0x10de\n", "0x030200\n", true)];
        for (index, (vendor, class, expected)) in devices.into_iter().enumerate() {
            let device = bus.path().join(index.to_string());
            fs::create_dir(&device).unwrap();
            fs::write(device.join("vendor"), vendor).unwrap();
            fs::write(device.join("class"), class).unwrap();
            assert_eq!(has_nvidia_gpu(bus.path()), expected);
        }
    }
}
