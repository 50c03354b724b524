//! Where NVRTC may be, and the command that installs it.

use std::env;
use std::path::{Path, PathBuf};

use super::python::Python;

/// Names the library or its folder. Nothing else is then tried.
const VARIABLE: &str = "QCONV_NVRTC";
/// The last release that compiles for Pascal and Volta, and it knows Blackwell too.
const RELEASE: &str = "12.9.86";
const DOWNLOADS: &str = "https://developer.download.nvidia.com/compute/cuda/redist/cuda_nvrtc";

/// Version 12 comes first, as 13 has dropped Pascal and Volta.
const NAMES: [&str; 2] =
    if cfg!(windows) { ["nvrtc64_120_0.dll", "nvrtc64_130_0.dll"] } else { ["libnvrtc.so.12", "libnvrtc.so.13"] };

/// Within a folder of Python packages, or else itself. On Windows, PyTorch has the library among its own.
const WHEELS: [&str; 4] = ["nvidia/cuda_nvrtc", "nvidia/cu13", "torch", ""];
/// Within a wheel, an environment or a toolkit. On Windows, version 13 lies one folder deeper than 12.
const FOLDERS: [&str; 7] = ["lib", "lib64", "bin", "bin/x64", "bin/x86_64", "Library/bin", "Library/bin/x64"];

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Files that exist, and last, on Linux, the bare names, for the system's loader to look for.
pub(super) fn in_usual_places(own_packages: &Path) -> Vec<PathBuf> {
    if let Some(given) = variable(VARIABLE) {
        return if given.is_dir() { libraries_in(&[given]) } else { vec![given] };
    }
    let environments = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let user = variable("HOME").map(|home| home.join(".local"));
    // On Windows, any user could make these folders and put a library there.
    let [local, optional] = ["/usr/local", "/opt/cuda"].map(|path| cfg!(unix).then(|| PathBuf::from(path)));
    let prefixes: Vec<PathBuf> = environments.chain(user).chain(local.clone()).collect();

    let mut roots = vec![own_packages.to_owned()];
    for prefix in &prefixes {
        let pythons = entries(&prefix.join("lib"), "python3").into_iter().chain([prefix.join("Lib")]);
        roots.extend(pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name))));
    }
    roots.extend(prefixes);
    roots.extend(["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable));
    roots.extend(local.iter().flat_map(|local| entries(local, "cuda")).chain(optional));
    let on_search_path = if cfg!(windows) { on_path() } else { NAMES.map(PathBuf::from).into() };
    [libraries_under(&roots), on_search_path].concat()
}

/// Windows' loader would look in the current folder too.
fn on_path() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    libraries_in(&Vec::from_iter(env::split_paths(&path).filter(|folder| folder.is_absolute())))
}

/// This starts a Python, so it is for when the usual places have nothing.
pub(super) fn in_pythons_packages() -> Vec<PathBuf> {
    let python = variable(VARIABLE).is_none().then(Python::on_path).flatten();
    python.map_or(Vec::new(), |python| libraries_under(&python.folders))
}

/// One command line, of programs that this machine has, after which [`in_usual_places`] finds NVRTC.
pub(super) fn install_hint(own_packages: &Path) -> String {
    let folder = quoted(own_packages);
    let command = match Python::on_path().filter(|python| python.has_pip()) {
        Some(Python { command, .. }) => {
            format!("{command} -m pip install --target {folder} --upgrade nvidia-cuda-nvrtc-cu12=={RELEASE}")
        }
        None => {
            let (platform, extension) = match env::consts::ARCH {
                _ if cfg!(windows) => ("windows-x86_64", "zip"),
                "aarch64" => ("linux-sbsa", "tar.xz"),
                _ => ("linux-x86_64", "tar.xz"),
            };
            let url = format!("{DOWNLOADS}/{platform}/cuda_nvrtc-{platform}-{RELEASE}-archive.{extension}");
            let archive = quoted(&own_packages.join(format!("archive.{extension}")));
            // Windows PowerShell has another `curl`, and no `&&`.
            let (curl, then) = if cfg!(windows) { ("curl.exe", "`, and then `") } else { ("curl", " && ") };
            format!(
                "{curl} -fL --create-dirs -o {archive} {url}{then}tar -xf {archive} -C {folder} --strip-components 1"
            )
        }
    };
    match variable(VARIABLE) {
        Some(_) => format!("unset {VARIABLE}, and run `{command}`"),
        None => format!("run `{command}`"),
    }
}

fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    if cfg!(windows) { format!("\"{text}\"") } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

fn libraries_under(roots: &[PathBuf]) -> Vec<PathBuf> {
    let wheels = roots.iter().flat_map(|root| WHEELS.map(|name| root.join(name)));
    libraries_in(&wheels.flat_map(|wheel| FOLDERS.map(|name| wheel.join(name))).collect::<Vec<_>>())
}

fn libraries_in(folders: &[PathBuf]) -> Vec<PathBuf> {
    let paths = NAMES.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
    paths.filter(|path| path.is_file()).collect()
}

/// The entries of a folder whose names start so, in order.
pub(super) fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let mut found: Vec<_> =
        all.filter(|entry| entry.file_name().to_string_lossy().starts_with(start)).map(|entry| entry.path()).collect();
    found.sort();
    found
}
