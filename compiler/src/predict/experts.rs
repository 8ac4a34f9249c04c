//! How many experts the consecutive rows of one sequence touch.

use super::Source;

pub const EXPERTS_SOURCE: Source =
    Source::Measured("by patrickbdevaney/laguna-s1-cuda-server, in one generation of S 2.1");
/// Rows, and the experts that they touched in a layer that routes each to 10 of 256.
pub const EXPERTS_TOUCHED: [(u32, u32); 8] =
    [(1, 10), (2, 20), (3, 26), (4, 32), (5, 36), (7, 43), (9, 50), (16, 68)];

/// The share of a layer's `routed` experts that so many rows touch, at `top_k` each.
///
/// The measured rows touch as many experts as fewer rows would that chose independently. That count
/// is taken to hold for any model. Beyond 16 rows, each 16 are taken to choose independently.
pub(super) fn share_touched(rows: u32, top_k: u32, routed: u32) -> f64 {
    share_picked(rows, f64::from(top_k) / f64::from(routed))
}

/// The same for experts of which one row picks this share.
fn share_picked(rows: u32, one_row: f64) -> f64 {
    let share = 1.0 - (1.0 - one_row).powf(independent_rows(rows));
    share.min(f64::from(rows) * one_row)
}

/// The share of a row's experts that is on the card, by the share of all that is. Where a quarter is,
/// it is `quarter`. On XS 2.1, others have measured that 35 of 256 experts do half of the work
/// (jundot/omlx, issue 3609), and that a card with 60% misses 6.6% (Lucebox).
pub(super) fn hit_rate(resident: f64, quarter: f64) -> f64 {
    let points = [(0.0, 0.0), (35.0 / 256.0, 0.5), (0.25, quarter), (0.6, 0.934), (1.0, 1.0)];
    let neighbours = points.array_windows().find(|[_, (to, _)]| resident <= *to);
    neighbours.map_or(1.0, |[(from, low), (to, high)]| {
        low + (high - low) * (resident - from) / (to - from)
    })
}

/// The share of a layer's experts that so many rows pick and the card lacks.
pub(super) fn share_missed(rows: u32, one_row: f64, resident: f64, quarter: f64) -> f64 {
    let (absent, missed) = (1.0 - resident, one_row * (1.0 - hit_rate(resident, quarter)));
    if absent > 0.0 { absent * share_picked(rows, (missed / absent).min(1.0)) } else { 0.0 }
}

fn independent_rows(rows: u32) -> f64 {
    let points = EXPERTS_TOUCHED.map(|(rows, experts)| {
        let untouched = |experts: u32| (1.0 - f64::from(experts) / 256.0).ln();
        (f64::from(rows), untouched(experts) / untouched(10))
    });
    let rows = f64::from(rows);
    let [(from, low), (to, high)] = match points.array_windows().find(|[_, (to, _)]| rows <= *to) {
        Some(&neighbours) => neighbours,
        None => [(0.0, 0.0), points[points.len() - 1]],
    };
    low + (high - low) * (rows - from) / (to - from)
}
