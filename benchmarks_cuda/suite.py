"""Every case in `cases/`, compiled for CUDA, as ASV benchmarks."""

from pathlib import Path

from tvmbench.asv.tracking import benchmarks_for

globals().update(benchmarks_for([Path(__file__).parents[1] / "cases"], "cuda"))
