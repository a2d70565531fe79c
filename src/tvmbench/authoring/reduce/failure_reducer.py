"""Reduces a failing case, and writes the reduced case, a reproducer script and a bug report."""

import re
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvmbench.authoring import case_serializer
from tvmbench.authoring.reduce import graph_reducer, model_reducer
from tvmbench.authoring.reduce.bug_report import format_bug_report
from tvmbench.authoring.reduce.module_reproducer import build_reproducer
from tvmbench.authoring.reduce.reproducer import render_script
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.tvm_worker import Worker
from tvmbench.machine.description import count_cores
from tvmbench.model.case import Case, Expectation, RowFilter
from tvmbench.model.change import Change
from tvmbench.model.errors import InvalidCase, UsageError
from tvmbench.model.file_dependencies import list_code_and_data, list_external_data
from tvmbench.model.result import CHECKS, Fault, Finding, Result, Role
from tvmbench.model.variant import Schedule
from tvmbench.report.comparison_text import format_measure
from tvmbench.storage.files import copy_new_files, write_text

REDUCIBLE = (*CHECKS, "copy_kernels")
"""The checks that can be reduced. Other expectations do not apply to a smaller graph."""
_ANY_COPIES = Expectation("copy_kernels", ">=", 0, RowFilter({}))


def get_failure_signature(finding: Finding) -> str:
    """Return the signature that reduction must preserve, so that the defect stays the same."""
    if finding.check in ("compile", "run"):
        tokens = re.sub(r"^in \S+ |\d+", "", finding.message).split()
        return f"{finding.check}: {' '.join(tokens[:6])}"
    return f"{finding.check} of another type" if finding.kind is Fault.WRONG_TYPE else finding.check


def select_failure(results: Sequence[Result]) -> tuple[Result, Finding] | None:
    """Select the failure to reduce.

    In order of priority, prefer one that is not a known defect, one in `CHECKS` over a metric, and
    one with the `stock` schedule.
    """

    def rank(failure: tuple[Result, Finding]) -> tuple[bool, bool, bool]:
        result, finding = failure
        is_stock = result.variant.schedule is Schedule.STOCK
        return bool(finding.known), finding.check not in CHECKS, not is_stock

    failures = [
        (r, finding) for r in results for finding in r.findings if finding.check in REDUCIBLE
    ]
    return min(failures, key=rank, default=None)


@dataclass(frozen=True)
class Reduction:
    case: Case
    result: Result
    finding: Finding
    change: Change | None = None
    """The difference from the base TVM, if there is one."""

    @property
    def summary(self) -> str:
        """A one-line description of the failure or regression."""
        name = self.finding.check
        if self.change and name == "time":
            return format_measure(name, self.change.measures[name])
        if self.change and name not in REDUCIBLE and name in self.change.metrics:
            return "{}: {} -> {}".format(name, *self.change.metrics[name])
        return f"{name}: {self.finding.message}"


def build_initial_case(worker: Worker, case: Case, check: str) -> Case:
    """Return `case`, as a graph if possible, without expectations other than for `check`."""
    expect = () if check == "copy_kernels" else (_ANY_COPIES,)
    original = replace(case, expect=expect, known=())
    case = replace(original, reference=None)
    if case.module:
        if not (
            graph := model_reducer.convert_to_graph(worker, case, graph_reducer.MAX_INLINE_VALUES)
        ):
            operators = build_reproducer(worker, original, "compile").operators
            return replace(original, text="\n".join(operators))
        case = graph
    try:
        return case if case.model else graph_reducer.inline_data_files(case)
    except InvalidCase as error:
        raise UsageError(f"{case.id}: {error}") from None


def shrink_case(
    worker: Worker, case: Case, check: str, is_failing: Callable[[Case], bool], thread_count: int
) -> Case:
    start = build_initial_case(worker, case, check)
    if start.module:
        return start
    if (case.module or case.reference) and not is_failing(start):
        raise UsageError(
            f"{case.id} fails only with its own 'module' or 'reference', so the defect is in the "
            "frontend or the code that builds the module, or in the reference; report that code"
        )
    if start.model:
        return model_reducer.find_failing_layer(worker, start, is_failing)
    return graph_reducer.shrink_graph(start, is_failing, thread_count)


