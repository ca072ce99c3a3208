# Notices when a framework's new release breaks a package, before its users do.
name: newest

on:
  schedule:
    - cron: "17 4 * * 1" # Mondays
  workflow_dispatch:

permissions:
  contents: read

env:
  # Set this repository variable to PyTorch's index of CPU builds, to spare each job 3 GB.
  PIP_EXTRA_INDEX_URL: ${{ vars.PIP_EXTRA_INDEX_URL }}

jobs:
  newest:
    name: newest(${{ matrix.package }})
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        package: [gpu_ops, hooks, ipu_outfeed, onnx_compat, profiler]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: tools/nox -s newest -- ${{ matrix.package }}
