//! Gives kernels for a GPU: those that a release has built in, or else compiled on first use and kept on disk.

mod cache;
mod constants;
mod nvrtc;
mod pack;
mod programs;
mod python;
mod search;
mod targets;
mod tuning;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nvrtc::Nvrtc;
use pack::Pack;
pub use pack::Packed;
pub use programs::Program;
use programs::SOURCES;
pub(crate) use programs::{LEAF, MOST_CANDIDATES, PANEL_COLUMNS, is_flash, queries_together, vision_tile_queries};
use qconv_error::{Error, ensure, error};
use sha2::{Digest, Sha256};
pub use targets::TARGETS;
use targets::{built_in_target, most_shared_bytes};
pub(crate) use tuning::{ATTENTION_WARPS, LARGE_FROM, LARGE_TOKENS, OVERLAP, SKINNY_FROM, SPLIT_BLOCKS, Tuning};

use crate::driver_version;

/// Contraction is off so that sums are exactly as written. The log then gives each kernel's registers and spills.
const OPTIONS: [&str; 3] = ["-std=c++17", "--fmad=false", "--ptxas-options=-v"];
/// Adds source lines, for the emulator and profilers. They double a program's size.
const LINEINFO: &str = "QCONV_LINEINFO";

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
    built_in: Option<Pack>,
    options: Vec<&'static str>,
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
        let lineinfo = std::env::var_os(LINEINFO).filter(|value| !value.is_empty()).map(|_| "-lineinfo");
        Ok(Self {
            cache: cache.map_or_else(|| home.join("kernels"), PathBuf::from),
            built_in: Pack::of_executable(),
            options: OPTIONS.into_iter().chain(lineinfo).collect(),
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

    /// The target of the built-in kernels that serve a compute capability, if there are any.
    pub fn built_in_target(&self, capability: u32) -> Option<u32> {
        let target = built_in_target(capability);
        self.built_in.as_ref()?.has(&self.file_name(Program::Rows, target)).then_some(target)
    }

    /// From the cache or the built-in kernels, which need no NVRTC, or else compiled now.
    pub fn get(&self, program: Program, capability: u32) -> Result<Compiled, Error> {
        let cached = cache::read(&self.cache.join(self.file_name(program, capability)));
        cached.map_or_else(|| self.get_uncached(program, capability), Ok)
    }

    pub(crate) fn get_uncached(&self, program: Program, capability: u32) -> Result<Compiled, Error> {
        let name = self.file_name(program, built_in_target(capability));
        self.built_in.as_ref().and_then(|pack| pack.get(&name)).map_or_else(|| self.compile(program, capability), Ok)
    }

    /// Prepares a program for a release, whose cubins must load on the oldest drivers that know their GPU.
    pub fn pack(&self, program: Program, capability: u32) -> Result<Packed, Error> {
        let target = built_in_target(capability);
        let compiled = self.get(program, target)?;
        let is_for_target = !compiled.cubin.is_empty() && compiled.ptx.contains(&format!(".target sm_{target}\n"));
        ensure!(
            is_for_target && compiled.ptx.contains(", release 12."),
            "the kernels `{program}` are not from an NVRTC 12 that knows sm_{target}",
            hint = "set QCONV_NVRTC to version 12.9, and QCONV_KERNELS to an empty folder"
        );
        Ok(Packed::new(self.file_name(program, target), compiled))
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
        let (nvrtc, target) = self.choose(capability).map_err(|error| match self.built_in_target(capability) {
            Some(_) => error.context(format!("qconv has no usable built-in kernels `{program}`")),
            None => error,
        })?;
        tracing::info!("compiling the kernels `{program}` for sm_{target}, once");
        let architecture = format!("-arch=sm_{target}");
        let mut options = [&self.options[..], &[&architecture]].concat();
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
        let shared_bytes = most_shared_bytes(capability);
        let source = program.on(capability).source();
        format!("#define MOST_SHARED_BYTES {shared_bytes}\n{}{source}", self.tuning.defines(program))
    }

    fn file_name(&self, program: Program, capability: u32) -> String {
        let mut hash = Sha256::new_with_prefix(self.options.concat());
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

#[cfg(test)]
mod tests {
    use qconv_kernels::DType;

    use super::pack::tests::{pack_ending, program};
    use super::*;

    const LINEAR: Program = Program::Linear(DType::Q4K);

    fn without_nvrtc(home: &Path) -> Compiler {
        let pythons_libraries = OnceLock::from(Vec::new());
        Compiler { cache: home.into(), libraries: Vec::new(), pythons_libraries, ..Compiler::new(home).unwrap() }
    }

    fn ptx(release: &str, target: u32) -> String {
        format!("// Cuda compilation tools, release {release}\n.target sm_{target}\n")
    }

    fn keep(compiler: &Compiler, kept: Program, capability: u32, ptx: &str) {
        cache::write(&compiler.cache.join(compiler.file_name(kept, capability)), &program(ptx)).unwrap();
    }

    #[test]
    fn built_in_kernels_serve_their_own_gpus_and_sources_and_the_cache_comes_first() {
        let [maker, user] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let maker = without_nvrtc(maker.path());
        let packed = [Program::Rows, LINEAR].map(|packed| {
            keep(&maker, packed, 86, &ptx("12.9", 86));
            maker.pack(packed, 86).unwrap()
        });
        let mut user = Compiler { built_in: pack_ending(&Packed::join(&packed)), ..without_nvrtc(user.path()) };
        assert_eq!([80, 86, 87, 89, 90].map(|gpu| user.built_in_target(gpu)), [None, Some(86), None, Some(86), None]);
        assert_eq!(user.get(LINEAR, 89).unwrap().ptx, ptx("12.9", 86));
        assert!(user.get(LINEAR, 90).unwrap_err().message.starts_with("the kernels for sm_90 need NVRTC"));
        assert!(user.get(Program::Gemm, 86).unwrap_err().message.contains("no usable built-in kernels `gemm`"));

        keep(&user, LINEAR, 89, "compiled here");
        assert_eq!(user.get(LINEAR, 89).unwrap().ptx, "compiled here");
        user.options.push("-lineinfo");
        assert!(user.get(LINEAR, 86).is_err() && user.built_in_target(86).is_none());
    }

    #[test]
    fn kernels_that_some_drivers_or_gpus_would_refuse_are_not_packed() {
        let home = tempfile::tempdir().unwrap();
        let compiler = without_nvrtc(home.path());
        for (release, target, is_packed) in [("12.9", 120, true), ("13.0", 120, false), ("12.4", 90, false)] {
            keep(&compiler, LINEAR, 120, &ptx(release, target));
            assert_eq!(compiler.pack(LINEAR, 120).is_ok(), is_packed, "{release}");
        }
    }

    #[test]
    fn a_gpu_that_takes_another_targets_kernels_would_compile_the_same_source() {
        let compiler = without_nvrtc(Path::new(""));
        for capability in (60..200).filter(|&capability| built_in_target(capability) != capability) {
            let target = built_in_target(capability);
            assert!(TARGETS.contains(&target) && target < capability && target / 10 == capability / 10);
            let is_same = |program| compiler.source(program, capability) == compiler.source(program, target);
            assert!(Program::usual().into_iter().all(is_same), "sm_{capability}");
        }
    }
}
