//! Whole models against what transformers computed for them. Tests with `portable` in their name
//! are also run on SwiftShader.

use laguna_tests::Setup;
use laguna_tests::checks::golden::{
    CASES, CHUNKS, Fusion, LARGER_CASES, check_exact, check_f16_cache, check_int8_cache,
    check_long_prompts,
};
use laguna_tests::checks::speculation::check_same_bits;

#[test]
fn cpu_fused() {
    check_exact(Setup::CPU, Fusion::On, CASES);
}

#[test]
fn cpu_unfused() {
    check_exact(Setup::CPU, Fusion::Off, CASES);
}

#[test]
fn cpu_split() {
    check_exact(Setup::CPU.split(), Fusion::On, CASES);
    check_exact(Setup::CPU.split(), Fusion::Off, &["s-w8a16", "odd-shapes"]);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_fused() {
    check_exact(Setup::WGPU, Fusion::On, CASES);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_unfused() {
    check_exact(Setup::WGPU, Fusion::Off, &["f16-overflow"]);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn portable_limits() {
    check_exact(Setup::PORTABLE, Fusion::On, &["f16-overflow"]);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn portable_split() {
    check_exact(Setup::PORTABLE.split(), Fusion::On, &["w4a16-asym"]);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn tiles_of_a_real_gpu() {
    check_exact(Setup::GPU_TILES, Fusion::On, CASES);
}

#[test]
fn cpu_long_prompts() {
    check_long_prompts(Setup::CPU, &["s-bf16"], CHUNKS);
}

#[test]
#[ignore = "long; needs a wgpu adapter"]
fn wgpu_long_prompts() {
    check_long_prompts(Setup::WGPU, &["s-bf16"], CHUNKS);
}

#[test]
fn long_prompts_in_a_split_cache() {
    check_long_prompts(Setup::CPU.split(), &["s-bf16"], CHUNKS);
}

#[test]
#[ignore = "long; needs LAGUNA_TEST_DATA, a wgpu adapter"]
fn wgpu_long_prompts_of_both_sizes_in_a_split_cache() {
    check_long_prompts(Setup::WGPU, &["xs-bf16"], CHUNKS);
    check_long_prompts(Setup::PORTABLE.split(), &["s-bf16", "xs-bf16"], CHUNKS);
}

#[test]
fn cpu_f16_cache() {
    check_f16_cache(Setup::CPU, CASES);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn portable_f16_cache() {
    check_f16_cache(Setup::PORTABLE, &["f16-overflow"]);
}

#[test]
fn cpu_int8_cache() {
    check_int8_cache(Setup::CPU, CASES);
    check_int8_cache(Setup::CPU.split().across(2, 1), &["s-bf16"]);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_int8_cache() {
    check_int8_cache(Setup::WGPU, &["w4a16-asym"]);
    check_same_bits(Setup::WGPU.with_int8_cache(), &[7]);
}

#[test]
#[ignore = "needs LAGUNA_TEST_DATA"]
fn cpu_larger_cases() {
    check_exact(Setup::CPU, Fusion::On, LARGER_CASES);
    check_exact(Setup::CPU, Fusion::Off, LARGER_CASES);
    check_exact(Setup::CPU.split(), Fusion::On, LARGER_CASES);
    check_long_prompts(Setup::CPU, &["xs-bf16"], CHUNKS);
    check_f16_cache(Setup::CPU, LARGER_CASES);
    check_int8_cache(Setup::CPU, LARGER_CASES);
}

#[test]
#[ignore = "long; needs LAGUNA_TEST_DATA, a wgpu adapter"]
fn wgpu_larger_cases() {
    check_exact(Setup::WGPU, Fusion::On, LARGER_CASES);
}

#[test]
#[ignore = "needs LAGUNA_TEST_DATA, a wgpu adapter"]
fn portable_limits_with_a_wide_router() {
    check_exact(Setup::PORTABLE, Fusion::On, &["wide-router"]);
}
