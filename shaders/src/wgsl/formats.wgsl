{# For each source of weights (a buffer and a format): how to find a row, load a chunk of it, and
   turn that into floats. compiler/src/format/layout.rs has the layout. #}
// Indexing a vector by a variable would send it to memory on some GPUs.
fn quarter(word: vec4<u32>, index: u32) -> u32 {
    let half = select(word.xy, word.zw, index >= 2u);
    return select(half.x, half.y, index % 2u == 1u);
}

// Codes 2 * pair and 2 * pair + 1 of 32, from a plane of fewer than 8 bits, at bit `to` of each half.
fn plane_pair(plane: vec4<u32>, pair: u32, bits: u32, to: u32) -> u32 {
    let word = quarter(plane, pair * bits / 16u);
    let at = pair * bits % 16u;
    return select(word >> (at - to), word << (to - at), at < to) & ((((1u << bits) - 1u) * 0x10001u) << to);
}

// The entries of a table of 16 bytes.
fn look_up(table: vec4<u32>, codes: vec4<u32>) -> vec4<u32> {
    let odd_word = (codes & vec4(4u)) != vec4(0u);
    let words = select(select(table.xxxx, table.yyyy, odd_word), select(table.zzzz, table.wwww, odd_word), codes >= vec4(8u));
    return (words >> (codes % 4u * 8u)) & vec4(255u);
}

// Bytes 0 and 2 as FP8 numbers, divided by 256.
fn widen_e4m3(bytes: u32) -> vec2<f32> {
    return unpack2x16float(((bytes & 0x00800080u) << 8u) | ((bytes & 0x007f007fu) << 7u));
}

// Where a row's codes start, in 16-byte words, and its side data, in 4-byte ones.
struct StoredRow { codes: u32, side: u32 }

// A 16-byte word of wide codes, or 32 narrow ones, with the words that hold their side data. Nothing
// has been computed from it yet, so its loads may still be under way.
struct Fetched { low: vec4<u32>, high: vec2<u32>, fields: vec2<u32>, extra: u32 }

// For each half, weight = code * scale + offset.
struct Chunk { low: vec4<u32>, high: vec2<u32>, scales: vec2<f32>, offsets: vec2<f32> }

{% for source in sources %}
{% set s = loop.index0 %}
{% set q = source.quantised %}
// {{ source.format }}
fn find_row{{ s }}(matrix: u32, row: u32) -> StoredRow {
    let side = 4u * (matrix + ((row | 3u) + 1u) * {{ source.code_words }}u) + row * {{ source.side_quarters }}u;
    return StoredRow(matrix + row * {{ source.code_words }}u + row / 4u * {{ source.side_quarters }}u, side);
}

{% if q %}
fn load_quarter{{ s }}(at: u32) -> u32 { return {{ source.name }}[at / 4u][at % 4u]; }

{% endif %}
{% if q and q.grid %}
{% set g = q.grid %}
// From a chunk's four runs and the field of each one's group to a plane of table codes.
// compiler/src/format/grid.rs has the rules.
fn expand{{ s }}(chunk: Chunk, fields: vec4<u32>) -> vec4<u32> {
{% if source.bits == 1 %}
    var codes = (chunk.low >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
{% else %}
    var codes = (chunk.low.xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(65535u);
{% endif %}
{% if q.planes[1] %}
    codes |= ((chunk.high.xxxx >> vec4(0u, 8u, 16u, 24u)) & vec4(255u)) << vec4(16u);
{% endif %}
    codes |= ((fields >> vec4({{ g.spills_at | join("u, ") }}u)) & vec4({{ 2 ** g.spill_bits - 1 }}u)) << vec4({{ 8 * source.bits }}u);
    var levels = vec4(0u);
{% for i in range(g.indices) %}
    let at{{ i }} = (codes & vec4({{ 2 ** g.index_bits - 1 }}u)) + {{ g.first_entry }}u;
    levels |= vec4({% for c in "xyzw" %}grids[at{{ i }}.{{ c }}]{{ "" if loop.last else ", " }}{% endfor %}) << vec4({{ 8 * i }}u);
    codes >>= vec4({{ g.index_bits }}u);
{% endfor %}
{% if g.signs == "group" %}
    return levels | ((fields >> vec4({{ q.scale.bits - 1 }}u)) * 0x88888888u);
{% elif g.signs == "run" %}
    return levels | (codes * 0x88888888u);
{% else %}
{% if g.signs == "even" %}
    codes |= (countOneBits(codes) & vec4(1u)) << vec4(7u);
{% endif %}
    var signs = (codes & vec4(0x55u)) | ((codes & vec4(0xaau)) << vec4(15u));
    signs = (signs | (signs << vec4(4u))) & vec4(0x05050505u);
    return levels | (((signs | (signs << vec4(2u))) & vec4(0x11111111u)) << vec4(3u));
{% endif %}
}

{% endif %}
{% if q %}
{% set columns = 4 * source.quads %}
{% set groups = 2 if q.scale.columns < columns else 1 %}
fn scale_bit{{ s }}(index: u32) -> u32 { return index / {{ groups * q.scale.columns // columns }}u * {{ groups * q.scale.bits }}u; }
{% if q.extra %}
fn extra_bit{{ s }}(index: u32) -> u32 { return {{ source.extras_bit }}u + index / {{ q.extra.columns // columns }}u * {{ q.extra.bits }}u; }
{% endif %}

{% endif %}
fn fetch{{ s }}(row: StoredRow, index: u32) -> Fetched {
    var fetched: Fetched;
{% if source.bits == 1 %}
    fetched.low = vec4(load_quarter{{ s }}(4u * row.codes + index));
{% elif source.bits < 4 %}
    fetched.low = {{ source.name }}[row.codes + index / 2u];
{% else %}
    fetched.low = {{ source.name }}[row.codes + index];
{% endif %}
{% if q %}
{% for i in range(q.planes[1]) %}
    fetched.high[{{ i }}] = load_quarter{{ s }}(4u * row.codes + {{ source.high_at + i }}u + index * {{ q.planes[1] }}u);
{% endfor %}
    fetched.fields.x = load_quarter{{ s }}(row.side + scale_bit{{ s }}(index) / 32u);
{% if q.scale.straddles %}
    fetched.fields.y = load_quarter{{ s }}(row.side + (scale_bit{{ s }}(index) + {{ groups * q.scale.bits - 1 }}u) / 32u);
{% endif %}
{% if q.extra %}
    fetched.extra = load_quarter{{ s }}(row.side + extra_bit{{ s }}(index) / 32u);
{% endif %}
{% endif %}
    return fetched;
}

fn open{{ s }}(fetched: Fetched, index: u32) -> Chunk {
    var chunk = Chunk(fetched.low, fetched.high, vec2(0.0), vec2(0.0));
{% if source.bits in [2, 3] %}
    chunk.low = select(chunk.low.xyxy, chunk.low.zwzw, index % 2u == 1u);
{% endif %}
{% if q %}
    var fields = fetched.fields.x >> (scale_bit{{ s }}(index) % 32u);
{% if q.scale.straddles %}
    fields |= (fetched.fields.y << 1u) << (31u - scale_bit{{ s }}(index) % 32u);
{% endif %}
{% if q.extra %}
    let extra = fetched.extra >> (extra_bit{{ s }}(index) % 32u);
{% endif %}
{% if q.scales == "bf16" %}
    chunk.scales = vec2(bitcast<f32>(fields << 16u));
{% elif q.scales == "f16" %}
    chunk.scales = unpack2x16float(fields).xx;
{% elif q.scales == "f16_pair" %}
    chunk.scales = unpack2x16float(fields).xx;
    chunk.offsets = unpack2x16float(fields).yy;
{% elif q.scales == "e8m0" %}
    chunk.scales = vec2(bitcast<f32>(max((fields & 255u) << 23u, 1u << 22u)));
{% elif q.scales == "f32" %}
    chunk.scales = vec2(bitcast<f32>(fields));
{% else %}
    let halves = vec2(fields, fields >> {{ (groups - 1) * q.scale.bits }}u) & vec2({{ 2 ** q.scale.bits - 1 }}u);
{% if q.scales == "e4m3" %}
    chunk.scales = widen_e4m3(halves.x | (halves.y << 16u)) * (256.0 / bitcast<f32>(extra));
{% elif q.grid %}
    chunk.scales = unpack2x16float(extra).x * vec2<f32>((halves & vec2({{ 2 ** q.grid.scale_bits - 1 }}u)) * 2u + 1u);
    chunk.low = expand{{ s }}(chunk, halves.xxyy);
{% elif q.minimums %}
    let factors = unpack2x16float(extra);
    chunk.scales = factors.x * vec2<f32>(halves & vec2({{ 2 ** (q.scale.bits // 2) - 1 }}u));
    chunk.offsets = -factors.y * vec2<f32>(halves >> vec2({{ q.scale.bits // 2 }}u));
{% else %}
    chunk.scales = unpack2x16float(extra).x * (vec2<f32>(halves) - {{ 2 ** (q.scale.bits - 1) }}.0);
{% endif %}
{% endif %}
{% if q.table %}
    chunk.scales *= {{ q.step }};
{% endif %}
{% if q.codes == "e4m3" %}
    chunk.scales *= 256.0;
{% elif q.codes == "zero_points" %}
    chunk.offsets = chunk.scales * -f32(extra & {{ 2 ** source.bits - 1 }}u);
{% elif not q.minimums %}
    chunk.offsets = chunk.scales * -{{ q.zero }}.0;
{% endif %}
{% endif %}
    return chunk;
}

fn load{{ s }}(row: StoredRow, index: u32) -> Chunk { return open{{ s }}(fetch{{ s }}(row, index), index); }

{% if q and source.bits < 8 %}
{% set low_bits, high_bits = [4, 0] if q.table else q.planes %}
// Two codes, as `plane_pair` gives them.
fn code_pair{{ s }}(chunk: Chunk, pair: u32, to: u32) -> u32 {
    return plane_pair(chunk.low, pair, {{ low_bits }}u, to){{ " | plane_pair(chunk.high.xyxy, pair, %du, to + %du)" | format(high_bits, low_bits) if high_bits else "" }};
}

{% endif %}
{% if q and q.table %}
const TABLE{{ s }} = vec4({{ q.table | join("u, ") }}u);

{% endif %}
// Weights 4 * quad to 4 * quad + 3 of a chunk.
fn decode{{ s }}(chunk: Chunk, quad: u32) -> vec4<f32> {
{% if q and q.codes == "e4m3" %}
    let bytes = quarter(chunk.low, quad);
    return vec4(widen_e4m3(bytes), widen_e4m3(bytes >> 8u)).xzyw * chunk.scales.x;
{% elif q %}
    let affine = select(vec2(chunk.scales.x, chunk.offsets.x), vec2(chunk.scales.y, chunk.offsets.y), {{ "quad >= 4u" if q.scale.columns == 16 else "false" }});
{% if q.table %}
    let pairs = vec2(code_pair{{ s }}(chunk, 2u * quad, 0u), code_pair{{ s }}(chunk, 2u * quad + 1u, 0u));
    let codes = look_up(TABLE{{ s }}, (pairs.xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(15u));
    return fma(vec4<f32>(codes), affine.xxxx, affine.yyyy);
{% else %}
    // At the top of the mantissa of an f16 that is 2^bits, a code adds itself. That is quicker than a conversion.
    const BIAS = {{ (15 + source.bits) * 1024 }}u * 0x10001u;
{% if source.bits == 8 %}
    let bytes = quarter(chunk.low, quad);
    let biased = vec4(unpack2x16float(((bytes << 2u) & 0x03fc03fcu) | BIAS), unpack2x16float(((bytes >> 6u) & 0x03fc03fcu) | BIAS)).xzyw;
{% else %}
    let biased = vec4(
        unpack2x16float(code_pair{{ s }}(chunk, 2u * quad, {{ 10 - source.bits }}u) | BIAS),
        unpack2x16float(code_pair{{ s }}(chunk, 2u * quad + 1u, {{ 10 - source.bits }}u) | BIAS),
    );
{% endif %}
    return fma(biased, affine.xxxx, vec4(fma(affine.x, -{{ 2 ** source.bits }}.0, affine.y)));
{% endif %}
{% elif source.format == "bf16" %}
    let pairs = select(chunk.low.xy, chunk.low.zw, quad == 1u);
    return bitcast<vec4<f32>>(vec4(pairs.x << 16u, pairs.x & 0xffff0000u, pairs.y << 16u, pairs.y & 0xffff0000u));
{% elif source.format == "f16" %}
    let pairs = select(chunk.low.xy, chunk.low.zw, quad == 1u);
    return vec4(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
{% else %}
    return bitcast<vec4<f32>>(chunk.low);
{% endif %}
}

{% endfor %}
