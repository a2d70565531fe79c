"""`tvmbench import`."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tvmbench.cli.command_registry import log_message, print_lines, register_command, track_progress
from tvmbench.cli.option_groups import Setup, check_toml_suffix
from tvmbench.model.errors import Exit, InvalidCase, UsageError
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.outcome import get_exit_status
from tvmbench.model.variant import select_variants
from tvmbench.releases import RELEASES
from tvmbench.report import formatting, import_text
from tvmbench.storage import files

if TYPE_CHECKING:
    from tvmbench.environments.tvm_worker import Worker


@dataclass(frozen=True)
class ShapeOptions:
    """The options for an ONNX model. Its symbolic dimensions stay symbolic without `--shape`."""

    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", metavar="INPUT=1,3,224,224", help="Give an input a static shape."),
    ] = None
    sizes: Annotated[
        list[str] | None,
        typer.Option(
            "--size", metavar="NAME=64", help="The run-time size of a symbolic dimension."
        ),
    ] = None


def _parse_dimensions(values: list[str] | None, option: str, example: str) -> dict[str, list[int]]:
    """Parse the `values` of `option`, which have the form NAME=1,2,3 or NAME=1x2x3."""
    dimensions = {}
    for value in values or ():
        match = re.fullmatch(r"(.+)=(\d+(?:[,x]\d+)*)", value)
        if not match or (option == "--size" and not match[2].isdigit()):
            raise UsageError(f"{option} must have the form {example}, got {value!r}")
        dimensions[match[1]] = list(map(int, re.split("[,x]", match[2])))
    return dimensions


@register_command("import", without=["target_config", "pipeline", "rpc", "compile_only"])
def import_file(
    file: Annotated[
        Path,
        typer.Argument(
            help="The text of a bug report, a script, or an .onnx or .pt2 model.",
            exists=True,
            dir_okay=False,
        ),
    ],
    setup: Setup,
    shape_options: ShapeOptions,
    out: Annotated[
        Path | None, typer.Option(help="The case file. Default: FILE with the suffix .toml.")
    ] = None,
    run: Annotated[
        bool,
        typer.Option("--run", help="Run the code in FILE, and capture the programs it compiles."),
    ] = False,
) -> Exit:
    """Write a case file from a bug report, a script or a model."""
    from tvmbench.case.locate import read_text
    from tvmbench.case.programs import MODEL_SUFFIXES

    out, suffix = out or file.with_suffix(".toml"), file.suffix.lower()
    check_toml_suffix(out)
    if shape_options != ShapeOptions() and suffix != ".onnx":
        raise UsageError(
            "--shape and --size are for an ONNX model; edit the case's 'params' instead"
        )
    if suffix == ".pt2":
        log_message(f"loading {file} with PyTorch, which may run code from the file")
    files.check_new_paths(out)
    try:
        if suffix in MODEL_SUFFIXES:
            return _import_model(file, out, shape_options, setup)
        if run:
            return _import_dynamically(file, read_text(file), out, setup)
        return _import_statically(file, read_text(file), out)
    except UnicodeDecodeError:
        raise UsageError(f"{file}: this is not UTF-8 text, nor an .onnx or a .pt2 file") from None
    except InvalidCase as error:
        raise UsageError(f"{file}{f':{error.line}' if error.line else ''}: {error}") from None


def _format_check_hint(case_file: Path) -> str:
    return f"check it: tvmbench check {shlex.quote(str(case_file))}"


def _import_statically(file: Path, text: str, out: Path) -> Exit:
    from tvmbench.authoring.case_serializer import format_toml, normalize_table
    from tvmbench.authoring.script_import.static_import import read_report
    from tvmbench.authoring.script_import.tvmscript import RUN_HINT
    from tvmbench.case.load import load_table
    from tvmbench.reference.validation import validate_case

    parsed = read_report(text)
    table = {"about": f"Imported from {file.name}.", **parsed.table}
    try:
        validate_case(load_table(out, "main", normalize_table(table)))
    except InvalidCase as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"{file}: the code cannot be written as a graph: {cause}; {RUN_HINT}"
        ) from None
    files.write_text(out, format_toml({"main": table}))
    print(f"wrote {out}", *filter(None, [parsed.selection_note]), sep="\n  ")
    print_lines(*import_text.describe_settings(table), _format_check_hint(out))
    return Exit.OK


def _import_dynamically(file: Path, text: str, out: Path, setup: Setup) -> Exit:
    from tvmbench.authoring.case_serializer import format_toml
    from tvmbench.authoring.script_import.dynamic_import import Importer
    from tvmbench.authoring.script_import.issue_code_extraction import (
        RELAY_MESSAGE,
        extract_code,
        uses_relay,
    )

    code, errors = extract_code(text), list[str]()
    if not code.text.strip():
        raise next(iter(code.syntax_errors), InvalidCase("found no Python code in it"))
    log_message(f"running the code in {file}, with your permissions, for up to {setup.timeout:g} s")
    # Without --tvm, fall back to older releases, because the code may need an older API.
    for spec in [setup.tvm] if setup.tvm else [None, *(r.version for r in RELEASES[-2::-1])]:
        with setup.start_worker([], spec) as worker:
            version = worker.installation.version
            importer = Importer(worker, code.restore_decorators(), file.resolve().parent, out.name)
            result = importer.import_cases()
            if not result.tables:
                if uses_relay(code.text):
                    raise InvalidCase(RELAY_MESSAGE)
                errors += (f"on TVM {version}, {fault}" for fault in result.faults[:2])
                if importer.capture.may_need_another_tvm:
                    continue
                break
            files.copy_new_files(
                {path: out.parent / path.relative_to(importer.directory) for path in result.files}
            )
            about = {"about": f"Imported from {file.name}."}
            files.write_text(out, format_toml({n: about | t for n, t in result.tables.items()}))
            written = ", ".join([str(out), *sorted(path.name for path in result.files)])
            print_lines(
                f"wrote {written}, by running it on TVM {version}",
                *import_text.describe_captured_cases(
                    result.tables, result.reference_sources, result.faults
                ),
                *import_text.describe_reproduction(
                    version,
                    result.script_failure,
                    result.case_failure,
                    importer.capture.not_executable_reason,
                ),
                _format_check_hint(out),
            )
            return (
                Exit.INCONCLUSIVE if result.script_failure and not result.case_failure else Exit.OK
            )
    lines = [
        f"{file}: its code passes no program to TVM that can be saved as a case",
        *errors,
        *(f"line {error.line}: {error}" for error in code.syntax_errors),
        "fix the code, and put the files that it reads in the same directory",
    ]
    raise UsageError("\n  ".join(lines))


def _import_model(file: Path, out: Path, options: ShapeOptions, setup: Setup) -> Exit:
    from tvmbench.authoring.case_serializer import format_toml
    from tvmbench.authoring.model_import.model_tables import build_model_table

    model_path, directory = file.resolve(), out.resolve().parent
    if not model_path.is_relative_to(directory):
        raise UsageError(
            f"a case can't name a file outside its directory: "
            f"put {file.name} in the directory of {out}"
        )
    shapes = _parse_dimensions(options.shapes, "--shape", "input=1,3,224,224")
    sizes = {
        n: size for n, (size,) in _parse_dimensions(options.sizes, "--size", "length=64").items()
    }
    with setup.start_worker([]) as worker:
        if file.suffix.lower() == ".onnx":
            # Imported first, because it reports a missing `onnx` extra.
            from tvmbench.reference import networks

            # isort: split
            from tvmbench.authoring.model_import import onnx_import, onnx_inputs

            model = networks.load_model(str(file))
            inputs = onnx_inputs.infer_inputs(model, shapes, sizes)
            layers, uncovered = onnx_import.build_layer_tables(model, inputs, file, out)
        else:
            _, layers, uncovered = worker.installation, {}, Counter()
            try:
                inputs = worker.call_in_child(
                    lambda root: root.read_exported_inputs(str(model_path))
                )
            except WorkerFailure as failure:
                raise UsageError(str(failure)) from None
        table = {
            "about": f"All of {file.name}, through each TVM's own frontend.",
            "tags": ["model"],
            **build_model_table(model_path.relative_to(directory).as_posix(), inputs),
            "only": {"fusion": "on"},
        }
        files.write_text(out, format_toml({"model": table, **layers}))
        print_lines(*import_text.describe_model(out, table, len(layers), uncovered))
        return _check_imported_cases(out, worker, setup)


def _check_imported_cases(case_file: Path, worker: Worker, setup: Setup) -> Exit:
    """Check the cases on one thread, and record their copy kernel counts as upper bounds."""
    from tvmbench.authoring.update.expectations import update_case_files
    from tvmbench.case.load import load_file
    from tvmbench.checking.suite import validate_setup
    from tvmbench.measuring.suite_run import run_suite
    from tvmbench.report.terminal import format_failures

    validate_setup(cases := load_file(case_file), worker)
    outcomes = run_suite(worker, cases, select_variants(threads=[1]))
    results = [r for outcome in track_progress(outcomes, len(cases)) for r in outcome.results]
    updated = update_case_files(cases, results, worker.installation.version, bounds=True)
    remaining = [r for r in results if r.failed != ("copy_kernels",) or r.unverified]
    print_lines(
        *(f"  recorded the copy kernels of {name} as upper bounds" for name in updated),
        *(f"{text}\n" for text in format_failures(remaining, setup.to_arguments([case_file]))),
        *dict.fromkeys(filter(None, map(formatting.format_unverified, remaining))),
        f"try an upgrade: tvmbench compare BASE NEW {shlex.quote(str(case_file))}",
    )
    return get_exit_status(result.outcome for result in remaining) if remaining else Exit.OK
