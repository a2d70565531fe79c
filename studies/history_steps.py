"""Compare how accurately paired and unpaired ASV histories locate a 2% step.

python -m studies.history_steps

Thirty commits are measured in a shuffled order, under intermittent background load. Each commit
has a distinct runtime, so every commit is timed. In each case, one commit raises the number of
times that every kernel repeats its work from 50 to 51.
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from pathlib import Path

from asv.step_detect import detect_regressions, detect_steps

from studies.peer_tools import ROOT
from studies.subjects import GRAPHS
from tvmbench.asv.published import Timeline
from tvmbench.environments.repositories import run_git

COMMITS = 30
BACKGROUND_LOAD = """
import random, time, numpy
data = numpy.ones(2**23)
while True:
    time.sleep(random.uniform(5, 25))
    end = time.monotonic() + random.uniform(5, 25)
    while time.monotonic() < end:
        data *= 1.0
"""
BUILD = f"PYTHONPATH={ROOT} {sys.executable} -m studies.altered patch.py --own-runtime"
type StepsByCase = dict[str, list[int]]
"""Maps each case to the indices of the commits at which a step was reported."""


def make_project(directory: Path, planted: dict[str, int]) -> list[str]:
    """Write the cases, ASV's configuration and a git repository, and return the commit hashes."""
    shutil.copytree(ROOT / "benchmarks", directory / "benchmarks")
    (directory / "cases").mkdir()
    tables = (
        f"[{name}]\ninputs.x = 'float32[{shape}]'\ngraph = '{graph}'\n"
        f"passes = ['Repeat({planted[name]})']\n"
        "only = { fusion = 'on', schedule = 'stock', threads = 1 }\n"
        for name, (shape, graph) in GRAPHS.items()
    )
    (directory / "cases/study.toml").write_text("".join(tables))
    settings = json.loads((ROOT / "asv.clone.json").read_text())
    (directory / "asv.conf.json").write_text(
        json.dumps(settings | {"repo": "tvm", "tvmbench": {"build": BUILD}})
    )
    (repo := directory / "tvm").mkdir()
    run_git(repo, "init")
    patch = (ROOT / "studies/repeated_work.py").read_text()
    for position in range(COMMITS):
        (repo / "patch.py").write_text(f"{patch}\nTIMES, POSITION = 50, {position}\n")
        run_git(repo, "add", "patch.py")
        run_git(repo, "-c", "user.name=study", "-c", "user.email=", "commit", "-m", str(position))
    return run_git(repo, "rev-list", "--reverse", "HEAD").split()


@contextlib.contextmanager
def run_background_load() -> Generator[None]:
    with subprocess.Popen([sys.executable, "-c", BACKGROUND_LOAD]) as process:
        try:
            yield
        finally:
            process.kill()


def run_module(directory: Path, *command: str) -> str:
    variables = os.environ | {"TVMBENCH_CACHE": str(directory / "cache")}
    arguments = [sys.executable, "-m", *command]
    return subprocess.check_output(arguments, cwd=directory, env=variables, text=True)


def find_anchored_steps(
    directory: Path, commits: list[str], order: list[str]
) -> tuple[StepsByCase, StepsByCase]:
    """Run ASV, and return the steps on its regressions page and in tvmbench's report."""
    (directory / "order").write_text("\n".join(order))
    # The second run fills the gaps left by the first, as a nightly job would.
    for options in ([], ["--skip-existing-commits"]):
        start_time = time.monotonic()
        output = run_module(directory, "asv", "run", "HASHFILE:order", "-b", "track_time", *options)
        gaps = [line for line in output.splitlines() if "too busy" in line]
        print(f"asv run: {time.monotonic() - start_time:.0f} s.", *gaps, flush=True)
    timeline = Timeline(directory / "asv.conf.json")
    timeline.publish(site := directory / "site")
    (history,) = timeline.iter_histories(site)
    report_steps = {s.case.partition("/")[2]: [step.at for step in s.steps] for s in history.series}
    hashes = json.loads((site / "index.json").read_text())["revision_to_hash"]
    rows = json.loads((site / "regressions.json").read_text())["regressions"]
    asv_steps = {
        r[0].split(".")[1]: [commits.index(hashes[str(j[1])]) for j in r[-1]] for r in rows
    }
    return asv_steps, report_steps


def find_unpaired_steps(directory: Path, commits: list[str], order: list[str]) -> StepsByCase:
    """Time each commit unpaired, and return the steps that ASV detects at a threshold of 1%."""
    seconds: dict[str, dict[str, float]] = {}
    for commit in order:
        (tvm,) = directory.glob(f"cache/build-{commit[:16]}-*/source")
        run_module(directory, "tvmbench", "run", "cases", f"--tvm={tvm}", "--json=run.json")
        for row in json.loads((directory / "run.json").read_text())["results"]:
            seconds.setdefault(row["case"].partition("/")[2], {})[commit] = row["seconds"]
    return {
        name: [
            jump[1]
            for jump in detect_regressions(detect_steps([*map(times.get, commits)]), 0.01)[2] or ()
        ]
        for name, times in seconds.items()
    }


def format_accuracy(steps_by_case: StepsByCase, planted: dict[str, int]) -> str:
    correct_count = sum(planted[name] in steps for name, steps in steps_by_case.items())
    spurious_count = sum(map(len, steps_by_case.values())) - correct_count
    return f"{correct_count} of {len(planted)} at the correct commit, {spurious_count} other steps"


def main() -> None:
    planted = {name: random.randrange(3, COMMITS - 2) for name in GRAPHS}
    with tempfile.TemporaryDirectory() as name, run_background_load():
        commits = make_project(directory := Path(name), planted)
        order = random.sample(commits, len(commits))
        asv_steps, report_steps = find_anchored_steps(directory, commits, order)
        print(f"ASV's regressions page: {format_accuracy(asv_steps, planted)}")
        print(
            f"the history report: {format_accuracy(report_steps, planted)}",
            planted,
            report_steps,
            sep="\n",
            flush=True,
        )
        start_time = time.monotonic()
        steps_by_case = find_unpaired_steps(directory, commits, order)
        seconds = time.monotonic() - start_time
        print(f"unpaired: {format_accuracy(steps_by_case, planted)}, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
