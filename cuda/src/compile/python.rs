//! The Python on `PATH`. PyTorch brings NVRTC into its packages, and its pip can install one.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// It imports only what is built in, since `-c` would take a module from the current folder.
const QUERY: &str = "import sys; print(sys.prefix, *sys.path, sep='\\n')";

pub(super) struct Python {
    pub command: &'static str,
    /// Its prefix, and the folders that it imports from.
    pub folders: Vec<PathBuf>,
}

impl Python {
    /// It is started once, however many GPUs search and fail.
    pub(super) fn on_path() -> Option<&'static Self> {
        static FOUND: LazyLock<Option<Python>> = LazyLock::new(Python::find);
        FOUND.as_ref()
    }

    /// Only the interpreter knows its folders, behind the shims of pyenv or a virtual environment that is not active.
    fn find() -> Option<Self> {
        // On Windows, `python3` is usually a pointer to the Store, and python.org's installer puts only `py` on `PATH`.
        let commands = if cfg!(windows) { ["python", "py"] } else { ["python3", "python"] };
        commands.into_iter().find_map(|command| {
            let output = Command::new(command).args(["-X", "utf8", "-c", QUERY]).stdin(Stdio::null()).output().ok()?;
            let printed = String::from_utf8_lossy(&output.stdout);
            // A relative entry is the current folder, from which no library should be loaded.
            let folders = printed.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect();
            output.status.success().then_some(Self { command, folders })
        })
    }

    pub(super) fn has_pip(&self) -> bool {
        self.folders.iter().any(|folder| folder.join("pip").is_dir())
    }
}
