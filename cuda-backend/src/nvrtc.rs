//! Compiles CUDA source to machine code with NVRTC.
//!
//! The library is loaded here, as cudarc takes the first that it finds, whatever the driver.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use libloading::Library;

use crate::{driver, libraries};

/// Machine code for one architecture.
pub struct Compiled {
    pub cubin: Vec<u8>,
    /// What ptxas reports: registers, spills and shared memory.
    pub log: String,
}

/// Everything but the architecture. Part of the cache's key.
pub(crate) const OPTIONS: [&str; 2] = ["--std=c++17", "--ptxas-options=-v"];

const OLDEST_MAJOR: u32 = 12;
/// What is looked for where there is no driver, and so nothing to load the code.
const NEWEST_KNOWN_MAJOR: u32 = 13;

type Handle = *mut c_void;
type Status = c_int;
type Text = *const c_char;
type GetSize = unsafe extern "C" fn(Handle, *mut usize) -> Status;
type GetBytes = unsafe extern "C" fn(Handle, *mut c_char) -> Status;

const BUILTIN_OPERATION_FAILURE: Status = 7;

/// The functions of nvrtc.h that are used.
struct Api {
    version: (u32, u32),
    create:
        unsafe extern "C" fn(*mut Handle, Text, Text, c_int, *const Text, *const Text) -> Status,
    compile: unsafe extern "C" fn(Handle, c_int, *const Text) -> Status,
    destroy: unsafe extern "C" fn(*mut Handle) -> Status,
    cubin: (GetSize, GetBytes),
    log: (GetSize, GetBytes),
    _library: Library,
    _builtins: Option<Library>,
}

/// NVRTC's file for a major version of CUDA.
fn library_name(major: u32, windows: bool) -> String {
    if windows { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

fn builtins_name((major, minor): (u32, u32), windows: bool) -> String {
    if windows {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    } else {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    }
}

fn how_to_install(major: u32) -> String {
    let suffix = if major == 12 { "-cu12" } else { "" };
    format!(
        "install the CUDA {major} toolkit, or `pip install nvidia-cuda-nvrtc{suffix}`; if it is in an \
         unusual place, put the folder with its libraries on LD_LIBRARY_PATH (Windows: PATH)"
    )
}

impl Api {
    /// `path` may be a bare name, which the system's loader looks for.
    fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: NVRTC's initialisers are sound to run, each type is that of the declaration in
        // nvrtc.h, the pointers are to live integers, and the library is kept with its functions.
        unsafe {
            let library = Library::new(path)?;
            let get_version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status =
                *library.get(b"nvrtcVersion")?;
            let (mut major, mut minor) = (0, 0);
            get_version(&mut major, &mut minor);
            let version = (major as u32, minor as u32);
            // NVRTC asks the loader for this by name, which finds it only if it is loaded already.
            let builtins = path.with_file_name(builtins_name(version, cfg!(windows)));
            Ok(Self {
                version,
                create: *library.get(b"nvrtcCreateProgram")?,
                compile: *library.get(b"nvrtcCompileProgram")?,
                destroy: *library.get(b"nvrtcDestroyProgram")?,
                cubin: (*library.get(b"nvrtcGetCUBINSize")?, *library.get(b"nvrtcGetCUBIN")?),
                log: (
                    *library.get(b"nvrtcGetProgramLogSize")?,
                    *library.get(b"nvrtcGetProgramLog")?,
                ),
                _builtins: Library::new(builtins.as_path()).ok(),
                _library: library,
            })
        }
    }

    fn of_major(major: u32) -> Option<Self> {
        let name = library_name(major, cfg!(windows));
        let installed = libraries::installed(&name, &[&format!("cu{major}"), "cuda_nvrtc"]);
        [PathBuf::from(name)].into_iter().chain(installed).find_map(|path| {
            let loaded = Self::load(&path);
            let outcome = loaded.as_ref().map(|api| api.version);
            tracing::debug!("NVRTC at {}: {outcome:?}", path.display());
            loaded.ok().filter(|api| api.version.0 == major)
        })
    }

    /// The latest whose code the driver can load: that of no later major version than its own.
    fn find() -> Result<Self, String> {
        let newest = driver::start().map_or(NEWEST_KNOWN_MAJOR, |(driver, _)| driver as u32 / 1000);
        (OLDEST_MAJOR..=newest).rev().find_map(Self::of_major).ok_or_else(|| {
            let problem = match Self::of_major(newest + 1) {
                Some(_) => format!(
                    "a driver for CUDA {newest} cannot load what NVRTC {} compiles: update the driver, or",
                    newest + 1
                ),
                None => format!("NVRTC {OLDEST_MAJOR} or later, which compiles the kernels, was not found:"),
            };
            format!("{problem} {}", how_to_install(newest))
        })
    }

    fn get() -> Result<&'static Self, String> {
        static API: LazyLock<Result<Api, String>> = LazyLock::new(Api::find);
        API.as_ref().map_err(Clone::clone)
    }
}

