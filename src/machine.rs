//! How much room this machine has left, where it says.

use qconv_serve::engine::FreeMemory;

/// Memory and swap that can still be taken, within the limit of a container or a service.
pub fn free_memory() -> Option<u64> {
    FreeMemory::now().map(|free| free.with_swap)
}
