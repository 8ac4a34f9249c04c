//! The parameters of attention.

use laguna_compiler::plan::Access::{Read, Write};
use laguna_compiler::plan::{Attention, BufferId};
use serde_json::{Value, json};

use crate::Tiling;
use crate::kernels::{WIDE, span_jobs};
use crate::parameters::{Binder, F32X4, Specialised, U32, U32X4, float};

pub(crate) fn attention(attention: &Attention, tiling: &Tiling) -> Specialised {
    let Attention { cache, key_block, .. } = attention;
    let mut binder = Binder::new();
    binder.bind("page_table", BufferId::PageTable(cache.pool), Read, U32);
    let (mut values, cache_access) = match &attention.spans {
        Some(spans) => (span_jobs(&mut binder, spans, Some(attention.queries), tiling).0, Write),
        None => {
            (json!({ "queries": binder.view("queries", attention.queries, Read, F32X4) }), Read)
        }
    };
    let team = key_block / 2;
    let own = [
        ("cache", binder.cache(cache, cache_access, U32X4)),
        ("partials", binder.view("partials", attention.partials, Write, F32X4)),
        ("first_head", cache.heads.start.into()),
        ("heads", cache.heads.len().into()),
        ("head_dim", cache.head_dim.into()),
        ("scale", float((cache.head_dim as f32).sqrt().recip()).into()),
        ("group", attention.group.into()),
        ("window", attention.window.map_or(Value::Null, Value::from)),
        ("tile_rows", attention.workgroup_rows.into()),
        ("splits", attention.splits.into()),
        ("keys", (*key_block).into()),
        ("staged", attention.staged.into()),
        // The threads that find a largest score by shuffles, and the keys in a turn of the values' loop.
        ("shuffled", if tiling.subgroups { tiling.lanes.min(team) } else { 1 }.into()),
        ("run", if attention.staged { 4 } else { 2 }.into()),
    ];
    own.into_iter().for_each(|(name, value)| values[name] = value);
    // With more than eight queries each, a Radeon's threads would run out of registers.
    let wanted = (attention.workgroup_rows * attention.group).div_ceil(8);
    let can_grow = tiling.attention_teams > 1 && wanted * team <= WIDE;
    let threads =
        team * if can_grow { wanted.max(tiling.attention_teams) } else { tiling.attention_teams };
    let workgroups =
        [attention.splits * attention.parts_of_a_tile(), attention.tiles, cache.heads.len() as u32];
    Specialised {
        uniform: Some([attention.keys.start, attention.keys.end]),
        ..binder.finish("attention", attention.rows, threads, workgroups, values)
    }
}
