//! Owning handles for the few objects of the CUDA driver that the device uses.
//!
//! They sit on cudarc's raw bindings, as its own handles block when dropped and call functions that
//! CUDA 12 drivers lack. Every function used here is in CUDA 12.0.
//!
//! Work on a [`Stream`] outlives the call that submits it. Whoever submits it keeps what it uses
//! alive, and leaves [`Pinned`] memory alone, until an [`Event`] says that it is done.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::ptr::{self, null_mut};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use laguna_device::DeviceError;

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
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and every object in it holds an `Arc` of this.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// Memory on a card.
pub(crate) struct Buffer {
    context: Arc<Context>,
    /// Zero if it is empty.
    address: Address,
    bytes: u64,
}

impl Buffer {
    pub(crate) fn zeroed(stream: &Stream, bytes: u64) -> Result<Self> {
        let context = &stream.context;
        let mut buffer = Self { context: Arc::clone(context), address: 0, bytes };
        if bytes > 0 {
            // SAFETY: the pointer is to a live integer.
            context.call("allocating", || unsafe {
                sys::cuMemAlloc_v2(&mut buffer.address, bytes as usize)
            })?;
            // SAFETY: the range has just been allocated.
            context.call("clearing memory", || unsafe {
                sys::cuMemsetD8Async(buffer.address, 0, bytes as usize, stream.raw.0)
            })?;
        }
        Ok(buffer)
    }

    /// Where `bytes` bytes at `offset` are.
    pub(crate) fn at(&self, offset: u64, bytes: usize) -> Address {
        assert!(offset + bytes as u64 <= self.bytes, "the range lies outside its buffer");
        self.address + offset
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.address != 0 {
            // SAFETY: the address is ours.
            self.context.release(|| unsafe { sys::cuMemFree_v2(self.address) });
        }
    }
}

/// Words of host memory that every card can copy to and from while the host goes on.
pub(crate) struct Pinned {
    context: Arc<Context>,
    start: Handle<*mut u32>,
    words: usize,
}

impl Pinned {
    pub(crate) fn new(stream: &Stream, words: usize) -> Result<Self> {
        let mut start = null_mut();
        // SAFETY: the pointer is to a live one.
        stream.context.call("pinning host memory", || unsafe {
            sys::cuMemHostAlloc(&mut start, 4 * words.max(1), sys::CU_MEMHOSTALLOC_PORTABLE)
        })?;
        Ok(Self { context: Arc::clone(&stream.context), start: Handle(start.cast()), words })
    }

    pub(crate) fn words(&self) -> usize {
        self.words
    }

    fn at(&self, offset: usize, words: usize) -> *mut u32 {
        assert!(offset + words <= self.words, "the range lies outside the staging memory");
        self.start.0.wrapping_add(offset)
    }

    pub(crate) fn write(&mut self, offset: usize, words: &[u32]) {
        // SAFETY: the range is checked, and no slice of this memory is ever lent out.
        unsafe {
            self.at(offset, words.len()).copy_from_nonoverlapping(words.as_ptr(), words.len())
        }
    }

    /// Words that a card has written.
    pub(crate) fn read(&self, offset: usize, words: usize) -> Vec<u32> {
        // SAFETY: the range is checked, and the copy into it is done.
        unsafe { std::slice::from_raw_parts(self.at(offset, words), words) }.to_vec()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        self.context.release(|| unsafe { sys::cuMemFreeHost(self.start.0.cast()) });
    }
}

/// A kernel that is loaded on one card.
pub(crate) struct Function {
    context: Arc<Context>,
    module: Handle<sys::CUmodule>,
    raw: Handle<sys::CUfunction>,
    /// The dynamic shared memory that it may be launched with.
    shared_bytes: u32,
}

