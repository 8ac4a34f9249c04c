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
    let one_row = f64::from(top_k) / f64::from(routed);
    let share = 1.0 - (1.0 - one_row).powf(independent_rows(rows));
    share.min(f64::from(rows) * one_row)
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
