//! The parameters of each card's kernels in a sum or an exchange.

use laguna_compiler::plan::{Exchange, Sum, View};
use serde_json::json;

use super::parameters::{Geometry, Parameters, Specialised};
use super::{WARP, prefetch};

const THREADS: u32 = 128;
/// The columns that a warp takes at a time, and the words of an exchange that fill as much room.
const UNIT: u32 = 4 * WARP;
const CARRIED: u32 = 3 * WARP;
/// Blocks that wait must all be resident. Every card has room for several times as many.
const MOST_WAITING_BLOCKS: u32 = 24;
/// An SM asks for about 100 GB/s, so a block takes some 2 us over this many.
const PREFETCHED_BY_A_BLOCK: u32 = 160 << 10;
/// The host's own deadline, after which it raises the alarm. This one holds if the host cannot.
const PATIENCE_SECONDS: u32 = 300;

/// The copies that a courier's list has room for, and the words of each entry.
pub const COURIER_COPIES: usize = THREADS as usize;
pub const COURIER_ENTRY_WORDS: usize = 8;

/// One card's kernel in work across cards. A rank is an index into a sum's terms.
#[derive(Clone, Copy)]
pub enum Across<'a> {
    /// All of a decode step's sum.
    MailboxSum {
        sum: &'a Sum,
        rank: usize,
        mailboxes: Mailboxes<'a>,
        peers: bool,
    },
    /// Its end, once copies have gathered the parts in the workspace.
    GatheredSum {
        sum: &'a Sum,
        rank: usize,
    },
    /// A stage of a prefill step's sum.
    Shares {
        sum: &'a Sum,
        rank: usize,
        stage: Stage,
    },
    MailboxExchange {
        exchange: &'a Exchange,
        card: usize,
        mailboxes: Mailboxes<'a>,
    },
    /// Makes the copies that are listed at this address.
    Courier {
        list: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Cuts the card's part into shares.
    Pack,
    /// Adds up the parts of its own share.
    Add,
    /// Stores all cards' results.
    Unpack,
}

/// Addresses, all of memory that starts as zeros.
#[derive(Clone, Copy)]
pub struct Mailboxes<'a> {
    /// A sum's, by rank, or an exchange's, by source.
    pub boxes: &'a [u64],
    /// On the card itself.
    pub counters: u64,
    /// A word of mapped memory that ends all waits. A card that gives up writes `name` there.
    pub alarm: u64,
    pub name: u32,
}

/// The words of each box, and the counters of each card.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MailboxSizes {
    pub boxes: Vec<usize>,
    pub counters: usize,
}

impl MailboxSizes {
    pub fn of_sum(sum: &Sum) -> Self {
        let (cards, counters) = (sum.terms.len(), sum_units(sum) as usize);
        Self { boxes: vec![counters * 2 * cards * UNIT as usize; cards], counters }
    }

    pub fn of_exchange(exchange: &Exchange) -> Self {
        let units = exchange.sources.iter().map(|piece| piece.words.div_ceil(CARRIED) as usize);
        let boxes = units.clone().map(|units| units * UNIT as usize).collect();
        Self { boxes, counters: units.sum() }
    }
}

fn sum_units(sum: &Sum) -> u32 {
    sum.rows.total() * sum.share().div_ceil(UNIT)
}

impl Across<'_> {
    pub(super) fn specialise(self) -> Specialised {
        match self {
            Self::MailboxSum { sum, rank, mailboxes, peers } => {
                mailbox_sum(sum, rank, mailboxes, peers)
            }
            Self::GatheredSum { sum, rank } => gathered_sum(sum, rank),
            Self::Shares { sum, rank, stage } => shares(sum, rank, stage),
            Self::MailboxExchange { exchange, card, mailboxes } => {
                mailbox_exchange(exchange, card, mailboxes)
            }
            Self::Courier { list } => {
                let mut parameters = Parameters::without_step();
                parameters.address("list", "const unsigned", list);
                let shared_bytes = 4 * (COURIER_COPIES * COURIER_ENTRY_WORDS) as u32;
                let geometry = Geometry { grid: [1; 3], threads: THREADS, shared_bytes };
                parameters.finish("courier", geometry, json!({ "threads": THREADS }))
            }
        }
    }
}

fn sum_parameters(sum: &Sum, rank: usize) -> Parameters {
    let mut parameters = Parameters::new(sum.rows);
    parameters.words([("rank", rank as u32), ("width", sum.width), ("share", sum.share())]);
    parameters
}

fn declare_waiting(parameters: &mut Parameters, mailboxes: Mailboxes) {
    parameters.address("counters", "unsigned", mailboxes.counters);
    parameters.address("alarm", "unsigned", mailboxes.alarm);
    parameters.word("name", mailboxes.name);
}

