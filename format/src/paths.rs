//! Paths and names, also by Windows' rules. Those are plain text, so they are tested on every system.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

/// Resolves links, as [`Path::canonicalize`] does, into a path that people and other programs can use.
///
/// On Windows that leaves out the prefix `\\?\`. The standard library adds it again where a path is too long without.
pub fn canonical(path: &Path) -> io::Result<PathBuf> {
    let real = resolve(path)?;
    Ok(real.to_str().and_then(without_verbatim_prefix).map_or(real, PathBuf::from))
}

/// Windows cannot resolve a path on some drives, such as RAM disks, and Wine cannot resolve a long one.
pub(crate) fn resolve(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize()
        .or_else(|error| if cfg!(windows) && path.exists() { std::path::absolute(path) } else { Err(error) })
}

/// [`canonical`] if it exists, and else only absolute.
pub fn canonical_or_absolute(path: &Path) -> io::Result<PathBuf> {
    canonical(path).or_else(|_| std::path::absolute(path))
}

/// Linux's link leads to it even after an upgrade has replaced its file.
pub fn open_running_program() -> io::Result<File> {
    let linked = cfg!(target_os = "linux").then(|| File::open("/proc/self/exe").ok()).flatten();
    linked.map_or_else(|| File::open(std::env::current_exe()?), Ok)
}

/// `None` unless it has the prefix, and means the same without.
fn without_verbatim_prefix(path: &str) -> Option<String> {
    let rest = path.strip_prefix(r"\\?\")?;
    let (start, names) = match rest.strip_prefix(r"UNC\") {
        Some(shared) => (r"\\", shared),
        None => rest.split_at_checked(r"C:\".len()).filter(|(drive, _)| has_drive(drive) && drive.ends_with('\\'))?,
    };
    names.split_terminator('\\').all(is_windows_name).then(|| format!("{start}{names}"))
}

fn has_drive(text: &str) -> bool {
    matches!(text.as_bytes(), [letter, b':', ..] if letter.is_ascii_alphabetic())
}

/// Whether it starts at a root or, on Windows, has a drive or a backslash. A repository's name does neither.
pub fn is_spelled_as_a_path(text: &str) -> bool {
    text.starts_with('/') || cfg!(windows) && is_spelled_as_a_windows_path(text)
}

fn is_spelled_as_a_windows_path(text: &str) -> bool {
    has_drive(text) || text.contains('\\')
}

/// Whether this system takes one part of a path for an ordinary file of exactly that name.
pub fn is_file_name(name: &str) -> bool {
    !cfg!(windows) || is_windows_name(name)
}

/// A colon names a drive or a stream inside a file, a last dot or space is dropped, and `NUL.txt` is a device.
fn is_windows_name(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or(name).trim_end_matches(' ').to_ascii_uppercase();
    let port = stem.strip_prefix("COM").or(stem.strip_prefix("LPT")).and_then(|number| number.parse::<char>().ok());
    let is_device = ["CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"].contains(&stem.as_str())
        || port.is_some_and(|digit| "123456789¹²³".contains(digit));
    !is_device && !name.ends_with(['.', ' ']) && !name.contains(|c: char| c < ' ' || r#"<>:"/\|?*"#.contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verbatim_prefix_goes_unless_the_path_needs_it() {
        let plain = |path| without_verbatim_prefix(path).unwrap();
        assert_eq!(plain(r"\\?\C:\Users\Zoë\my models"), r"C:\Users\Zoë\my models");
        assert_eq!(plain(r"\\?\D:\"), r"D:\");
        assert_eq!(plain(r"\\?\UNC\server\share\model"), r"\\server\share\model");
        for kept in [r"\\?\C:\dot.\a", r"\\?\C:\nul", r"\\?\Volume{1}\a", r"\\?\C:", r"\\?\éé", r"C:\a", "/home/a"] {
            assert_eq!(without_verbatim_prefix(kept), None, "{kept}");
        }
    }

    #[test]
    fn a_drive_is_told_from_the_colon_before_a_quant() {
        for path in ["C:/models/a.gguf", "d:models/a", r"models\a/b", r"\\server\share/a", r"\models/a"] {
            assert!(is_spelled_as_a_windows_path(path), "{path}");
        }
        for repository in ["owner/name:Q4_K_M", "a/b:c.gguf", "hf:owner/name", "https://hf.co/a/b"] {
            assert!(!is_spelled_as_a_windows_path(repository), "{repository}");
        }
    }

    #[test]
    fn devices_streams_and_names_that_windows_would_change_are_no_file_names() {
        for name in ["NUL", "con.safetensors", "Aux .tar.gz", "com1", "LPT².gguf", "a:b", "a.", ".. ", "a?", r"a\b"] {
            assert!(!is_windows_name(name), "{name}");
        }
        for name in ["config.json", "console", "com10", "common.txt", ".hidden", "model #2.safetensors", "模型"] {
            assert!(is_windows_name(name), "{name}");
        }
    }
}
