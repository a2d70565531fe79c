"""Compare the duration of `asv run` with the same variants as ordinary `time_` benchmarks.

python -m studies.asv_speed
"""

import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from studies.peer_tools import ROOT, run_plain_asv, run_quietly

SAMPLE = (
    "depthwise/nhwc_bias_relu[c=512,hw=14,m=1]",
    "pool_reshape/resnet18_classifier",
    "softmax/softmax[bert_128]",
    "winograd/strided",
)


def run_tvmbench_benchmarks(directory: Path) -> None:
    """Run tvmbench's benchmarks for `SAMPLE`, including checks, metrics and compile times."""
    for name in ("benchmarks", "cases"):
        shutil.copytree(ROOT / name, directory / name)
    shutil.copy(ROOT / "asv.conf.json", directory)
    names = (re.sub(r"\W+", ".", case.replace("=", "")).strip(".") for case in SAMPLE)
    options = [f"--bench=^{name}.track_" for name in names]
    command = [sys.executable, "-m", "asv", "run", *options]
    run_quietly(command, directory)
    (file,) = directory.glob(".asv/results/*/*-tvmbench-*.json")
    timed = [
        name for name in json.loads(file.read_text())["results"] if name.endswith(".track_time")
    ]
    assert len(timed) == len(SAMPLE), timed


def run_ordinary_benchmarks(
    directory: Path, cases: tuple[str, ...], kind: str, *options: str
) -> None:
    variables = {"STUDY_CASES": os.pathsep.join(cases)}
    run_plain_asv(directory, ROOT / "studies/suite_in_asv", variables, f"--bench={kind}", *options)


def main() -> None:
    runs: dict[str, tuple[int, Callable[[Path], None]]] = {
        "tvmbench": (len(SAMPLE), run_tvmbench_benchmarks),
        "ordinary, forkserver and a cached compile": (
            len(SAMPLE),
            lambda directory: run_ordinary_benchmarks(
                directory, SAMPLE, "Cached", "--launch-method=forkserver"
            ),
        ),
        "ordinary, default settings": (
            1,
            partial(run_ordinary_benchmarks, cases=SAMPLE[1:2], kind="Default"),
        ),
    }
    for label, (count, run) in runs.items():
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.monotonic()
            run(Path(directory, "run"))
            seconds = time.monotonic() - start_time
        print(
            f"{label}: {seconds:.0f} s for {count} case(s), {seconds / count:.1f} s each",
            flush=True,
        )


if __name__ == "__main__":
    main()
