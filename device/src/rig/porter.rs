//! A rig's porter: one for each card, in turn.

use laguna_compiler::Place;

use crate::DeviceError;
use crate::porter::Porter;

pub(super) struct RigPorter(pub Vec<Box<dyn Porter>>);

impl Porter for RigPorter {
    fn download(&mut self, pieces: &mut [(Place, &mut [u8])]) -> Result<(), DeviceError> {
        let mut by_card = pieces.chunk_by_mut(|a, b| a.0.card == b.0.card);
        by_card.try_for_each(|own| self.0[own[0].0.card].download(own))
    }

    fn upload(&mut self, pieces: &[(Place, &[u8])]) -> Result<(), DeviceError> {
        let mut by_card = pieces.chunk_by(|a, b| a.0.card == b.0.card);
        by_card.try_for_each(|own| self.0[own[0].0.card].upload(own))
    }
}
