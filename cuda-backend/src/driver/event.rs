//! Marks in a stream, which other streams and the host can wait for.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use laguna_device::DeviceError;

use super::{Context, Handle, Stream};
use crate::Result;

pub(crate) struct Event {
    context: Arc<Context>,
    pub(super) raw: Handle<sys::CUevent>,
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
