use std::path::Path;

use fastrand::Rng;
use laguna_compiler::tensors::MatrixId;
use safetensors::SafeTensors;

use super::*;

/// Repacks and decodes a source: whole, and cut inside its groups and blocks.
fn assert_decodes_to(source: Source, expected: &[f32], name: &str) {
    let width = source.columns;
    let rows = expected.len() as u32 / width;
    assert_eq!(source.codes.len(), rows as usize * source.row_bytes(), "{name}");
    let cuts = [0..width, 32..width, 32..64, width / 64 * 32..width];
    let orders = [source.format(), source.format().interleaved()];
    for (columns, whole) in cuts.iter().flat_map(|cut| orders.map(|whole| (cut.clone(), whole))) {
        let format = match whole {
            Format::Quantised(format) => Format::Quantised(format.cut(&columns)),
            float => float,
        };
        let shard = Shard { matrix: MatrixId(0), rows: 0..rows, columns: columns.clone(), format };
        let row_bytes = format.row_layout(columns.len() as u32).bytes as usize;
        let mut repacked = vec![0; rows as usize * row_bytes];
        source.repack(0, &shard, repacked.chunks_mut(row_bytes));
        for (row, expected) in repacked.chunks(row_bytes).zip(expected.chunks(width as usize)) {
            let mut decoded = vec![f32::NAN; columns.len()];
            format.decode_row(row, &mut decoded);
            let expected = &expected[columns.start as usize..columns.end as usize];
            assert_eq!(decoded, expected, "{name}, columns {columns:?}");
        }
    }
}

/// A tensor of f32, and its columns.
fn dequantised(vectors: &SafeTensors, name: &str) -> (Vec<f32>, u32) {
    let tensor = vectors.tensor(&format!("{name}.dequantised")).unwrap();
    (bytemuck::pod_collect_to_vec(tensor.data()), tensor.shape()[1] as u32)
}

#[test]
fn rows_decode_to_exactly_what_compressed_tensors_gives() {
    let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/golden");
    let file = std::fs::read(golden.join("vectors/expected.safetensors")).unwrap();
    let vectors = SafeTensors::deserialize(&file).unwrap();
    let scale = Float::Bf16;
    for name in
        ["int4_asym_g32", "int8_asym_g32", "int8_channel", "int4_g128", "fp8_block", "nvfp4"]
    {
        let part = |part: &str| Some(vectors.tensor(&format!("{name}.{part}")).ok()?.data());
        let (scales, zero_points) = (part("weight_scale").unwrap(), part("weight_zero_point"));
        let int = |bits, group| Encoding::Int { bits, group, scale, scales, zero_points };
        let encoding = match name {
            "int4_asym_g32" => int(4, 32),
            "int8_asym_g32" => int(8, 32),
            "int8_channel" => int(8, 96),
            "int4_g128" => int(4, 128),
            "fp8_block" => Encoding::Fp8 { block_rows: 128, group: 128, scale, scales },
            _ => {
                let global_scale =
                    bytemuck::pod_read_unaligned(part("weight_global_scale").unwrap());
                Encoding::Nvfp4 { scales, global_scale }
            }
        };
        let (expected, columns) = dequantised(&vectors, name);
        let codes = part("weight_packed").or(part("weight")).unwrap();
        assert_decodes_to(Source { codes, columns, encoding }, &expected, name);
    }
}

#[test]
fn fp8_may_have_a_scale_for_each_row_or_one_for_all() {
    // 2.0 in every column of two rows.
    let (codes, scales) = (&[0x40; 2 * 80], bytemuck::cast_slice(&[0.25_f32, 3.0]));
    for (block_rows, second_row) in [(1, 6.0), (u32::MAX, 0.5)] {
        let encoding = Encoding::Fp8 { block_rows, group: 96, scale: Float::F32, scales };
        let expected = [[0.5; 80], [second_row; 80]];
        assert_decodes_to(Source { codes, columns: 80, encoding }, expected.as_flattened(), "fp8");
    }
}

