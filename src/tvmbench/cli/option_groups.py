"""The options that several commands share. Each dataclass is a group, and each field an option."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tvmbench.cli.command_registry import log_message
from tvmbench.model.case import Case
from tvmbench.model.change import FAIL_ON_CHOICES, Cause, Policy
from tvmbench.model.errors import UsageError, format_unknown_name
from tvmbench.model.messages import DEFAULT_TIMEOUT, Settings
from tvmbench.model.saved import SavedComparison, SavedRun
from tvmbench.model.variant import VARIANTS, Fusion, Schedule, Target, Variant, select_variants
from tvmbench.storage import files

if TYPE_CHECKING:
    from tvmbench.environments.tvm_worker import Worker

Tuning = Annotated[
    bool,
    typer.Option("--tuning", help="Apply the records of tvmbench tune to the tuned schedule."),
]
Fresh = Annotated[bool, typer.Option("--fresh", help="Don't resume an interrupted run.")]


def hide_home_directory(argument: str) -> str:
    """Make `argument` relative if it is in the home directory, so reports omit the user name."""
    path, home = Path(argument), Path.home()
    if not path.is_relative_to(home):
        return argument
    if Path.cwd().is_relative_to(home):
        return os.path.join(os.curdir, os.path.relpath(path))  # noqa: PTH118
    return str("~" / path.relative_to(home))  # a relative path would pass through the user name


def check_toml_suffix(out: Path) -> None:
    if out.suffix != ".toml":
        raise UsageError(f"--out must be a .toml file, got {out}")


@dataclass(frozen=True)
class CaseSelection:
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Case files or directories. Default: the bundled cases not tagged large.",
            show_default=False,
        ),
    ] = None
    keywords: Annotated[
        list[str] | None,
        typer.Option(
            "-k", help="Select cases by id substring or by tag. Supports *, and, or, not."
        ),
    ] = None

    @property
    def is_default(self) -> bool:
        return not (self.paths or self.keywords)

    def load_cases(self, variants: Sequence[Variant] | None = None) -> list[Case]:
        """Return the selected cases that have one of `variants`, which defaults to all variants."""
        from tvmbench.analysis.checks import validate_expectations
        from tvmbench.case.load import load_cases
        from tvmbench.case.select import select_cases

        cases = select_cases(load_cases(self.paths or ()), self.keywords or ())
        if self.is_default:
            cases = [case for case in cases if "large" not in case.tags]
        if not (cases := [case for case in cases if case.filter_variants(variants or VARIANTS)]):
            raise UsageError(
                "every selected variant is excluded by the 'only' key of the selected cases"
            )
        for case in cases:
            validate_expectations(case, case.filter_variants(variants or ()))
        return cases

    def list_caveats(self) -> list[str]:
        """Return a caveat about the omitted cases if this is the default selection."""
        caveat = (
            "Not selected: the whole networks, which are tagged 'large'; -k large selects them."
        )
        return [caveat] if self.is_default else []

    def require_selection(self) -> None:
        if self.is_default:
            raise UsageError("select a case with -k; to list the cases, run: tvmbench list")


@dataclass(frozen=True)
class VariantSelection:
    """The four axes of a variant. Each option can be repeated."""

    target: Annotated[list[Target] | None, typer.Option(help="Default: cpu.")] = None
    fusion: Annotated[
        list[Fusion] | None,
        typer.Option(
            help="on: TVM's default pipeline. off: the same without fusion. "
            "plain: tvm.compile without a pipeline argument. Default: all."
        ),
    ] = None
    schedule: Annotated[
        list[Schedule] | None,
        typer.Option(
            help="stock: no schedule added. dlight: with TVM's dlight rules. "
            "tuned: with tvmbench's rules. Default: all."
        ),
    ] = None
    threads: Annotated[
        list[int] | None,
        typer.Option(
            help="1, 2, 4 or 8. On CUDA, threads per block: 64 to 1024, "
            "or 0 for the schedule's default. Default: all."
        ),
    ] = None

    def get_variants(self, pipeline: str | None = None) -> list[Variant]:
        counts = sorted({variant.threads for variant in select_variants(target=self.target)})
        for count in self.threads or ():
            if count not in counts:
                raise UsageError(
                    f"--threads must be one of {', '.join(map(str, counts))}, got {count}"
                )
        if not (variants := select_variants(**vars(self))):
            raise UsageError(
                "no variant has these values: --fusion plain requires --schedule stock"
            )
        if pipeline:
            variants = [
                v for v in variants if (v.fusion, v.schedule) == (Fusion.ON, Schedule.STOCK)
            ]
            if not variants:
                raise UsageError("--pipeline requires --fusion on and --schedule stock")
        return variants


@dataclass(frozen=True)
class Setup:
    """The TVM under test, its compilation settings, and the device that runs the programs."""

    tvm: Annotated[
        str | None,
        typer.Option(
            metavar="SPEC",
            help="A release number, a wheel, a built source directory or a Python interpreter. "
            "Default: the TVM installed with tvmbench.",
        ),
    ] = None
    target_config: Annotated[
        str | None,
        typer.Option(
            metavar="JSON",
            help="A TVM target to use instead of this machine's: a JSON object or a JSON file.",
        ),
    ] = None
    pipeline: Annotated[
        str | None,
        typer.Option(
            metavar="FILE:FUNCTION",
            help="A Relax pipeline to use instead of the default. FILE may be a module name.",
        ),
    ] = None
    rpc: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT[/KEY]", help="Run on an RPC server, or on an RPC tracker's devices."
        ),
    ] = None
    timeout: Annotated[
        float,
        typer.Option(
            min=0.1,
            max=1e6,
            help="The compilation timeout in seconds. "
            "The timeout of a run also grows with its operation count.",
        ),
    ] = DEFAULT_TIMEOUT
    compile_only: Annotated[
        bool,
        typer.Option(
            "--compile-only",
            help="Don't run kernels or check values. By default, unchecked values exit with 3.",
        ),
    ] = False

    def read_settings(self, variants: Sequence[Variant]) -> Settings:
        from tvmbench.checking.settings import read_settings

        return read_settings(
            variants, self.target_config, self.pipeline, self.rpc, self.timeout, self.compile_only
        )

    def start_worker(self, variants: Sequence[Variant], tvm: str | None = None) -> Worker:
        """Start a worker for the spec `tvm`, which defaults to the value of `--tvm`."""
        from tvmbench.environments.installs import find_environment
        from tvmbench.environments.tvm_worker import Worker

        settings = self.read_settings(variants)
        return Worker(find_environment(tvm or self.tvm, log_message), self.timeout, settings)

    def start_optional_worker(
        self, variants: Sequence[Variant], tvm: str | None
    ) -> contextlib.AbstractContextManager[Worker | None]:
        """Start a worker for `tvm`, or return a context that yields None if `tvm` is not set."""
        return self.start_worker(variants, tvm) if tvm else contextlib.nullcontext()

    def to_arguments(self, paths: Sequence[Path] | None) -> list[str]:
        """Return the command-line arguments that select `paths` and reproduce this setup."""
        arguments = [hide_home_directory(str(path)) for path in paths or ()]
        for name in ("tvm", "target_config", "pipeline", "rpc"):
            if value := getattr(self, name):
                arguments += [f"--{name.replace('_', '-')}", hide_home_directory(value)]
        return [*arguments, "--compile-only"] if self.compile_only else arguments


@dataclass(frozen=True)
class Gate:
    """The options that define a regression."""

    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            help="What can regress: checks, time, compile_time, memory, a metric, or nothing. "
            "Default: checks,copy_kernels,time."
        ),
    ] = None
    fail_above: Annotated[
        float,
        typer.Option(
            parser=lambda text: float(str(text).removesuffix("%")),
            metavar="PERCENT",
            help="The smallest confirmed slowdown that is a regression.",
        ),
    ] = Policy.fail_above

    def build_policy(self) -> Policy:
        names = tuple(name.strip() for option in self.fail_on or () for name in option.split(","))
        for name in names:
            if name not in FAIL_ON_CHOICES:
                message = format_unknown_name("kind of regression", name, FAIL_ON_CHOICES)
                raise UsageError(f"--fail-on: {message}")
        if not self.fail_above >= 0:
            raise UsageError(f"--fail-above must be a percentage >= 0, got {self.fail_above:g}")
        return Policy(names or Policy.fail_on, self.fail_above)


@dataclass(frozen=True)
class Outputs:
    json: Annotated[Path | None, typer.Option(help="Write the results to this file.")] = None
    html: Annotated[
        Path | None,
        typer.Option(
            help="Write the report to this file. Default for run: a new file in reports/."
        ),
    ] = None

    def check_writable(self) -> None:
        for destination in filter(None, (self.json, self.html)):
            files.check_writable(destination)

    def write(self, saved: SavedRun | SavedComparison, causes: Sequence[Cause] = ()) -> None:
        if self.json:
            from tvmbench.storage.result_files import save_results

            save_results(self.json, saved, causes)
        if self.html:
            from tvmbench.report.html import render_html

            files.write_text(self.html, render_html(saved))
            print(f"report: {self.html}")
