name: release

# Builds the wheels as artifacts of the run. It publishes nothing.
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
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    env:
      # Both wheels suit every Python version, so one build of each is enough.
      CIBW_BUILD: cp312-*
      CIBW_SKIP: "*-musllinux_*"
      CIBW_ARCHS: native
      MACOSX_DEPLOYMENT_TARGET: "13.3"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "cibuildwheel>=3,<4"
      - name: Build localspec
        run: python -m cibuildwheel --output-dir wheels
      - name: Unpack the pinned engine
        run: |
          pin=$(grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)
          python -m pip download --no-deps --no-binary llama-cpp-python --dest engine "$pin"
          tar -xzf engine/*.tar.gz -C engine --strip-components 1
          cp scripts/*.cmake engine
      - name: Build the engine
        run: python -m cibuildwheel --output-dir wheels engine
        env:
          # The path is relative to llama.cpp's folder. The other two are as in scripts/wheels.py.
          CIBW_ENVIRONMENT: >-
            CMAKE_ARGS="-DCMAKE_PROJECT_llama.cpp_INCLUDE=../../portable.cmake"
            SKBUILD_WHEEL_EXCLUDE="/bin;/include;/lib;/lib64"
            SKBUILD_WHEEL_LICENSE_FILES="LICENSE.md;vendor/llama.cpp/LICENSE"
      - name: Install from the wheels alone, and check exactness on a real model
        run: |
          python -m pip install --only-binary :all: --find-links wheels wheels/localspec-*.whl
          cd "$RUNNER_TEMP"
          localspec verify -m smollm2_135m:q4_0
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheels/*.whl
