//! Copies pages of the cache on streams of their own, which the cards' copy engines run beside a step.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use laguna_compiler::Place;
use laguna_compiler::plan::BufferId;
use laguna_device::porter::{Porter, runs, stage, unstage};
use laguna_device::{Deadline, DeviceError};

use crate::Result;
use crate::card::OpenCard;
use crate::driver::{Address, Buffer, Event, Pinned, Stream};

const NAP: Duration = Duration::from_micros(100);

pub(crate) struct CudaPorter {
    cards: Vec<Card>,
    staging: Pinned,
}

struct Card {
    stream: Stream,
    done: Event,
    buffers: BTreeMap<BufferId, Arc<Buffer>>,
}

impl CudaPorter {
    pub(crate) fn new(cards: &[OpenCard], bytes: usize) -> Result<Self> {
        let own = |card: &OpenCard| {
            let stream = Stream::new(Arc::clone(&card.stream.context))?;
            Ok(Card { done: Event::new(&stream)?, stream, buffers: card.cache_buffers() })
        };
        Ok(Self {
            cards: cards.iter().map(own).collect::<Result<_>>()?,
            staging: Pinned::zeroed(&cards[0].stream, bytes.div_ceil(4))?,
        })
    }

    /// Gives `copy` each run's stream and address, and its offset and length in the staging's words.
    /// All cards copy at once.
    fn carry(
        &self,
        pieces: &[(Place, impl AsRef<[u8]>)],
        copy: fn(&Stream, Address, &Pinned, usize, usize) -> Result<()>,
    ) -> Result<()> {
        for (Place { card, buffer, offset }, at) in runs(pieces) {
            let Card { stream, buffers, .. } = &self.cards[card];
            let address = buffers[&buffer].at(offset, at.len());
            copy(stream, address, &self.staging, at.start / 4, at.len() / 4)?;
        }
        self.cards.iter().try_for_each(|card| card.stream.record(&card.done))?;
        let deadline = Deadline::usual();
        for Card { stream, done, .. } in &self.cards {
            let poll = |_| match done.is_done() {
                Ok(false) => {
                    std::thread::sleep(NAP);
                    None
                }
                ended => Some(ended),
            };
            let overdue = || DeviceError::overdue(&format!("CUDA card {}", stream.context.id));
            deadline.wait(poll).ok_or_else(overdue)??;
        }
        Ok(())
    }
}

impl Porter for CudaPorter {
    fn download(&mut self, pieces: &mut [(Place, &mut [u8])]) -> Result<()> {
        self.carry(pieces, Stream::download)?;
        unstage(self.staging.bytes_mut(), pieces);
        Ok(())
    }

    fn upload(&mut self, pieces: &[(Place, &[u8])]) -> Result<()> {
        stage(pieces, self.staging.bytes_mut());
        self.carry(pieces, Stream::upload)
    }
}
