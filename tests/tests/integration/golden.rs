//! Whole models against what transformers computed for them. Tests with `portable` in their name
//! are also run on SwiftShader.

use laguna_tests::checks::golden::{
    CASES, CHUNKS, Fusion, check_exact, check_f16_cache, check_int8_cache, check_long_prompts,
};
use laguna_tests::checks::speculation::check_same_bits;
use laguna_tests::{Setup, exhaustive};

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
fn wgpu_fused() {
    check_exact(Setup::WGPU, Fusion::On, CASES);
}

#[test]
fn wgpu_unfused() {
    check_exact(Setup::WGPU, Fusion::Off, &["f16-overflow"]);
}

#[test]
fn portable_limits() {
    check_exact(Setup::PORTABLE, Fusion::On, &["wide-router", "f16-overflow"]);
}

#[test]
fn portable_split() {
    check_exact(Setup::PORTABLE.split(), Fusion::On, &["w4a16-asym"]);
}

#[test]
fn tiles_of_a_real_gpu() {
    check_exact(Setup::GPU_TILES, Fusion::On, &["w4a16-asym"]);
}

#[test]
fn cpu_long_prompts() {
    check_long_prompts(Setup::CPU, &["s-bf16", "xs-bf16"], CHUNKS);
}

#[test]
fn wgpu_long_prompts() {
    check_long_prompts(
        Setup::WGPU,
        if exhaustive() { &["s-bf16", "xs-bf16"] } else { &["s-bf16"] },
        CHUNKS,
    );
}

#[test]
fn long_prompts_in_a_split_cache() {
    let setup = if exhaustive() { Setup::PORTABLE } else { Setup::CPU };
    check_long_prompts(
        setup.split(),
        if exhaustive() { &["s-bf16", "xs-bf16"] } else { &["s-bf16"] },
        CHUNKS,
    );
}

#[test]
fn cpu_f16_cache() {
    check_f16_cache(Setup::CPU, CASES);
}

#[test]
fn portable_f16_cache() {
    check_f16_cache(Setup::PORTABLE, &["f16-overflow"]);
}

#[test]
fn cpu_int8_cache() {
    check_int8_cache(Setup::CPU, CASES);
    check_int8_cache(Setup::CPU.split().across(2, 1), &["s-bf16"]);
}

#[test]
fn wgpu_int8_cache() {
    check_int8_cache(Setup::WGPU, &["w4a16-asym"]);
    check_same_bits(Setup::WGPU.with_int8_cache(), &[7]);
}
