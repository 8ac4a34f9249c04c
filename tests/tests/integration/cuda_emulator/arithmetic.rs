//! The tensor cores' arithmetic, on worked values.

use laguna_tests::{emulator_counts, on_emulator};

use super::{Card, Mapped};

/// Every row of A is the first 16 words, and every column of B the next. The accumulator follows.
const PRODUCT: &str = "
    if (threadIdx.x >= 32) return;
    const float* in = (const float*)words + 2 * (threadIdx.x % 4);
    auto pair = [&](int at) { return number ? pack_f16(in[at], in[at + 1]) : pack_bf16(in[at], in[at + 1]); };
    const unsigned a[4] = {pair(0), pair(0), pair(8), pair(8)};
    const float c = __uint_as_float(words[32]);
    float d[4] = {c, c, c, c};
    (number ? mma_f16 : mma_bf16)(d, a, pair(16), pair(24));
    for (int i = 0; i < 4; i++) words[33 + 4 * threadIdx.x + i] = __float_as_uint(d[i]);";

const BF16: u64 = 0;
const F16: u64 = 1;

#[test]
#[ignore = "needs the CUDA emulator"]
fn mma_cuts_its_terms_and_rounds_toward_zero() {
    on_emulator(&[], || {
        let (card, memory) = (Card::open(0), Mapped::new(33 + 128));
        let kernel = card.load(PRODUCT, 0);
        // Each term is its k and its two factors.
        let product = |operands, accumulator: f32, terms: &[(usize, f32, f32)]| {
            let mut inputs = [0.0; 33];
            inputs[32] = accumulator;
            for &(k, a, b) in terms {
                (inputs[k], inputs[16 + k]) = (a, b);
            }
            memory.write(&inputs.map(f32::to_bits));
            card.start(kernel, 1, memory.address, operands).result().unwrap();
            card.finish();
            let results = &memory.read()[33..];
            assert_eq!(results, [results[0]; 128]);
            f32::from_bits(results[0])
        };
        let two = |exponent| 2_f64.powi(exponent) as f32;
        let term = |k, exponent| (k, two(-12), two(exponent + 12));
        for operands in [BF16, F16] {
            let sum = |accumulator, terms: &[_]| product(operands, accumulator, terms);
            assert_eq!(sum(1.0, &[term(0, -24), term(7, -24)]), 1.0 + two(-23), "24 bits are kept");
            assert_eq!(sum(1.0, &[0, 1, 2, 3, 4, 5, 6, 7].map(|k| term(k, -25))), 1.0, "not 25");
            assert_eq!(sum(-1.0, &[term(0, -25)]), -1.0, "a term is cut toward zero");
            assert_eq!(sum(1.0, &[term(0, -23), term(1, -24)]), 1.0 + two(-23), "so is the sum");
            assert_eq!(sum(1.0, &[term(7, -24), term(8, -24)]), 1.0, "eight at a time");
            let cancelling = [(0, 1.5, 1.5), (1, 1.5, -1.5), term(2, -24)];
            assert_eq!(sum(0.0, &cancelling), two(-24), "2.25 has the exponent of its factors");
            assert_eq!(sum(1.0, &[(9, f32::INFINITY, -2.0)]), f32::NEG_INFINITY);
            assert!(sum(1.0, &[(0, f32::INFINITY, 0.0)]).is_nan());
            assert!(sum(f32::INFINITY, &[(0, f32::INFINITY, -1.0)]).is_nan());
            assert!(sum(1.0, &[(15, f32::NAN, 0.0)]).is_nan());
        }
        let huge = two(100);
        assert_eq!(product(BF16, 1.0, &[(0, huge, huge), (1, huge, -huge)]), 0.0);
        assert_eq!(product(BF16, 1.0, &[(0, huge, huge)]), f32::INFINITY);
        assert_eq!(product(BF16, 0.0, &[(0, two(-70), two(-70))]), two(-140));
        assert_eq!(emulator_counts("mma")[0], 23);
    });
}
