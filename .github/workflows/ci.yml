name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: cargo xtask test

  # The virtual machines' kernels come from Debian's archive.
  heavy:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: rust:1-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      # The heavy tests compare the committed probes with a rebuild, which needs the same compiler.
      - run: rustup default "$(sed -n 's/^rustc //p' agent-ebpf/probes.stamp)"
      - run: rustup component add clippy rust-src
      - run: cargo xtask test --heavy
      - run: cargo xtask vm --kernel 6.12 --kernel arm64-6.1

  macos:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: cargo test --locked --package sandtrail --package sandtrail-common

  release-files:
    strategy:
      matrix:
        include:
          - os: ubuntu-24.04
            options: --test
          - os: macos-15
            options: ""
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: cargo xtask dist ${{ matrix.options }}
      - uses: actions/upload-artifact@v4
        with:
          name: sandtrail-${{ matrix.os }}
          path: target/dist/sandtrail[-_]*.*[zb]
