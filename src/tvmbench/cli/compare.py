"""`tvmbench compare`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tvmbench.cli.command_registry import log_message, print_lines, register_command, track_progress
from tvmbench.cli.option_groups import (
    CaseSelection,
    Fresh,
    Gate,
    Outputs,
    Setup,
    VariantSelection,
    hide_home_directory,
)
from tvmbench.model.change import MEASURES, Policy
from tvmbench.model.errors import Exit, UsageError
from tvmbench.model.result import CUDA_METRICS, EXECUTION_CHECKS
from tvmbench.model.saved import SavedComparison, SavedRun
from tvmbench.model.variant import Target, Variant

if TYPE_CHECKING:
    from tvmbench.measuring.case_comparison import ComparisonPlan


@dataclass(frozen=True)
class Sides:
    base: Annotated[
        str,
        typer.Argument(
            help="The baseline TVM: a release number, a wheel, a built source directory or a "
            "Python interpreter. Alternatively, a result file that --json wrote."
        ),
    ]
    new: Annotated[str, typer.Argument(help="The TVM or result file to compare with BASE.")]
    base_pipeline: Annotated[
        str | None, typer.Option(metavar="FILE:FUNCTION", help="Like --pipeline, for BASE only.")
    ] = None
    new_pipeline: Annotated[
        str | None, typer.Option(metavar="FILE:FUNCTION", help="Like --pipeline, for NEW only.")
    ] = None

    @property
    def pipeline_arguments(self) -> list[str]:
        options = {"--base-pipeline": self.base_pipeline, "--new-pipeline": self.new_pipeline}
        return [text for name, value in options.items() if value for text in (name, value)]

    def make_setups(self, setup: Setup) -> tuple[Setup, Setup]:
        """Return a copy of `setup` for each side, with that side's TVM and pipeline."""
        return (
            replace(setup, tvm=self.base, pipeline=self.base_pipeline or setup.pipeline),
            replace(setup, tvm=self.new, pipeline=self.new_pipeline or setup.pipeline),
        )


@dataclass(frozen=True)
class CompareOptions:
    no_time: Annotated[
        bool, typer.Option("--no-time", help="Compare only checks and generated code.")
    ] = False
    no_compile_cost: Annotated[
        bool,
        typer.Option(
            "--no-compile-cost",
            help="Don't measure compile time and memory, for example if a build is unoptimised.",
        ),
    ] = False
    changed_only: Annotated[
        bool, typer.Option("--changed-only", help="Time only the variants whose code changed.")
    ] = False
    time_all: Annotated[
        bool, typer.Option("--time-all", help="Time every variant, even if its code is identical.")
    ] = False
    budget: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="The maximum total measuring time."),
    ] = None
    details: Annotated[
        bool,
        typer.Option("--details", help="Print every variant that changed, not only the causes."),
    ] = False
    full_diff: Annotated[
        bool,
        typer.Option("--full-diff", help="Like --details, with complete IR and assembly diffs."),
    ] = False
    fresh: Fresh = False

    def build_plan(self, policy: Policy) -> ComparisonPlan:
        from tvmbench.measuring.case_comparison import ComparisonPlan, Scope

        if self.time_all and (self.no_time or self.changed_only):
            raise UsageError("--time-all can't be combined with --no-time or --changed-only")
        if self.budget is not None and math.isnan(self.budget):
            raise UsageError(f"--budget must be a number of seconds, got {self.budget}")
        if self.no_compile_cost and (gated := set(policy.fail_on) & set(MEASURES[1:])):
            raise UsageError(f"--no-compile-cost can't be combined with --fail-on {min(gated)}")
        scope = Scope.CHANGED_CODE if self.changed_only else Scope.POSSIBLY_CHANGED
        return ComparisonPlan(
            policy,
            () if self.no_time else MEASURES[:1] if self.no_compile_cost else MEASURES,
            Scope.ALL if self.time_all else scope,
            budget=math.inf if self.budget is None else self.budget,
        )


