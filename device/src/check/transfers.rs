//! Checks that what one card sends is what the others get.

use std::collections::BTreeMap;

use laguna_compiler::plan::{BufferId, Exchange, Kernel, Launch, Piece, Plan, Rows};

use crate::{Device, DeviceError, Job};

/// 256 KiB: several of any driver's packets, and quick.
const WORDS: u32 = 1 << 16;
const SENT: BufferId = BufferId::Scratch(0);
const RECEIVED: BufferId = BufferId::Scratch(1);

/// Every card sends its own random words to every other.
pub(super) async fn between_all_cards(device: &mut dyn Device) -> Result<(), DeviceError> {
    let cards = device.cards().len();
    let bytes = 4 * u64::from(WORDS);
    let buffers =
        BTreeMap::from([(BufferId::Step, 32), (SENT, bytes), (RECEIVED, bytes * cards as u64)]);
    device.allocate(&vec![buffers; cards]).await?;
    let mut rng = fastrand::Rng::with_seed(1);
    let sent: Vec<Vec<u32>> =
        (0..cards).map(|_| (0..WORDS).map(|_| rng.u32(..)).collect()).collect();
    for (card, words) in sent.iter().enumerate() {
        device.write(card, SENT, 0, bytemuck::cast_slice(words))?;
    }

    let kernel = Kernel::Exchange(Exchange {
        rows: Rows { outputs: false, capacity: 1, slots: 1 },
        sources: (0..cards).map(|card| Piece { card, buffer: SENT, words: WORDS }).collect(),
        destinations: (0..cards).map(|card| (card, RECEIVED)).collect(),
    });
    let plan = Plan::of(vec![Launch { card: 0, scope: "check".into(), ops: Vec::new(), kernel }]);
    let plan = device.prepare(&plan).await?;
    let reads: Vec<_> = (0..cards).map(|card| (card, RECEIVED, cards * WORDS as usize)).collect();
    for (to, received) in device
        .complete(Job { writes: &[], plan, context: 1, reads: &reads })
        .await?
        .iter()
        .enumerate()
    {
        if let Some(from) =
            received.chunks(WORDS as usize).zip(&sent).position(|(got, sent)| got != sent)
        {
            return Err(DeviceError::new(format!(
                "what card {from} sent to card {to} arrived damaged"
            )));
        }
    }
    Ok(())
}