def reduce_failure(
    worker: Worker, case: Case, result: Result, finding: Finding, base: Worker | None = None
) -> Reduction:
    """Shrink `case` while `worker` still fails with the signature of `finding`.

    A candidate is rejected if `base` also fails with that signature.
    """
    results, signature = dict[str, Result](), get_failure_signature(finding)

    def find_same_failure(outcome: Result) -> Finding | None:
        return next((x for x in outcome.findings if get_failure_signature(x) == signature), None)

    def is_failing(candidate: Case) -> bool:
        try:
            with CaseRun(worker, candidate) as run:
                results[candidate.compute_digest()] = outcome = run.check(result.variant)
            if not (base and find_same_failure(outcome)):
                return bool(find_same_failure(outcome))
            with CaseRun(base, candidate) as run:
                return not find_same_failure(run.check(result.variant))
        except UsageError:  # the candidate is not a valid case
            return False

    reduced_case = shrink_case(worker, case, finding.check, is_failing, count_cores())
    outcome = results.get(reduced_case.compute_digest(), result)
    return Reduction(reduced_case, outcome, find_same_failure(outcome) or finding)


def write_reduction(
    worker: Worker, reduction: Reduction, file: Path, about: str, base: Worker | None
) -> bool:
    """Write the case to `file`, and a script and a bug report to the same directory.

    Return whether the script reproduces the failure.
    """
    case, variant, check = reduction.case, reduction.result.variant, reduction.finding.check
    case = _copy_case_files(case, file)
    table = {"about": about, **case_serializer.serialize_case(case)}
    for key in ("module", "reference", "pipeline"):
        if path := getattr(case, key):
            table[key] = Path(path).relative_to(file.resolve().parent).as_posix()
    table["only"] = {"fusion": variant.fusion.value, "schedule": variant.schedule.value}
    has_copies = any(kernel.role is Role.COPY for kernel in reduction.result.launches)
    table["expect"] = [{"copy_kernels": ">=0"}] if has_copies and check != "copy_kernels" else []
    if check not in (*REDUCIBLE, "time"):
        table["fail_on"] = ["checks", check]
    write_text(file, case_serializer.format_toml({"reduced": table}))
    settings = worker.settings.with_case_defaults(case)
    module = build_reproducer(worker, case, check) if case.module else None
    version = worker.installation.version
    script = render_script(case, reduction.result, check, version, settings, table, module)
    write_text(file.with_suffix(".py"), script)
    headers = [tvm_worker.make_header() for tvm_worker in (base, worker) if tvm_worker]
    report = format_bug_report(
        reduction.summary, case, reduction.result, reduction.change, headers, script
    )
    write_text(file.with_suffix(".md"), report)
    try:
        completed_process = worker.run_script(file.with_suffix(".py"))
        if base and check not in REDUCIBLE:
            return _is_output_worse(
                reduction, base.run_script(file.with_suffix(".py")).stdout, completed_process.stdout
            )
    except subprocess.TimeoutExpired:
        return reduction.finding.kind is Fault.HANG
    if check in ("compile", "run"):
        return (
            completed_process.returncode < 0
            or get_failure_signature(reduction.finding).split()[1] in completed_process.stderr
        )
    return completed_process.returncode < 0 or "AssertionError" in completed_process.stderr


def _copy_case_files(case: Case, file: Path) -> Case:
    """Copy the model or module of `case`, and its data, into the directory of `file`."""
    if case.is_graph:
        return case
    directory, stem = file.resolve().parent, file.resolve().with_suffix("")
    data = {
        tensor.name: Path(f"{stem}_{tensor.name}.npy") for tensor in case.tensors if tensor.file
    }
    copies = {Path(tensor.file): data[tensor.name] for tensor in case.tensors if tensor.file}
    paths: dict[str, Any] = {}
    if case.model:
        model = Path(case.model)
        copies[model] = Path(f"{stem}{model.suffix}")
        paths["model"] = str(copies[model])
        # The paths of external data are relative to the model's directory.
        copies |= {
            path: directory / path.relative_to(model.parent)
            for path in list_external_data(case.model)
        }
    case_directory = Path(case.file).resolve().parent
    for key in ("module", "reference"):
        if name := getattr(case, key):
            is_data = name.endswith(".npz")
            sources = [Path(name)] if is_data else list_code_and_data(Path(name.rpartition(":")[0]))
            copies |= {path: directory / path.relative_to(case_directory) for path in sources}
            paths[key] = str(directory / Path(name).relative_to(case_directory))
    copy_new_files(copies)

    case = graph_reducer.map_tensors(
        case, lambda t: replace(t, file=str(data[t.name])) if t.file else t
    )
    return replace(case, **paths)


def _is_output_worse(reduction: Reduction, base_output: str, new_output: str) -> bool:
    """Return whether `new_output` reports a longer time or different metrics than `base_output`."""
    base, new = (re.findall(r"\bTVM \S+: (.*)\n\Z", output) for output in (base_output, new_output))
    if not (base and new and reduction.finding.check == "time"):
        return bool(base and new) and base != new
    return float(new[0].split()[0]) > float(base[0].split()[0])
