"""Measure the size and load time of large reports: `python -m studies.large_reports RUN.json`.

The run's results are repeated to make 5,000 variants, and randomly perturbed to make 500 commits.
"""

import itertools
import random
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright
from tabulate import tabulate

from tvmbench.analysis.steps import add_steps
from tvmbench.model.result import Status
from tvmbench.model.saved import Commit, History, SavedRun, Series
from tvmbench.report.html import render_html
from tvmbench.storage.result_files import load_run

VARIANTS, COMMITS = 5000, 500


def make_large_run(run: SavedRun) -> SavedRun:
    results = [result for result in run.results if result.status is not Status.SKIP]
    copies = range(VARIANTS // len(results) + 1)
    many = [replace(result, case=f"{result.case}{n}") for n in copies for result in results]
    texts = {f"{case}{n}": text for n in copies for case, text in run.descriptions.items()}
    return replace(run, results=many[:VARIANTS], descriptions=texts, anomalies=())


def make_long_history(run: SavedRun) -> History:
    """Return a synthetic history of `run`, in which one series in twenty doubles at one commit."""
    rng, series = random.Random(0), []
    for result in run.results:
        for quantity, value in ("time", result.seconds), ("compile_time", result.compile_seconds):
            if value and (quantity == "time" or result.variant.threads == 1):
                step = rng.randrange(20 * COMMITS)
                levels = (value * (1 + (index > step)) for index in range(COMMITS))
                values = [level * rng.lognormvariate(0, 0.05) for level in levels]
                series.append(Series(result.case, result.variant, quantity, values))
    commits = [Commit(rng.randbytes(5).hex(), None) for _ in range(COMMITS)]
    command, files = ["tvmbench", "bisect"], dict.fromkeys(run.digests, "cases")
    annotated_series = add_steps(series)
    return History(
        "TVM", {"machine": "this"}, commits, annotated_series, run.descriptions, command, files
    )


def main() -> None:
    run, rows = load_run(Path(sys.argv[1])), []
    makers = {"the run": lambda run: run, "variants": make_large_run, "commits": make_long_history}
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, make in makers.items():
            file, page = Path(directory, f"{name}.html"), browser.new_page(offline=True)
            marks = [time.perf_counter()]
            file.write_text(render_html(make(run)), "utf-8")
            marks.append(time.perf_counter())
            page.goto(file.as_uri())
            page.get_by_label("Schedule").select_option("tuned")
            page.locator("#table a").first.click()
            marks.append(time.perf_counter())
            page.locator("article .chart svg").first.wait_for()
            marks.append(time.perf_counter())
            seconds = (after - before for before, after in itertools.pairwise(marks))
            rows.append([name, file.stat().st_size / 1e6, *seconds])
    headers = ["", "MB", "s to write", "s to load, filter and open a case", "s more to a chart"]
    print(tabulate(rows, headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()
