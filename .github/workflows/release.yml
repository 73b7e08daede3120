name: release

# Builds the wheels as artifacts of the run, and tries each on its own system. It publishes nothing.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, flags: --target linux-x86_64}
          - {os: ubuntu-24.04-arm, flags: --target linux-aarch64}
          - {os: windows-latest, flags: --target windows-x86_64}
          - {os: macos-latest, flags: ""} # Apple's own compiler, for Metal
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    env:
      MACOSX_DEPLOYMENT_TARGET: "13.3"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python scripts/wheels.py ${{ matrix.flags }}
      - name: Install from the wheels alone, and check exactness on a real model
        run: |
          python -m pip install --only-binary :all: --find-links wheels wheels/localspec-*.whl
          cd "$RUNNER_TEMP"
          localspec verify -m smollm2_135m:q4_0
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheels/*.whl
