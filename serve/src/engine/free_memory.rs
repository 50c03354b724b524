//! How much memory this machine has left.

use std::fs::read_to_string;
use std::path::Path;

use sysinfo::System;

/// Where each version of Linux's control groups keeps its memory figures.
///
/// `sysinfo` reads these too, but counts cached files as used. A container that has just read a model's files would
/// then seem full, and the job would be refused.
struct Controller {
    /// As `/proc/self/cgroup` has it.
    name: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count cached files, which the system drops to make room.
    cached: [&'static str; 2],
}

const CONTROLLERS: [Controller; 2] = [
    Controller { name: "", limit: "memory.max", usage: "memory.current", cached: ["active_file", "inactive_file"] },
    Controller {
        name: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cached: ["total_active_file", "total_inactive_file"],
    },
];

/// Bytes that can still be taken, within the limit of a container or a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FreeMemory {
    /// Without swapping.
    pub resident: u64,
    pub with_swap: u64,
}

impl FreeMemory {
    /// `None` on a system that does not say.
    pub fn now() -> Option<Self> {
        let mut system = System::new();
        system.refresh_memory();
        let limit = room_under_limit();
        let available = system.available_memory();
        // On macOS that includes other programs' pages, which would have to be compressed or swapped out.
        let unused = match cfg!(target_os = "macos") {
            true => system.total_memory().saturating_sub(system.used_memory()),
            false => available,
        };
        let with_swap = available + system.free_swap();
        (system.total_memory() > 0).then_some(Self { resident: unused.min(limit), with_swap: with_swap.min(limit) })
    }
}

#[cfg(unix)]
fn room_under_limit() -> u64 {
    cgroup_room(Path::new("/"))
}

/// What is left of the commit limit. Windows counts memory against it when it is allocated and not when it is first
/// used, so it may refuse a cache of keys and values while much memory is free.
#[cfg(windows)]
fn room_under_limit() -> u64 {
    use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the structure states its own size.
    if unsafe { GlobalMemoryStatusEx(&mut status) } != 0 { status.ullAvailPageFile } else { u64::MAX }
}

/// What the tightest of the process's control groups leaves it.
#[cfg_attr(windows, allow(dead_code))]
fn cgroup_room(root: &Path) -> u64 {
    let mut free = u64::MAX;
    let groups = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    for (names, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        for controller in CONTROLLERS.iter().filter(|controller| names.split(',').any(|name| name == controller.name)) {
            // Every group above this one limits it too, and a container sees its own group at the top.
            let top = root.join("sys/fs/cgroup").join(controller.name);
            let rooms = Path::new(group).ancestors().filter_map(|group| controller.room(&top.join(group)));
            free = rooms.fold(free, u64::min);
        }
    }
    free
}

impl Controller {
    /// `None` for a group without a limit.
    fn room(&self, group: &Path) -> Option<u64> {
        let number = |name| read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
        let report = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let figures = report.lines().filter_map(|line| line.split_once(' '));
        let cached = figures.filter(|(label, _)| self.cached.contains(label)).flat_map(|(_, n)| n.parse::<u64>()).sum();
        Some(number(self.limit)?.saturating_sub(number(self.usage)?.saturating_sub(cached)))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn free(groups: &str, files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        let system = [("proc/self/cgroup", groups)];
        let files = files.iter().map(|&(name, text)| (format!("sys/fs/cgroup/{name}"), text));
        for (name, text) in files.chain(system.map(|(name, text)| (name.to_owned(), text))) {
            fs::create_dir_all(root.path().join(&name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        cgroup_room(root.path())
    }

    #[test]
    fn the_tightest_control_group_limits_the_free_memory() {
        let service = [
            ("a/b/memory.max", "max\n"),
            ("a/b/memory.current", "100\n"),
            ("a/memory.max", "5000\n"),
            ("a/memory.current", "4000\n"),
            ("a/memory.stat", "anon 3000\ninactive_file 700\nactive_file 300\n"),
        ];
        assert_eq!(free("0::/a/b\n", &service), 2000);
        assert_eq!(free("0::/other\n", &service), u64::MAX);
        let container = [("memory/memory.limit_in_bytes", "900\n"), ("memory/memory.usage_in_bytes", "200\n")];
        assert_eq!(free("5:cpu:/x\n4:memory:/docker/1f\n0::/\n", &container), 700);
    }

    #[test]
    fn the_system_says_what_is_free() {
        let free = FreeMemory::now().unwrap();
        assert!(0 < free.resident && free.resident <= free.with_swap && free.with_swap < u64::MAX, "{free:?}");
    }
}
