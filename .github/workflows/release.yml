# Builds and checks the wheels and archives. For a tag, it attaches them to that tag's release, as a draft if it is new.
name: Release

on:
  push:
    tags: ["v[0-9]*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: "1.95"
  # Version 13 has dropped Pascal and Volta, and its cubins need driver 580.
  NVRTC: nvidia-cuda-nvrtc-cu12==12.9.86

jobs:
  # GPU code is the same on every system, so it is compiled once.
  kernels:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install Rust and NVRTC
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
          python -m pip install --target target/nvrtc "$NVRTC"
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: test "$GITHUB_REF_NAME" = "v$(cargo pkgid qconv | sed 's/.*[#@]//')"
      # A file is named by the hash of its source, so only the programs that have changed are compiled again.
      - uses: actions/cache@v4
        with:
          path: target/kernels
          key: kernels-${{ env.NVRTC }}-${{ hashFiles('cuda/**', 'kernels/src/**') }}
          restore-keys: kernels-${{ env.NVRTC }}-
      - name: Compile the kernels
        env:
          QCONV_KERNELS: target/kernels
          QCONV_NVRTC: ${{ github.workspace }}/target/nvrtc/nvidia/cuda_nvrtc/lib
        run: cargo run --release --locked -- compile all --pack kernels.pack
      - uses: actions/upload-artifact@v4
        with:
          name: kernels
          path: kernels.pack
          compression-level: 0

  build:
    needs: kernels
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: mamba-org/setup-micromamba@v2
        if: runner.os == 'Linux'
        with:
          init-shell: none
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: actions/download-artifact@v5
        with:
          name: kernels
      - name: Make the wheel
        run: python packaging/make-wheel --kernels kernels.pack
      - name: Make the archive
        run: python packaging/make-archive --kernels kernels.pack
      - name: Check the wheel
        run: python packaging/check target/dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.runner }}
          path: target/dist
          if-no-files-found: error
          compression-level: 0

  # The only job that may write, and it runs none of the project's code.
  attach:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: dist-*
          merge-multiple: true
      - name: Attach them to the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum --check ./*.sha256
          gh release view "$GITHUB_REF_NAME" >/dev/null || gh release create "$GITHUB_REF_NAME" --draft --verify-tag
          gh release upload "$GITHUB_REF_NAME" ./* --clobber
