//! The parameters of the kernels that bring experts from host memory to their slots.

use laguna_compiler::plan::{Admit, BufferId, Hosted, Ledger};
use serde_json::json;

use super::WARP;
use super::parameters::{Geometry, Parameters, Specialised};

const MOST_THREADS: u32 = 256;
/// These keep 256 KiB under way, a few times what the bus needs, and leave most SMs to the layer
/// that computes meanwhile.
const FETCHING_BLOCKS: u32 = 16;
const BATCH: u32 = 4;

/// `admit` and `fetch` for the launch's layer, and then for the one ahead, if there is one.
pub(super) fn admit(admit: &Admit) -> Vec<Specialised> {
    assert!(!admit.cpu_computes, "then the host admits experts");
    let layers = [&admit.layer].into_iter().chain(&admit.ahead);
    layers.flat_map(|layer| [give_slots(admit, layer), fetch(admit.ledger, layer)]).collect()
}

fn give_slots(admit: &Admit, layer: &Hosted) -> Specialised {
    let (ledger, bank, is_ahead) = (admit.ledger, layer.bank, *layer != admit.layer);
    let mut parameters = Parameters::new(admit.rows);
    parameters.view("routing", "const unsigned", admit.routing);
    parameters.buffer("ledger", "unsigned", BufferId::Ledger);
    parameters.buffer("table", "unsigned", admit.table);
    parameters.words([
        ("top_k", admit.top_k),
        ("wave", admit.wave),
        ("ahead", is_ahead.into()),
        ("is_foreseen", admit.is_foreseen.into()),
        ("streaming_pairs", Admit::STREAMING_ROWS * admit.layer.experts),
        ("experts", layer.experts),
        ("expert_words", (layer.expert_bytes / 16) as u32),
        ("first_entry", layer.first_entry),
        ("first_in_use", admit.layer.first_entry),
        ("entries_in_use", if is_ahead { admit.layer.experts } else { 0 }),
        ("bank_slots", bank.slots),
        ("scores_at", ledger.scores_at()),
        ("tenants_at", ledger.tenants_at() + bank.first_tenant),
        ("pending_at", ledger.pending_at()),
        ("copies_at", ledger.copies_at()),
    ]);
    let threads = layer.experts.max(bank.slots).next_multiple_of(WARP).min(MOST_THREADS);
    let geometry =
        Geometry { grid: [1; 3], threads, shared_bytes: 4 * (layer.experts + bank.slots) };
    let values = json!({ "decay": Admit::DECAY, "full_score": Admit::FULL_SCORE, "slots_at": Ledger::SLOTS_AT });
    parameters.finish("admit", geometry, values)
}

fn fetch(ledger: Ledger, layer: &Hosted) -> Specialised {
    let expert_words = (layer.expert_bytes / 16) as u32;
    let mut parameters = Parameters::without_step();
    parameters.buffer("ledger", "const unsigned", BufferId::Ledger);
    parameters.buffer("host", "const uint4", layer.buffer);
    parameters.buffer("bank", "uint4", layer.bank.buffer);
    parameters.words([
        ("copies_at", ledger.copies_at()),
        ("expert_words", expert_words),
        ("slot_words", (layer.bank.slot_bytes / 16) as u32),
    ]);
    let blocks = expert_words.div_ceil(BATCH * MOST_THREADS).min(FETCHING_BLOCKS);
    let geometry = Geometry { grid: [blocks, 1, 1], threads: MOST_THREADS, shared_bytes: 0 };
    parameters.finish("fetch", geometry, json!({ "batch": BATCH }))
}