#[test]
fn blocks_decode_to_exactly_what_llama_cpp_gives() {
    let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/golden-gguf");
    let files = ["vectors", "more-vectors"]
        .map(|case| std::fs::read(golden.join(case).join("expected.safetensors")).unwrap());
    let files = files.each_ref().map(|file| SafeTensors::deserialize(file).unwrap());
    for &ggml in Ggml::ALL.iter().filter(|&&ggml| ggml != Ggml::F32) {
        let name = ggml.name().to_lowercase();
        let blocks = |vectors| {
            Some((vectors, SafeTensors::tensor(vectors, &format!("{name}.blocks")).ok()?.data()))
        };
        let (vectors, codes) = files.iter().find_map(blocks).expect(&name);
        let (expected, columns) = dequantised(vectors, &name);
        let source = Source { codes, columns, encoding: Encoding::Ggml(ggml) };
        assert_decodes_to(source, &expected, &name);
    }
}

#[test]
fn fp4_scales_decode_at_the_ends_of_their_ranges() {
    // Every code is 2, which is 1.0.
    let mxfp4 = [0, 1, 127, 254].map(|exponent| [&[exponent][..], &[0x22; 16]].concat()).concat();
    let scales = [f32::MIN_POSITIVE / 2.0, f32::MIN_POSITIVE, 1.0, 2_f32.powi(127)];
    let source = Source { codes: &mxfp4, columns: 128, encoding: Encoding::Ggml(Ggml::Mxfp4) };
    assert_decodes_to(source, scales.map(|scale| [scale; 32]).as_flattened(), "mxfp4");

    let nvfp4 = [&[0x01, 0x7e, 0x7f, 0xb8][..], &[0x22; 32]].concat();
    let source = Source { codes: &nvfp4, columns: 64, encoding: Encoding::Ggml(Ggml::Nvfp4) };
    assert_decodes_to(
        source,
        [1.0 / 512.0, 448.0, 0.0, 1.0].map(|scale| [scale; 16]).as_flattened(),
        "nvfp4",
    );
}

