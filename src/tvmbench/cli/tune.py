"""`tvmbench tune`."""

from typing import Annotated

import typer

from tvmbench.cli.command_registry import print_lines, register_command, track_progress
from tvmbench.cli.option_groups import CaseSelection, Setup, VariantSelection
from tvmbench.model.errors import Exit, SetupError, UsageError
from tvmbench.model.outcome import get_exit_status
from tvmbench.model.variant import Fusion, Schedule, Target


@register_command("tune", without=["pipeline", "compile_only"])
def tune(
    selection: CaseSelection,
    setup: Setup,
    target: Target = Target.CPU,
    threads: Annotated[
        int | None, typer.Option(help="Default: the largest count that this machine can run.")
    ] = None,
) -> Exit:
    """Search each kernel's tile sizes and thread count, and save the fastest for --tuning."""
    from tvmbench.checking.suite import validate_setup
    from tvmbench.measuring import tuning_search
    from tvmbench.report import command_text, formatting, terminal
    from tvmbench.storage import tuning_records

    counts = None if threads is None else [threads]
    variants = VariantSelection([target], [Fusion.ON], [Schedule.TUNED], counts).get_variants()
    if target is Target.CUDA and threads:
        raise UsageError("on CUDA, tune chooses each kernel's threads itself")
    cases, arguments, results = (
        selection.load_cases(variants),
        setup.to_arguments(selection.paths),
        [],
    )
    with setup.start_worker(variants) as worker:
        validate_setup(cases, worker)
        if target is Target.CUDA and not worker.cuda.gpu:
            raise SetupError("tuning for CUDA measures time, so it needs a GPU and nvcc")
        if not (runnable := [variant for variant in variants if variant.threads <= worker.cores]):
            cores = formatting.format_count(worker.cores, "core")
            raise UsageError(f"--threads {threads}: this machine has only {cores}")
        file = worker.get_tuning_file(target)
        for case in track_progress(cases, len(cases)):
            search = tuning_search.tune(worker, case, runnable[-1])
            results += [search.default, *(result for _, result in search.rejected)]
            if not search.default.correct:
                print(terminal.format_failure(search.default, arguments))
                continue
            tuning_records.save_records(file, case.compute_digest(), search.winners)
            print_lines(
                command_text.format_tuning_result(
                    case.id, search.tried, search.ratio, search.winners
                ),
                *(
                    f"  rejected {candidate}: {terminal.format_failure(result, arguments)}"
                    for candidate, result in search.rejected
                ),
            )
    print_lines(f"tuning records: {file}", "to use them: tvmbench run --tuning")
    return get_exit_status(result.outcome for result in results)
