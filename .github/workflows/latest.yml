name: Latest TVM

on:
  schedule:
    - cron: "41 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  core:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
      - run: pip install ".[onnx,torch,rpc]"
      # `latest` is the newest version in the package index, release candidates included.
      - name: List the capabilities
        shell: bash
        run: tvmbench doctor --tvm latest | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Check and time the core
        run: >
          tvmbench run --tvm latest --schedule stock --fusion on --fusion plain
          --json site/latest.json --html site/latest.html
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('site/latest.json') != '' }}
        run: |
          tvmbench report site/latest.json --out site
          cat site/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ failure() }}
        with:
          name: latest
          path: site
          if-no-files-found: ignore
