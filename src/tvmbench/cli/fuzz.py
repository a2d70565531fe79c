"""`tvmbench fuzz` and `tvmbench reduce`."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tvmbench.cli.command_registry import print_lines, register_command, track_progress
from tvmbench.cli.option_groups import (
    CaseSelection,
    Gate,
    Setup,
    VariantSelection,
    check_toml_suffix,
)
from tvmbench.model.case import Case
from tvmbench.model.errors import Exit, UsageError
from tvmbench.report.formatting import format_count
from tvmbench.storage import files

if TYPE_CHECKING:
    from tvmbench.authoring.reduce.failure_reducer import Reduction
    from tvmbench.environments.tvm_worker import Worker

# Both commands run the default pipelines on this machine's CPU only.
_UNSUPPORTED_OPTIONS = "target", "pipeline", "rpc", "compile_only"


def _save_reduction(
    file: Path, original: Case, reduction: Reduction, worker: Worker, base: Worker | None
) -> None:
    """Write the reduced case to `file`, with a script and a bug report, and print a summary."""
    from tvmbench.authoring.case_serializer import count_elements, format_program, list_operators
    from tvmbench.authoring.reduce.failure_reducer import write_reduction
    from tvmbench.report.command_text import format_graph_size, format_reduction

    def describe_size(case: Case) -> str:
        return format_graph_size(len(list_operators(case)), count_elements(case))

    about = f"Reduced from {original.id}. On TVM {worker.installation.version}, {reduction.summary}"
    is_reproduced = write_reduction(worker, reduction, file, about, base)
    heading = f"{'WORSE' if reduction.change else 'FAIL'} {original.id}  {reduction.result.variant}"
    kind = "the model" if original.model else "the module"
    original_size = describe_size(original) if original.is_graph else kind
    sizes = None if reduction.case.module else (original_size, describe_size(reduction.case))
    program = list(format_program(reduction.case))
    print_lines(format_reduction([heading, reduction.summary], sizes, program, file, is_reproduced))


@register_command("reduce", without=_UNSUPPORTED_OPTIONS)
def reduce(
    selection: CaseSelection,
    axes: VariantSelection,
    setup: Setup,
    gate: Gate,
    base: Annotated[
        str | None,
        typer.Option(
            metavar="SPEC", help="Reduce a regression, such as a slowdown, relative to this TVM."
        ),
    ] = None,
    out: Annotated[
        Path,
        typer.Option(
            help="The reduced case file. A script and a bug report are written next to it."
        ),
    ] = Path("reduced.toml"),
) -> Exit:
    """Reduce a case that fails or slowed down, and write a standalone script and a bug report."""
    from tvmbench.authoring.reduce import failure_reducer, regression_reducer
    from tvmbench.checking.suite import validate_setup
    from tvmbench.measuring.suite_run import run_suite

    case, *others = selection.load_cases(variants := axes.get_variants())
    if others:
        raise UsageError(
            f"select one case with -k, such as -k '{case.id}'; {1 + len(others)} are selected"
        )
    if case.pipeline and not Path(case.pipeline).is_relative_to(out.resolve().parent):
        raise UsageError(
            f"the reduced case needs the same pipeline: put --out in the directory of {case.file}"
        )
    check_toml_suffix(out)
    if gate != Gate() and not base:
        raise UsageError("--fail-on and --fail-above need --base")
    policy = gate.build_policy()
    files.check_new_paths(out, out.with_suffix(".py"), out.with_suffix(".md"))
    with (
        setup.start_optional_worker(variants, base) as base_worker,
        setup.start_worker(variants) as worker,
    ):
        validate_setup([case], *filter(None, (base_worker, worker)))
        if base_worker:
            reduction = regression_reducer.reduce_change(
                (base_worker, worker), case, variants, policy
            )
            reason = f"has no regression relative to {base}"
        else:
            (outcome,) = run_suite(worker, [case], variants)
            failure = failure_reducer.select_failure(outcome.results)
            reduction = failure_reducer.reduce_failure(worker, case, *failure) if failure else None
            reason = f"fails none of {', '.join(failure_reducer.REDUCIBLE)}"
        if not reduction:
            print(f"{case.id} {reason}: nothing to reduce")
            return Exit.INCONCLUSIVE
        _save_reduction(out, case, reduction, worker, base_worker)
    return Exit.OK


@dataclass(frozen=True)
class FuzzOptions:
    count: Annotated[int, typer.Option(min=1, help="The number of graphs to check.")] = 100
    seed: Annotated[int, typer.Option(min=0, help="The seed of the first graph.")] = 0
    operators: Annotated[
        int, typer.Option(min=1, max=100, help="The maximum number of lines in a graph.")
    ] = 7
    base: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Ignore failures that this TVM also has.")
    ] = None
    out: Annotated[Path, typer.Option(help="The directory for reduced cases.", file_okay=False)] = (
        Path("fuzz")
    )


@register_command("fuzz", without=_UNSUPPORTED_OPTIONS)
def fuzz(options: FuzzOptions, axes: VariantSelection, setup: Setup) -> Exit:
    """Check seeded random graphs, and save each failure as a reduced case."""
    from tvmbench.authoring.fuzz.driver import FuzzOutcome, check_random_graphs
    from tvmbench.authoring.reduce.failure_reducer import reduce_failure
    from tvmbench.checking.suite import validate_setup
    from tvmbench.report.terminal import format_failure

    variants = replace(axes, threads=axes.threads or [1]).get_variants()
    seeds, counts = range(options.seed, options.seed + options.count), Counter[FuzzOutcome]()
    with (
        setup.start_worker(variants) as worker,
        setup.start_optional_worker(variants, options.base) as base,
    ):
        validate_setup([], *filter(None, (worker, base)))
        graphs = check_random_graphs(worker, base, seeds, options.operators, variants)
        for outcome, case, result in track_progress(graphs, len(seeds)):
            counts[outcome] += 1
            if outcome is FuzzOutcome.FAILED:
                file = files.find_unused_path(options.out / f"{case.table}.toml", ".py", ".md")
                files.check_writable(file)
                reduction = reduce_failure(worker, case, result, result.findings[0], base)
                _save_reduction(file, case, reduction, worker, base)
            elif outcome is FuzzOutcome.ERROR:
                print_lines(format_failure(result, None))
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    print(f"{format_count(len(seeds), 'graph')} from seed {options.seed}: {summary}")
    if counts[FuzzOutcome.FAILED]:
        return Exit.FAILED
    return (
        Exit.INCONCLUSIVE
        if counts[FuzzOutcome.ERROR] or not counts[FuzzOutcome.PASSED]
        else Exit.OK
    )
