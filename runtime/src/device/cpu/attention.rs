//! Paged attention.

use laguna_compiler::plan::{Attention, BufferId, CacheHalf};
use laguna_compiler::step::PAGE;
use rayon::prelude::*;

use super::cache::Entry;
use super::{Buffers, Inputs, dot};

/// The largest score of a split that has seen no key. The shaders use the same.
const NO_SCORE: f32 = -1e30;

pub(super) fn attention(attention: &Attention, inputs: &Inputs, out: &mut Buffers) {
    let Attention { cache, partials, .. } = attention;
    let tables = inputs.step.tiles.iter().flat_map(|tile| (0..tile.rows).map(|_| tile.table_at));
    let tables: Vec<u32> = tables.collect();
    let group_len = (attention.group * attention.splits * (cache.head_dim + 4)) as usize;

    let rows = out.get_mut::<f32>(partials.buffer).par_chunks_mut(partials.stride as usize);
    rows.zip(tables).enumerate().for_each(|(row, (stored, table_at))| {
        let groups = stored.par_chunks_mut(group_len).enumerate();
        groups.skip(cache.heads.start as usize).take(cache.heads.len()).for_each(
            |(head, records)| {
                let table =
                    &inputs.buffers.get(BufferId::PageTable(cache.pool))[table_at as usize..];
                attend(attention, inputs, row, head as u32, table, records);
            },
        );
    });
}

/// One row's group of queries against one KV head, a key at a time.
fn attend(
    attention: &Attention,
    inputs: &Inputs,
    row: usize,
    head: u32,
    table: &[u32],
    records: &mut [f32],
) {
    let (cache, splits) = (&attention.cache, attention.splits as usize);
    let channels = cache.head_dim as usize;
    let group_width = attention.group as usize * channels;
    let queries = &inputs.buffers.row::<f32>(attention.queries, row)[head as usize * group_width..]
        [..group_width];
    if attention.keys.start == 0 {
        for record in records.chunks_mut(channels + 4) {
            record[channels..].copy_from_slice(&[NO_SCORE, 0.0, 0.0, 0.0]);
        }
    }

    let end = inputs.step.rows[row].position + 1;
    let oldest = attention.window.map_or(0, |window| end.saturating_sub(window));
    let scale = (channels as f32).sqrt().recip();
    let shards: Vec<&[u8]> = cache.shards.iter().map(|&shard| inputs.buffers.get(shard)).collect();
    let (mut key, mut value) = (vec![0.0; channels], vec![0.0; channels]);
    for position in oldest.max(attention.keys.start)..end.min(attention.keys.end) {
        let page = table[(position / PAGE) as usize];
        let (shard, bytes) = cache.locate(page, head - cache.heads.start);
        for (half, out) in [(CacheHalf::Keys, &mut key), (CacheHalf::Values, &mut value)] {
            Entry { cache, half, position }.load(&shards[shard][bytes.clone()], out);
        }
        let split = (position / attention.key_block) as usize % splits;
        for (query, records) in
            queries.chunks(channels).zip(records.chunks_mut(splits * (channels + 4)))
        {
            let (sums, state) = records[split * (channels + 4)..].split_at_mut(channels);
            let score = dot(query, &key) * scale;
            let largest = state[0].max(score);
            let (rescale, weight) = ((state[0] - largest).exp(), (score - largest).exp());
            if state[1] == 0.0 {
                sums.fill(0.0);
            }
            sums.iter_mut()
                .zip(&value)
                .for_each(|(sum, value)| *sum = *sum * rescale + weight * value);
            (state[0], state[1]) = (largest, state[1] * rescale + weight);
        }
    }
}
