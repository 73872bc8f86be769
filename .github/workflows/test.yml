name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  CARGO_INCREMENTAL: "0"

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: rust:1.95-bookworm
      # The tests of a full disk mount a file system, and killed processes must be reaped.
      options: --privileged --init
    steps:
      - uses: actions/checkout@v5
        with:
          # The upgrade tests build earlier releases.
          fetch-depth: 0
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - run: rustup target add x86_64-pc-windows-msvc aarch64-apple-darwin
      - run: cargo xtask test

  # The end-to-end harness needs Linux. Other systems run the unit tests, and the smoke test of their archives.
  unit:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, windows-2025]
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy --no-self-update
      - run: cargo clippy --workspace --exclude opgate-tests --all-targets --locked -- -D warnings
      - run: cargo test --workspace --exclude opgate-tests --locked --no-fail-fast

  archives:
    uses: ./.github/workflows/archives.yml
