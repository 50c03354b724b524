//! Where NVRTC may be.

use std::env;
use std::path::{Path, PathBuf};

/// Names the library or its folder. Nothing else is then tried.
pub(super) const VARIABLE: &str = "QCONV_NVRTC";

/// Version 12 comes first, as 13 has dropped Pascal and Volta.
const NAMES: [&str; 2] =
    if cfg!(windows) { ["nvrtc64_120_0.dll", "nvrtc64_130_0.dll"] } else { ["libnvrtc.so.12", "libnvrtc.so.13"] };

/// Within a wheel, an environment or a toolkit. On Windows, version 13 lies one folder deeper than 12.
const FOLDERS: [&str; 7] = ["lib", "lib64", "bin", "bin/x64", "bin/x86_64", "Library/bin", "Library/bin/x64"];

/// Files that exist, and last the bare names, for the system's loader to look for.
pub(super) fn candidates(own_packages: &Path) -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(given) = variable(VARIABLE) {
        return if given.is_dir() { libraries_in(&[given]) } else { vec![given] };
    }
    let environments = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let user = variable("HOME").map(|home| home.join(".local"));
    let prefixes: Vec<PathBuf> = environments.chain(user).chain(["/usr/local".into()]).collect();

    let mut packages = vec![own_packages.to_owned()];
    for prefix in &prefixes {
        let pythons = entries(&prefix.join("lib"), "python3").into_iter().chain([prefix.join("Lib")]);
        packages.extend(pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name))));
    }
    let wheels = packages.iter().flat_map(|folder| ["nvidia/cuda_nvrtc", "nvidia/cu13"].map(|name| folder.join(name)));
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable);
    let toolkits = toolkits.chain(entries(Path::new("/usr/local"), "cuda")).chain(["/opt/cuda".into()]);
    let roots = wheels.chain(prefixes.iter().cloned()).chain(toolkits);
    let folders = roots.flat_map(|root| FOLDERS.map(|name| root.join(name)));
    libraries_in(&folders.collect::<Vec<_>>()).into_iter().chain(NAMES.map(PathBuf::from)).collect()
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
