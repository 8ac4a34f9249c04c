{# Products of weights and inputs as signed bytes. #}
{% include "zip" %}

// A unit of 32 columns, or in `low` a chunk of 16. The side data of weights is the scale of each half
// and then the offset of each; that of inputs is their scale, and the sum of each half's values.
struct Codes { low: vec4<u32>, high: vec4<u32>, side: vec4<f32> }

fn dot16(a: vec4<u32>, b: vec4<u32>) -> i32 {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn add_chunk(sum: f32, w: Codes, x: Codes) -> f32 {
    return fma(w.side.x, x.side.x * f32(dot16(w.low, x.low)), fma(w.side.z, x.side.y, sum));
}

fn add_halves(sum: f32, w: Codes, x: Codes) -> f32 {
    return fma(w.side.y, x.side.x * f32(dot16(w.high, x.high)), fma(w.side.w, x.side.z, add_chunk(sum, w, x)));
}

// Where both halves have the same scale.
fn add_unit(sum: f32, w: Codes, x: Codes) -> f32 {
    return fma(w.side.x, x.side.x * f32(dot16(w.low, x.low) + dot16(w.high, x.high)), fma(w.side.z, x.side.y + x.side.z, sum));
}

{% for source in sources %}
{% if source.integers %}
{% set s = loop.index0 %}
{% set q = source.quantised %}
{% set is_wide = q.table or source.bits == 8 %}
// Four of a chunk's codes, in the order of the inputs'.
fn bytes{{ s }}(chunk: Chunk, word: u32) -> u32 {
{% if source.bits == 8 and in_order %}
    let codes = quarter(chunk.low, word);
{% elif source.bits == 8 %}
    let codes = zip_bytes(quarter(chunk.low, word & 2u) >> (word % 2u * 16u), quarter(chunk.low, word | 1u) >> (word % 2u * 16u));
{% elif q.table or q.planes[0] == 4 %}
    var codes = (quarter(chunk.low, word / 2u) >> (word % 2u * 4u)) & 0x0f0f0f0fu;
{% if q.table %}
    codes = pack4xU8(look_up(TABLE{{ s }}, unpack4xU8(codes)));
{% elif q.planes[1] %}
    let pair = word / 2u * 4u + word % 2u;
    codes |= plane_pair(chunk.high.xyxy, pair, {{ q.planes[1] }}u, 4u) | plane_pair(chunk.high.xyxy, pair + 2u, {{ q.planes[1] }}u, 12u);
{% endif %}
{% else %}
    let pair = word / 2u * 4u + word % 2u;
    let codes = code_pair{{ s }}(chunk, pair, 0u) | code_pair{{ s }}(chunk, pair + 2u, 8u);
{% endif %}
    return codes{{ " ^ 0x80808080u" if is_wide else "" }};
}

fn codes{{ s }}(chunk: Chunk) -> Codes {
    return Codes(
        vec4(bytes{{ s }}(chunk, 0u), bytes{{ s }}(chunk, 1u), bytes{{ s }}(chunk, 2u), bytes{{ s }}(chunk, 3u)),
{% if source.bits == 8 %}
        vec4(0u),
{% else %}
        vec4(bytes{{ s }}(chunk, 4u), bytes{{ s }}(chunk, 5u), bytes{{ s }}(chunk, 6u), bytes{{ s }}(chunk, 7u)),
{% endif %}
        vec4(chunk.scales, {{ "fma(chunk.scales, vec2(128.0), chunk.offsets)" if is_wide else "chunk.offsets" }}),
    );
}

{% endif %}
{% endfor %}
