//! Compiles kernels for the exact GPU on first use, and keeps them on disk.

mod cache;
mod constants;
mod nvrtc;
mod programs;
mod python;
mod search;
mod tuning;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nvrtc::Nvrtc;
pub use programs::Program;
use programs::SOURCES;
pub(crate) use programs::{LEAF, MOST_CANDIDATES, PANEL_COLUMNS, is_flash, queries_together, vision_tile_queries};
use qconv_error::{Error, error};
use sha2::{Digest, Sha256};
pub(crate) use tuning::{ATTENTION_WARPS, LARGE_FROM, LARGE_TOKENS, OVERLAP, SKINNY_FROM, SPLIT_BLOCKS, Tuning};

use crate::driver_version;

/// Contraction is off so that sums are exactly as written. The log then gives each kernel's registers and spills.
const OPTIONS: [&str; 4] = ["-std=c++17", "--fmad=false", "-lineinfo", "--ptxas-options=-v"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Compiled {
    /// For the GPU, or for the nearest older target if NVRTC does not know the GPU.
    pub cubin: Vec<u8>,
    pub ptx: String,
    pub log: String,
}

impl Compiled {
    /// The names of its kernels.
    pub fn kernels(&self) -> impl Iterator<Item = &str> {
        self.ptx.split(".entry ").skip(1).filter_map(|rest| Some(rest.split_once('(')?.0))
    }
}

pub struct Compiler {
    cache: PathBuf,
    /// Where the suggested command installs NVRTC.
    packages: PathBuf,
    libraries: Vec<Library>,
    /// Searched only if none of the others knows the GPU.
    pythons_libraries: OnceLock<Vec<Library>>,
    pub(crate) tuning: Tuning,
}

/// Opened when it is first tried.
type Library = (PathBuf, OnceLock<Result<Nvrtc, String>>);

fn unopened(paths: Vec<PathBuf>) -> Vec<Library> {
    paths.into_iter().map(|path| (path, OnceLock::new())).collect()
}

impl Compiler {
    /// Keeps its files under `home`, unless `QCONV_KERNELS` names another folder for the compiled kernels.
    pub fn new(home: &Path) -> Result<Self, Error> {
        let cache = std::env::var_os("QCONV_KERNELS").filter(|folder| !folder.is_empty());
        let packages = home.join("nvrtc");
        Ok(Self {
            cache: cache.map_or_else(|| home.join("kernels"), PathBuf::from),
            libraries: unopened(search::in_usual_places(&packages)),
            pythons_libraries: OnceLock::new(),
            packages,
            tuning: Tuning::from_environment()?,
        })
    }

    /// Where compiled kernels are kept.
    pub fn folder(&self) -> &Path {
        &self.cache
    }

    /// The version and path of the NVRTC that serves a compute capability.
    pub fn describe(&self, capability: u32) -> Result<String, Error> {
        let (Nvrtc { version: (major, minor), path, .. }, _) = self.choose(capability)?;
        Ok(format!("{major}.{minor} at {}", path.display()))
    }

    /// From the cache, which needs no NVRTC, or else compiled now.
    pub fn get(&self, program: Program, capability: u32) -> Result<Compiled, Error> {
        let path = self.cache.join(self.file_name(program, capability));
        cache::read(&path).map_or_else(|| self.compile(program, capability), Ok)
    }

    /// Puts a program into a folder that `QCONV_KERNELS` can name on another machine.
    pub fn export(&self, program: Program, capability: u32, folder: &Path) -> Result<(), Error> {
        let compiled = self.get(program, capability)?;
        cache::write(&folder.join(self.file_name(program, capability)), &compiled).map_err(|error| {
            error!("cannot write compiled kernels to `{}`: {error}", folder.display(), hint = "name another folder")
        })
    }

    /// Compiles afresh, and replaces what the cache holds.
    pub(crate) fn compile(&self, program: Program, capability: u32) -> Result<Compiled, Error> {
        let (nvrtc, target) = self.choose(capability)?;
        tracing::info!("compiling the kernels `{program}` for sm_{target}, once");
        let architecture = format!("-arch=sm_{target}");
        let mut options = [&OPTIONS[..], &[&architecture]].concat();
        // Where there is a driver, newer releases keep a cache of their own, whose hits come without the log.
        options.extend((nvrtc.version >= (12, 9)).then_some("--no-cache"));
        let compiled = nvrtc.compile(&self.source(program, capability), SOURCES, &options).map_err(|log| {
            error!("NVRTC cannot compile the kernels for {program}:\n{log}")
                .with_hint("report this, with the output of `qconv doctor`")
        })?;
        if let Err(error) = cache::write(&self.cache.join(self.file_name(program, capability)), &compiled) {
            tracing::warn!("cannot keep compiled kernels in `{}`: {error}", self.cache.display());
        }
        Ok(compiled)
    }

    fn source(&self, program: Program, capability: u32) -> String {
        // What one block may have. It follows the GPU and not the target, which may be an older one that has more.
        let shared_kib = match capability {
            ..75 => 48,
            75 => 64,
            90 | 100 => 227,
            _ => 99,
        };
        let source = program.on(capability).source();
        format!("#define MOST_SHARED_BYTES {}\n{}{source}", shared_kib << 10, self.tuning.defines(program))
    }

    fn file_name(&self, program: Program, capability: u32) -> String {
        let mut hash = Sha256::new_with_prefix(OPTIONS.concat());
        hash_with_includes(&self.source(program, capability), &mut hash);
        format!("sm_{capability}-{}", hex::encode(&hash.finalize()[..16]))
    }

    /// The first library that knows the GPU, or else the one that comes closest from below; and its target.
    fn choose(&self, capability: u32) -> Result<(&Nvrtc, u32), Error> {
        let newest = driver_version().map_or(u32::MAX, |(major, _)| major);
        let mut best: Option<(&Nvrtc, u32)> = None;
        let mut problem = "none was found".to_owned();
        let pythons =
            std::iter::once_with(|| self.pythons_libraries.get_or_init(|| unopened(search::in_pythons_packages())));
        for (path, library) in self.libraries.iter().chain(pythons.flatten()) {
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
                None => problem = format!("`{}` is not for this GPU and driver", path.display()),
            }
        }
        let hint = || search::install_hint(&self.packages);
        best.ok_or_else(|| error!("the kernels for sm_{capability} need NVRTC, and {problem}", hint = hint()))
    }
}

fn hash_with_includes(text: &str, hash: &mut Sha256) {
    hash.update(text);
    for name in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.strip_suffix('"')) {
        SOURCES.iter().filter(|file| file.0 == name).for_each(|file| hash_with_includes(file.1, hash));
    }
}
