//! How the decode matmul shares its work and its workgroup memory among threads.

use laguna_compiler::format::{COLUMN_ALIGNMENT, Format};
use laguna_compiler::plan::Matmul;

use crate::Tiling;
use crate::matmul::operands;
use crate::parameters::Specialised;

/// A thread makes so many rows of the weights.
const THREAD_ROWS: u32 = 4;
/// Of each, it usually takes about so many columns. With more, too few loads would be under way at
/// once; with fewer, adding up the lanes would cost more than multiplying.
const THREAD_COLUMNS: u32 = 64;
/// A launch that would have fewer workgroups than this takes more lanes.
const FEWEST_WORKGROUPS: u32 = 64;
/// The threads whose loads go to memory together, on most GPUs.
const SUBGROUP: u32 = 32;
/// What a staged unit of 32 columns takes, as floats and as integers.
const FLOAT_UNIT_BYTES: u32 = 9 * 16;
const INTEGER_UNIT_BYTES: u32 = 11 * 4;

/// The threads that share a row of weights. They set the order of its sums, so they depend only on
/// the size of the whole matrix: not on the step's rows, nor on which parts of it this launch has.
fn lanes(matmul: &Matmul, tiling: &Tiling) -> u32 {
    let columns = matmul.weights.columns;
    let rows = (matmul.epilogue.out.width << u32::from(matmul.paired)) * matmul.rows.slots;
    let usual = columns / THREAD_COLUMNS;
    let filling = FEWEST_WORKGROUPS * THREAD_ROWS * tiling.matmul_threads / rows;
    1 << usual.max(filling.min(columns / 8)).clamp(1, tiling.matmul_lanes).ilog2()
}

pub(crate) fn matmul(matmul: &Matmul, tiling: &Tiling) -> Specialised {
    let lanes = lanes(matmul, tiling);
    // Where slots are added up, a subgroup takes each. More would leave too few workgroups.
    let (team, most_teams) = match matmul.combine {
        Some(_) if lanes > 1 => {
            let team = lanes.max(SUBGROUP);
            (team, matmul.rows.slots.min(tiling.combine_threads / team))
        }
        _ => (tiling.matmul_threads, 1),
    };
    let formats = || matmul.weights.parts.iter().map(|part| part.format);
    let is_rounded = |format: Format| matmul.integers && format.takes_integers();
    let has_integers = formats().any(is_rounded);

    let routing = matmul.route.as_ref().map_or(0, |it| 8 * it.scores.width + 8 * it.top_k + 256);
    let has_squares = matmul.norm.is_some() && matmul.arranged.is_none();
    let squares = 4 * tiling.norm_lanes() * matmul.tile_rows * u32::from(has_squares);
    let mut room = tiling.workgroup_bytes.saturating_sub(routing + squares);
    let row_of_sums = 16 * most_teams * (team + team / lanes.min(8)) * u32::from(lanes > 1);
    let round_rows = (room / row_of_sums.max(1)).clamp(1, matmul.tile_rows.min(lanes).min(4));
    room = room.saturating_sub(round_rows * row_of_sums);

    // Floats are read as they are stored: the inputs of a 16-byte word are no longer than it twice.
    let stages_floats = formats().any(|it| matches!(it, Format::Quantised(_)) && !is_rounded(it));
    let unit_bytes =
        FLOAT_UNIT_BYTES * u32::from(stages_floats) + INTEGER_UNIT_BYTES * u32::from(has_integers);
    let may_stage = matmul.rows.capacity == 1 && lanes > 1;
    // So many times, each lane can have a unit staged.
    let turns = room.checked_div(lanes * unit_bytes).filter(|_| may_stage).unwrap_or(0);
    let most_teams = if turns > 0 { most_teams.min(turns) } else { most_teams };
    let teams = matmul.rows.slots.div_ceil(matmul.rows.slots.div_ceil(most_teams));
    let units = matmul.weights.columns.div_ceil(COLUMN_ALIGNMENT);
    let slabs = units.div_ceil((turns / teams * lanes).max(1));
    let slab = if turns > 0 { units.div_ceil(slabs).next_multiple_of(lanes) } else { 0 };
    assert!(!has_integers || slab > 0 || matmul.arranged.is_some(), "no room for integers");

    let block = THREAD_ROWS * team / lanes;
    let (binder, mut values, workgroups) = operands(matmul, block, tiling);
    // An expert's tile is seldom full, so its rows are skipped one by one. A dense tile is mostly
    // full, as the smallest plan that fits is used, and runs without branches.
    let guarded = if matmul.experts.is_some() { 1..matmul.tile_rows } else { 0..0 };
    values["guarded_rows"] = guarded.collect();
    values["unroll"] = (tiling.unroll / matmul.tile_rows.next_power_of_two()).max(1).into();
    values["prefetch"] = tiling.prefetch.into();
    values["normed_rows"] = matmul.tile_rows.into();
    values["round_rows"] = round_rows.into();
    values["lanes"] = lanes.into();
    values["sharers"] = if lanes > 1 { SUBGROUP.div_ceil(lanes) } else { 1 }.into();
    values["teams"] = teams.into();
    values["slab"] = slab.into();
    values["has_integers"] = has_integers.into();
    values["stages_integers"] = u32::from(has_integers).into();
    values["stages_floats"] = u32::from(stages_floats).into();
    binder.finish("matmul_decode", matmul.rows, teams * team, workgroups, values)
}
