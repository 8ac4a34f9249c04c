//! The forms of the CUDA kernels that only larger shapes select, on the emulator against the CPU.

use laguna_compiler::format::{CacheElement, Float, Format};
use laguna_compiler::plan::{Family, Kernel, Part};
use laguna_compiler::tensors::Matrix;
use laguna_device::check::{self, Case};
use laguna_tests::checks::kernels::{assert_agree, check_each_format};
use laguna_tests::{Setup, exhaustive, on_emulator};
use serde_json::{Value, json};

/// One sparse layer with full attention, with `changes` made.
pub(crate) fn one_layer(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "laguna", "num_hidden_layers": 1, "mlp_only_layers": [],
        "vocab_size": 50, "hidden_size": 64, "head_dim": 8, "rope_theta": 10_000,
        "num_key_value_heads": 1, "num_attention_heads": 2, "layer_types": ["full_attention"],
        "num_experts": 8, "num_experts_per_tok": 6,
        "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    });
    for (key, value) in changes.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    config
}

fn int(bits: u32, zero_points: bool) -> Format {
    Format::int(bits, 32, Float::Bf16, zero_points)
}

/// These matmuls have a block for each of the 82 multiprocessors even at 32 rows a warp.
#[test]
#[ignore = "needs the CUDA emulator"]
fn matmuls_that_give_a_warp_two_tiles_of_weights() {
    let config = one_layer(json!({
        "hidden_size": 672, "vocab_size": 2700,
        "moe_intermediate_size": 200, "shared_expert_intermediate_size": 200,
    }));
    let checks = |kernel: &Kernel| matches!(kernel, Kernel::Matmul(matmul) if matmul.experts.is_some() || matmul.rows.outputs);
    let mut formats = vec![[int(4, true), int(8, false)]];
    if exhaustive() {
        formats.extend(Format::NAMED.as_chunks().0.iter().map(|[(_, a), (_, b)]| [*a, *b]));
    }
    on_emulator(&[], || {
        for &[gate_and_up, down] in &formats {
            let format = move |matrix: &Matrix| match matrix.module.contains(".experts.") {
                true if matrix.module.ends_with("down_proj") => down,
                true => gate_and_up,
                false => Format::Float(Float::Bf16),
            };
            let decode = Case::new("decode", config.clone(), Family::Decode, Some(0..11));
            let prefill = Case::new("prefill", config.clone(), Family::Prefill, Some(0..70));
            for case in [decode, Case { rows: 256, ..prefill }] {
                assert_agree(Setup::CUDA, &Case { format: Box::new(format), checks, ..case });
            }
        }
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn each_weight_format() {
    on_emulator(&[], || {
        check_each_format(Setup::CUDA, Family::Decode);
        check_each_format(Setup::CUDA, Family::Prefill)
    });
}

/// Too many parts to pass as arguments.
#[test]
#[ignore = "needs the CUDA emulator"]
fn experts_whose_formats_alternate() {
    let format = |matrix: &Matrix| {
        let odd = ["1.", "3.", "5.", "7.", "9."].iter().any(|end| matrix.module.contains(end));
        int(if odd { 4 } else { 8 }, odd)
    };
    let case =
        Case::new("decode", one_layer(json!({ "num_experts": 20 })), Family::Decode, Some(0..8));
    let checks = |kernel: &Kernel| matches!(kernel, Kernel::Matmul(matmul) if matmul.weights.parts.len() >= 20);
    on_emulator(&[], || {
        assert_agree(Setup::CUDA, &Case { format: Box::new(format), checks, ..case });
    });
}

fn is_attention(kernel: &Kernel) -> bool {
    matches!(kernel, Kernel::Attention(_))
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn attention_over_a_long_context_goes_in_several_passes() {
    let config = one_layer(json!({ "head_dim": 128, "num_attention_heads": 9 }));
    let case = Case::new("a long context", config, Family::Prefill, [7420..7440, 5..25]);
    on_emulator(&[], || {
        let passes = assert_agree(
            Setup::CUDA,
            &Case { rows: 4096, checks: is_attention, submission_flops: 1 << 37, ..case },
        );
        assert!(passes.len() >= 2);
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn attention_with_the_widest_heads_and_a_group_of_several_blocks() {
    let config = one_layer(json!({ "head_dim": 256, "num_attention_heads": 130 }));
    let checks = |kernel: &Kernel| is_attention(kernel) || matches!(kernel, Kernel::Map(_));
    let case = Case::new("wide heads", config, Family::Decode, Some(70..72));
    let case = Case { cache_element: CacheElement::F32, checks, ..case };
    on_emulator(&[], || drop(assert_agree(Setup::CUDA, &case)));
}

/// The router is made to pick the last expert of the buffer, whose offset needs all 32 bits.
#[test]
#[ignore = "needs the CUDA emulator"]
fn experts_past_2_gib_of_a_buffer() {
    let config = one_layer(json!({
        "hidden_size": 1024, "num_experts": 512, "num_experts_per_tok": 2,
        "moe_intermediate_size": 768, "shared_expert_intermediate_size": 768,
    }));
    let checks = |kernel: &Kernel| {
        let Kernel::Matmul(matmul) = kernel else { return false };
        let last = |part: &Part| part.offset + (part.experts.len() as u64 - 1) * part.expert_stride;
        matmul.weights.parts.iter().any(|part| last(part) > 2 << 30)
    };
    on_emulator(&[], || {
        for (family, rows) in [(Family::Decode, 1), (Family::Prefill, 17)] {
            let case = Case::new("a large buffer", config.clone(), family, Some(0..rows));
            assert_agree(
                Setup::CUDA,
                &Case { format: Box::new(|_| Format::Float(Float::F32)), checks, ..case },
            );
        }
    });
}

#[test]
#[ignore = "long; needs the CUDA emulator"]
fn one_row_at_the_real_dimensions() {
    on_emulator(&[], || drop(assert_agree(Setup::CUDA, &check::real_cases()[0])));
}

#[test]
#[ignore = "long; needs the CUDA emulator"]
fn the_other_cases_at_the_real_dimensions() {
    on_emulator(&[], || {
        for case in &check::real_cases()[1..] {
            assert_agree(Setup::CUDA, case);
        }
    });
}
