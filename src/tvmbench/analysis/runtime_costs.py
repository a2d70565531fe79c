"""Defines probes, which are microbenchmarks of TVM's runtime functions.

Their times bound how much a change in the runtime can affect a program's time.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvmbench.model.change import ProbeChange, Ratio, Verdict
from tvmbench.model.result import KERNEL_LAUNCH, PARALLEL_LAUNCH, WORKSPACE, Result

_USE_COUNT = 32
_MATHS_ELEMENTS = 2048
# A probe chains `_USE_COUNT` launches in one call, with three allocations: two reused buffers and
# the result. These are the overheads per launch.
_CHAIN_OVERHEAD = {"call": 1 / _USE_COUNT, "allocation": 3 / _USE_COUNT}
# An upper bound on one core's operations per second, and on its bytes per second.
_PEAK_RATE = 2e11


@dataclass(frozen=True)
class Probe:
    """A program of `worker/build/probes.py`, and the part of the runtime that it uses."""

    name: str
    unit: str
    counted_by: tuple[str, ...]
    """Keys of `Result.runtime_calls`. The largest of their counts is a program's number of uses."""
    covers: tuple[str, ...] = ()
    """Other keys whose cost this probe includes."""
    includes: Mapping[str, float] = field(default_factory=lambda: {**_CHAIN_OVERHEAD, "launch": 1})
    """The number of uses of each other probe that one use of this probe includes."""
    uses: int = _USE_COUNT
    size: int = 8
    maths: Mapping[str, Any] = field(default_factory=dict)
    """For a function of the maths library, whose cost is not fixed: its name and operands."""


def _make_maths_probe(function: str, operands: int = 1) -> Probe:
    parameters = {"function": function, "operands": operands}
    sizes = _MATHS_ELEMENTS, _MATHS_ELEMENTS
    includes = dict.fromkeys(("call", "launch", "allocation"), 1 / _MATHS_ELEMENTS)
    return Probe(function, f"call of {function}", (function,), (), includes, *sizes, parameters)


PROBES = {
    probe.name: probe
    for probe in (
        Probe("call", "call", ("check_tensor_info",), ("match_shape",), includes={}, uses=1),
        # Whether memset and memcpy are inlined depends on the size, so they have no separate probe.
        # Only the programs in the sample of `IdenticalCodePolicy` measure them.
        Probe(
            "launch",
            "kernel launch",
            (KERNEL_LAUNCH,),
            ("alloc_tensor", "null_value", "memset", "memcpy"),
            includes=_CHAIN_OVERHEAD,
        ),
        Probe(
            "allocation",
            "allocation",
            ("alloc_storage",),
            ("make_tuple",),
            {"call": 1 / _USE_COUNT, "launch": 1},
        ),
        Probe("workspace", "workspace", (WORKSPACE,), ("TVMBackendFreeWorkspace",)),
        Probe("shapes", "view or symbolic shape", ("reshape", "make_shape"), ("alloc_shape_heap",)),
        Probe("parallel", "parallel launch", (PARALLEL_LAUNCH,)),
        *map(_make_maths_probe, ("expf", "logf", "tanhf", "erff")),
        _make_maths_probe("powf", operands=2),
    )
}


def iter_used_probes(calls: Mapping[str, int]) -> Iterator[tuple[Probe, int]]:
    """Yield each probe whose runtime function occurs in `calls`, with the number of uses."""
    for probe in PROBES.values():
        if uses := max(calls.get(name, 0) for name in probe.counted_by):
            yield probe, uses


def is_covered(calls: Mapping[str, int]) -> bool:
    """Return whether every runtime function in `calls` has a probe."""
    return calls.keys() <= {name for p in PROBES.values() for name in (*p.counted_by, *p.covers)}


def compute_min_seconds(result: Result) -> float:
    """Return a lower bound on the program's time, from its operation and byte counts."""
    amounts = (
        result.metrics.get(name, 0) for name in ("arithmetic_ops", "bytes_read", "bytes_written")
    )
    return float(max(amounts) / _PEAK_RATE / max(result.variant.threads, 1))


def compute_max_change(probe: Probe, ratio: Ratio, uses: int, seconds: float) -> float:
    """Return the largest relative change that `ratio` could cause in a call of `seconds`.

    If the verdict is `same`, use the distance from 1 to the interval, which is 0 if it contains 1.
    The far end, multiplied by thousands of `uses`, would exceed the tolerance in every comparison.
    """
    low, high = ratio.low or 1, ratio.high or 1
    is_same = ratio.verdict is Verdict.SAME
    fraction = max(low - 1, 1 - high, 0) if is_same else max(high - 1, 1 - low)
    return fraction if probe.maths else fraction * (ratio.base or 0) * uses / seconds


def isolate_probe_changes(probes: Sequence[ProbeChange]) -> dict[str, float]:
    """Return each probe's change in seconds per use, minus that of the probes which it includes.

    Probes whose change is explained by the included ones are omitted.
    """
    ratios = {
        probe.name: probe.ratio for probe in probes if probe.name in PROBES and probe.ratio.value
    }
    if not ratios:
        return {}
    uses = [[{**PROBES[row].includes, row: 1}.get(name, 0) for name in ratios] for row in ratios]
    isolated = np.linalg.solve(uses, [ratio.added for ratio in ratios.values()])
    # The included costs are approximate, so the isolated change must exceed a third of the total.
    return {
        name: float(seconds)
        for (name, ratio), seconds in zip(ratios.items(), isolated, strict=True)
        if ratio.changed and seconds / ratio.added > 1 / 3
    }
