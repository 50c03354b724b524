//! The commands that write, on a bad day: killed, out of disk, run twice at once, and with nobody reading.
//!
//! `QCONV_KILLS=100` sets how many kills there are in all.

use std::collections::{BTreeMap, BTreeSet};
use std::process::{Child, Stdio};
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use qconv_format::hash_bytes;
use qconv_test_hub::TestHub;

use crate::publish::online;
use crate::*;

/// Those with `--force` replace an older output.
const COMMANDS: [&str; 11] = [
    "pull test/tiny",
    "convert tiny -o out --force",
    "quantize source -o out --force --type q4_k --calibration-tokens 64 --eval-chunks 1",
    "quantize source -o sizes --bits 6,8 --calibration-tokens 64 --eval-chunks 1",
    "export made -o out.gguf --force",
    "export tiny -o ported --format compressed-tensors",
    "publish made --to out --gguf --force",
    "publish made --to test/small --gguf",
    "publish ladder --to sizes",
    "publish ladder --to test/small --gguf",
    "pull test/ladder:6bit",
];
const NOTES: &str = "out/notes.txt";
const POLL: Duration = Duration::from_millis(1);

/// Hashes by path. The hub's files are under `hub/`.
type Files = BTreeMap<String, String>;

struct World {
    user: User,
    hub: TestHub,
    command: &'static str,
}

/// What a command does when it is left alone.
struct Reference {
    command: &'static str,
    before: Files,
    after: Files,
    time: Duration,
    /// How often a name was seen to come or go.
    changes: usize,
}

static REFERENCES: LazyLock<[Reference; COMMANDS.len()]> = LazyLock::new(|| {
    COMMANDS.map(|command| {
        let world = World::new(command);
        let before = world.files();
        let mut process = world.start();
        let start = Instant::now();
        let changes = world.watch(&mut process, |_| false);
        let time = start.elapsed();
        assert!(process.wait().unwrap().success(), "{command}");
        let after = world.files();
        assert!(after != before && after[NOTES] == before[NOTES] && after.keys().all(|name| is_final(name)));
        Reference { command, before, after, time, changes }
    })
});

fn is_final(name: &str) -> bool {
    !name.contains(".qconv-") && !name.ends_with(".incomplete")
}

fn list(folder: &Path, prefix: &str, names: &mut BTreeSet<String>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.path().is_dir() {
            list(&entry.path(), &(name + "/"), names);
        } else {
            names.insert(name);
        }
    }
}

impl World {
    fn new(command: &'static str) -> Self {
        let hub = TestHub::start();
        let user = online(&hub, User::new());
        hub.add_repo("test/small", [("notes.txt", "Soon.")]);
        match command.split(' ').nth(1).unwrap() {
            "test/tiny" => drop(hub.add_folder("test/tiny", in_tests("fixtures/tiny-dense"))),
            "ladder" | "test/ladder:6bit" => {
                fs::create_dir(user.path("ladder")).unwrap();
                user.copy(&in_tests("fixtures/format-1"), "ladder/4bit");
                user.copy(&in_tests("fixtures/format-1"), "ladder/6bit");
                hub.add_folder("test/ladder", user.path("ladder"));
            }
            "tiny" => user.copy(&in_tests("fixtures/tiny-dense"), "tiny"),
            "source" => drop(user.run("generate tiny --layers 2 -o source")),
            _ => user.copy(&in_tests("fixtures/format-1"), "made"),
        }
        user.copy(&in_tests("fixtures/format-1"), "out");
        fs::write(user.path(NOTES), "Mine.").unwrap();
        fs::write(user.path("out.gguf"), "An older export.").unwrap();
        Self { user, hub, command }
    }

