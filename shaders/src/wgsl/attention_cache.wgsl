{# Reading the cache, and passing a block of it through workgroup memory. #}
const PAGE = {{ page }}u;
// A word is eight channels, and a quad four.
const WORDS = {{ head_dim // 8 }}u;
const QUADS = 2u * WORDS;

// What a workgroup reads: the keys from `begin` to `end` of a head. Outside them, a page holds stale bits.
struct Range { table_at: u32, head: u32, begin: u32, end: u32, first_position: u32 }

{% if cache.element == "f16" %}
alias Quad = vec2<u32>;
fn widen(quad: Quad) -> vec4<f32> { return vec4(unpack2x16float(quad.x), unpack2x16float(quad.y)); }
fn is_finite(quad: Quad) -> bool { return all((vec4(quad, quad >> vec2(16u)) & vec4(0x7c00u)) != vec4(0x7c00u)); }
{% else %}
alias Quad = vec4<f32>;
fn widen(quad: Quad) -> vec4<f32> { return quad; }
fn is_finite(quad: Quad) -> bool { return all((bitcast<vec4<u32>>(quad) & vec4(0x7f800000u)) != vec4(0x7f800000u)); }
{% endif %}
struct Word { low: Quad, high: Quad }

// 16 bytes of one head's page.
fn load_page(page: u32, head: u32, index: u32) -> vec4<u32> {
    let at = (page % {{ cache.pages_per_shard }}u * {{ heads }}u + head) * {{ cache.head_page_bytes // 16 }}u + index;
{% for shard in cache.shards %}
    {{ "" if loop.last else "if page < %du " | format(loop.index * cache.pages_per_shard) }}{
        return {{ shard }}[at];
    }
{% endfor %}
}

// A word of a page. `slot` is the key's, plus PAGE for a value.
fn stored_word(range: Range, key: u32, word: u32, slot: u32) -> Word {
    let page = page_table[range.table_at + min(max(key, range.begin), range.end - 1u) / PAGE];
{% if cache.element == "int8" %}
    let scales = bitcast<vec4<f32>>(load_page(page, range.head, PAGE * WORDS + slot / 4u));
    let pair = select(scales.xy, scales.zw, slot % 4u >= 2u);
    let scale = vec4(select(pair.x, pair.y, slot % 2u == 1u));
    let two = load_page(page, range.head, word / 2u);
    let codes = select(two.xy, two.zw, word % 2u == 1u);
    let low = (codes.xxxx >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    let high = (codes.yyyy >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    return Word(fma(vec4<f32>(low), scale, -128.0 * scale), fma(vec4<f32>(high), scale, -128.0 * scale));
{% elif cache.element == "f16" %}
    let halves = load_page(page, range.head, word);
    return Word(halves.xy, halves.zw);
{% else %}
    return Word(bitcast<vec4<f32>>(load_page(page, range.head, 2u * word)), bitcast<vec4<f32>>(load_page(page, range.head, 2u * word + 1u)));
{% endif %}
}

// The same, or zeros for a key outside the range. With a branch here, SwiftShader takes minutes and
// gigabytes to compile a thread that holds eight words.
fn load_word(range: Range, key: u32, word: u32, slot: u32) -> Word {
    let stored = stored_word(range, key, word, slot);
    let is_within = (key >= range.begin) & (key < range.end);
    return Word(select(Quad(), stored.low, is_within), select(Quad(), stored.high, is_within));
}

fn load_key(range: Range, key: u32, word: u32) -> Word { return load_word(range, key, word * PAGE + key % PAGE, key % PAGE); }
fn load_value(range: Range, key: u32, word: u32) -> Word { return load_word(range, key, (PAGE + key % PAGE) * WORDS + word, PAGE + key % PAGE); }

{% if tile_rows > 1 %}
// A weight of 0 does not hide a value that is NaN or infinite from the rows before it. So such a
// value counts as 0, and the rows from the first of them on become NaN at the end.
var<workgroup> first_spoilt: atomic<u32>;

{% endif %}
fn harmless(range: Range, key: u32, value: Word) -> Word {
{% if tile_rows > 1 %}
    if key > range.first_position && !(is_finite(value.low) && is_finite(value.high)) {
        atomicMin(&first_spoilt, key);
        return Word();
    }
{% endif %}
    return value;
}

{% if staged %}
// A block's keys as [quad][key], and then its values as [key][quad].
var<workgroup> block_quads: array<Quad, KEYS * QUADS>;

// The words of a block are its items, in the order in which the cache holds them.
fn key_of_item(item: u32) -> u32 { return item / (PAGE * WORDS) * PAGE + item % PAGE; }
fn fetch_key(range: Range, first: u32, item: u32) -> Word { return load_key(range, first + key_of_item(item), item / PAGE % WORDS); }
fn fetch_value(range: Range, first: u32, item: u32) -> Word { return load_value(range, first + item / WORDS, item % WORDS); }

fn stage_key(item: u32, word: Word) {
    let at = item / PAGE % WORDS * 2u * KEYS + key_of_item(item);
    block_quads[at] = word.low;
    block_quads[at + KEYS] = word.high;
}

fn stage_value(range: Range, first: u32, item: u32, word: Word) {
    let value = harmless(range, first + item / WORDS, word);
    block_quads[2u * item] = value.low;
    block_quads[2u * item + 1u] = value.high;
}

fn read_key(range: Range, first: u32, key: u32, word: u32) -> Word {
    return Word(block_quads[2u * word * KEYS + key], block_quads[(2u * word + 1u) * KEYS + key]);
}

fn read_value(range: Range, first: u32, key: u32, quad: u32) -> vec4<f32> { return widen(block_quads[key * QUADS + quad]); }
{% else %}
fn read_key(range: Range, first: u32, key: u32, word: u32) -> Word { return load_key(range, first + key, word); }

fn read_value(range: Range, first: u32, key: u32, quad: u32) -> vec4<f32> {
    let value = harmless(range, first + key, load_value(range, first + key, quad / 2u));
    return widen(select(value.low, value.high, quad % 2u == 1u));
}
{% endif %}
