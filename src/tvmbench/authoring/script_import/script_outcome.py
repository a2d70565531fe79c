"""Runs a script to get its programs, its expected values and its failure, if any."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvmbench.authoring.script_import.script_reference import ScriptReferences
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.tvm_worker import Worker
from tvmbench.ipc.process import WorkerProcess
from tvmbench.ipc.protocols import RunsScript
from tvmbench.model.capabilities import Capability
from tvmbench.model.captured import Capture, Event
from tvmbench.model.case import Case
from tvmbench.model.errors import SetupError
from tvmbench.model.failures import Crash, Hang, WorkerFailure
from tvmbench.model.result import CHECKS
from tvmbench.model.script_trace import Comparison, RunMode, ScriptTrace
from tvmbench.model.tensor_files import widen_narrow_floats
from tvmbench.model.variant import select_variants
from tvmbench.reference.recorded import compute_rounding_tolerance, find_mismatches

_MAX_FATAL_CALLS = 3
# `plain` is `tvm.compile` with its default arguments, which most scripts call.
_VARIANTS = select_variants(fusion=["on", "plain"], schedule=["stock"], threads=[1])


@dataclass(frozen=True)
class ScriptOutcome:
    capture: Capture
    references: ScriptReferences
    failure: str | None
    """Describes the script's failure on the worker's TVM. None if it passed or was not executed."""


def run_script(worker: Worker, code: Path) -> ScriptOutcome:
    worker.require_capability(Capability.SCRIPT_IMPORT)
    try:
        with worker.fork(lambda root: root.start_script_runner(str(code))) as runner:
            fatal: list[Event] = []
            return _trace_script(runner, code, _capture_programs(runner, fatal), fatal)
    except WorkerFailure as failure:
        raise SetupError(
            "\n  ".join([f"cannot capture the script: {failure}", *failure.evidence])
        ) from None


def _capture_programs(runner: WorkerProcess[RunsScript], fatal: list[Event]) -> Capture:
    """Capture the script's programs.

    If a TVM call crashes or hangs, append its event to `fatal` and rerun without that call.
    """
    while True:
        calls: list[Event | None] = [None]
        try:
            with runner.copy() as process:
                return process.call_with_progress(calls.append).capture(fatal)
        except (Crash, Hang) as failure:
            if not calls[-1] or len(fatal) == _MAX_FATAL_CALLS:
                faults = [f"the code {failure}"]
                return Capture([], faults, may_need_another_tvm=isinstance(failure, Crash))
            fatal.append(calls[-1])


def _trace_script(
    runner: WorkerProcess[RunsScript], code: Path, capture: Capture, fatal: Collection[Event]
) -> ScriptOutcome:
    def trace(mode: RunMode) -> ScriptTrace:
        with runner.copy() as process:
            return process.call.trace(mode, fatal)

    marked = inverted = ScriptTrace()
    if capture.trace.comparisons and capture.trace.calls:
        with contextlib.suppress(Crash, Hang):  # the cases then keep their default references
            marked, inverted = trace(RunMode.MARK), trace(RunMode.MARK_INVERTED)
    references = ScriptReferences(capture.trace, marked, inverted)
    if capture.not_executable_reason or not capture.programs:
        return ScriptOutcome(capture, references, None)
    try:
        execution = trace(RunMode.EXECUTE)
    except (Crash, Hang) as failure:
        return ScriptOutcome(capture, references, f"it {failure}")
    lines = code.read_text("utf-8").split("\n")
    mismatches = (
        f"`{lines[site[0] - 1].strip()}` compares values that differ"
        for site in references.output_checks
        if site in execution.comparisons and _is_mismatch(execution.comparisons[site])
    )
    return ScriptOutcome(capture, references, execution.failure or next(mismatches, None))


def _is_mismatch(comparison: Comparison) -> bool:
    try:
        first, second = np.broadcast_arrays(*comparison.operands)
    except ValueError:
        return True
    coarsest = min(first, second, key=lambda operand: operand.itemsize)
    tolerance = comparison.tolerance or compute_rounding_tolerance(coarsest.copy())
    return bool(
        find_mismatches(widen_narrow_floats(first), widen_narrow_floats(second), tolerance).any()
    )


def find_failed_check(worker: Worker, cases: Iterable[Case]) -> str | None:
    """Return the first failure of `compile`, `bounds`, `run` or `values` in `cases`."""
    for case in cases:
        with CaseRun(worker, case) as run:
            for variant in case.filter_variants(_VARIANTS):
                failed: Sequence[str] = run.check(variant).failed
                if check := next((name for name in failed if name in CHECKS), None):
                    return f"{case.table} fails `{check}` with {variant}"
    return None
