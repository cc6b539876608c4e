# A tag such as v0.1.0 publishes that version. docs/building.md says what to set up first.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check that the tag names the core's version
        run: |
          version=$(cut -d '"' -f 2 core/src/bnb_core/_version.py)
          [ "$GITHUB_REF_NAME" = "v$version" ] || { echo "The tag must be v$version."; exit 1; }
      - run: make wheels cpu-wheels sdists
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error

  test:
    needs: build
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Install the wheels, and only their dependencies from an index
        run: |
          python -m pip install -r requirements-dev.txt dist/bnb_core-*.whl dist/bitsandbytes-*.whl
          python -m pip install --no-index --find-links dist --only-binary :all: "bnb-core[cuda]" bnb-cpu bnb-triton
          python -m pip install 'triton; sys_platform == "linux"'
        env:
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
      - name: Check that the core accepts each CUDA plugin
        run: |
          for project in plugins/cu*/pyproject.toml; do
            BNB_CUDA_VERSION=$(basename "$(dirname "$project")") python -m bnb_core doctor --torch-cuda 13.0 --arch sm_90 --driver 13.0
          done
      - run: python -m pytest --numprocesses auto --dist loadfile -m "not gpu and not wheels"
        env:
          PYTHONUTF8: "1"

  # The meta-package has another project's name, so it goes only to the release's page.
  publish:
    needs: test
    runs-on: ubuntu-latest
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: rm dist/bitsandbytes-*
      - uses: pypa/gh-action-pypi-publish@release/v1

  page:
    needs: publish
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
