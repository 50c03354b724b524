//! Large zeroed buffers.

use memmap2::MmapMut;

use crate::DeviceError;

/// Page-aligned memory that costs nothing until it is touched and goes back to the system when dropped.
///
/// It is streamed through, so huge pages save TLB misses.
pub(super) fn reserve(bytes: usize, purpose: &'static str) -> Result<MmapMut, DeviceError> {
    let full = |_| DeviceError::OutOfMemory { device: "the CPU".to_owned(), bytes, purpose };
    let memory = MmapMut::map_anon(bytes).map_err(full)?;
    // Only advice: ordinary pages work too.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}
