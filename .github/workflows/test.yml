name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95.0 --component clippy,rustfmt --target wasm32-unknown-unknown
      # The sandbox's full level needs user namespaces, which Ubuntu restricts.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # Tests in a user namespace must reach the checkout.
      - run: chmod o+x "$HOME"
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" RUSTUP_TOOLCHAIN=1.95.0 tests/run

  macos-types:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95.0 --profile minimal --target aarch64-apple-darwin
      - run: RUSTUP_TOOLCHAIN=1.95.0 tests/macos/run
