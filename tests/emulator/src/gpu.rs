//! An emulated GPU and the limits of its compute capability.

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
/// Static shared memory never passes this, and dynamic shared memory only after opting in.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
/// Newer drivers allow more from Volta on, but not every CUDA 12 driver does.
pub const MAX_PARAMETER_BYTES: usize = 4096;

#[derive(Clone, Copy)]
pub struct Gpu {
    /// Ten times the compute capability, as in `sm_86`.
    pub capability: u32,
    pub bytes: usize,
}

impl Gpu {
    /// Reads `capability:MiB`.
    pub fn parse(text: &str) -> Option<Self> {
        let (capability, mebibytes) = text.split_once(':')?;
        Some(Self {
            capability: capability.parse().ok()?,
            bytes: mebibytes.parse::<usize>().ok()?.checked_mul(1 << 20)?,
        })
    }

    /// The shared memory that one block can opt in to.
    pub fn max_shared_bytes(self) -> usize {
        let kibibytes = match self.capability {
            ..70 => 48,
            70..75 => 96,
            75 => 64,
            80 | 87 => 163,
            90..120 => 227,
            _ => 99,
        };
        kibibytes << 10
    }

    /// The value of a `CUdevice_attribute`.
    pub fn attribute(self, attribute: u32) -> Option<u32> {
        match attribute {
            16 => Some(132), // multiprocessors, as on an H100
            75 => Some(self.capability / 10),
            76 => Some(self.capability % 10),
            18 => Some(0),  // integrated
            115 => Some(0), // memory pools
            _ => None,
        }
    }
}
