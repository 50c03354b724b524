//! Compiles kernels for the exact card on first use, and keeps them on disk.

mod cache;
mod nvrtc;
mod programs;
mod search;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nvrtc::Nvrtc;
pub use programs::Program;
use programs::SOURCES;
pub(crate) use programs::{LEAF, MOST_CANDIDATES, PANEL};
use sha2::{Digest, Sha256};

use crate::{CudaError, driver_version};

/// Contraction is off so that sums are exactly as written. The log then gives each kernel's registers and spills.
const OPTIONS: [&str; 4] = ["-std=c++17", "--fmad=false", "-lineinfo", "--ptxas-options=-v"];
/// The last release that compiles for Pascal and Volta, and it knows Blackwell too.
const PACKAGE: &str = "nvidia-cuda-nvrtc-cu12==12.9.86";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Compiled {
    /// For the card, or for the nearest older target if NVRTC does not know the card.
    pub cubin: Vec<u8>,
    pub ptx: String,
    pub log: String,
}

pub struct Compiler {
    cache: PathBuf,
    /// Where the suggested command installs NVRTC.
    packages: PathBuf,
    /// Each is opened when it is first tried.
    libraries: Vec<(PathBuf, OnceLock<Result<Nvrtc, String>>)>,
}

impl Compiler {
    /// Keeps its files under `home`, unless `QCONV_KERNELS` names another folder for the compiled kernels.
    pub fn new(home: &Path) -> Self {
        let cache = std::env::var_os("QCONV_KERNELS").filter(|folder| !folder.is_empty());
        let packages = home.join("nvrtc");
        let libraries = search::candidates(&packages).into_iter().map(|path| (path, OnceLock::new())).collect();
        Self { cache: cache.map_or_else(|| home.join("kernels"), PathBuf::from), packages, libraries }
    }

    /// The version and path of the NVRTC that serves a compute capability.
    pub fn describe(&self, capability: u32) -> Result<String, CudaError> {
        let (Nvrtc { version: (major, minor), path, .. }, _) = self.choose(capability)?;
        Ok(format!("{major}.{minor} at {}", path.display()))
    }

    /// From the cache, which needs no NVRTC, or else compiled now.
    pub fn get(&self, program: Program, capability: u32) -> Result<Compiled, CudaError> {
        cache::read(&self.path(program, capability)).map_or_else(|| self.compile(program, capability), Ok)
    }

    /// Compiles afresh, and replaces what the cache holds.
    pub(crate) fn compile(&self, program: Program, capability: u32) -> Result<Compiled, CudaError> {
        let (nvrtc, target) = self.choose(capability)?;
        tracing::info!("compiling the kernels {program:?} for sm_{target}, once");
        let architecture = format!("-arch=sm_{target}");
        let mut options = [&OPTIONS[..], &[&architecture]].concat();
        // Where there is a driver, newer releases keep a cache of their own, whose hits come without the log.
        options.extend((nvrtc.version >= (12, 9)).then_some("--no-cache"));
        let compiled = nvrtc
            .compile(&program.source(), SOURCES, &options)
            .map_err(|log| CudaError::Compile { program: format!("{program:?}"), log })?;
        if let Err(error) = cache::write(&self.path(program, capability), &compiled) {
            tracing::warn!("cannot keep compiled kernels in `{}`: {error}", self.cache.display());
        }
        Ok(compiled)
    }

    fn path(&self, program: Program, capability: u32) -> PathBuf {
        let mut hash = Sha256::new_with_prefix(OPTIONS.concat());
        hash_with_includes(&program.source(), &mut hash);
        self.cache.join(format!("sm_{capability}-{}", hex::encode(&hash.finalize()[..16])))
    }

    /// The first library that knows the card, or else the one that comes closest from below; and its target.
    fn choose(&self, capability: u32) -> Result<(&Nvrtc, u32), CudaError> {
        let newest = driver_version().map_or(u32::MAX, |(major, _)| major);
        let (mut best, mut problem): (Option<(&Nvrtc, u32)>, _) = (None, "none was found".to_owned());
        for (path, library) in &self.libraries {
            let is_named = path.parent() != Some(Path::new(""));
            let nvrtc = match library.get_or_init(|| Nvrtc::open(path)) {
                Ok(nvrtc) => nvrtc,
                Err(error) if is_named => {
                    problem = format!("`{}` cannot be used: {error}", path.display());
                    continue;
                }
                Err(_) => continue,
            };
            let target = nvrtc.targets.iter().copied().filter(|target| (60..=capability).contains(target)).max();
            match target.filter(|_| (12..=newest).contains(&nvrtc.version.0)) {
                Some(target) if target == capability => return Ok((nvrtc, target)),
                Some(target) => best = best.filter(|(_, known)| *known >= target).or(Some((nvrtc, target))),
                None => problem = format!("`{}` is not for this card and driver", path.display()),
            }
        }
        let install = format!("run `python3 -m pip install --target \"{}\" {PACKAGE}`", self.packages.display());
        let is_pinned = std::env::var_os(search::VARIABLE).is_some_and(|value| !value.is_empty());
        let fix = if is_pinned { format!("unset {}, and {install}", search::VARIABLE) } else { install };
        best.ok_or(CudaError::NoCompiler { capability, problem, fix })
    }
}

fn hash_with_includes(text: &str, hash: &mut Sha256) {
    hash.update(text);
    for name in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.strip_suffix('"')) {
        SOURCES.iter().filter(|file| file.0 == name).for_each(|file| hash_with_includes(file.1, hash));
    }
}
