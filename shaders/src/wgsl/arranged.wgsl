{# Where the 16-byte words of an ArrangedRow lie. Prefill reads each unit whole, so it has runs of one. #}
const RUN = {{ arranged.run }}u;
fn float_word(quad: u32) -> u32 { return (quad / 8u / RUN * 8u + quad % 8u) * RUN + quad / 8u % RUN; }
fn integer_word(unit: u32, word: u32) -> u32 { return {{ arranged.integers_at }}u + (unit / RUN * 3u + word) * RUN + unit % RUN; }
