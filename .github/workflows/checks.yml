# The same nox sessions as `tools/nox`, one job for each package and session.
name: checks

on:
  push:
    branches: [main]
    tags: ["*-v*"]
  pull_request:
  # Started by hand, it also runs the slow sessions.
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # Set this repository variable to PyTorch's index of CPU builds, to spare each job 3 GB.
  PIP_EXTRA_INDEX_URL: ${{ vars.PIP_EXTRA_INDEX_URL }}

jobs:
  package:
    name: ${{ matrix.session }}(${{ matrix.package }})
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        package: [gpu_ops, hooks, ipu_outfeed, onnx_compat, profiler]
        session: [lint, tests, types]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: tools/nox -s "${{ matrix.session }}(${{ matrix.package }})"

  tools:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: tools/nox -s tools docs

  slow:
    if: github.event_name == 'workflow_dispatch'
    name: ${{ matrix.session }}(${{ matrix.package }})
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        package: [gpu_ops, hooks, ipu_outfeed, onnx_compat, profiler]
        session: [oldest, newer-3.12, newer-3.13, installs]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one is the default.
          python-version: |
            3.13
            3.12
            3.11
      - if: matrix.session == 'oldest'
        run: tools/nox -s "oldest(${{ matrix.package }})"
      - if: matrix.session == 'oldest' && matrix.package == 'gpu_ops'
        run: tools/nox -s oldest-cuda12
      - if: matrix.session != 'oldest'
        run: tools/nox -s ${{ matrix.session }} -- ${{ matrix.package }}

  # Keeps a tag's checked artefacts with the run. Nothing is published.
  artefacts:
    if: github.ref_type == 'tag'
    needs: [package, tools]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: tools/nox -s release -- build "$GITHUB_REF_NAME"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ github.ref_name }}
          path: dist/${{ github.ref_name }}
          if-no-files-found: error
