{# How the decode matmul comes by its input. Each source of weights reads it in one of three ways:
   as it is stored, as a launch before has arranged it, or staged in workgroup memory. #}
{% if arranged %}
{% include "arranged" %}

fn read_floats(at: u32, quad: u32) -> vec4<f32> { return bitcast<vec4<f32>>(arranged[at + float_word(quad)]); }
{% if arranged.has_integers %}
fn read_word(at: u32, unit: u32, word: u32) -> vec4<u32> { return arranged[at + integer_word(unit, word)]; }
{% endif %}
{% elif slab %}
// The units of 32 columns that are staged at a time, for each team.
const SLAB = {{ slab }}u;
const UNITS = {{ (columns + 31) // 32 }}u;
{% if stages_floats %}

// The odd strides keep neighbouring threads on different banks.
var<workgroup> staged_floats: array<vec4<f32>, TEAMS * SLAB * 9u>;

fn read_floats(team: u32, quad: u32) -> vec4<f32> { return staged_floats[(team * SLAB + quad / 8u % SLAB) * 9u + quad % 8u]; }
{% endif %}
{% if stages_integers %}

{% include "rounding" %}

var<workgroup> staged_words: array<u32, TEAMS * SLAB * 11u>;

fn read_word(team: u32, unit: u32, word: u32) -> vec4<u32> {
    let at = (team * SLAB + unit % SLAB) * 11u + 4u * word;
    return vec4(staged_words[at], staged_words[at + 1u], staged_words[at + 2u], staged_words[at + select(3u, 2u, word == 2u)]);
}
{% endif %}
{% for kind in ["floats"] * stages_floats + ["integers"] * stages_integers %}

// The teams' inputs are consecutive rows, from `first_row`. Every thread must take part.
fn stage_{{ kind }}(first_row: u32, first_unit: u32, thread: u32) {
{% set items = teams * slab * 8 %}
{% for i in range((items + threads - 1) // threads) %}
    let item{{ i }} = min(thread + {{ i * threads }}u, {{ items - 1 }}u);
    let row{{ i }} = min(first_row + item{{ i }} / (8u * SLAB), {{ slots // pairs_per_input - 1 }}u);
    let x{{ i }} = load_gained(input_at(row{{ i }}), min(8u * first_unit + item{{ i }} % (8u * SLAB), 8u * UNITS - 1u));
{% endfor %}
{% for i in range((items + threads - 1) // threads) %}
{% if kind == "integers" %}
    let rounded{{ i }} = round_quad(thread, x{{ i }});
{% endif %}
    {{ "if thread < %du " | format(items % threads) if loop.last and items % threads else "" }}{
{% if kind == "integers" %}
        staged_words[item{{ i }} / 8u * 11u + thread % 8u] = rounded{{ i }}.codes;
        if thread % 8u < 3u {
            staged_words[item{{ i }} / 8u * 11u + 8u + thread % 8u] = rounded{{ i }}.side;
        }
{% else %}
        staged_floats[item{{ i }} + item{{ i }} / 8u] = x{{ i }};
{% endif %}
    }
{% endfor %}
}
{% endfor %}
{% endif %}
{% if has_integers %}

fn read_unit(at: u32, unit: u32) -> Codes {
    return Codes(read_word(at, unit, 0u), read_word(at, unit, 1u), bitcast<vec4<f32>>(read_word(at, unit, 2u)));
}

fn read_chunk(at: u32, chunk: u32) -> Codes {
    let side = bitcast<vec4<f32>>(read_word(at, chunk / 2u, 2u));
    return Codes(read_word(at, chunk / 2u, chunk % 2u), vec4(0u), select(side.xyyy, side.xzzz, chunk % 2u == 1u));
}
{% endif %}
