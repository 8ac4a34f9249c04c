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

  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # An older system, because a binary needs at least the glibc that it was linked with.
          - { os: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { os: macos-15, target: aarch64-apple-darwin }
          - { os: windows-2025, target: x86_64-pc-windows-msvc, suffix: .exe }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      FOLDER: laguna-rt-${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: Swatinem/rust-cache@v2
      - run: cargo build --release --locked -p laguna-rt -p laguna-viewer
      - name: Gather the files
        run: |
          mkdir "$FOLDER"
          cp target/release/{laguna-rt,laguna-demo}${{ matrix.suffix }} README.md LICENSE "$FOLDER"
      - name: Let the built-in model answer
        run: |
          "$FOLDER/laguna-rt" run builtin --backend cpu --prompt Hello
      - name: Pack them
        run: |
          mkdir dist
          if [[ $RUNNER_OS == Windows ]]; then
            7z a "dist/$FOLDER.zip" "$FOLDER"
          else
            tar czf "dist/$FOLDER.tar.gz" "$FOLDER"
          fi
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.target }}
          path: dist/*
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
          merge-multiple: true
      - name: Draft a release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum laguna-rt-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes laguna-rt-* SHA256SUMS
