"""`tvmbench list` and `tvmbench show`."""

from dataclasses import dataclass
from typing import Annotated

import typer

from tvmbench.cli.command_registry import log_message, register_command
from tvmbench.cli.option_groups import CaseSelection, Setup, Tuning, VariantSelection
from tvmbench.model.errors import Exit
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import Stage
from tvmbench.model.variant import Fusion, Schedule, Target, Variant


@register_command("list")
def list_cases(selection: CaseSelection) -> Exit:
    """List the cases."""
    from tvmbench.report.terminal import format_case_list

    print(format_case_list(selection.load_cases()))
    return Exit.OK


@dataclass(frozen=True)
class ShowOptions:
    target: Target = Target.CPU
    fusion: Fusion = Fusion.ON
    schedule: Schedule = Schedule.STOCK
    threads: Annotated[int | None, typer.Option(help="On CUDA: threads per block.")] = None
    stage: Annotated[list[Stage] | None, typer.Option(help="Default: relax and scheduled.")] = None
    all_stages: Annotated[bool, typer.Option("--all", help="Print every stage.")] = False
    tuning: Tuning = False

    def get_variant(self, pipeline: str | None) -> Variant:
        threads = None if self.threads is None else [self.threads]
        axes = VariantSelection([self.target], [self.fusion], [self.schedule], threads)
        return axes.get_variants(pipeline)[0]

    def get_stages(self) -> list[Stage]:
        if self.all_stages:
            return [
                stage for stage in Stage if stage is not Stage.CUDA or self.target is Target.CUDA
            ]
        return self.stage or [Stage.RELAX, Stage.SCHEDULED]


@register_command("show", without=["rpc"])
def show(selection: CaseSelection, options: ShowOptions, setup: Setup) -> Exit:
    """Print a variant's IR at each stage, its LLVM IR, its assembly or its CUDA source."""
    from tvmbench.checking.case_run import CaseRun
    from tvmbench.checking.suite import validate_setup

    requested, stages, status = options.get_variant(setup.pipeline), options.get_stages(), Exit.OK
    selection.require_selection()
    cases = selection.load_cases()
    with setup.start_worker([requested]) as worker:
        validate_setup(cases, worker)
        if options.tuning:
            worker.use_tuning_records([requested])
        for case in cases:
            variant = next(iter(case.filter_variants([requested])), requested)
            listings, failure = list[tuple[Stage, str]](), None
            try:
                with CaseRun(worker, case) as run, run.builds.start_compiler(variant) as compiler:
                    compiler.call_with_progress(listings.append).report_stages(stages)
            except WorkerFailure as error:
                failure = error
            for stage in stages:
                text = dict(listings).get(stage, "# this build does not reach this stage")
                print(f"# {case.id}  {variant}: {stage}\n{text}\n")
            if failure:
                log_message("\n  ".join([f"{case.id}: compile: {failure}", *failure.evidence]))
                status = Exit.FAILED if failure.by_tvm else Exit.INCONCLUSIVE
    return status
