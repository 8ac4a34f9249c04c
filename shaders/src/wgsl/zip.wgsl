// Narrow codes come apart most easily as columns 0, 4, 1, 5 and 2, 6, 3, 7 of each eight. This takes the
// two low bytes of each word in turn, which puts other codes in that order.
fn zip_bytes(first: u32, second: u32) -> u32 {
    let both = (first & 0xffffu) | (second << 16u);
    return (both & 0xff0000ffu) | ((both & 0xff00u) << 8u) | ((both >> 8u) & 0xff00u);
}
