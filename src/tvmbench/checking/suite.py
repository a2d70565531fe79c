"""Validates a list of cases, and checks their variants in parallel."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from tvmbench.case.load import is_bundled
from tvmbench.case.locate import locate_error
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.tvm_worker import Worker
from tvmbench.machine.description import count_cores
from tvmbench.model.case import Case
from tvmbench.model.errors import InvalidCase, UsageError
from tvmbench.model.failures import MissingApi, RetiredFeature, WorkerFailure
from tvmbench.model.result import Result
from tvmbench.model.variant import Variant
from tvmbench.reference.validation import validate_case


def validate_cases(cases: Sequence[Case]) -> None:
    """Raise `UsageError` for a case with incompatible shapes, dtypes or arguments."""
    for case in cases:
        try:
            validate_case(case)
        except InvalidCase as error:
            raise locate_error(error, case.file, case.table, case.id.partition("/")[2]) from None
        except MemoryError as error:
            raise MemoryError(f"{case.id}: {error}") from None


def validate_setup(cases: Sequence[Case], *workers: Worker) -> None:
    """Validate `cases` and the TVM of each of `workers`, before anything is compiled."""
    validate_cases(cases)
    for worker in workers:
        _ = worker.installation
        _check_settings(worker)
        for case in cases:
            _check_passes(worker, case)


def _check_settings(worker: Worker) -> None:
    """Raise `UsageError` if the worker's TVM can't use the target, pipeline or RPC server."""
    if worker.settings.target or worker.settings.pipeline:
        try:
            worker.call_in_child(lambda root: root.check_settings(worker.settings))
        except (InvalidCase, WorkerFailure) as error:
            raise UsageError(f"TVM {worker.installation.version}: {error}") from None
    _ = worker.cores  # reading this connects to any RPC server


def _check_passes(worker: Worker, case: Case) -> None:
    """Raise `UsageError` if the worker's TVM lacks the case's `passes`, `config` or `target`.

    Bundled cases are not checked: a pass that this TVM lacks makes their results unverified.
    """
    try:
        if (case.passes or case.config or case.target) and not is_bundled(case):
            worker.call_in_child(lambda root: root.check_case(case))
    except MissingApi, RetiredFeature:
        pass  # compilation raises the same exception, and the case becomes unverified or skipped
    except InvalidCase as error:
        raise locate_error(error, case.file, case.table) from None
    except WorkerFailure as failure:
        raise locate_error(InvalidCase(str(failure), "passes"), case.file, case.table) from None


def check_all(runs: Sequence[CaseRun], variants: Sequence[Variant]) -> Iterator[list[Result]]:
    """Check `runs` in parallel, and yield the results of each run in order.

    All checks have finished when the last list is yielded.
    """

    def check(run: CaseRun, group: list[Variant]) -> list[Result]:
        return [run.check(variant) for variant in group]

    get_build_key = operator.attrgetter("build_key")
    # Use more threads than cores, because a thread often waits for another thread's build.
    pool = ThreadPoolExecutor(count_cores() + 2)
    try:
        groups = [
            [
                list(group)
                for _, group in itertools.groupby(run.case.filter_variants(variants), get_build_key)
            ]
            for run in runs
        ]
        jobs: list[list[Future[list[Result]]]] = [[] for _ in runs]
        # Submit each case's runs together, so that their compile times are comparable.
        for _, case_indices in itertools.groupby(
            range(len(runs)), lambda index: runs[index].case.id
        ):
            indices = list(case_indices)
            for group_index, index in itertools.product(range(len(groups[indices[0]])), indices):
                jobs[index].append(pool.submit(check, runs[index], groups[index][group_index]))
        for futures in jobs:
            yield _link_duplicates([result for future in futures for result in future.result()])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _link_duplicates(results: Sequence[Result]) -> list[Result]:
    first: dict[str | None, Variant] = {}
    for result in results:
        first.setdefault(result.program, result.variant)
    return [
        replace(r, same_as=first[r.program]) if r.program and first[r.program] != r.variant else r
        for r in results
    ]
