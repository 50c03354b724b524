//! Large zeroed buffers. They are streamed through, so huge pages save TLB misses.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use super::tile::Line;
use crate::DeviceError;

/// A mapping of less than this would have few whole huge pages, and the allocator can put several buffers in one.
const LEAST_MAPPED: usize = 16 << 20;

fn out_of_memory(bytes: usize, purpose: &'static str) -> DeviceError {
    DeviceError::OutOfMemory { device: "the CPU".to_owned(), bytes, purpose }
}

/// Page-aligned memory that costs nothing until it is touched and goes back to the system when dropped.
pub(super) fn reserve(bytes: usize, purpose: &'static str) -> Result<MmapMut, DeviceError> {
    let memory = MmapMut::map_anon(bytes).map_err(|_| out_of_memory(bytes, purpose))?;
    // Only advice: ordinary pages work too.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// Memory that is filled at once, aligned to cache lines.
pub(super) enum Buffer {
    Allocated { lines: Vec<Line>, bytes: usize },
    Mapped(MmapMut),
}

impl Buffer {
    pub(super) fn new(bytes: usize, purpose: &'static str) -> Result<Self, DeviceError> {
        if bytes >= LEAST_MAPPED {
            return reserve(bytes, purpose).map(Self::Mapped);
        }
        let lines = bytemuck::try_zeroed_vec(bytes.div_ceil(size_of::<Line>()));
        Ok(Self::Allocated { lines: lines.map_err(|()| out_of_memory(bytes, purpose))?, bytes })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Allocated { lines, bytes } => &bytemuck::cast_slice(lines)[..*bytes],
            Self::Mapped(memory) => memory,
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Allocated { lines, bytes } => &mut bytemuck::cast_slice_mut(lines)[..*bytes],
            Self::Mapped(memory) => memory,
        }
    }
}
