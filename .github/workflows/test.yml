name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.10", numpy: "numpy==1.26.*" }
          - { os: ubuntu-24.04, python: "3.13", numpy: numpy }
          - { os: ubuntu-24.04-arm, python: "3.12", numpy: numpy }
          - { os: macos-15, python: "3.12", numpy: numpy }
          - { os: windows-2025, python: "3.12", numpy: numpy }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install "pip>=25.1"
      - run: python -m pip install --group test --editable . "${{ matrix.numpy }}"
      - run: python -m pytest --numprocesses auto
      - if: runner.os == 'Linux'
        run: python -m pytest --numprocesses auto tests_cuda

  versions:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { versions: oldest, python: "3.10" }
          - { versions: newest, python: "3.13" }
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test-${{ matrix.versions }}

  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: make lint
