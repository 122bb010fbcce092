# Builds and tests the wheels of a release, and keeps them as artifacts. It publishes nothing.
name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  x86-64:
    name: Linux and Windows on x86-64
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install --yes g++-mingw-w64-x86-64-posix
      - run: make wheels
        shell: bash -el {0} # a login shell, which has micromamba
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-x86-64
          path: dist/*.whl
          if-no-files-found: error

  chat:
    name: Chat on ${{ matrix.os }} with Python ${{ matrix.python }}
    needs: x86-64
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-22.04, windows-2022]
        python: ["3.10", "3.11", "3.12", "3.14"]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: wheels-x86-64
          path: dist
      - name: Install the wheel that pip picks from ours, and then its dependencies
        run: |
          python -m pip download --no-index --no-deps --find-links dist --dest picked hybridload
          python -m pip install --only-binary :all: picked/*.whl
      - run: |
          hybridload chat HuggingFaceTB/SmolLM2-135M-Instruct --temperature 0 -n 30 \
            -p "Answer briefly: what is the capital of France?" | grep Paris

  arm:
    name: Arm on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "cibuildwheel>=3,<4"
      - run: python -m cibuildwheel --output-dir dist # its settings and its test are in pyproject.toml
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error