/// NVRTC's major and minor version, or what to install.
pub fn version() -> Result<(u32, u32), String> {
    Api::get().map(|api| api.version)
}

/// Compiles `text`, whose entry point is `name`, for cards of this compute capability.
pub fn compile(name: &str, text: &str, (major, minor): (u32, u32)) -> Result<Compiled, String> {
    let api = Api::get()?;
    let (nvrtc_major, nvrtc_minor) = api.version;
    let compiled = Program::new(api, name, text).and_then(|program| {
        let architecture = format!("--gpu-architecture=sm_{major}{minor}");
        program.compile(OPTIONS.into_iter().chain([architecture.as_str()]))
    });
    compiled.map_err(|problem| {
        format!(
            "NVRTC {nvrtc_major}.{nvrtc_minor} could not compile {name} for sm_{major}{minor}: \
             {problem}"
        )
    })
}

fn c_string(text: &str) -> Result<CString, String> {
    CString::new(text).map_err(|error| error.to_string())
}

fn check(status: Status) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("error {status}")) }
}

struct Program {
    api: &'static Api,
    handle: Handle,
}

impl Program {
    fn new(api: &'static Api, name: &str, text: &str) -> Result<Self, String> {
        let (file, text) = (c_string(&format!("{name}.cu"))?, c_string(text)?);
        let mut handle = null_mut();
        // SAFETY: the strings are live, NVRTC copies them, and there are no headers.
        check(unsafe {
            (api.create)(&mut handle, text.as_ptr(), file.as_ptr(), 0, null(), null())
        })?;
        Ok(Self { api, handle })
    }

    fn compile<'a>(&self, options: impl Iterator<Item = &'a str>) -> Result<Compiled, String> {
        let options = options.map(c_string).collect::<Result<Vec<_>, _>>()?;
        let options: Vec<Text> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the program is live, and so are that many options.
        let status =
            unsafe { (self.api.compile)(self.handle, options.len() as c_int, options.as_ptr()) };
        if status == BUILTIN_OPERATION_FAILURE {
            let advice = how_to_install(self.api.version.0);
            return Err(format!("its nvrtc-builtins library was not found: {advice}"));
        }
        let log = self.fetch(self.api.log).unwrap_or_default();
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        check(status).map_err(|problem| format!("{problem}\n{log}"))?;
        Ok(Compiled { cubin: self.fetch(self.api.cubin)?, log: log.into_owned() })
    }

    fn fetch(&self, (get_size, get_bytes): (GetSize, GetBytes)) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the program is live, and the buffer has the size that NVRTC asks for.
        unsafe {
            check(get_size(self.handle, &mut size))?;
            let mut bytes = vec![0_u8; size];
            check(get_bytes(self.handle, bytes.as_mut_ptr().cast())).map(|()| bytes)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and not used again.
        unsafe { (self.api.destroy)(&mut self.handle) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_has_its_own_names() {
        let names = [12, 13].map(|major| library_name(major, true));
        assert_eq!(names, ["nvrtc64_120_0.dll", "nvrtc64_130_0.dll"]);
        assert_eq!(builtins_name((12, 9), true), "nvrtc-builtins64_129.dll");
    }
}
