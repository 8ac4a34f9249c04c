//! The cards of `plan --rig`.

use laguna_compiler::predict::{CARDS, CardModel};
use laguna_device::{Description, DeviceError};

/// Cards that need not be there.
#[derive(Clone)]
pub(super) struct PlannedCards {
    count: usize,
    card: CardModel,
}

impl std::str::FromStr for PlannedCards {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (count, name) = text.split_once(['x', '×']).unwrap_or(("1", text));
        let count = count.trim().parse().ok().filter(|count| (1..=64).contains(count));
        let card = CARDS.into_iter().find(|card| card.name.eq_ignore_ascii_case(name.trim()));
        let names = CARDS.map(|card| card.name).join(", ");
        count
            .zip(card)
            .map(|(count, card)| Self { count, card })
            .ok_or(format!("expected COUNTxCARD, with 1 to 64 of: {names}"))
    }
}

impl PlannedCards {
    /// As the CUDA backend would describe them.
    pub(super) fn cards(&self) -> Result<Vec<Description>, DeviceError> {
        let CardModel { name, compute_capability, multiprocessors, shared_bytes, .. } = self.card;
        let card = laguna_cuda::kernels::Card {
            compute_capability,
            multiprocessors,
            shared_bytes,
            has_watchdog: false,
        };
        let mut description = card.describe(name.into(), self.card.memory_bytes);
        description.capabilities.fast = laguna_cuda::wanted_paths(description.capabilities.fast)?;
        Ok(vec![description; self.count])
    }
}
