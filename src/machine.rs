//! How much room this machine has left, where it says.

use std::path::Path;

/// Memory and swap that can still be taken.
pub fn free_memory() -> Option<u64> {
    let report = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = |label| {
        let line = report.lines().find_map(|line| line.strip_prefix(label))?;
        line.split_whitespace().next()?.parse::<u64>().ok()
    };
    Some(1024 * (kibibytes("MemAvailable:")? + kibibytes("SwapFree:")?))
}

/// On the disk that holds `path`, or would.
pub fn free_disk(path: &Path) -> Option<u64> {
    qconv_hub::free_bytes(&std::path::absolute(path).ok()?)
}
