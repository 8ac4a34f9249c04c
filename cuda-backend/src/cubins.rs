//! Machine code for kernel sources: from the cache on disk, or else from NVRTC.

use laguna_device::DeviceError;
use laguna_device::disk_cache::{DiskCache, digest};

use crate::kernels::Source;
use crate::{Result, nvrtc};

/// Raise it when the files' layout changes.
const FORMAT: &str = "2";

pub(crate) struct Cubins(DiskCache);

impl Cubins {
    pub(crate) fn new() -> Self {
        Self(DiskCache::new("LAGUNA_CUDA_CACHE", "cuda"))
    }

    pub(crate) fn get(&self, source: &Source, capability: (u32, u32)) -> Result<Vec<u8>> {
        let compiler = nvrtc::version().map_err(DeviceError::new)?;
        let setting = format!("{compiler:?} {capability:?} {:?}\n", nvrtc::OPTIONS);
        let name = format!("{}-{}.cubin", source.name, digest([&setting[..], &source.text]));
        if let Some(cubin) = self.0.read(&name, FORMAT) {
            return Ok(cubin);
        }
        let compiled =
            nvrtc::compile(source.name, &source.text, capability).map_err(DeviceError::new)?;
        tracing::trace!("compiled {name}: {}", compiled.log);
        self.0.write(&name, FORMAT, &compiled.cubin);
        Ok(compiled.cubin)
    }
}