impl Function {
    /// `cubin` must be NVRTC's, whole: the driver takes its length from its header.
    pub(crate) fn load(stream: &Stream, cubin: &[u8], name: &str) -> Result<Self> {
        let (context, doing) = (&stream.context, format!("loading the kernel {name}"));
        let mut module = null_mut();
        // SAFETY: the image is a whole cubin.
        context.call(&doing, || unsafe {
            sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast())
        })?;
        let mut function = Self {
            context: Arc::clone(context),
            module: Handle(module),
            raw: Handle(null_mut()),
            shared_bytes: 0,
        };
        let name = CString::new(name).expect("an entry point's name is an identifier");
        // SAFETY: the module is loaded, and the name is a C string.
        context.call(&doing, || unsafe {
            sys::cuModuleGetFunction(&mut function.raw.0, module, name.as_ptr())
        })?;
        Ok(function)
    }

    /// More than 48 KiB, static included, must be asked for.
    pub(crate) fn allow_shared_bytes(&mut self, bytes: u32) -> Result<()> {
        if bytes > self.shared_bytes {
            let attribute =
                sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is loaded.
            self.context.call("reserving shared memory", || unsafe {
                sys::cuFuncSetAttribute(self.raw.0, attribute, bytes as i32)
            })?;
            self.shared_bytes = bytes;
        }
        Ok(())
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: the module is ours.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.module.0) });
    }
}

/// How a [`Function`] is launched.
pub(crate) struct Call {
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
    /// A 32-bit argument is in the low half: every host that CUDA supports is little-endian.
    pub arguments: Vec<u64>,
}

pub(crate) struct Event {
    context: Arc<Context>,
    raw: Handle<sys::CUevent>,
}

impl Event {
    /// One that only orders work.
    pub(crate) fn new(stream: &Stream) -> Result<Self> {
        Self::with_flags(stream, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub(crate) fn timed(stream: &Stream) -> Result<Self> {
        Self::with_flags(stream, sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(stream: &Stream, flags: sys::CUevent_flags) -> Result<Self> {
        let mut raw = null_mut();
        let context = Arc::clone(&stream.context);
        // SAFETY: the pointer is to a live one.
        let create = || unsafe { sys::cuEventCreate(&mut raw, flags as u32) };
        context.call("making an event", create)?;
        Ok(Self { context, raw: Handle(raw) })
    }

    /// Does not block. This is where a kernel's fault is usually reported.
    pub(crate) fn is_done(&self) -> Result<bool> {
        let mut done = true;
        // SAFETY: the event is live.
        self.context.call("running a step", || match unsafe { sys::cuEventQuery(self.raw.0) } {
            CUresult::CUDA_ERROR_NOT_READY => {
                done = false;
                CUresult::CUDA_SUCCESS
            }
            status => status,
        })?;
        Ok(done)
    }

    /// Both must be timed, of one card, and done.
    pub(crate) fn since(&self, start: &Self) -> Result<Duration> {
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
        // cudarc binds only the form that came with CUDA 12.8. Every driver exports the first.
        // SAFETY: the driver is loaded, and the type is that of the declaration in cuda.h.
        let elapsed = unsafe { sys::culib().get::<Elapsed>(b"cuEventElapsedTime\0") }
            .map_err(|error| DeviceError::new(format!("the CUDA driver cannot time: {error}")))?;
        let mut milliseconds = 0.0_f32;
        // SAFETY: the events are live, and the pointer is to a live float.
        let measure = || unsafe { elapsed(&mut milliseconds, start.raw.0, self.raw.0) };
        self.context.call("timing", measure)?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1000.0))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        self.context.release(|| unsafe { sys::cuEventDestroy_v2(self.raw.0) });
    }
}

/// A captured graph, ready to launch.
pub(crate) struct Graph {
    context: Arc<Context>,
    raw: Handle<sys::CUgraphExec>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        self.context.release(|| unsafe { sys::cuGraphExecDestroy(self.raw.0) });
    }
}

pub(crate) struct Stream {
    pub context: Arc<Context>,
    pub raw: Handle<sys::CUstream>,
}

impl Stream {
    pub(crate) fn new(context: Arc<Context>) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a live one.
        context.call("making a stream", || unsafe { sys::cuStreamCreate(&mut raw, flags) })?;
        Ok(Self { context, raw: Handle(raw) })
    }

