//! The parameters of the kernels that draw tokens and score them.

use laguna_compiler::plan::{Elect, Nominate, Nomination, Sample, Score, Slices};
use laguna_compiler::step::MOST_RANKED;
use serde_json::{Value, json};

use super::WARP;
use super::parameters::{Geometry, Parameters, Specialised};

const SLICE_WARPS: u32 = 4;
const MOST_THREADS: u32 = 1024;
/// Room for a sampler's histogram and its few shared words.
const STATE_BYTES: u32 = 1280;
/// Room for a card's candidates, as they are sorted.
const LISTED_BYTES: u32 = 8 * Nomination::CANDIDATES + 16;

/// `qualifier` is `const` for the kernels that only read what `slice_max` writes.
fn slice_parameters(slices: &Slices, qualifier: &str) -> Parameters {
    let mut parameters = Parameters::new(slices.rows);
    parameters.view("logits", "const float", slices.logits);
    parameters.view("shaped", &format!("{qualifier}float"), slices.shaped);
    parameters.view("maxima", &format!("{qualifier}unsigned"), slices.maxima);
    parameters.words([
        ("first_token", slices.first_token),
        ("vocab", slices.logits.width),
        ("slice", slices.slice),
        ("slices", slices.maxima.width),
    ]);
    parameters
}

/// A warp reads a slice at a time.
fn slice_threads(slices: &Slices) -> u32 {
    (slices.maxima.width * WARP).min(MOST_THREADS)
}

fn sizes() -> Value {
    json!({
        "most_threads": MOST_THREADS,
        "state_bytes": STATE_BYTES,
        "listed_bytes": LISTED_BYTES,
        "candidates": Nomination::CANDIDATES,
        "likeliest": MOST_RANKED,
        "nomination_bytes": size_of::<Nomination>(),
        "scores_at": Elect::SCORES_AT,
    })
}

pub(super) fn slice_max(slices: &Slices) -> Specialised {
    let grid = [slices.maxima.width.div_ceil(SLICE_WARPS), slices.rows.total(), 1];
    let geometry = Geometry { grid, threads: SLICE_WARPS * WARP, shared_bytes: 0 };
    slice_parameters(slices, "").finish("slice_max", geometry, json!({}))
}

pub(super) fn sample(Sample { slices, out }: &Sample) -> Specialised {
    let mut parameters = slice_parameters(slices, "const ");
    parameters.view("out", "unsigned", *out);
    let geometry = Geometry {
        grid: [slices.rows.total(), 1, 1],
        threads: slice_threads(slices),
        shared_bytes: STATE_BYTES + 4 * slices.maxima.width,
    };
    parameters.finish("sample", geometry, sizes())
}

pub(super) fn score(score: &Score) -> Specialised {
    let mut parameters = Parameters::new(score.rows);
    parameters.view("logits", "const float", score.logits);
    parameters.view("tokens", "const unsigned", score.tokens);
    parameters.view("out", "unsigned", score.out);
    parameters.word("vocab", score.logits.width);
    parameters.float("lowest", Score::LOWEST);
    let geometry = Geometry {
        grid: [score.rows.total(), 1, 1],
        threads: score.logits.width.div_ceil(16).next_multiple_of(WARP).min(MOST_THREADS),
        // A word for each warp.
        shared_bytes: 4 * WARP,
    };
    parameters.finish("score", geometry, sizes())
}

pub(super) fn nominate(Nominate { slices, out }: &Nominate) -> Specialised {
    let mut parameters = slice_parameters(slices, "const ");
    parameters.view("out", "unsigned", *out);
    let geometry = Geometry {
        grid: [slices.rows.total(), 2, 1],
        threads: slice_threads(slices),
        shared_bytes: STATE_BYTES + LISTED_BYTES + 4 * slices.maxima.width,
    };
    parameters.finish("nominate", geometry, sizes())
}

pub(super) fn elect(elect: &Elect) -> Specialised {
    let mut parameters = Parameters::new(elect.rows);
    parameters.view("nominations", "const unsigned", elect.nominations);
    parameters.view("out", "unsigned", elect.out);
    parameters.words([("capacity", elect.rows.capacity), ("cards", elect.cards)]);
    parameters.float("lowest", Score::LOWEST);
    let candidates = elect.cards * Nomination::CANDIDATES;
    let geometry = Geometry {
        grid: [elect.rows.total(), 1, 1],
        threads: candidates.min(MOST_THREADS),
        shared_bytes: STATE_BYTES + 4 * candidates,
    };
    parameters.finish("elect", geometry, sizes())
}
