name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, python: "3.10"}
          - {os: ubuntu-latest, python: "3.13"}
          - {os: ubuntu-24.04-arm, python: "3.12"}
          - {os: macos-latest, python: "3.12"}
          - {os: windows-latest, python: "3.12"}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # Safe to share between runners: each engine build is stored under its CPU's features.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/localspec/wheels
            ~/Library/Caches/localspec/wheels
            ~/AppData/Local/localspec/wheels
            .pytest_cache/localspec-home
          key: ${{ matrix.os }}-${{ matrix.python }}-${{ hashFiles('pyproject.toml', 'models.yaml', 'scripts/*.cmake', 'scripts/toolchain.py') }}
      - name: Tests, lint and types
        if: matrix.os == 'ubuntu-latest'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq -y clang libclang-rt-dev gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user libsimde-dev
          .ci/run
      - name: Tests
        if: matrix.os != 'ubuntu-latest'
        run: python scripts/bootstrap.py test -ra
