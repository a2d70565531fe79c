name: History

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions: {}

# Two runs would race to push their results.
concurrency:
  group: history

jobs:
  measure:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
      - run: pip install -e .
      - name: Restore the results so far
        run: |
          if git show-ref --quiet refs/remotes/origin/asv-results; then
            git worktree add -B asv-results .asv origin/asv-results
          else
            git worktree add --orphan -b asv-results .asv
          fi
      # ASV starts a new history when the host name, kernel or memory changes, as they do for each
      # runner. Only the processor should.
      - name: Name the machine after its processor
        run: |
          machine=$(grep -m1 -oP 'model name\s*: \K.*' /proc/cpuinfo | tr -cs 'A-Za-z0-9' -)$(nproc)
          asv machine --yes --machine "$machine" --os Linux --ram hosted
          echo "MACHINE=$machine" >> "$GITHUB_ENV"
      # ASV exits with 2 if any benchmark fails. That is a result, and the report shows it.
      - name: Measure
        run: |
          asv run ALL --machine "$MACHINE" --record-samples || [[ $? == 2 ]]
          asv run 'HEAD^!' --config asv.own.json --machine "$MACHINE" --record-samples || [[ $? == 2 ]]
      - name: Keep the results
        working-directory: .asv
        run: |
          git add results results-own ':!*/run.lock'
          git -c user.name=tvmbench -c user.email= commit --message "Measure $GITHUB_SHA"
          git push origin asv-results
      - name: Write the site
        run: |
          tvmbench run --json site/latest.json --html site/latest.html || [[ -f site/latest.json ]]
          tvmbench report site/latest.json --asv asv.conf.json --asv asv.own.json --out site
          cat site/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site

  publish:
    needs: measure
    runs-on: ubuntu-24.04
    permissions:
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v5
