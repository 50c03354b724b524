//! NVRTC, opened by path: cudarc only opens it by name, and so cannot choose the version that a GPU needs.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;

use libloading::Library;

use super::Compiled;
use super::search::entries;

type Handle = *mut c_void;
type Strings = *const *const c_char;

pub(super) struct Nvrtc {
    pub path: PathBuf,
    pub version: (u32, u32),
    /// The compute capabilities that it has an assembler for.
    pub targets: Vec<u32>,
    library: Library,
    /// NVRTC asks the loader for these by name, which finds them only if they are already open.
    _builtins: Vec<Library>,
}

/// Calls a function of the library, whose parameters are given with their types.
macro_rules! call {
    ($library:expr, $name:expr, $($argument:expr => $type:ty),*) => {{
        let name: &str = $name;
        // SAFETY: each use spells the signature as nvrtc.h declares it, and passes pointers to live values of the
        // sizes that the function reads or writes.
        let status = unsafe {
            let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(name.as_bytes());
            function.map(|function| function($($argument),*))
        };
        match status {
            Ok(0) => Ok(()),
            Ok(code) => Err(format!("{name} fails with code {code}")),
            Err(_) => Err(format!("it has no {name}")),
        }
    }};
}

/// Windows' loader needs backslashes, and the prefix `\\?\` before a path of `MAX_PATH` or more.
fn for_windows(path: &Path) -> Option<PathBuf> {
    const MAX_PATH: usize = 260;
    std::path::absolute(path).ok().filter(|path| path.as_os_str().len() < MAX_PATH).or_else(|| path.canonicalize().ok())
}

fn open_library(path: &Path) -> Result<Library, String> {
    let respelled = (cfg!(windows) && path.is_file()).then(|| for_windows(path)).flatten();
    let path = respelled.as_deref().unwrap_or(path);
    // SAFETY: the file is NVIDIA's library, or what the user named as such; its initializers have no preconditions.
    unsafe { Library::new(path) }.map_err(|error| std::error::Error::source(&error).unwrap_or(&error).to_string())
}

fn c_strings<'a>(texts: impl Iterator<Item = &'a str>) -> (Vec<CString>, Vec<*const c_char>) {
    let owned: Vec<_> = texts.map(|text| CString::new(text).expect("our sources hold no NUL")).collect();
    let pointers = owned.iter().map(|text| text.as_ptr()).collect();
    (owned, pointers)
}

impl Nvrtc {
    pub(super) fn open(path: &Path) -> Result<Self, String> {
        let library = open_library(path)?;
        let mut major = 0;
        let mut minor = 0;
        let mut count = 0;
        call!(library, "nvrtcVersion", &mut major => *mut u32, &mut minor => *mut u32)?;
        call!(library, "nvrtcGetNumSupportedArchs", &mut count => *mut u32)?;
        let mut targets = vec![0; count as usize];
        call!(library, "nvrtcGetSupportedArchs", targets.as_mut_ptr() => *mut u32)?;
        let start = match cfg!(windows) {
            true => format!("nvrtc-builtins64_{major}{minor}"),
            false => format!("libnvrtc-builtins.so.{major}.{minor}"),
        };
        let builtins = path.parent().map_or(Vec::new(), |folder| entries(folder, &start));
        let _builtins = builtins.iter().filter_map(|path| open_library(path).ok()).collect();
        Ok(Self { path: path.to_owned(), version: (major, minor), targets, library, _builtins })
    }

    /// The error is the compiler's log.
    pub(super) fn compile(&self, source: &str, files: &[(&str, &str)], options: &[&str]) -> Result<Compiled, String> {
        let (_source, source) = c_strings([source].into_iter());
        let (_names, names) = c_strings(files.iter().map(|file| file.0));
        let (_texts, texts) = c_strings(files.iter().map(|file| file.1));
        let (_options, options) = c_strings(options.iter().copied());
        let mut program: Handle = ptr::null_mut();
        call!(self.library, "nvrtcCreateProgram", &mut program => *mut Handle, source[0] => *const c_char,
            c"program.cu".as_ptr() => *const c_char, files.len() as c_int => c_int, texts.as_ptr() => Strings,
            names.as_ptr() => Strings)?;
        let status = call!(self.library, "nvrtcCompileProgram", program => Handle, options.len() as c_int => c_int,
            options.as_ptr() => Strings);
        let [log, ptx, cubin] = ["ProgramLog", "PTX", "CUBIN"].map(|output| self.output(program, output));
        call!(self.library, "nvrtcDestroyProgram", &mut program => *mut Handle)?;
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned();
        let log = text(log?);
        status.map_err(|failure| format!("{log}{failure}"))?;
        Ok(Compiled { cubin: cubin?, ptx: text(ptx?), log })
    }

    fn output(&self, program: Handle, name: &str) -> Result<Vec<u8>, String> {
        let mut size = 0;
        call!(self.library, &format!("nvrtcGet{name}Size"), program => Handle, &mut size => *mut usize)?;
        let mut bytes = vec![0; size];
        if size > 0 {
            call!(self.library, &format!("nvrtcGet{name}"), program => Handle, bytes.as_mut_ptr() => *mut u8)?;
        }
        Ok(bytes)
    }
}
