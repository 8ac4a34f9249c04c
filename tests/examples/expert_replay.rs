//! Replays a model's routing, from `scripts/record_routing.py`, through the cache of experts and
//! through other policies, one token at a time. It fails unless the cache has more hits than fixed
//! layers, and no fewer than either kind of LRU.

use std::collections::{BTreeSet, HashMap};
use std::error::Error;

use laguna_compiler::plan::{Admit, Bank, BufferId, Hosted, Ledger, Rows, View};
use laguna_device::experts::{Books, Traffic};

/// For each token and layer, its experts.
type Routing = [Vec<Vec<u32>>];
/// A layer and one of its experts.
type Entry = (usize, u32);

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("name a file from scripts/record_routing.py")?;
    let routing: Vec<Vec<Vec<u32>>> = serde_json::from_slice(&std::fs::read(path)?)?;
    let experts = 1 + routing.iter().flatten().flatten().max().ok_or("it has no routing")?;
    let (layers, picks) = (routing[0].len(), routing.iter().flatten().flatten().count());
    println!("{} tokens, {layers} layers of {experts} experts", routing.len());
    println!("resident    ours  fixed layers     LRU  LRU by layer  optimum");
    let mut holds = true;
    for quarters in 1..=3 {
        let slots = layers * experts as usize * quarters / 4;
        let all = needs(&routing, 0..layers);
        let by_layer =
            (0..layers).map(|it| lru(&needs(&routing, it..it + 1), slots / layers)).sum();
        let fixed = picks / layers * (slots / experts as usize);
        let hits = [
            ours(&routing, experts, slots as u32),
            fixed,
            lru(&all, slots),
            by_layer,
            optimum(&all, slots),
        ];
        let [a, b, c, d, e] = hits.map(|hits| 100.0 * hits as f64 / picks as f64);
        println!("{:7}% {a:6.1}% {b:12.1}% {c:6.1}% {d:12.1}% {e:7.1}%", 25 * quarters);
        holds &= a > b && a >= c.max(d);
    }
    holds.then_some(()).ok_or_else(|| "the cache falls short".into())
}

fn ours(routing: &Routing, experts: u32, slots: u32) -> usize {
    let (layers, top_k) = (routing[0].len() as u32, routing[0][0].len() as u32);
    let ledger = Ledger { entries: layers * experts, slots, widest: experts };
    let bank = Bank { buffer: BufferId::Slots(0), slots, slot_bytes: 16, first_tenant: 0 };
    let admit = |index| Admit {
        rows: Rows { outputs: false, capacity: 1, slots: 1 },
        routing: View::whole(BufferId::Scratch(0), top_k),
        top_k,
        layer: Hosted {
            index,
            experts,
            buffer: BufferId::Host(index),
            expert_bytes: 16,
            matrices: Vec::new(),
            first_entry: index * experts,
            bank,
        },
        ledger,
        table: BufferId::Places(0),
        wave: 0,
        is_foreseen: false,
        ahead: None,
        cpu_computes: false,
    };
    let admits: Vec<Admit> = (0..layers).map(admit).collect();
    let mut books = Books::new(ledger.words() as usize);
    for (admit, picks) in routing.iter().flat_map(|token| admits.iter().zip(token)) {
        books.admit(admit, picks, 1);
    }
    Traffic::read(&books.words).hits as usize
}

/// What must be on the card together, in order.
fn needs(routing: &Routing, layers: std::ops::Range<usize>) -> Vec<Vec<Entry>> {
    let of =
        |token: &Vec<Vec<u32>>, layer: usize| token[layer].iter().map(|&it| (layer, it)).collect();
    routing.iter().flat_map(|token| layers.clone().map(move |layer| of(token, layer))).collect()
}

/// The hits of a cache that evicts what has the least `worth`, which an entry gets at each use.
fn hits(needs: &[Vec<Entry>], slots: usize, worth: impl Fn(usize, usize) -> usize) -> usize {
    let (mut held, mut order, mut hits) = (HashMap::new(), BTreeSet::new(), 0);
    for (time, need) in needs.iter().enumerate() {
        for entry in need {
            hits +=
                usize::from(held.remove(entry).is_some_and(|worth| order.remove(&(worth, *entry))));
        }
        while held.len() + need.len() > slots
            && let Some((_, evicted)) = order.pop_first()
        {
            held.remove(&evicted);
        }
        for (index, &entry) in need.iter().enumerate() {
            held.insert(entry, worth(time, index));
            order.insert((worth(time, index), entry));
        }
    }
    hits
}

fn lru(needs: &[Vec<Entry>], slots: usize) -> usize {
    hits(needs, slots, |time, _| time)
}

/// Bélády's: it evicts what is needed last.
fn optimum(needs: &[Vec<Entry>], slots: usize) -> usize {
    let mut next = HashMap::new();
    let mut soon = vec![Vec::new(); needs.len()];
    for (time, need) in needs.iter().enumerate().rev() {
        soon[time] =
            need.iter().map(|&entry| next.insert(entry, needs.len() - time).unwrap_or(0)).collect();
    }
    hits(needs, slots, |time, index| soon[time][index])
}
