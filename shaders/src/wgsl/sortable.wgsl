// An integer that sorts like the float with these bits. Unlike floats, these are always ordered.
fn sortable(float_bits: u32) -> u32 {
    return select(float_bits | 0x80000000u, ~float_bits, float_bits > 0x80000000u);
}

fn unsorted(key: u32) -> f32 { return bitcast<f32>(select(~key, key & 0x7fffffffu, key >= 0x80000000u)); }
