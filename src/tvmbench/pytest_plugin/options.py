"""Applies the plugin's command-line options, for both case files and `check_module`."""

import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import pytest

from tvmbench.checking.settings import read_settings
from tvmbench.measuring.timing import SamplingBudget
from tvmbench.model.messages import Installation, Settings
from tvmbench.model.result import Result
from tvmbench.model.variant import Variant
from tvmbench.storage.result_files import strip_local_paths


def get_settings(config: pytest.Config, variants: Sequence[Variant]) -> Settings:
    target, rpc, timeout = map(config.getoption, ("tvm_target_config", "tvm_rpc", "tvm_timeout"))
    return read_settings(variants, target, None, rpc, timeout, config.getoption("tvm_compile_only"))


def get_sampling_budget(config: pytest.Config) -> SamplingBudget | None:
    """Return the sampling budget, or None if variants are not to be timed."""
    is_timed = config.getoption("tvm_time") or config.getoption("benchmark_only", False)
    return SamplingBudget() if is_timed else None


def suppress_unused_warning(benchmark: Any) -> None:
    """Keep pytest-benchmark's fixture from warning at teardown that it was never called.

    pytest-benchmark overwrites `skipped` after each test phase, so a cleanup callback sets it.
    """
    benchmark._cleanup_callbacks.append(lambda: setattr(benchmark, "skipped", True))


def record_time(benchmark: Any, result: Result, tvm: Installation, suffix: str = "") -> None:
    """Record the timing samples of `result` in pytest-benchmark, under the test's name + `suffix`.

    The `benchmark` fixture can be called only once, so each call uses a copy.
    """
    suppress_unused_warning(benchmark)
    if not result.timing:
        return
    fixture, samples = copy.copy(benchmark), result.timing.samples
    fixture.name, fixture.fullname, fixture.group = (
        fixture.name + suffix,
        fixture.fullname + suffix,
        result.case,
    )
    fixture.extra_info = {
        "case": result.case,
        "tvm": strip_local_paths(asdict(tvm)),
        **result.variant.axes,
        "metrics": dict(result.metrics),
        "compile_seconds": result.compile_seconds,
    }
    fixture._timer = deque(reading for sample in samples for reading in (0.0, sample)).popleft
    fixture.pedantic(lambda: None, rounds=len(samples), iterations=1)
