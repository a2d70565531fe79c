"""Mutation testing: verify that the checks catch every injected fault that changes a result.

    python -m studies.mutations [NUMBER OF MUTANTS] [cpu | cuda | tir | compare]

Each mutant is a bundled case with one fault in one compiled kernel. Whether it changes a result is
determined independently of the checks, by a bitwise comparison with the original's outputs.
`cuda` mutates the small cases, on a GPU or through OpenCL. `tir` mutates the modules that have no
`reference`. `compare` requires a comparison with the unmodified TVM to report a regression.
"""

import contextlib
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from tabulate import tabulate

from studies.altered import create_patched_tvm
from tvmbench.case.load import load_cases
from tvmbench.checking.case_run import CaseRun
from tvmbench.checking.recorded_runs import RecordingOracle
from tvmbench.environments.installs import find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.machine.description import count_cores
from tvmbench.measuring.case_comparison import ComparisonPlan
from tvmbench.measuring.comparison import Comparison
from tvmbench.model.case import Case
from tvmbench.model.graph import Call
from tvmbench.model.outcome import Outcome
from tvmbench.model.result import CHECKS
from tvmbench.model.variant import Variant, select_variants
from tvmbench.reference.operators.table import Array

# Names of functions in mutation_patch.py.
KINDS = (
    "replace_operator",
    "swap_operands",
    "scale_constant",
    "scale_stored_value",
    "shift_load_index",
    "shift_store_index",
    "swap_indices",
    "shrink_loop",
    "extend_loop",
    "drop_statement",
    "parallelize_loop",
)
NOT_BUILT, CAUGHT, UNCHANGED = "did not compile", "caught", "same results"
ROUNDING, UNVERIFIED, MISSED = "within rounding", "unverified", "MISSED"
# Summation order alone changes float32 results by up to this fraction of the largest result.
_ROUNDING_ERROR = 1e-5
_FAULTS_PER_PROGRAM = 4
_IGNORE_MUTATION = """
import tvm
tvm.relax.transform.Mutate = lambda kind, seed: tvm.transform.Sequential([])
"""


def _compute_relative_error(expected: Sequence[Array], actual: Sequence[Array]) -> float:
    """Return the maximum absolute error, as a fraction of the largest `expected` magnitude."""
    pairs = [(a.astype(float), b.astype(float)) for a, b in zip(expected, actual, strict=True)]
    return float(np.max([np.abs(a - b).max() / np.abs(a).max() for a, b in pairs]))


def _is_caught_by_comparison(base: Worker, new: Worker, mutant: Case, variant: Variant) -> bool:
    plan = ComparisonPlan(measures=(), explain=False)
    (change,) = Comparison((base, new), [mutant], [variant], plan).list_changes()
    return change.outcome is Outcome.FAILED


def classify_mutants(
    worker: Worker,
    base: Worker | None,
    case: Case,
    variant: Variant,
    faults: Sequence[tuple[str, int]],
) -> Iterator[tuple[str, str]]:
    """Yield each fault's kind and outcome. With `base`, a comparison must also catch the fault."""
    with contextlib.closing(RecordingOracle(case, worker)) as oracle:
        with CaseRun(worker, case, oracle) as original:
            result = original.check(variant)
        if "values" in result.unverified or any(
            finding.known for finding in result.findings if finding.check in CHECKS
        ):
            print(f"{case.id} {variant.id} is excluded, because its status is {result.status}")
            return
        assert result.check_outcomes["values"] is Outcome.PASSED, (case.id, variant)
        expected = oracle.outputs
        for kind, seed in faults:
            mutant = replace(case, passes=(*case.passes, Call("Mutate", (kind, seed), {})))
            oracle.outputs = ()
            with CaseRun(worker, mutant, oracle) as run:
                result = run.check(variant)
            is_caught = result.outcome is Outcome.FAILED and result.has_defect
            if "compile" in result.failed:
                yield kind, NOT_BUILT
            elif is_caught:
                is_missed = base and not _is_caught_by_comparison(base, worker, mutant, variant)
                yield kind, MISSED if is_missed else CAUGHT
            elif not oracle.outputs:
                yield kind, UNVERIFIED if result.outcome is Outcome.UNVERIFIED else MISSED
            elif not (difference := _compute_relative_error(expected, oracle.outputs)):
                yield kind, UNCHANGED
            else:
                print(f"{case.id} {variant.id} {kind} {seed}: {difference:.2g}", result.status)
                yield kind, ROUNDING if difference < _ROUNDING_ERROR else MISSED


def list_programs(mode: str) -> list[tuple[Case, Variant]]:
    cases = [case for case in load_cases() if not {"defect", "large"} & {*case.tags}]
    axes = {"fusion": ["on", "off"], "schedule": ["stock", "tuned"]}
    variants = select_variants(threads=[min(count_cores(), 2)], **axes)
    if mode == "cuda":
        cases = [case for case in cases if "small" in case.tags]
        variants = select_variants(target=["cuda"], threads=[0], **axes)
    elif mode == "tir":
        cases = [case for case in cases if case.module and not case.reference]
        variants = select_variants(threads=[1], **axes)
    return [(case, variant) for case in cases for variant in variants if case.only.matches(variant)]


def run_study(mutant_count: int, mode: str, seed: int = 0) -> Counter[tuple[str, str]]:
    rng = random.Random(seed)
    jobs = [
        (
            *program,
            [(kind, rng.randrange(10**6)) for kind in rng.sample(KINDS, _FAULTS_PER_PROGRAM)],
        )
        for program in rng.choices(list_programs(mode), k=mutant_count // _FAULTS_PER_PROGRAM)
    ]
    with contextlib.ExitStack() as stack:

        def start_worker(patch: str) -> Worker:
            tvm = create_patched_tvm(
                Path(stack.enter_context(tempfile.TemporaryDirectory())), patch
            )
            return stack.enter_context(Worker(find_environment(str(tvm)), 30))

        worker = start_worker(Path(__file__).with_name("mutation_patch.py").read_text())
        base = start_worker(_IGNORE_MUTATION) if mode == "compare" else None
        pool = stack.enter_context(ThreadPoolExecutor(count_cores()))
        results = pool.map(lambda job: list(classify_mutants(worker, base, *job)), jobs)
        return Counter(result for job in results for result in job)


if __name__ == "__main__":
    counts = run_study(int(sys.argv[1]) if sys.argv[1:] else 800, [*sys.argv[2:], "cpu"][0])
    columns = NOT_BUILT, UNCHANGED, ROUNDING, UNVERIFIED, CAUGHT, MISSED
    table = [[counts[kind, column] for column in columns] for kind in KINDS]
    totals = [sum(column) for column in zip(*table, strict=True)]
    print(tabulate([*table, totals], columns, showindex=[*KINDS, "all"]))
