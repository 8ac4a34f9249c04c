//! Owning handles for the few objects of the CUDA driver that the device uses.
//!
//! They sit on cudarc's raw bindings, as its own handles block when dropped and call functions that
//! CUDA 12 drivers lack. Every function used here is in CUDA 12.0.
//!
//! Work on a [`Stream`] outlives the call that submits it. Whoever submits it keeps what it uses
//! alive, and leaves [`Pinned`] memory alone, until an [`Event`] says that it is done.

#![allow(unsafe_code)]

mod event;
mod function;
mod memory;
mod stream;

use std::ffi::CStr;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
pub(crate) use event::Event;
pub(crate) use function::{Call, Function};
use laguna_device::DeviceError;
pub(crate) use memory::{Buffer, Pinned};
pub(crate) use stream::{Graph, Stream};

use crate::Result;
use crate::kernels::Card;

/// An address in a card's memory.
pub(crate) type Address = u64;

const OLDEST_DRIVER: i32 = 12_000;

fn explain(status: CUresult) -> String {
    let mut text = ptr::null();
    // SAFETY: on success the driver gives a static C string.
    let text = unsafe {
        let found = sys::cuGetErrorString(status, &mut text) == CUresult::CUDA_SUCCESS;
        if found { CStr::from_ptr(text) } else { c"unknown error" }
    };
    format!("{} ({status:?})", text.to_string_lossy())
}

fn check(status: CUresult, doing: &str) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(DeviceError::new(format!("CUDA failed while {doing}: {}", explain(status)))),
    }
}

/// The driver's CUDA version, as 1000 × major + 10 × minor, and its number of cards.
pub(crate) fn start() -> Result<(i32, usize)> {
    let advice = "install NVIDIA's driver, version 525 or later (in a container: --gpus all)";
    // SAFETY: the driver's initialisers are sound to run.
    if !unsafe { sys::is_culib_present() } {
        return Err(DeviceError::new(format!("the CUDA driver was not found: {advice}")));
    }
    let (mut version, mut cards) = (0, 0);
    // SAFETY: the library is there, and the pointers are to live integers.
    unsafe {
        check(sys::cuInit(0), "starting").map_err(|error| {
            DeviceError::new(format!("{error}; if nvidia-smi shows no card, {advice}"))
        })?;
        check(sys::cuDriverGetVersion(&mut version), "asking for its version")?;
        check(sys::cuDeviceGetCount(&mut cards), "counting cards")?;
    }
    if version < OLDEST_DRIVER {
        let major = version / 1000;
        return Err(DeviceError::new(format!("the driver is for CUDA {major}: {advice}")));
    }
    Ok((version, cards as usize))
}

/// What a card is, which can be asked without opening it.
pub(crate) struct Properties {
    pub name: String,
    pub bytes: u64,
    pub card: Card,
}

impl Properties {
    /// [`start`] must have succeeded.
    pub(crate) fn of(id: usize) -> Result<Self> {
        let doing = "describing a card";
        let (mut device, mut bytes, mut name) = (0, 0, [0_u8; 256]);
        // SAFETY: the pointers are to live values, and the name's length is the one given.
        unsafe {
            check(sys::cuDeviceGet(&mut device, id as i32), doing)?;
            check(sys::cuDeviceTotalMem_v2(&mut bytes, device), doing)?;
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device), doing)?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a live integer.
            check(unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) }, doing)
                .map(|()| value as u32)
        };
        let card = Card {
            compute_capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
            has_watchdog: attribute(Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0,
        };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        Ok(Self { name, bytes: bytes as u64, card })
    }
}

/// A handle of the driver or of NCCL.
#[derive(Clone, Copy)]
pub(crate) struct Handle<T>(pub T);

// SAFETY: these handles belong to no thread. Those that two threads may not use at once (graphs and
// communicators) are each given to one thread at a time.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

/// A card's primary context, which is the one that NCCL uses too.
pub(crate) struct Context {
    pub id: usize,
    device: sys::CUdevice,
    raw: Handle<sys::CUcontext>,
}

impl Context {
    pub(crate) fn open(id: usize) -> Result<Arc<Self>> {
        let (mut device, mut raw) = (0, null_mut());
        let doing = format!("opening card {id}");
        // SAFETY: the pointers are to live values.
        unsafe {
            check(sys::cuDeviceGet(&mut device, id as i32), &doing)?;
            check(sys::cuDevicePrimaryCtxRetain(&mut raw, device), &doing)?;
        }
        Ok(Arc::new(Self { id, device, raw: Handle(raw) }))
    }

    /// Makes a call with this context current. NCCL changes the current one, so it is always set.
    fn call(&self, doing: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        // SAFETY: the context is retained.
        let status = match unsafe { sys::cuCtxSetCurrent(self.raw.0) } {
            CUresult::CUDA_SUCCESS => call(),
            status => status,
        };
        if status == CUresult::CUDA_SUCCESS {
            return Ok(());
        }
        let (id, cause) = (self.id, explain(status));
        Err(DeviceError::new(format!("CUDA card {id} failed while {doing}: {cause}")))
    }

    /// For `Drop`, which has nobody to tell.
    fn release(&self, call: impl FnOnce() -> CUresult) {
        if let Err(error) = self.call("releasing an object", call) {
            tracing::debug!("{error}");
        }
    }

    pub(crate) fn free_bytes(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live integers.
        self.call("measuring memory", || unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok(free as u64)
    }

    /// As Linux names it in sysfs.
    pub(crate) fn bus_id(&self) -> Result<String> {
        let mut id = [0_u8; 32];
        // SAFETY: the buffer is longer than the length given.
        self.call("describing itself", || unsafe {
            sys::cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), 31, self.device)
        })?;
        Ok(CStr::from_bytes_until_nul(&id).unwrap_or_default().to_string_lossy().to_lowercase())
    }

    /// Lets this card's kernels use the other's memory. Gives false if the driver has no way to.
    pub(crate) fn reach(&self, peer: &Self) -> Result<bool> {
        let (doing, mut can) = ("asking for peer access", 0);
        if self.id == peer.id {
            return Ok(true);
        }
        // SAFETY: the pointer is to a live integer.
        self.call(doing, || unsafe {
            sys::cuDeviceCanAccessPeer(&mut can, self.device, peer.device)
        })?;
        if can != 0 {
            // SAFETY: the peer's context is retained.
            self.call(doing, || match unsafe { sys::cuCtxEnablePeerAccess(peer.raw.0, 0) } {
                CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => CUresult::CUDA_SUCCESS,
                status => status,
            })?;
        }
        Ok(can != 0)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and every object in it holds an `Arc` of this.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}