@register_command("compare", without=["tvm"])
def compare(
    sides: Sides,
    selection: CaseSelection,
    axes: VariantSelection,
    options: CompareOptions,
    gate: Gate,
    setup: Setup,
    outputs: Outputs,
) -> Exit:
    """Compare two TVMs: checks, exact metrics, run time, compile time and memory."""
    from tvmbench.case.describe import describe_cases
    from tvmbench.checking.suite import validate_setup
    from tvmbench.measuring.case_comparison import CaseComparison
    from tvmbench.measuring.comparison import Comparison
    from tvmbench.report.comparison_text import format_sides
    from tvmbench.storage.journal import Journal

    policy = gate.build_policy()
    variants = axes.get_variants(sides.base_pipeline or sides.new_pipeline or setup.pipeline)
    cuda_metrics = set(policy.fail_on) & set(CUDA_METRICS)
    if cuda_metrics and not any(variant.target is Target.CUDA for variant in variants):
        raise UsageError(
            f"--fail-on {min(cuda_metrics)}: this metric exists only with --target cuda"
        )
    if setup.compile_only:
        policy, options = replace(policy, waived=EXECUTION_CHECKS), replace(options, no_time=True)
    plan = options.build_plan(policy)
    outputs.check_writable()
    is_saved = [spec.lower().endswith(".json") for spec in (sides.base, sides.new)]
    if any(is_saved):
        settings = sides.pipeline_arguments, setup.pipeline, setup.target_config, setup.rpc
        if not all(is_saved) or any(settings):
            raise UsageError(
                "compare either two TVMs, or two saved results without a pipeline, "
                "--target-config or --rpc"
            )
        saved = _compare_result_files(sides, selection, variants, plan.effective_policy)
        return _report_comparison(saved, outputs, options)

    cases, paths = selection.load_cases(variants), selection.paths
    base_setup, new_setup = sides.make_setups(setup)
    with (
        Journal(CaseComparison, log_message, options.fresh) as journal,
        base_setup.start_worker(variants) as base,
        new_setup.start_worker(variants) as new,
    ):
        validate_setup(cases, base, new)
        base_header, new_header = base.make_header(), new.make_header()
        print_lines(format_sides(base_header, new_header))
        comparison = Comparison((base, new), cases, variants, plan)
        outcomes = track_progress(comparison.iter_outcomes(journal), len(cases), logged=True)
        by_id = {case.id: outcome for case, outcome in outcomes}
        compared = [by_id[case.id] for case in cases]
        digests = {case.id: case.compute_digest() for case in cases}
        base_results = [result for outcome in compared for result in outcome.base]
        new_results = [result for outcome in compared for result in outcome.new]
        saved = SavedComparison(
            SavedRun(base_header, digests, base_results, arguments=base_setup.to_arguments(paths)),
            SavedRun(new_header, digests, new_results, arguments=new_setup.to_arguments(paths)),
            [change for outcome in compared for change in outcome.changes],
            [anomaly for outcome in compared for anomaly in outcome.anomalies],
            describe_cases(cases),
            [
                *map(hide_home_directory, (sides.base, sides.new)),
                *setup.to_arguments(paths),
                *sides.pipeline_arguments,
            ],
            caveats=selection.list_caveats(),
            probes=comparison.probes.changes,
            compile_change=comparison.summarize_compile_costs(compared),
        )
        # Report before the journal closes, so that the run can be resumed if a write fails.
        return _report_comparison(saved, outputs, options)


def _report_comparison(saved: SavedComparison, outputs: Outputs, options: CompareOptions) -> Exit:
    from tvmbench.report import comparison_report, comparison_text

    overview = comparison_report.build_overview(saved)
    print(comparison_text.format_report(saved, overview, options.details, options.full_diff))
    outputs.write(saved, overview.causes)
    return overview.status


def _compare_result_files(
    sides: Sides, selection: CaseSelection, variants: Sequence[Variant], policy: Policy
) -> SavedComparison:
    from tvmbench.analysis.saved_comparison import compare_saved
    from tvmbench.case.load import load_cases
    from tvmbench.case.select import select_ids
    from tvmbench.report.comparison_text import format_sides
    from tvmbench.storage.result_files import load_run

    result_files, paths = (Path(sides.base), Path(sides.new)), selection.paths or ()
    base, new = (load_run(file.expanduser()) for file in result_files)
    print(format_sides(base.header, new.header))
    cases = {case.id: case for case in load_cases(paths)}
    tags = {
        case_id: cases[case_id].tags if case_id in cases else ()
        for case_id in sorted({result.case for result in [*base.results, *new.results]})
        if case_id in cases or not paths
    }
    case_ids = select_ids(tags, selection.keywords or ())
    changes, caveats = compare_saved(base, new, case_ids, variants, cases, policy)
    descriptions = {**base.descriptions, **new.descriptions}
    arguments = list(map(str, [*result_files, *paths]))
    return SavedComparison(base, new, changes, (), descriptions, arguments, caveats)
