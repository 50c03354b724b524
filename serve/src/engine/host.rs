//! How much memory this machine has left, where it says.

use std::fs::read_to_string;
use std::path::Path;

/// Where each version of Linux's control groups keeps its memory figures.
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
    /// Known only on Linux.
    pub fn now() -> Option<Self> {
        free_memory_under(Path::new("/"))
    }
}

fn free_memory_under(root: &Path) -> Option<FreeMemory> {
    let report = read_to_string(root.join("proc/meminfo")).ok()?;
    let available = 1024 * figure(&report, "MemAvailable:")?;
    let mut free = available + 1024 * figure(&report, "SwapFree:")?;
    let groups = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    for (names, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        for controller in CONTROLLERS.iter().filter(|controller| names.split(',').any(|name| name == controller.name)) {
            // Every group above this one limits it too, and a container sees its own group at the top.
            let top = root.join("sys/fs/cgroup").join(controller.name);
            let rooms = Path::new(group).ancestors().filter_map(|group| controller.room(&top.join(group)));
            free = rooms.fold(free, u64::min);
        }
    }
    Some(FreeMemory { resident: free.min(available), with_swap: free })
}

impl Controller {
    /// `None` for a group without a limit.
    fn room(&self, group: &Path) -> Option<u64> {
        let number = |name| read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
        let report = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let cached = self.cached.iter().filter_map(|label| figure(&report, label)).sum();
        Some(number(self.limit)?.saturating_sub(number(self.usage)?.saturating_sub(cached)))
    }
}

/// The number after `label` at the start of a line.
fn figure(report: &str, label: &str) -> Option<u64> {
    let mut lines = report.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next() == Some(label)).then(|| words.next())?)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn free(groups: &str, files: &[(&str, &str)]) -> Option<[u64; 2]> {
        let root = tempfile::tempdir().unwrap();
        let system = [("proc/meminfo", "MemAvailable:  90 kB\nSwapFree:  10 kB\n"), ("proc/self/cgroup", groups)];
        let files = files.iter().map(|&(name, text)| (format!("sys/fs/cgroup/{name}"), text));
        for (name, text) in files.chain(system.map(|(name, text)| (name.to_owned(), text))) {
            fs::create_dir_all(root.path().join(&name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        free_memory_under(root.path()).map(|free| [free.resident, free.with_swap])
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
        assert_eq!(free("0::/a/b\n", &service), Some([2000; 2]));
        assert_eq!(free("0::/other\n", &service), Some([92_160, 102_400]));
        let container = [("memory/memory.limit_in_bytes", "900\n"), ("memory/memory.usage_in_bytes", "200\n")];
        assert_eq!(free("5:cpu:/x\n4:memory:/docker/1f\n0::/\n", &container), Some([700; 2]));
    }
}