    pub(crate) fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        self.context
            .call("running a step", || unsafe { sys::cuEventRecord(event.raw.0, self.raw.0) })
    }

    /// Later work waits for what preceded the event's latest record, on whichever card.
    pub(crate) fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        self.context.call("running a step", || unsafe {
            sys::cuStreamWaitEvent(self.raw.0, event.raw.0, 0)
        })
    }

    fn copy(&self, bytes: usize, call: impl FnOnce() -> CUresult) -> Result<()> {
        if bytes == 0 { Ok(()) } else { self.context.call("copying", call) }
    }

    pub(crate) fn write(&self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the driver has taken its own copy of pageable memory when it returns.
        self.copy(bytes.len(), || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.raw.0)
        })
    }

    pub(crate) fn upload(&self, to: Address, from: &Pinned, at: usize, words: usize) -> Result<()> {
        // SAFETY: the host range is checked, and outlives the copy.
        self.copy(words, || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, from.at(at, words).cast(), 4 * words, self.raw.0)
        })
    }

    pub(crate) fn download(
        &self,
        from: Address,
        to: &Pinned,
        at: usize,
        words: usize,
    ) -> Result<()> {
        // SAFETY: the host range is checked, and is neither freed nor read before the copy is done.
        self.copy(words, || unsafe {
            sys::cuMemcpyDtoHAsync_v2(to.at(at, words).cast(), from, 4 * words, self.raw.0)
        })
    }

    pub(crate) fn copy_within(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: it touches no host memory.
        self.copy(bytes, || unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, self.raw.0) })
    }

    pub(crate) fn launch(&self, function: &Function, call: &Call) -> Result<()> {
        let Call { grid: [x, y, z], threads, shared_bytes, ref arguments } = *call;
        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|argument| ptr::from_ref(argument).cast_mut().cast()).collect();
        let (function, stream, pointers) = (function.raw.0, self.raw.0, pointers.as_mut_ptr());
        // SAFETY: the emitter gives an argument for each parameter, and the driver only copies them.
        self.context.call("launching a kernel", || unsafe {
            let extra = null_mut();
            sys::cuLaunchKernel(
                function,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared_bytes,
                stream,
                pointers,
                extra,
            )
        })
    }

    /// Until [`Self::end_capture`], work is recorded instead of run.
    pub(crate) fn begin_capture(&self) -> Result<()> {
        // Other threads, such as NCCL's, stay free to allocate.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        self.context
            .call("capturing a graph", || unsafe { sys::cuStreamBeginCapture_v2(self.raw.0, mode) })
    }

    pub(crate) fn end_capture(&self) -> Result<Captured> {
        let mut raw = null_mut();
        // SAFETY: the stream is live, and the pointer is to a live one.
        self.context.call("capturing a graph", || unsafe {
            sys::cuStreamEndCapture(self.raw.0, &mut raw)
        })?;
        Ok(Captured { context: Arc::clone(&self.context), raw })
    }

    pub(crate) fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both are live.
        self.context
            .call("launching a graph", || unsafe { sys::cuGraphLaunch(graph.raw.0, self.raw.0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours.
        self.context.release(|| unsafe { sys::cuStreamDestroy_v2(self.raw.0) });
    }
}

/// What a capture has recorded.
pub(crate) struct Captured {
    context: Arc<Context>,
    raw: sys::CUgraph,
}

impl Captured {
    pub(crate) fn instantiate(self) -> Result<Graph> {
        let mut raw = null_mut();
        // SAFETY: the graph is live, and the pointer is to a live one.
        self.context.call("instantiating a graph", || unsafe {
            sys::cuGraphInstantiateWithFlags(&mut raw, self.raw, 0)
        })?;
        Ok(Graph { context: Arc::clone(&self.context), raw: Handle(raw) })
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and what was instantiated from it does not need it.
        self.context.release(|| unsafe { sys::cuGraphDestroy(self.raw) });
    }
}
