//! Kernels, and how they are launched.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;

use super::{Context, Handle, Stream};
use crate::Result;

/// A kernel that is loaded on one card.
pub(crate) struct Function {
    context: Arc<Context>,
    module: Handle<sys::CUmodule>,
    pub(super) raw: Handle<sys::CUfunction>,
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
