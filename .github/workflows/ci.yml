# Set the repository variable TORCH_CPU_INDEX to PyTorch's index of CPU builds, to skip gigabytes of NVIDIA libraries.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      wheels: ${{ steps.list.outputs.wheels }}
      torches: ${{ steps.list.outputs.torches }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        name: Ask make for the folders of plugins/ and the releases of torch
        run: |
          for list in wheels torches; do
            echo "$list=$(make --silent "list-$list" | jq --raw-input --compact-output 'split(" ")')" >> "$GITHUB_OUTPUT"
          done

  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test
        env:
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}

  # The Makefile expects a POSIX layout, so these are the steps of `make test-cpu`.
  other-systems:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install -r requirements-dev.txt ./core ./meta ./plugins/cpu
      - run: python -m bnb_core doctor
      - run: python -m pytest --numprocesses auto --dist loadfile -m "not gpu and not wheels"
        env:
          PYTHONUTF8: "1"

  # Pinned releases for a change, and every Monday the latest ones.
  clients:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make ${{ github.event_name == 'schedule' && 'test-clients-latest' || 'test-clients' }}
        env:
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}

  torch:
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        torch: ${{ fromJSON(needs.list.outputs.torches) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-torch-${{ matrix.torch }}
        env:
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}

  wheel:
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        wheel: ${{ fromJSON(needs.list.outputs.wheels) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make ${{ matrix.wheel == 'cpu' && 'cpu-wheels' || format('wheel-{0}', matrix.wheel) }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.wheel }}
          path: dist/*.whl
          if-no-files-found: error
