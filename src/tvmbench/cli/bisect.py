"""`tvmbench bisect`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tvmbench.cli.command_registry import log_message, print_lines, register_command
from tvmbench.cli.option_groups import CaseSelection, Gate, Outputs, Setup, VariantSelection
from tvmbench.model.errors import Exit, SetupError, UsageError
from tvmbench.model.variant import AXES

if TYPE_CHECKING:
    from tvmbench.environments.commits import Commits


@dataclass(frozen=True)
class VersionRange:
    good: Annotated[str, typer.Argument(help="The older release, or with --repo the older commit.")]
    bad: Annotated[str, typer.Argument(help="The newer release or commit.")]
    repo: Annotated[
        Path | None, typer.Option(help="A clone of TVM.", exists=True, file_okay=False)
    ] = None
    wheels: Annotated[
        Path | None,
        typer.Option(
            help="A directory of wheels, each with its commit's hash in its path.",
            exists=True,
            file_okay=False,
        ),
    ] = None
    build: Annotated[
        str | None, typer.Option(help="A shell command that builds a checkout of a commit.")
    ] = None

    def open_repository(self) -> Commits | None:
        """Return the commits of `--repo`, or None if the range consists of releases."""
        from tvmbench.environments.commits import Commits

        if self.repo:
            return Commits(self.repo.resolve(), self.wheels and self.wheels.resolve(), self.build)
        if self.wheels or self.build:
            raise UsageError("--wheels and --build need --repo")
        return None


@register_command("bisect", without=["tvm", "html"])
def bisect(
    versions: VersionRange,
    selection: CaseSelection,
    axes: VariantSelection,
    gate: Gate,
    setup: Setup,
    outputs: Outputs,
) -> Exit:
    """Find the release or commit that introduced a regression, or else a fix or a speed-up."""
    from tvmbench.environments.package_index import list_releases_between
    from tvmbench.environments.source_builds import CommitUnavailable
    from tvmbench.environments.tvm_worker import Worker
    from tvmbench.measuring.bisect_driver import Bisection
    from tvmbench.report import command_text, comparison_text
    from tvmbench.storage.result_files import write_json

    selection.require_selection()
    commits, variants = versions.open_repository(), axes.get_variants(setup.pipeline)
    # Disable `min_added_seconds`, because a fixed runtime cost is clearest in a very short program.
    cases, policy = (
        selection.load_cases(variants),
        replace(gate.build_policy(), min_added_seconds=0),
    )
    setup.read_settings(variants)  # rejects invalid settings before any commit is built
    outputs.check_writable()
    steps = (commits.list_between if commits else list_releases_between)(
        versions.good, versions.bad
    )
    describe_step = commits.describe if commits else "TVM {}".format

    def start_worker(step: str) -> Worker:
        try:
            return setup.start_worker(
                variants, commits.resolve_spec(step, log_message) if commits else step
            )
        except CommitUnavailable as reason:
            raise SetupError(f"no TVM for {describe_step(step)}: {reason}") from None

    def print_step(step: str, verdict: str, reason: str) -> None:
        print_lines(command_text.format_bisection_step(describe_step(step), verdict, reason))

    # Commits before `backport` lack fixes that GOOD has, and could be misclassified as bad.
    backport = commits.find_last_backport(versions.good, versions.bad) if commits else None
    with start_worker(steps[0]) as good_worker, start_worker(steps[-1]) as bad_worker:
        bisection = Bisection(
            steps, start_worker, (good_worker, bad_worker), cases, policy, backport
        )
        target = bisection.compare_ends(variants)
        if not (symptom := target.symptom):
            print_lines(
                comparison_text.format_counts(target.changes),
                f"{versions.bad} has no regression or fix relative to {versions.good}: "
                "nothing to bisect",
            )
            if outputs.json:
                null_fields = dict.fromkeys(["case", *AXES, "symptom"])
                write_json(outputs.json, {**null_fields, "fix": False, "candidates": []})
            return Exit.INCONCLUSIVE
        case, variant = symptom.change.case, symptom.change.variant
        # For a fix, `symptom.change` has base and new swapped, so print the original change.
        changes = [c for c in target.changes if (c.case, c.variant) == (case, variant)]
        print_lines(command_text.format_bisection_target(changes, symptom.name, target.is_fix))
        candidates = bisection.search(symptom, target.is_fix, print_step)

    if outputs.json:
        fields = {"case": case, **variant.axes, "symptom": symptom.name, "fix": target.is_fix}
        write_json(outputs.json, {**fields, "candidates": list(candidates)})
    print(command_text.format_bisection_result(list(map(describe_step, candidates)), target.is_fix))
    return Exit.OK if len(candidates) == 1 else Exit.INCONCLUSIVE