/// Weight `i` of a block, straight from the type's definition.
fn defined_weight(ggml: Ggml, block: &[u8], i: usize) -> f32 {
    const LEVELS: [i32; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    let half = |at: usize| Float::F16.widen(read_bits(&block[at..], 0, 16));
    let bits = |at: usize, from: usize, count: u32| i32::from(block[at] >> from) % (1 << count);
    let (j, k, l) = (i / 32, i / 16, i % 32);
    let two_bits = |at: usize| bits(at + 32 * (i / 128) + l, 2 * (j % 4), 2);
    let nibble = |at: usize| bits(at + l % 16, l / 16 * 4, 4);
    let (factor, scale, code, minimum) = match ggml {
        Ggml::Q8_0 => (half(0), 1, i32::from(block[2 + i] as i8), 0.0),
        Ggml::Q4_0 => (half(0), 1, nibble(2) - 8, 0.0),
        Ggml::Iq4Nl => (half(0), 1, LEVELS[nibble(2) as usize], 0.0),
        Ggml::Iq4Xs => {
            let scale = bits(4 + j / 2, j % 2 * 4, 4) + 16 * bits(2 + j / 4, j % 4 * 2, 2);
            (half(0), scale - 32, LEVELS[nibble(8 + 16 * j) as usize], 0.0)
        }
        Ggml::Q2K => (half(80), bits(k, 0, 4), two_bits(16), half(82) * bits(k, 4, 4) as f32),
        Ggml::Q3K => {
            let scale = bits(96 + k % 8, k / 8 * 4, 4) + 16 * bits(104 + k % 4, k / 4 * 2, 2);
            (half(108), scale - 32, two_bits(32) - 4 * (1 - bits(l, j, 1)), 0.0)
        }
        Ggml::Q4K | Ggml::Q5K => {
            let [scale, minimum] = [0, 4].map(|offset| match j {
                ..4 => bits(4 + offset + j, 0, 6),
                _ => bits(8 + j, offset, 4) + 16 * bits(offset + j, 6, 2),
            });
            let (at, top) = if ggml == Ggml::Q5K { (48, bits(16 + l, j, 1)) } else { (16, 0) };
            let code = bits(at + 32 * (j / 2) + l, j % 2 * 4, 4) + 16 * top;
            (half(0), scale, code, half(2) * minimum as f32)
        }
        Ggml::Q6K => {
            let low = bits(64 * (i / 128) + i % 64, i % 128 / 64 * 4, 4);
            (half(208), i32::from(block[192 + k] as i8), low + 16 * two_bits(128) - 32, 0.0)
        }
        _ => unreachable!("only vectors check {ggml:?}"),
    };
    factor * scale as f32 * code as f32 - minimum
}

fn quantised_types() -> impl Iterator<Item = Ggml> {
    Ggml::ALL.iter().copied().filter(|ggml| ggml.block_weights() > 1)
}

#[test]
fn random_blocks_decode_as_their_types_define() {
    let mut rng = Rng::with_seed(6);
    use Ggml::{Iq4Nl, Iq4Xs, Q2K, Q3K, Q4_0, Q4K, Q5K, Q6K, Q8_0};
    for ggml in [Q8_0, Q4_0, Iq4Nl, Iq4Xs, Q2K, Q3K, Q4K, Q5K, Q6K] {
        let (mut codes, mut expected) = (Vec::new(), Vec::new());
        while expected.len() < 5 * 768 {
            let block: Vec<u8> = (0..ggml.block_bytes()).map(|_| rng.u8(..)).collect();
            let weights =
                (0..ggml.block_weights() as usize).map(|i| defined_weight(ggml, &block, i));
            if weights.clone().all(f32::is_finite) {
                expected.extend(weights);
                codes.extend(block);
            }
        }
        let source = Source { codes: &codes, columns: 768, encoding: Encoding::Ggml(ggml) };
        assert_decodes_to(source, &expected, ggml.name());
    }
}

#[test]
fn even_short_rows_take_under_3_percent_more_than_in_the_file() {
    let of_ggml = |ggml: Ggml| (ggml.format(), ggml.block_bytes() * 256 / ggml.block_weights());
    // A block of 128 rows of FP8 shares its scale in the file, and NVFP4's whole matrix its divisor.
    let others = [(Format::fp8(128, Float::Bf16), 256), (Format::NVFP4, 144)];
    for (format, bytes_per_256) in quantised_types().map(of_ggml).chain(others) {
        for blocks in 1..=12 {
            let on_device = format.row_layout(256 * blocks).bytes;
            // Side data is padded to a word, and one block of the smallest grids is only 13 words.
            let padding = if format.has_grid() && blocks == 1 { 2 } else { 0 };
            assert!(
                100 * (on_device - padding) <= 103 * blocks * bytes_per_256,
                "{format}: {on_device}"
            );
        }
    }
}

/// Rounds and decodes some columns of one row of f32.
fn rounded(weights: &[f32], columns: std::ops::Range<u32>, encoding: Encoding) -> Vec<f32> {
    let source =
        Source { codes: bytemuck::cast_slice(weights), columns: weights.len() as u32, encoding };
    let (format, mut decoded) = (Format::int(8, 32, Float::Bf16, false), vec![0.0; columns.len()]);
    let mut row = vec![0; format.row_layout(columns.len() as u32).bytes as usize];
    let shard = Shard { matrix: MatrixId(0), rows: 0..1, columns, format };
    source.repack(0, &shard, [&mut row[..]].into_iter());
    format.decode_row(&row, &mut decoded);
    decoded
}

#[test]
fn floats_are_rounded_to_within_half_a_step_wherever_they_are_cut() {
    let mut rng = Rng::with_seed(0);
    let sizes = [1.0, 1e-30, 0.0, 1e30, 0.02].into_iter().flat_map(|size| [size; 32]);
    let weights: Vec<f32> = sizes.take(150).map(|size| size * (rng.f32() - 0.5)).collect();
    for encoding in [Encoding::Float(Float::F32), Encoding::Ggml(Ggml::F32)] {
        for columns in [0..150, 32..96, 7..83, 149..150] {
            let exact = &weights[columns.start as usize..columns.end as usize];
            for (found, exact) in
                rounded(&weights, columns, encoding).chunks(32).zip(exact.chunks(32))
            {
                let largest = exact.iter().fold(0.0, |most, weight| weight.abs().max(most));
                // A bf16 scale is at most a 128th too large.
                let half_step = largest / 127.0 * (129.0 / 128.0) / 2.0;
                let mut pairs = found.iter().zip(exact);
                assert!(pairs.all(|(a, b)| (a - b).abs() <= half_step), "{found:?} for {exact:?}");
            }
        }
    }
}

#[test]
fn rounding_does_not_hide_a_weight_that_is_not_finite() {
    for broken in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert!(!rounded(&[1.0, broken, 2.0], 0..3, Encoding::Float(Float::F32))[1].is_finite());
    }
}
