"""Run plain ASV on the programs of the sensitivity study."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asv.commands.compare import _is_result_better
from asv_runner.statistics import compute_stats

ROOT = Path(__file__).parents[1]
LEVELS = (0, 0, 1, 3, 10)
"""Extra work in percent. The first level is the base, and the second measures false alarms."""
SECONDS_PER_SIDE = 1.0


def run_quietly(command: list[str], directory: Path, env: Mapping[str, str] | None = None) -> None:
    completed_process = subprocess.run(
        command, cwd=directory, env=env, capture_output=True, text=True
    )
    if completed_process.returncode:
        sys.exit(f"{command} failed:\n{completed_process.stdout[-3000:]}{completed_process.stderr}")


def run_plain_asv(
    directory: Path, benchmarks: Path, variables: Mapping[str, str], *options: str
) -> Any:
    """Run ASV in this interpreter, and return its results by benchmark and column."""
    directory.mkdir()
    conf = {"version": 1, "repo": str(ROOT), "branches": ["HEAD"], "benchmark_dir": str(benchmarks)}
    (directory / "asv.conf.json").write_text(json.dumps(conf | {"environment_type": "existing"}))
    path = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(ROOT)]))
    env = {
        **os.environ,
        **variables,
        "HOME": str(directory),
        "PYTHONPATH": path,
        "ASV_PYTHONPATH": path,
    }
    run = ["run", "--python=same", "--set-commit-hash=HEAD", "--record-samples", *options]
    for command in (["machine", "--yes"], run):
        asv = [sys.executable, "-m", "asv", *command]
        run_quietly(asv, directory, env)
    (file,) = directory.glob("results/*/*-existing*.json")
    document = json.loads(file.read_text())
    columns = document["result_columns"]
    return {k: dict(zip(columns, row, strict=False)) for k, row in document["results"].items()}


def measure_asv_sensitivity(tvm: str, directory: Path) -> None:
    """Print the verdicts of `asv compare` at tvmbench's threshold of 0.5% and at ASV's 10%."""
    variables = {"PYTHONPATH": f"{tvm}/python"}
    benchmarks = ROOT / "studies/peers"
    results = run_plain_asv(directory / "asv", benchmarks, variables, "--launch-method=forkserver")
    samples = results["with_asv.Plain.time_call"]["samples"]
    count = len(samples) // len(LEVELS)

    def is_faster(one: list[float], other: list[float], factor: float) -> bool:
        (a, a_statistics), (b, b_statistics) = compute_stats(one, 1), compute_stats(other, 1)
        return bool(_is_result_better(a, b, (a_statistics, one), (b_statistics, other), factor))

    for factor in (1.005, 1.1):
        for level, percent in enumerate(LEVELS[1:], 1):
            pairs = list(zip(samples[:count], samples[level * count :], strict=False))
            slower = sum(is_faster(base, new, factor) for base, new in pairs)
            faster = sum(is_faster(new, base, factor) for base, new in pairs)
            print(f"ASV, factor {factor}, {percent}%: {slower} slower, {faster} faster of {count}")
