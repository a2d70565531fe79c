"""Checks a variant of a case. This is the entry point for the command line, pytest and ASV."""

import contextlib
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Self

from tvmbench.analysis.checks import apply_expectations, validate_expectations
from tvmbench.case.load import find_missing_extra
from tvmbench.checking.builds import Builds
from tvmbench.checking.checked_execution import CheckedExecution, make_finding
from tvmbench.checking.oracle import Oracle
from tvmbench.environments.tvm_worker import Worker
from tvmbench.ipc.once import Once
from tvmbench.model.capabilities import Capability, list_required_capabilities
from tvmbench.model.case import Case
from tvmbench.model.failures import MissingApi, RejectedScheduleStep, RetiredFeature, WorkerFailure
from tvmbench.model.messages import Settings
from tvmbench.model.result import CHECKS, EXECUTION_CHECKS, Finding, Result, Status
from tvmbench.model.variant import Target, Variant
from tvmbench.reference.tolerance import Undecidable

_REJECTED_STEP_MESSAGE = (
    "TVM refused a step of the schedule; "
    "if tvmbench compare shows that another TVM accepts it, this one has regressed"
)


class CaseRun:
    """One case on one TVM. Its variants share the reference and identical builds. Thread-safe.

    A caller that passes `oracle` must close it. `settings` override the worker's settings.
    """

    def __init__(
        self,
        worker: Worker,
        case: Case,
        oracle: Oracle | None = None,
        settings: Settings | None = None,
    ) -> None:
        self.case, self.worker = case, worker
        self.oracle, self._owns_oracle = oracle or Oracle(case, worker), oracle is None
        if worker not in self.oracle.workers:
            self.oracle.workers.append(worker)
        self.settings = (settings or worker.settings).with_case_defaults(case)
        self.builds = Builds(worker, case, self.oracle, self.settings)
        self._outcomes = Once()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.builds.close()
        self._outcomes = Once()
        if self._owns_oracle:
            self.oracle.close()

    def check(self, variant: Variant) -> Result:
        validate_expectations(self.case, [variant])
        waived = EXECUTION_CHECKS if self.settings.compile_only else ()
        result = Result(self.case.id, variant, Status.SKIP, waived=waived)
        if variant.target is Target.CPU and variant.threads > (cores := self.worker.cores):
            core_source = "the device gives TVM" if self.worker.settings.rpc else "this machine has"
            return replace(result, reason=f"{core_source} {cores} cores")
        if package := find_missing_extra(self.case):
            return replace(result, reason=f"it needs the extra {package!r}")
        for capability in list_required_capabilities(self.case, variant):
            if cause := self.worker.get_missing_cause(capability):
                return _as_unverified(result, capability, cause)
        try:
            return self.apply_expectations(self._compile_and_run(result))
        except MissingApi as missing:
            return _as_unverified(result, "support for this program", missing.message)
        except RetiredFeature as retired:
            return replace(result, reason=retired.message, is_retired=True)
        except RejectedScheduleStep as rejection:
            finding = Finding("compile", rejection.message, rejection.evidence, kind=rejection.kind)
            rejected_result = replace(result, checked=("compile",), findings=(finding,))
            return replace(rejected_result, status=Status.ERROR, reason=_REJECTED_STEP_MESSAGE)
        except (WorkerFailure, Undecidable, OSError, MemoryError) as error:
            return as_error(result, error)

    def apply_expectations(self, result: Result) -> Result:
        """Return `result` with the status implied by the case's `expect` and `known` rows."""
        return apply_expectations(self.case, result, self.worker.installation)

    def _compile_and_run(self, result: Result) -> Result:
        variant = result.variant
        # Test the capabilities first, so that the forked compiler inherits the imported modules.
        missing = {
            str(capability): cause
            for capability in (Capability.INDEX_ANALYSIS, Capability.LOOP_METRICS)
            if (cause := self.worker.get_missing_cause(capability))
        }
        try:
            build = self.builds.get_build(variant)
        except WorkerFailure as failure:
            return replace(
                result, checked=("compile",), findings=(make_finding("compile", failure),)
            )
        program = f"{build.lowered.fingerprint}-{build.get_thread_count(variant.threads)}"
        execution = CheckedExecution(
            self.worker, variant, build, self.oracle, bool(self.settings.target), missing
        )
        outcome = self._outcomes(program, execution.run)
        result = replace(
            result,
            checked=("compile", *outcome.checked),
            findings=outcome.findings,
            program=program,
            compile_seconds=build.cost.seconds,
            device=outcome.device,
            unchecked=outcome.unchecked,
            unverified=outcome.unverified,
            missing_capabilities=outcome.missing_capabilities,
            reference=outcome.reference,
        )
        if outcome.analysis:
            metrics = {**outcome.analysis.metrics, "rewrites": list(build.lowered.rewrites)}
            launches, calls = outcome.analysis.launches, outcome.analysis.runtime_calls
            result = replace(result, metrics=metrics, launches=launches, runtime_calls=calls)
        return result


@contextlib.contextmanager
def open_case_pair(
    workers: Sequence[Worker], case: Case, use_pipeline: bool = True
) -> Generator[tuple[CaseRun, CaseRun]]:
    """Open `case` on the base and on the new TVM, with the same data and reference.

    Without `use_pipeline`, the user's `--pipeline` is not applied.
    """
    settings = [w.settings if use_pipeline else replace(w.settings, pipeline=None) for w in workers]
    with (
        CaseRun(workers[0], case, None, settings[0]) as base,
        CaseRun(workers[1], case, base.oracle, settings[1]) as new,
    ):
        yield base, new


def _as_unverified(result: Result, capability: str, cause: str) -> Result:
    """Return the result of a variant that can't be compiled without `capability`."""
    missing = {str(capability): cause}
    return replace(
        result, status=Status.UNVERIFIED, unverified=CHECKS, missing_capabilities=missing
    )


def as_error(result: Result, error: Exception) -> Result:
    """Return `result` with `Status.ERROR`, for an `error` that is not attributable to TVM."""
    reason = "\n".join([str(error) or type(error).__name__, *getattr(error, "evidence", ())])
    undecidable = isinstance(error, Undecidable)
    return replace(result, status=Status.ERROR, reason=reason, undecidable=undecidable)