fn mailbox_sum(sum: &Sum, rank: usize, mailboxes: Mailboxes, peers: bool) -> Specialised {
    let (mut parameters, term) = (sum_parameters(sum, rank), &sum.terms[rank]);
    parameters.view("part", "const float", term.part);
    parameters.epilogue("", &term.epilogue);
    declare_waiting(&mut parameters, mailboxes);
    for (rank, &address) in mailboxes.boxes.iter().enumerate() {
        parameters.address(&format!("mailbox{rank}"), "unsigned", address);
    }
    parameters.address("own_mailbox", "unsigned", mailboxes.boxes[rank]);
    prefetch::declare(&mut parameters, &term.prefetch);

    let blocks = sum_units(sum).min(MOST_WAITING_BLOCKS);
    parameters.word("blocks", blocks);
    let prefetched: u32 = term.prefetch.iter().map(|stretch| stretch.bytes).sum();
    let grid = [blocks + prefetched.div_ceil(PREFETCHED_BY_A_BLOCK), 1, 1];
    let values = json!({
        "cards": sum.terms.len(),
        "row_units": sum.share().div_ceil(UNIT),
        "pushes": peers,
        "threads": THREADS,
        "patience_seconds": PATIENCE_SECONDS,
    });
    parameters.finish("sum_mailbox", Geometry { grid, threads: THREADS, shared_bytes: 0 }, values)
}

/// One thread for each four of so many columns, in each row and each of `shares`.
fn by_columns(sum: &Sum, columns: u32, shares: usize) -> Geometry {
    let threads = columns.div_ceil(4).next_multiple_of(WARP).min(THREADS);
    let grid = [columns.div_ceil(4 * threads), sum.rows.total(), shares as u32];
    Geometry { grid, threads, shared_bytes: 0 }
}

fn gathered_sum(sum: &Sum, rank: usize) -> Specialised {
    let (mut parameters, term) = (sum_parameters(sum, rank), &sum.terms[rank]);
    parameters.view("gathered", "const float", View::whole(term.workspace, sum.width));
    parameters.epilogue("", &term.epilogue);
    let values = json!({ "cards": sum.terms.len() });
    parameters.finish("sum_gathered", by_columns(sum, sum.width, 1), values)
}

fn shares(sum: &Sum, rank: usize, stage: Stage) -> Specialised {
    let (mut parameters, term) = (sum_parameters(sum, rank), &sum.terms[rank]);
    parameters.buffer("workspace", "unsigned", term.workspace);
    parameters.word("share_words", sum.share_words());
    let (name, shares) = match stage {
        Stage::Pack => {
            parameters.view("part", "const float", term.part);
            ("pack", sum.terms.len())
        }
        Stage::Add => ("add", 1),
        Stage::Unpack => {
            parameters.epilogue("", &term.epilogue);
            ("unpack", sum.terms.len())
        }
    };
    let values = json!({ "cards": sum.terms.len(), "rounded": sum.rounded, "stage": name });
    parameters.finish("sum_shares", by_columns(sum, sum.share(), shares), values)
}

fn mailbox_exchange(exchange: &Exchange, card: usize, mailboxes: Mailboxes) -> Specialised {
    let mut parameters = Parameters::new(exchange.rows);
    declare_waiting(&mut parameters, mailboxes);
    let destination = exchange.destinations.iter().find(|&&(to, _)| to == card);
    if let Some(&(_, buffer)) = destination {
        parameters.buffer("destination", "unsigned", buffer);
    }

    // Each piece, with where its words go and its first counter.
    let placed = exchange.sources.iter().zip(mailboxes.boxes).scan((0, 0), |next, (piece, &at)| {
        let (offset, first_counter) = *next;
        *next = (offset + piece.words, first_counter + piece.words.div_ceil(CARRIED));
        Some((piece, at, offset, first_counter))
    });
    let mut placed: Vec<_> =
        placed.filter(|(piece, ..)| piece.card == card || destination.is_some()).collect();
    // A warp sends before it waits.
    placed.sort_by_key(|(piece, ..)| piece.card != card);

    let (mut pieces, mut units) = (Vec::new(), 0);
    for (index, (piece, address, offset, first_counter)) in placed.into_iter().enumerate() {
        let name = |field: &str| format!("piece{index}_{field}");
        let or_null = |text: Option<String>| text.unwrap_or_else(|| "nullptr".into());
        let from = (piece.card == card).then(|| name("from"));
        from.iter().for_each(|from| parameters.buffer(from, "const unsigned", piece.buffer));
        let to = destination.map(|_| format!("destination + {}", name("offset")));
        let travels = exchange.destinations.iter().any(|&(to, _)| to != piece.card);
        let mailbox = travels.then(|| name("box"));
        mailbox.iter().for_each(|mailbox| parameters.address(mailbox, "unsigned", address));
        let counts = ["words", "row_words", "first_counter"].map(name);
        let row_words = piece.words / exchange.rows.total();
        for (name, value) in counts.iter().zip([piece.words, row_words, first_counter]) {
            parameters.word(name, value);
        }
        parameters.word(&name("offset"), offset);
        let pointers = [from, to, mailbox].map(or_null);
        pieces.push(format!("{{{}, {}}}", pointers.join(", "), counts.join(", ")));
        units += piece.words.div_ceil(CARRIED);
    }
    let grid = [units.div_ceil(THREADS / WARP).clamp(1, MOST_WAITING_BLOCKS), 1, 1];
    let values = json!({
        "cards": 1,
        "pieces": pieces,
        "threads": THREADS,
        "patience_seconds": PATIENCE_SECONDS,
    });
    parameters.finish("exchange", Geometry { grid, threads: THREADS, shared_bytes: 0 }, values)
}
