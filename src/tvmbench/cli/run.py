"""`tvmbench check` and `tvmbench run`."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from tvmbench.cli.command_registry import log_message, print_lines, register_command, track_progress
from tvmbench.cli.option_groups import (
    CaseSelection,
    Fresh,
    Outputs,
    Setup,
    Tuning,
    VariantSelection,
)
from tvmbench.model.case import Case
from tvmbench.model.errors import Exit, UsageError
from tvmbench.model.messages import Installation
from tvmbench.model.outcome import get_exit_status
from tvmbench.model.result import Result
from tvmbench.model.saved import SavedRun
from tvmbench.storage.files import make_report_path

# A run of at most this many cases prints each case's table, even without --details.
_MAX_DETAILED_CASES = 5


@dataclass(frozen=True)
class RunOptions:
    tuning: Tuning = False
    min_samples: Annotated[
        int, typer.Option(min=1, help="For run: the minimum number of samples of a program.")
    ] = 3
    peers: Annotated[
        bool, typer.Option("--peers", help="For run: also time ONNX Runtime and PyTorch.")
    ] = False
    update: Annotated[
        bool, typer.Option("--update", help="Rewrite expect and known rows to match the results.")
    ] = False
    details: Annotated[
        bool, typer.Option("--details", help="Print every case's table and every note.")
    ] = False
    fresh: Fresh = False


@register_command("check")
def check(
    selection: CaseSelection,
    axes: VariantSelection,
    setup: Setup,
    outputs: Outputs,
    options: RunOptions,
) -> Exit:
    """Compile each variant of each case, and check its values and metrics."""
    if options.peers:
        raise UsageError("--peers measures time, so it requires tvmbench run")
    return _run_cases(selection, axes, setup, outputs, options, timed=False)


@register_command("run")
def run(
    selection: CaseSelection,
    axes: VariantSelection,
    setup: Setup,
    outputs: Outputs,
    options: RunOptions,
) -> Exit:
    """Check each variant, time those whose values are correct, and write an HTML report."""
    if options.peers and setup.rpc:
        raise UsageError("--peers can't be combined with --rpc: the peers run on this machine only")
    if selection.is_default:
        log_message("excluding the cases tagged 'extended'; -k '*' includes them")
        selection = replace(selection, keywords=["not extended"])
    if not outputs.html:
        html = make_report_path()
        outputs = Outputs(outputs.json or html.with_suffix(".json"), html)
    return _run_cases(selection, axes, setup, outputs, options, timed=True)


def _run_cases(
    selection: CaseSelection,
    axes: VariantSelection,
    setup: Setup,
    outputs: Outputs,
    options: RunOptions,
    timed: bool,
) -> Exit:
    from tvmbench.case.describe import describe_cases
    from tvmbench.checking.suite import validate_setup
    from tvmbench.measuring.peer_timing import Peers
    from tvmbench.measuring.suite_run import CaseResults, run_or_resume
    from tvmbench.measuring.timing import SamplingBudget
    from tvmbench.report import formatting, terminal
    from tvmbench.storage.journal import Journal

    if options.update and not selection.paths:
        raise UsageError("--update rewrites case files, so name the files or their directory")
    variants = axes.get_variants(setup.pipeline)
    budget = SamplingBudget(options.min_samples) if timed else None
    cases, completed = selection.load_cases(variants), []
    outputs.check_writable()
    with (
        Journal(CaseResults, log_message, options.fresh) as journal,
        Peers(setup.timeout) if options.peers else contextlib.nullcontext() as peers,
        setup.start_worker(variants) as worker,
    ):
        validate_setup(cases, worker)
        arguments = setup.to_arguments(selection.paths)
        if options.tuning:
            worker.use_tuning_records(variants)
            arguments.append("--tuning")
        if peers:
            print(", ".join(f"{name} {version}" for name, version in peers.versions.items()))
        print(formatting.format_installation(worker.installation), end="\n\n")
        outcomes = run_or_resume(journal, worker, cases, variants, budget, peers)
        detailed = options.details or len(cases) <= _MAX_DETAILED_CASES
        for outcome in track_progress(outcomes, len(cases), logged=not detailed):
            if detailed:
                print_lines(terminal.format_case_table(outcome.results, timed))
            completed.append(outcome)
        results = [result for outcome in completed for result in outcome.results]
        saved = SavedRun(
            worker.make_header() if outputs.json or outputs.html else {},
            {case.id: case.compute_digest() for case in cases},
            _update_cases(cases, results, worker.installation) if options.update else results,
            [anomaly for outcome in completed for anomaly in outcome.anomalies],
            describe_cases(cases),
            arguments,
            [times for outcome in completed for times in outcome.peer_times],
            selection.list_caveats(),
        )
        print(terminal.format_run_summary(saved, detailed))
        outputs.write(saved)
    return get_exit_status(result.outcome for result in saved.results)


def _update_cases(cases: Sequence[Case], results: list[Result], tvm: Installation) -> list[Result]:
    """Rewrite the files of `cases`, and return `results` with statuses from the new rows."""
    from tvmbench.analysis.checks import update_status
    from tvmbench.authoring.update.expectations import update_case_files
    from tvmbench.case.load import load_cases

    files = list(dict.fromkeys(Path(case.file) for case in cases))
    for name in update_case_files(load_cases(files), results, tvm.version):
        print(f"updated {name}")
    updated_cases = {case.id: case for case in load_cases(files)}
    return [update_status(updated_cases[result.case], result, tvm) for result in results]
