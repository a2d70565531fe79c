"""Checks random graphs, and classifies the outcome of each."""

from collections.abc import Iterator, Sequence

from tvmbench.analysis.changes import compare_results
from tvmbench.authoring.fuzz.random_graphs import generate_case
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.tvm_worker import Worker
from tvmbench.measuring.suite_run import run_suite
from tvmbench.model.case import Case
from tvmbench.model.result import Result, Status
from tvmbench.model.variant import StringEnum, Variant

_BATCH_SIZE = 50


class FuzzOutcome(StringEnum):
    PASSED = "passed"
    FAILED = "failed"
    FAILED_BEFORE = "failed on the base too"
    UNDECIDABLE = "too ill-conditioned to judge"
    ERROR = "could not be checked"


def check_random_graphs(
    worker: Worker,
    base: Worker | None,
    seeds: range,
    max_operators: int,
    variants: Sequence[Variant],
) -> Iterator[tuple[FuzzOutcome, Case, Result]]:
    """Yield the outcome, the case and the result that determined the outcome, for each seed."""
    for start in range(0, len(seeds), _BATCH_SIZE):
        cases = [generate_case(seed, max_operators) for seed in seeds[start : start + _BATCH_SIZE]]
        for case, case_results in zip(cases, run_suite(worker, cases, variants), strict=True):
            outcome, result = _classify_results(case, case_results.results, base)
            yield outcome, case, result


def _classify_results(
    case: Case, results: Sequence[Result], base: Worker | None
) -> tuple[FuzzOutcome, Result]:
    errors = [result for result in results if result.status in (Status.ERROR, Status.UNVERIFIED)]
    failed = [result for result in results if result.findings and result not in errors]
    if new := next(
        (result for result in failed if not _is_failing_on_base(base, case, result)), None
    ):
        return FuzzOutcome.FAILED, new
    if errors and not errors[0].undecidable:
        return FuzzOutcome.ERROR, errors[0]
    if failed:
        return FuzzOutcome.FAILED_BEFORE, failed[0]
    return (FuzzOutcome.UNDECIDABLE, errors[0]) if errors else (FuzzOutcome.PASSED, results[0])


def _is_failing_on_base(base: Worker | None, case: Case, result: Result) -> bool:
    """Return whether `base` fails every check that `result` fails, at least as severely."""
    if not base:
        return False
    with CaseRun(base, case) as run:
        previous = run.check(result.variant)
    return (
        set(result.failed) <= set(previous.failed)
        and not compare_results(previous, result).newly_failed
    )
