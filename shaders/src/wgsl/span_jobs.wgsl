{# Norms, rotations and cache writes. LANES neighbouring threads share a span of one row. #}
{% set finds_peaks = jobs | selectattr("cache") | selectattr("cache.element", "eq", "int8") | list %}
{% include "lanes" %}

{% if jobs | selectattr("cache") | selectattr("cache.element", "eq", "f16") | list %}
// A NaN, or a value above 65504, is stored as NaN, so that its request fails. Packing does not promise that.
fn halve(four: vec4<f32>) -> vec2<u32> {
    let is_beyond = (bitcast<vec4<u32>>(four) & vec4(0x7fffffffu)) > vec4(0x477fe000u);
    let nans = select(vec4(0u), vec4(0x7e00u, 0x7e000000u, 0x7e00u, 0x7e000000u), is_beyond);
    let within = clamp(four, vec4(-65504.0), vec4(65504.0));
    return vec2(pack2x16float(within.xy), pack2x16float(within.zw)) | nans.xz | nans.yw;
}

{% endif %}
{% for job in jobs %}
{% set j = loop.index0 %}
fn normed{{ j }}(at: u32, scale: f32, column: u32) -> f32 {
    return {{ job.input.name }}[at + column]{{ " * scale * %s[column]" | format(job.norm.name) if job.norm else "" }};
}

fn value{{ j }}(row: u32, at: u32, scale: f32, column: u32) -> f32 {
    let own = normed{{ j }}(at, scale, column);
{% if job.rotation %}
    const PAIRS = {{ job.rotation.rotated // 2 }}u;
    if column < 2u * PAIRS {
        let angle_at = step_words[step_words[{{ header.rope_at }}] + row] + {{ job.rotation.offset }}u + column % PAIRS;
        let cosine = bitcast<f32>(step_words[angle_at]);
        let sine = bitcast<f32>(step_words[angle_at + PAIRS]);
        let other = normed{{ j }}(at, scale, (column + PAIRS) % (2u * PAIRS));
        return fma(other, select(sine, -sine, column < PAIRS), own * cosine);
    }
{% endif %}
    return own;
}

{% if job.cache or job.is_kept %}
fn four_values{{ j }}(row: u32, at: u32, scale: f32, column: u32) -> vec4<f32> {
    return vec4({% for i in range(4) %}value{{ j }}(row, at, scale, column + {{ i }}u){{ "" if loop.last else ", " }}{% endfor %});
}

{% endif %}
{% if job.cache %}
fn store{{ j }}(page: u32, at: u32, word: {{ job.cache_word }}) {
{% for shard in job.cache.shards %}
    if page / {{ job.cache.pages_per_shard }}u == {{ loop.index0 }}u {
        {{ shard }}[at] = word;
    }
{% endfor %}
}

{% endif %}
fn job{{ j }}(row: u32, span: u32, thread: u32) {
    const SPAN = {{ job.span }}u;
    let lane = thread % LANES;
{% if job.select_outputs %}
    let input_row = step_words[output_record(row) + {{ output.row }}u];
{% else %}
    let input_row = row;
{% endif %}
    let at = input_row * {{ job.input.stride }}u + {{ job.input.offset }}u + min(span, {{ job.spans - 1 }}u) * SPAN;
{% if job.norm %}
    var squares = 0.0;
    for (var column = lane; column < SPAN; column += LANES) {
        squares = fma({{ job.input.name }}[at + column], {{ job.input.name }}[at + column], squares);
    }
    let scale = inverseSqrt(fma(sum_lanes(thread, vec4(squares)).x, 1.0 / f32(SPAN), {{ job.norm.eps }}));
{% else %}
    let scale = 1.0;
{% endif %}
{% set int8 = job.cache and job.cache.element == "int8" %}
{% if int8 %}
    // The largest magnitude, and whether there is a NaN, which max would drop.
    var peak = vec4(0.0);
    for (var column = lane; column < SPAN; column += LANES) {
        let value = value{{ j }}(row, at, scale, column);
        peak = max(peak, vec4(abs(value), f32((bitcast<u32>(value) & 0x7fffffffu) > 0x7f800000u), 0.0, 0.0));
    }
    peak = max_lanes(thread, peak);
    // Rounded up to four significant bits.
    let step_bits = (bitcast<u32>(clamp(peak.x * (1.0 / 127.0), {{ job.cache.int8_scales | join(", ") }})) + 0xfffffu) & 0xfff00000u;
{% endif %}
    if span >= {{ job.spans }}u {
        return;
    }
{% if job.cache %}
{% set per_word = {"f32": 4, "f16": 8, "int8": 4}[job.cache.element] %}
    let page = step_words[row_record(row) + {{ row.pages + job.cache.pool }}u];
    let slot = step_words[row_record(row) + {{ row.position }}u] % {{ page }}u;
    let head_at = (page % {{ job.cache.pages_per_shard }}u * {{ job.spans }}u + span) * {{ job.cache.head_page_bytes // (4 if int8 else 16) }}u;
{% if int8 %}
    if lane == 0u {
        let scale_at = head_at + {{ page // 2 }}u * SPAN + {{ 0 if job.keys else page }}u + slot;
        store{{ j }}(page, scale_at, select(step_bits, 0x7fc00000u, peak.y != 0.0 || peak.x > 127.0 * {{ job.cache.int8_scales[1] }}));
    }
{% endif %}
    for (var column = {{ per_word }}u * lane; column < SPAN; column += {{ per_word }}u * LANES) {
{% if job.keys %}
        let element = (column / 8u * {{ page }}u + slot) * 8u + column % 8u;
{% else %}
        let element = ({{ page }}u + slot) * SPAN + column;
{% endif %}
        let four = four_values{{ j }}(row, at, scale, column);
{% if int8 %}
        let codes = vec4<u32>(clamp(round(four / bitcast<f32>(step_bits)), vec4(-127.0), vec4(127.0)) + 128.0);
        let word = codes.x | (codes.y << 8u) | (codes.z << 16u) | (codes.w << 24u);
{% elif per_word == 8 %}
        let word = vec4(halve(four), halve(four_values{{ j }}(row, at, scale, column + 4u)));
{% else %}
        let word = bitcast<vec4<u32>>(four);
{% endif %}
        store{{ j }}(page, head_at + element / {{ per_word }}u, word);
    }
{% elif job.is_kept %}
    for (var quad = lane; quad < SPAN / 4u; quad += LANES) {
        own_queries[span % GROUP * (SPAN / 4u) + quad] = four_values{{ j }}(row, at, scale, 4u * quad);
    }
{% else %}
    for (var column = lane; column < SPAN; column += LANES) {
        {{ job.out.name }}[row * {{ job.out.stride }}u + {{ job.out.offset }}u + span * SPAN + column] = value{{ j }}(row, at, scale, column);
    }
{% endif %}
}

{% endfor %}
