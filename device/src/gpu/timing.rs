//! The time of each launch, for `bench`.

use std::time::Duration;

use bytemuck::pod_collect_to_vec;
use futures_channel::oneshot;
use web_time::Instant;
use wgpu::BufferUsages;

use super::Gpu;
use crate::{Deadline, Device, DeviceError, Job};

/// Launches that one set of queries can time.
const MOST_TIMED: usize = wgpu::QUERY_SET_MAX_QUERIES as usize / 2;

impl Gpu {
    /// By the device's clock if it has one. Else by the host's, less the time of an empty submission.
    pub(super) async fn time_launches(
        &mut self,
        job: Job<'_>,
        deadline: &Deadline,
    ) -> Result<Vec<Duration>, DeviceError> {
        self.round_trip(job, Vec::new(), deadline).await?;
        let job = Job { writes: &[], ..job };
        let (plan, _) = &self.plans[job.plan.0];
        let mut times = vec![Duration::ZERO; plan.launches.len()];
        let batches =
            plan.submissions(job.context, self.description.capabilities.longest_submission);
        if self.handle.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            for launches in batches.iter().flat_map(|batch| batch.chunks(MOST_TIMED)) {
                let stamped = self.stamp(job, launches, deadline).await?;
                launches.iter().zip(stamped).for_each(|(&launch, time)| times[launch] = time);
            }
            return Ok(times);
        }
        let overhead = self.round_trip(job, Vec::new(), deadline).await?;
        for launch in batches.concat() {
            let time = self.round_trip(job, vec![launch], deadline).await?;
            times[launch] = time.saturating_sub(overhead);
        }
        Ok(times)
    }

    /// The time from submitting these launches to their end.
    async fn round_trip(
        &mut self,
        job: Job<'_>,
        launches: Vec<usize>,
        deadline: &Deadline,
    ) -> Result<Duration, DeviceError> {
        let started = Instant::now();
        let ticket = self.start(job, &[launches])?;
        self.wait(ticket, deadline).await.map(|_| started.elapsed())
    }

    /// Runs each launch in a pass of its own, between two timestamps.
    async fn stamp(
        &mut self,
        job: Job<'_>,
        launches: &[usize],
        deadline: &Deadline,
    ) -> Result<Vec<Duration>, DeviceError> {
        let (count, mut encoder) = (2 * launches.len() as u32, self.handle.encoder());
        let ty = wgpu::QueryType::Timestamp;
        let query_set = &self.handle.device.create_query_set(&wgpu::QuerySetDescriptor {
            label: None,
            ty,
            count,
        });
        for (first, &launch) in (0..).step_by(2).zip(launches) {
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set,
                beginning_of_pass_write_index: Some(first),
                end_of_pass_write_index: Some(first + 1),
            });
            let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
            let mut pass = encoder.begin_compute_pass(&descriptor);
            self.plans[job.plan.0].1[launch].iter().for_each(|bound| bound.record(&mut pass));
        }
        let size = u64::from(count * wgpu::QUERY_SIZE);
        let [resolved, readable] = [
            BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC,
            BufferUsages::MAP_READ | BufferUsages::COPY_DST,
        ]
        .map(|usage| {
            let descriptor =
                wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
            self.handle.device.create_buffer(&descriptor)
        });
        encoder.resolve_query_set(query_set, 0..count, &resolved, 0);
        encoder.copy_buffer_to_buffer(&resolved, 0, &readable, 0, size);
        let submission = self.handle.queue.submit([encoder.finish()]);
        let (sender, mapped) = oneshot::channel();
        readable.map_async(wgpu::MapMode::Read, .., |result| _ = sender.send(result));
        self.poll(Some(submission), deadline)?;
        mapped
            .await
            .map_err(|error| self.handle.error(error))?
            .map_err(|error| self.handle.error(error))?;

        let bytes = readable.get_mapped_range(..).map_err(|error| self.handle.error(error))?;
        let (ticks, period) =
            (pod_collect_to_vec::<u8, u64>(&bytes), self.handle.queue.get_timestamp_period());
        let time = |&[start, end]: &[u64; 2]| {
            Duration::from_secs_f64(end.saturating_sub(start) as f64 * f64::from(period) / 1e9)
        };
        Ok(ticks.as_chunks().0.iter().map(time).collect())
    }
}
