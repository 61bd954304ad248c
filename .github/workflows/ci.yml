name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  # The workspace's rust-version.
  RUSTUP_TOOLCHAIN: "1.95"
  CARGO_INCREMENTAL: "0"

jobs:
  linux:
    name: Test (ubuntu-24.04)
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Allow user namespaces, which the namespaces tier needs
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: scripts/test

  other:
    name: Test (${{ matrix.os }})
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025]
    env:
      TOOLCELL_BIN: ${{ github.workspace }}/target/debug/toolcell${{ startsWith(matrix.os, 'windows') && '.exe' || '' }}
    steps:
      - name: Keep line endings, since the binary embeds scripts
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: python -m pip install --requirement tests/requirements.txt
      - run: cargo build --locked
      - run: target/debug/toolcell build-wasm
      - run: target/debug/toolcell doctor
      # The shared fixtures are for Linux.
      - run: python -m pytest --noconftest tests/test_platform.py

  wheel:
    name: Wheel (${{ matrix.os }})
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, windows-2025]
    steps:
      - name: Keep line endings, since the binary embeds scripts
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: python -m pip wheel . --no-deps -w dist
      - name: Check that the wheel carries the binary and the guest
        run: |
          python -m pip install dist/*.whl
          python -c "
          from toolcell import Sandbox
          with Sandbox(runtime='wasm') as box:
              result = box.execute('print(1)')
          assert result.output == '1\n', result"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error
