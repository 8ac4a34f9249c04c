// An integer that sorts like the float with these bits. Unlike floats, these are always ordered.
fn sortable(float_bits: u32) -> u32 {
    if float_bits > 0x80000000u {
        return ~float_bits;
    }
    return float_bits | 0x80000000u;
}

fn unsorted(key: u32) -> f32 { return bitcast<f32>(select(~key, key & 0x7fffffffu, key >= 0x80000000u)); }
