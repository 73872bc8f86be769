# Builds the archive of each system, and keeps it if the smoke test passes on that system.
name: Archives

on:
  workflow_call:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  # Link-time optimization saves memory, but is too slow for the builds that users make themselves.
  CARGO_PROFILE_RELEASE_LTO: fat
  CARGO_PROFILE_RELEASE_CODEGEN_UNITS: "1"
  CARGO_PROFILE_RELEASE_STRIP: symbols
  NATS_VERSION: v2.10.27
  PYTHONUNBUFFERED: "1"
  PYTHONUTF8: "1"
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  archive:
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        include:
          - system: linux
            runner: ubuntu-24.04
            nats: linux-amd64.tar.gz
            mongodb: linux/mongodb-linux-x86_64-ubuntu2404-8.0.12.tgz
          - system: macos
            runner: macos-15
            nats: darwin-arm64.tar.gz
            mongodb: osx/mongodb-macos-arm64-8.0.12.tgz
          - system: windows
            runner: windows-2025
            nats: windows-amd64.zip
            mongodb: windows/mongodb-windows-x86_64-8.0.12.zip
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"

      - name: Build
        env:
          SYSTEM: ${{ matrix.system }}
        run: |
          if [ "$SYSTEM" = linux ]; then
            # On Debian 12, so that the binaries need no newer glibc than it has.
            docker run --rm --env CARGO_PROFILE_RELEASE_LTO --env CARGO_PROFILE_RELEASE_STRIP \
              --env CARGO_PROFILE_RELEASE_CODEGEN_UNITS \
              --volume "$PWD:/source" --workdir /source "rust:$RUSTUP_TOOLCHAIN-bookworm" cargo xtask pgo
          else
            rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
            cargo build --release --locked --workspace --bins --exclude opgate-tests --exclude xtask
          fi

      - name: Make the archive
        env:
          GH_TOKEN: ${{ github.token }}
          NATS: ${{ matrix.nats }}
          BINARIES: ${{ matrix.system == 'linux' && 'target/pgo/bin' || 'target/release' }}
        run: |
          nats="nats-server-$NATS_VERSION-$NATS"
          gh release download "$NATS_VERSION" --repo nats-io/nats-server --pattern "$nats" --pattern SHA256SUMS --dir downloads
          python xtask/archive.py --binaries "$BINARIES" --nats "downloads/$nats" --out dist

      - name: Get MongoDB
        env:
          MONGODB: ${{ matrix.mongodb }}
        run: |
          curl --fail --silent --show-error --location --retry 3 --output-dir downloads --remote-name \
            "https://fastdl.mongodb.org/$MONGODB"
          python -c 'import shutil, sys; shutil.unpack_archive(sys.argv[1], "downloads/mongodb")' "downloads/${MONGODB#*/}"

      - name: Run the smoke test
        run: |
          python -m pip install --requirement tests/smoke/requirements.txt
          mongod=$(find downloads/mongodb -name mongod -o -name mongod.exe)
          python tests/smoke/smoke.py --mongod "$mongod" "$(find dist -name '*.tar.gz' -o -name '*.zip')"

      - uses: actions/upload-artifact@v4
        with:
          name: archive-${{ matrix.system }}
          path: dist
          if-no-files-found: error
