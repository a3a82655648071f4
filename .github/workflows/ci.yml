name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04 # it has g++
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5.0.0
        with:
          fetch-depth: 0 # the tests of old shards run earlier commits
          persist-credentials: false

      - uses: actions/setup-python@v6.0.0
        with:
          python-version: "3.11"

      - name: Make room for the environments and their downloads
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup

      - name: Install nvcc, for scripts/test-launcher
        working-directory: ${{ runner.temp }}
        run: |
          curl --fail --silent --show-error --location --remote-name \
            https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb
          sudo dpkg --install cuda-keyring_1.1-1_all.deb
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends cuda-nvcc-13-0 cuda-cudart-dev-13-0
          echo /usr/local/cuda-13.0/bin >> "$GITHUB_PATH"

      - name: Put conda on the path, which installs MinIO
        run: echo "$CONDA/condabin" >> "$GITHUB_PATH"

      - run: .ci/run
        env:
          # scripts/venv then takes torch's CPU build, which is gigabytes smaller.
          PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
