//! An emulated card and the limits of its compute capability.

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
/// Static shared memory never passes this, and dynamic shared memory only after opting in.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
/// Newer drivers allow more from Volta on, but not every CUDA 12 driver does.
pub const MAX_PARAMETER_BYTES: usize = 4096;
/// Few, so that a grid sized to fill the card stays quick to interpret.
const MULTIPROCESSORS: usize = 4;

#[derive(Clone, Copy)]
pub struct Card {
    /// Ten times the compute capability, as in `sm_86`.
    pub capability: u32,
    pub bytes: usize,
}

impl Card {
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

    fn shared_bytes_per_multiprocessor(self) -> usize {
        match self.capability {
            61 => 96 << 10,
            ..70 => 64 << 10,
            70..80 => self.max_shared_bytes(),
            _ => self.max_shared_bytes() + 1024,
        }
    }

    fn threads_per_multiprocessor(self) -> usize {
        match self.capability {
            75 => 1024,
            86..90 | 110.. => 1536,
            _ => 2048,
        }
    }

    /// The value of a `CUdevice_attribute`.
    pub fn attribute(self, attribute: u32, ordinal: usize) -> Option<usize> {
        Some(match attribute {
            1 => MAX_THREADS as usize,
            2..=4 => MAX_BLOCK[attribute as usize - 2] as usize,
            5..=7 => MAX_GRID[attribute as usize - 5] as usize,
            8 => DEFAULT_SHARED_BYTES,
            9 => 64 << 10,        // constant memory
            10 => 32,             // warp size
            12 | 82 => 64 << 10,  // registers of a block and of a multiprocessor
            13 | 36 => 1_000_000, // core and memory clocks, in kHz
            16 => MULTIPROCESSORS,
            17 | 18 | 20 | 32 => 0, // watchdog, integrated, compute mode, ECC
            19 | 31 | 41 => 1,      // mapped host memory, concurrent kernels, unified addressing
            33 => ordinal + 1,      // PCI bus
            34 | 50 => 0,           // PCI device and domain
            37 => 256,              // width of the memory bus
            38 => 1 << 20,          // L2 cache
            39 => self.threads_per_multiprocessor(),
            40 => 2, // copy engines
            75 => self.capability as usize / 10,
            76 => self.capability as usize % 10,
            81 => self.shared_bytes_per_multiprocessor(),
            97 => self.max_shared_bytes(),
            115 => 0, // memory pools
            _ => return None,
        })
    }
}