    fn start(&self) -> Child {
        self.user
            .qconv(self.command)
            .args(["--threads", "1"])
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    fn names(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        list(self.user.folder.path(), "", &mut names);
        names
    }

    /// Waits until the process ends or `is_time` for so many changes, and gives their number.
    fn watch(&self, process: &mut Child, is_time: impl Fn(usize) -> bool) -> usize {
        let mut seen = (self.names(), 0);
        let mut changes = 0;
        while !is_time(changes) && process.try_wait().unwrap().is_none() {
            sleep(POLL);
            let now = (self.names(), self.hub.requests("").len());
            changes += usize::from(now != seen);
            seen = now;
        }
        changes
    }

    /// Leaves out qconv's own records, and the link that a kill can leave as the cache renames it.
    fn files(&self) -> Files {
        let names = self.names().into_iter().filter(|name| !name.starts_with("home/") && !name.contains("/.qconv-"));
        let local = names.map(|name| (hash_bytes(&fs::read(self.user.path(&name)).unwrap()), name));
        let remote = self.hub.files("test/small", "main").unwrap().into_iter();
        let remote = remote.map(|(name, bytes)| (hash_bytes(&bytes), format!("hub/{name}")));
        local.chain(remote).map(|(hash, name)| (name, hash)).collect()
    }

    /// No finished file is harmed, nothing half-written has a final name, and repeating the command finishes the job.
    fn check_and_repeat(&self, Reference { before, after, .. }: &Reference, event: &str) {
        let now = self.files();
        let event = format!("`{}` after {event}", self.command);
        for (name, hash) in now.iter().filter(|(name, _)| is_final(name)) {
            assert!([before, after].iter().any(|files| files.get(name) == Some(hash)), "{event}: {name} is damaged");
        }
        for (name, hash) in before.iter().filter(|(name, hash)| after.get(*name) == Some(hash)) {
            assert!(now.values().any(|found| found == hash), "{event}: {name} is lost");
        }
        for folder in ["out/", "ported/", "sizes/4bit/", "sizes/6bit/", "sizes/8bit/", "hub/"] {
            let inside = |files: &Files| -> Files {
                files.clone().into_iter().filter(|(name, _)| name.starts_with(folder) && name != NOTES).collect()
            };
            let wholes = [inside(before), inside(after), Files::new()];
            assert!(wholes.contains(&inside(&now)), "{event}: {folder} is a mixture");
        }
        self.user.run(self.command);
        assert_eq!(self.files(), *after, "{event}");
        assert!(!self.user.run("list")[0].contains("unfinished"), "{event}");
    }
}

/// Half of the moments follow a change on disk or a request, since the steps that matter most take the least time.
#[test]
fn a_kill_or_ctrl_c_at_any_moment_loses_nothing() {
    let wanted = std::env::var("QCONV_KILLS").map_or(COMMANDS.len(), |count| count.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let mut kills = 0;
    // A command can end before its moment comes.
    for _ in 0..20 * wanted {
        let reference = &REFERENCES[kills % COMMANDS.len()];
        let world = World::new(reference.command);
        let time = reference.time.mul_f64(random.f64());
        let change = random.usize(1..=reference.changes.max(1));
        let by_change = random.bool();
        let by_ctrl_c = cfg!(unix) && random.u8(..4) == 0;
        let mut process = world.start();
        let start = Instant::now();
        world.watch(&mut process, |changes| if by_change { changes >= change } else { start.elapsed() >= time });
        match process.try_wait().unwrap() {
            None if by_ctrl_c => {
                drop(finish(world.user.program("sh", "-c").arg(format!("kill -INT {}", process.id())), 0))
            }
            _ => process.kill().unwrap(),
        }
        let output = process.wait_with_output().unwrap();
        let logged = String::from_utf8_lossy(&output.stderr);
        assert!(!logged.contains("panicked") && !logged.contains("error: "), "{logged}");
        if !output.status.success() {
            world.check_and_repeat(reference, &format!("kill {kills}"));
            kills += 1;
        }
        if kills == wanted {
            return;
        }
    }
    panic!("only {kills} kills came in time");
}

/// A limit on the size of a file fails a write midway as a full disk does, and needs no privilege.
#[cfg(unix)]
#[test]
fn a_full_disk_is_named_and_loses_nothing() {
    for reference in &*REFERENCES {
        let world = World::new(reference.command);
        let script = format!("trap '' XFSZ; ulimit -f 100; exec \"$0\" {}", reference.command);
        let [_, logged] = finish(&mut world.user.shell(&script), 1);
        assert!(logged.contains("File too large") && logged.contains("\nhint: "), "{logged}");
        world.check_and_repeat(reference, "a full disk");
    }
}

#[test]
fn of_two_at_once_one_succeeds_and_the_other_does_too_or_says_why_not() {
    for reference in &*REFERENCES {
        let world = World::new(reference.command);
        let outputs = [world.start(), world.start()].map(|process| process.wait_with_output().unwrap());
        assert!(outputs.iter().any(|output| output.status.success()), "{outputs:?}");
        for output in outputs.iter().filter(|output| !output.status.success()) {
            let logged = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(1) && logged.contains("\nhint: "), "{logged}");
        }
        world.check_and_repeat(reference, "a second one");
    }
}

#[test]
fn a_replacement_that_was_killed_at_its_last_step_gives_the_users_files_back() {
    let user = User::with_checkpoint();
    user.run("convert tiny -o out");
    fs::create_dir(user.path(".out.qconv-partial")).unwrap();
    user.copy(&in_tests("fixtures/format-1"), ".out.qconv-partial/old");
    fs::write(user.path(".out.qconv-partial/old/notes.txt"), "Mine.").unwrap();
    assert_eq!(user.json("convert tiny -o out")["already_there"], true);
    assert!(user.path(NOTES).exists() && !user.path(".out.qconv-partial").exists());
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let user = User::new();
    user.copy(&in_tests("fixtures/format-1"), "made");
    for command in ["inspect made --json", "run --prompt Hi", "export -o out.gguf", "list", "completions zsh", "--help"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status = user.qconv(command).stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert!(status.success(), "{command}: {status}");
    }
    assert!(user.path("out.gguf").exists());
}
