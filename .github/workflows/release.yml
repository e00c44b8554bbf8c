# Builds the packages for a tag, and attaches them to a draft release. It publishes to no registry.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95.0 --profile minimal --target aarch64-unknown-linux-gnu
      - run: RUSTUP_TOOLCHAIN=1.95.0 sdk/package dist
      # The tests run in user namespaces, which Ubuntu restricts.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: tests/packages/run dist contents wheel npm archive
      - uses: actions/upload-artifact@v4
        with:
          name: linux
          path: dist

  macos:
    needs: linux
    strategy:
      matrix:
        runner: [macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - uses: actions/download-artifact@v4
        with:
          name: linux
          path: dist
      - run: rustup toolchain install 1.95.0 --profile minimal
      - run: RUSTUP_TOOLCHAIN=1.95.0 sdk/package dist
      # These runners have no container engine.
      - run: |
          mkdir -p "$RUNNER_TEMP/try/work" && tar -xzf dist/*macos*.tar.gz -C "$RUNNER_TEMP/try" --strip-components 1
          cd "$RUNNER_TEMP/try/work" && ../bin/turnhost run --profile contained --model script/demo "Write a program"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/*macos*

  draft:
    if: github.ref_type == 'tag'
    needs: [linux, macos]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: cd dist && sha256sum turnhost-* >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --draft --repo "$GITHUB_REPOSITORY" dist/*
        env:
          GH_TOKEN: ${{ github.token }}
