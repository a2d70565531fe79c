"""Measure each command's time and memory as the number of cases and the tensor sizes grow.

python -m studies.growth cases tensors
"""

import argparse
import contextlib
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from studies.peer_tools import ROOT
from tvmbench.case.load import load_cases

# Run one variant per case, so that ten copies of the suite finish in minutes.
SINGLE_VARIANT = "--fusion on --schedule stock --threads 1"
COMMANDS = (
    "tvmbench list cases",
    f"tvmbench check cases {SINGLE_VARIANT}",
    f"tvmbench run cases {SINGLE_VARIANT} --json run.json --html run.html",
    "tvmbench report run.json --out site",
    f"tvmbench compare 0.26.0 0.27.0.post1 cases {SINGLE_VARIANT} --no-time --fail-on nothing",
    "pytest -q cases -k cpu-on-stock-1",
    "asv run --bench cpu.*'on'.*stock.*1",
)


def measure_command(command: str, directory: Path) -> str:
    """Run `command`, and format its duration, its process tree's peak memory and its status."""
    start_time, peak_bytes = time.monotonic(), 0
    arguments = [sys.executable, "-m", *command.split()]
    process = psutil.Popen(arguments, cwd=directory, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(
                peak_bytes, sum(member.memory_full_info().pss for member in process_tree)
            )
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(min((time.monotonic() - start_time) / 4, 2))
    seconds = time.monotonic() - start_time
    return f"{seconds:.1f} s, {peak_bytes / 2**30:.2f} GiB, exit {process.wait():d}"


def write_suite(directory: Path, copies: int) -> None:
    """Write `copies` copies of the bundled cases to `directory`, or one case if `copies` is 0."""
    files = list((ROOT / "cases").rglob("*.toml"))
    for file, copy in itertools.product(files, range(copies)):
        shutil.copy(file, directory / f"{file.stem}{copy}.toml")
    if not copies:
        (directory / "it.toml").write_text(make_softmax_case(rows=8))


def make_softmax_case(rows: int) -> str:
    return f'[it]\ninputs.x = "float32[{rows}, 1024]"\ngraph = "nn.softmax(tanh(x))"'


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("studies", nargs="+", choices=["cases", "tensors"])
    parser.add_argument("--only", default="", help="run only the commands with this prefix")
    arguments = parser.parse_args()
    studies = arguments.studies
    for copies in (0, 1, 10) if "cases" in studies else ():
        with tempfile.TemporaryDirectory() as name:
            (directory := Path(name)).joinpath("cases").mkdir()
            shutil.copytree(ROOT / "benchmarks", directory / "benchmarks")
            shutil.copy(ROOT / "asv.conf.json", directory)
            write_suite(directory / "cases", copies)
            print(len(load_cases([directory / "cases"])), "case(s)")
            for command in (line for line in COMMANDS if line.startswith(arguments.only)):
                print(f"  {command}: {measure_command(command, directory)}", flush=True)
    for rows in (2**10, 2**13, 2**16) if "tensors" in studies else ():
        with tempfile.TemporaryDirectory() as name:
            Path(name, "it.toml").write_text(make_softmax_case(rows))
            print(f"{rows // 256} MiB: {measure_command('tvmbench check it.toml', Path(name))}")


if __name__ == "__main__":
    main()
