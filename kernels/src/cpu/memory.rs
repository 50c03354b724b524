//! Large zeroed buffers.

use memmap2::MmapMut;

use crate::DeviceError;

/// Page-aligned memory that costs nothing until it is touched and goes back to the system when dropped.
pub(super) fn reserve(bytes: usize, purpose: &'static str) -> Result<MmapMut, DeviceError> {
    MmapMut::map_anon(bytes).map_err(|_| DeviceError::OutOfMemory { device: "the CPU".to_owned(), bytes, purpose })
}

/// [`reserve`] for memory that is filled at once and then streamed through, where huge pages save TLB misses.
pub(super) fn reserve_for_streaming(bytes: usize, purpose: &'static str) -> Result<MmapMut, DeviceError> {
    let memory = reserve(bytes, purpose)?;
    // Only advice: ordinary pages work too.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}
