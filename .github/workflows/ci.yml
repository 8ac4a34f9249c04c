name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  CARGO_INCREMENTAL: 0
  # The workspace's rust-version, so that a newer clippy cannot fail an unchanged tree.
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: Swatinem/rust-cache@v2
      - name: Lints and every test
        if: runner.os == 'Linux'
        run: .ci/run
      # A software Vulkan driver and the CUDA emulator are set up on Linux only.
      - name: Unit tests, the viewer, the server and the golden models
        if: runner.os != 'Linux'
        run: |
          cargo test --workspace --locked --no-fail-fast --lib --bins
          cargo test --workspace --locked --no-fail-fast --test binary --test integration -- serve:: trace:: golden::
      # These machines have a virtual Metal device, and WARP, which is Windows's software driver for DX12.
      - name: The golden models on Metal or DX12
        if: runner.os != 'Linux'
        env:
          WGPU_BACKEND: ${{ runner.os == 'macOS' && 'metal' || 'dx12' }}
        run: |
          cargo test --workspace --locked --test integration -- --ignored --exact \
            golden::wgpu_fused golden::tiles_of_a_real_gpu \
            speculation::wgpu_a_decode_row_has_the_same_bits_in_a_step_of_any_size

  build:
    strategy:
      fail-fast: false
      matrix:
        # Older Linux systems, because a binary needs at least the glibc that it was linked with.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: Swatinem/rust-cache@v2
      - run: scripts/release
      - name: Run it in a bare Debian
        if: runner.os == 'Linux'
        run: sudo scripts/check-release target/dist/*.tar.gz
      - uses: actions/upload-artifact@v5
        with:
          name: archive-${{ matrix.os }}
          path: target/dist/*
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: [test, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: archive-*
          merge-multiple: true
      - name: Draft a release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          cat ./*.sha256 > SHA256SUMS && rm ./*.sha256 && sha256sum --check SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes laguna-rt-* SHA256SUMS
