//! How many physical cores this process may use.
//!
//! A second thread on a core adds no memory bandwidth and no vector unit, and it spins beside the first.

use std::sync::LazyLock;

use sysinfo::System;

/// The cores in the affinity mask, with the threads of each counted once, and no more than a cgroup's quota.
pub(crate) fn usable_cores() -> usize {
    static CORES: LazyLock<usize> = LazyLock::new(|| {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let known = |cores: &usize| *cores > 0;
        cores_in_mask().filter(known).or_else(System::physical_core_count).filter(known).unwrap_or(threads).min(threads)
    });
    *CORES
}

/// `None` where the system does not say, as macOS, which has no mask.
#[cfg(not(windows))]
fn cores_in_mask() -> Option<usize> {
    linux_cores(|path| std::fs::read_to_string(path).ok())
}

/// The threads of one core have the same list of siblings.
#[cfg(not(windows))]
fn linux_cores(read: impl Fn(&str) -> Option<String>) -> Option<usize> {
    let status = read("/proc/self/status")?;
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    let mut cores = std::collections::HashSet::new();
    for range in allowed.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let cpus = first.parse::<usize>().ok()?..=last.parse().ok()?;
        // A processor that is offline has no topology.
        cores.extend(
            cpus.filter_map(|cpu| read(&format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))),
        );
    }
    Some(cores.len())
}

/// `None` if the process may use every core, as these calls see only one group of 64 threads.
#[cfg(windows)]
fn cores_in_mask() -> Option<usize> {
    use windows_sys::Win32::System::SystemInformation::{
        GetLogicalProcessorInformation, RelationProcessorCore, SYSTEM_LOGICAL_PROCESSOR_INFORMATION as Entry,
    };
    use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessAffinityMask};

    let (mut allowed, mut all) = (0, 0);
    // SAFETY: the handle is this process's, and both pointers are to live integers.
    if unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut allowed, &mut all) } == 0 || allowed == all {
        return None;
    }
    // A group has an entry for each of up to 64 cores, and for each of their caches.
    let mut entries = vec![Entry::default(); 1024];
    let mut bytes = size_of_val(&entries[..]) as u32;
    // SAFETY: the buffer has `bytes` bytes.
    if unsafe { GetLogicalProcessorInformation(entries.as_mut_ptr(), &mut bytes) } == 0 {
        return None;
    }
    let entries = entries.iter().take(bytes as usize / size_of::<Entry>());
    Some(
        entries
            .filter(|entry| entry.Relationship == RelationProcessorCore && entry.ProcessorMask & allowed != 0)
            .count(),
    )
}

#[cfg(all(test, not(windows)))]
mod tests {
    use super::linux_cores;

    #[test]
    fn the_threads_of_a_core_count_once_and_only_within_the_mask() {
        // Two cores of two threads, two efficiency cores of one, and the rest offline.
        let siblings = ["0-1", "0-1", "2-3", "2-3", "4", "5"];
        let cores = |allowed: &str| {
            linux_cores(|path| match path.strip_prefix("/sys/devices/system/cpu/cpu") {
                Some(rest) => siblings.get(rest.split_once('/')?.0.parse::<usize>().ok()?).map(ToString::to_string),
                None => Some(format!("Cpus_allowed:\tff\nCpus_allowed_list:\t{allowed}\nMems_allowed:\t1\n")),
            })
        };
        let masks = ["0-5", "0-63", "0-1", "1-2", "0,2,4-5", "3", "none"];
        assert_eq!(masks.map(cores), [Some(4), Some(4), Some(1), Some(2), Some(4), Some(1), None]);
    }
}
