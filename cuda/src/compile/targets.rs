//! GPU generations, by their compute capabilities.

/// Those that a release holds kernels for.
pub const TARGETS: [u32; 9] = [60, 61, 70, 75, 80, 86, 90, 100, 120];

/// The target whose kernels a GPU takes from a release. A cubin also runs on later GPUs of its major version, and
/// these differ from their targets in nothing that a kernel or a launch depends on. Jetsons take only their own cubins.
pub(super) fn built_in_target(capability: u32) -> u32 {
    match capability {
        89 => 86,
        103 => 100,
        121 => 120,
        _ => capability,
    }
}

/// What one block may have. It follows the GPU and not NVRTC's target, which may be an older one that has more.
pub(super) fn most_shared_bytes(capability: u32) -> u32 {
    let kib = match capability {
        ..75 => 48,
        75 => 64,
        90 | 100 | 103 => 227,
        _ => 99,
    };
    kib << 10
}
