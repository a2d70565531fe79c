name: Compare

on:
  # A pull request that moves the pinned TVM is compared with its base.
  pull_request:
    paths: [pyproject.toml]
  workflow_dispatch:
    inputs:
      base:
        description: A TVM release
        required: true
      new:
        description: A later one
        required: true
      cases:
        description: Which cases, as for -k
        default: "*"

permissions:
  contents: read

jobs:
  compare:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      BASE: ${{ inputs.base }}
      NEW: ${{ inputs.new }}
      CASES: ${{ inputs.cases || '*' }}
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
      - name: Compare
        run: |
          pinned() { git show "$1:pyproject.toml" | grep -oP 'apache-tvm==\K[^"]+'; }
          base=${BASE:-$(pinned HEAD^)} new=${NEW:-$(pinned HEAD)}
          if [[ $GITHUB_EVENT_NAME == pull_request && $base == "$new" ]]; then
            echo "TVM stays at $new." >> "$GITHUB_STEP_SUMMARY"
            exit
          fi
          pip install ".[onnx,torch]"
          tvmbench compare "$base" "$new" -k "$CASES" --changed-only --json site/upgrade.json
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('site/upgrade.json') != '' }}
        run: |
          tvmbench report site/upgrade.json --out site
          cat site/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: comparison
          path: site
          if-no-files-found: ignore
