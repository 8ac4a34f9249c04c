//! Prefetching: a sum across cards and sliding attention leave a card's memory idle, so they ask for
//! the weights that come next.

use crate::Capabilities;
use crate::plan::*;

/// Two thirds of an RTX 3090's L2, which must also keep the step's values.
const MOST_BYTES: u32 = 4_000_000;

pub(super) fn prefetch(launches: &mut [Launch], cards: &[Capabilities]) {
    // For each card, the weights from here to its next launch that prefetches, the last first.
    let mut ahead = vec![Vec::new(); cards.len()];
    for Launch { card, kernel, .. } in launches.iter_mut().rev() {
        let free_bindings = |kernel: &Kernel| {
            (cards[*card].max_bindings as usize).saturating_sub(kernel.bindings().len())
        };
        match kernel {
            Kernel::Matmul(matmul) if cards[*card].fast.prefetches => {
                ahead[*card].extend(always_read(matmul).rev());
            }
            Kernel::Sum(sum) => {
                sum.terms.iter_mut().for_each(|term| term.prefetch = take(&mut ahead[term.card]));
            }
            // It reads more than L2 holds.
            Kernel::Attention(Attention { window: None, .. }) => ahead[*card].clear(),
            Kernel::Attention(attention) => {
                let most = free_bindings(&Kernel::Attention(attention.clone()));
                attention.prefetch = take(&mut ahead[*card]);
                attention.prefetch.truncate(most);
            }
            _ => {}
        }
    }
}

/// The weights that do not depend on the routing: a dense matrix's, or the shared expert's.
fn always_read(matmul: &Matmul) -> impl DoubleEndedIterator<Item = Stretch> {
    let expert = matmul.experts.map_or(0, |experts| experts.routed);
    let parts = matmul.weights.parts.iter().filter(move |part| part.experts.contains(&expert));
    parts.map(move |part| {
        let layout = part.format.row_layout(matmul.weights.columns);
        Stretch {
            buffer: part.buffer,
            offset: part.offset + u64::from(expert - part.experts.start) * part.expert_stride,
            bytes: layout.matrix_bytes(part.rows.len() as u32).min(MOST_BYTES.into()) as u32,
        }
    })
}

/// Empties `ahead`, and gives as much of its start as may be prefetched.
fn take(ahead: &mut Vec<Stretch>) -> Vec<Stretch> {
    let (mut taken, mut room) = (Vec::<Stretch>::new(), MOST_BYTES);
    for next in ahead.drain(..).rev() {
        let bytes = next.bytes.min(room);
        room -= bytes;
        match taken.last_mut() {
            Some(last)
                if (last.buffer, last.offset + u64::from(last.bytes))
                    == (next.buffer, next.offset) =>
            {
                last.bytes += bytes;
            }
            _ => taken.extend((bytes > 0).then_some(Stretch { bytes, ..next })),
        }
    }
    taken
}
