//! Streams of work, and graphs that are captured from them.

use std::ffi::c_void;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

use super::{Address, Call, Context, Event, Function, Handle, Pinned};
use crate::Result;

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
