//! The CPU's porter. A job has all the buffers to itself, so the copies go between jobs.

use std::sync::{Arc, Mutex, MutexGuard};

use laguna_compiler::Place;

use crate::DeviceError;
use crate::cpu::Processor;
use crate::porter::Porter;

pub(super) struct CpuPorter(pub Arc<Mutex<Processor>>);

impl CpuPorter {
    /// Its holder must not wait for rayon's threads, as the next job blocks one of them on this.
    fn processor(&self) -> Result<MutexGuard<'_, Processor>, DeviceError> {
        self.0.lock().map_err(|_| DeviceError::new("a step on the CPU has panicked".into()))
    }
}

impl Porter for CpuPorter {
    fn download(&mut self, pieces: &mut [(Place, &mut [u8])]) -> Result<(), DeviceError> {
        let buffers = &self.processor()?.buffers;
        for (Place { buffer, offset, .. }, to) in pieces {
            to.copy_from_slice(&buffers.get(*buffer)[*offset as usize..][..to.len()]);
        }
        Ok(())
    }

    fn upload(&mut self, pieces: &[(Place, &[u8])]) -> Result<(), DeviceError> {
        let buffers = &mut self.processor()?.buffers;
        for &(Place { buffer, offset, .. }, from) in pieces {
            buffers.get_mut(buffer)[offset as usize..][..from.len()].copy_from_slice(from);
        }
        Ok(())
    }
}
