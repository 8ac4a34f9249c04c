//! An open wgpu device and its first fault, for each thread that uses it.

use std::sync::{Arc, OnceLock};

use wgpu::{PollError, PollType, SubmissionIndex};

use super::panics;
use crate::{Deadline, DeviceError};

#[derive(Clone)]
pub(super) struct Handle {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    name: String,
    /// The first error that wgpu reported. After it, nothing that the device computes is trusted.
    fault: Arc<OnceLock<String>>,
    /// The last wait ended at its deadline.
    is_overdue: bool,
}

impl Handle {
    pub(super) fn new(device: wgpu::Device, queue: wgpu::Queue, name: String) -> Self {
        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (Arc::clone(&fault), Arc::clone(&fault));
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            on_error.get_or_init(|| error.to_string());
        }));
        device.set_device_lost_callback(move |_, message| {
            on_loss.get_or_init(|| format!("the device was lost: {message}"));
        });
        Self { device, queue, name, fault, is_overdue: false }
    }

    /// An error for `problem`, or for the fault that came before it.
    pub(super) fn error(&self, problem: impl ToString) -> DeviceError {
        let fault = self.fault.get_or_init(|| problem.to_string());
        DeviceError::new(format!("{}: {fault}", self.name))
    }

    pub(super) fn healthy(&self) -> Result<(), DeviceError> {
        self.fault.get().map_or(Ok(()), |fault| Err(self.error(fault)))
    }

    pub(super) fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&wgpu::CommandEncoderDescriptor::default())
    }

    /// Natively, blocks until a submission is done, or all of them. A browser does not block.
    pub(super) fn wait(
        &mut self,
        submission_index: Option<SubmissionIndex>,
        deadline: &Deadline,
    ) -> Result<(), DeviceError> {
        let polled = deadline.wait(|timeout| {
            let (submission_index, timeout) = (submission_index.clone(), Some(timeout));
            let polled =
                panics::catch(|| self.device.poll(PollType::Wait { submission_index, timeout }));
            Some(polled).filter(|polled| !matches!(polled, Ok(Err(PollError::Timeout))))
        });
        self.is_overdue = polled.is_none();
        let polled = polled.ok_or_else(|| DeviceError::overdue(&self.name))?;
        let polled = polled.map_err(|cause| self.error(format!("the device was lost: {cause}")))?;
        polled.map_err(|error| self.error(error)).and_then(|_| self.healthy())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // wgpu waits for the work of a queue that is dropped, and this one's may never end.
        if self.is_overdue {
            std::mem::forget(self.queue.clone());
        }
    }
}
