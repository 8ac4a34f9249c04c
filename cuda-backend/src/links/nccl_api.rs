//! NCCL's library. It is loaded here, as cudarc does not look for it under its installed name.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::CUstream;
use laguna_device::DeviceError;
use libloading::Library;

use crate::Result;
use crate::driver::Address;

pub(super) type Comm = *mut c_void;
type Status = c_int;

/// `ncclFloat32`. Words that are only moved keep their bits, whatever they hold.
pub(super) const FLOAT32: c_int = 7;
/// As `ncclGetVersion` gives 2.18.
const OLDEST_VERSION: c_int = 21_800;

const HOW_TO_INSTALL: &str = "install libnccl2, or `pip install nvidia-nccl-cu13` (for a CUDA 12 \
    driver: nvidia-nccl-cu12) and put the folder with libnccl.so.2 on LD_LIBRARY_PATH";

/// The functions of nccl.h that are used.
pub(super) struct Api {
    pub version: unsafe extern "C" fn(*mut c_int) -> Status,
    pub explain: unsafe extern "C" fn(Status) -> *const c_char,
    pub init_all: unsafe extern "C" fn(*mut Comm, c_int, *const c_int) -> Status,
    pub destroy: unsafe extern "C" fn(Comm) -> Status,
    pub abort: unsafe extern "C" fn(Comm) -> Status,
    pub async_error: unsafe extern "C" fn(Comm, *mut Status) -> Status,
    pub group_start: unsafe extern "C" fn() -> Status,
    pub group_end: unsafe extern "C" fn() -> Status,
    pub all_gather: unsafe extern "C" fn(Address, Address, usize, c_int, Comm, CUstream) -> Status,
    pub send: unsafe extern "C" fn(Address, usize, c_int, c_int, Comm, CUstream) -> Status,
    pub receive: unsafe extern "C" fn(Address, usize, c_int, c_int, Comm, CUstream) -> Status,
    _library: Library,
}

impl Api {
    fn load() -> std::result::Result<Self, libloading::Error> {
        // SAFETY: NCCL's initialisers are sound to run, each type is that of the declaration in
        // nccl.h, and the library is kept with its functions.
        unsafe {
            let library = Library::new("libnccl.so.2").or_else(|_| Library::new("libnccl.so"))?;
            Ok(Self {
                version: *library.get(b"ncclGetVersion")?,
                explain: *library.get(b"ncclGetErrorString")?,
                init_all: *library.get(b"ncclCommInitAll")?,
                destroy: *library.get(b"ncclCommDestroy")?,
                abort: *library.get(b"ncclCommAbort")?,
                async_error: *library.get(b"ncclCommGetAsyncError")?,
                group_start: *library.get(b"ncclGroupStart")?,
                group_end: *library.get(b"ncclGroupEnd")?,
                all_gather: *library.get(b"ncclAllGather")?,
                send: *library.get(b"ncclSend")?,
                receive: *library.get(b"ncclRecv")?,
                _library: library,
            })
        }
    }

    pub(super) fn get() -> Result<&'static Self> {
        static API: LazyLock<std::result::Result<Api, libloading::Error>> =
            LazyLock::new(Api::load);
        let unusable = |why| DeviceError::new(format!("NCCL {why}: {HOW_TO_INSTALL}"));
        let api = API.as_ref().map_err(|error| unusable(format!("was not found ({error})")))?;
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        api.check(unsafe { (api.version)(&mut version) })?;
        if version < OLDEST_VERSION { Err(unusable("is older than 2.18".into())) } else { Ok(api) }
    }

    pub(super) fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL gives a static C string for any status.
        let cause = unsafe { CStr::from_ptr((self.explain)(status)) }.to_string_lossy();
        Err(DeviceError::new(format!("NCCL failed: {cause}; NCCL_DEBUG=WARN shows more")))
    }
}
