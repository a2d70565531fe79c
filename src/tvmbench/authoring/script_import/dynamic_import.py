"""Imports a bug report by running its code, and verifies each case against the built module."""

import ast
import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tvmbench.authoring import case_serializer
from tvmbench.authoring.model_import.model_tables import build_model_table
from tvmbench.authoring.script_import.script_outcome import (
    ScriptOutcome,
    find_failed_check,
    run_script,
)
from tvmbench.authoring.script_import.script_reference import ExpectedOutput
from tvmbench.authoring.script_import.tvmscript import bind_input_shape, translate_function
from tvmbench.case.load import RESERVED_NAMES, load_table
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.tvm_worker import Worker
from tvmbench.model.captured import CapturedProgram, ModelInputs
from tvmbench.model.case import Case, Tensor
from tvmbench.model.errors import InvalidCase, UsageError
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.file_dependencies import find_dependencies, hash_file
from tvmbench.model.graph import Call, Graph
from tvmbench.model.messages import UNINITIALIZED_OUTPUT_MESSAGE
from tvmbench.model.printed_program import PrintedProgram
from tvmbench.model.script_trace import ComparisonKind
from tvmbench.reference.operators import OPERATORS
from tvmbench.reference.recorded import RecordedOutputs
from tvmbench.reference.tolerance import Undecidable
from tvmbench.reference.validation import validate_case

Table = dict[str, Any]
_MAX_INLINE_ELEMENTS = 256
# An imported case tests for incorrect results and crashes, so copy kernels must not fail it.
_ANY_COPIES = [{"copy_kernels": ">=0"}]
_FUNCTIONS_HEADER = '''"""Functions for the cases in {case_file}, which replay {code}.

An event is a line number in that script, and the number of previous TVM calls from that line.
"""

from pathlib import Path

from tvmbench.worker.capture import replay

CODE = Path(__file__).with_name({code!r})
'''


@dataclass
class ImportResult:
    """Case tables, and the files in `Importer.directory` that they refer to."""

    tables: dict[str, Table] = field(default_factory=dict)
    files: set[Path] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)
    reference_sources: dict[str, str] = field(default_factory=dict)
    """For each case with recorded outputs, their source: a script line or a framework."""
    script_failure: str | None = None
    case_failure: str | None = None
    """The first failed check of a case. Cases are checked only if the script fails."""


class Importer:
    """Converts each program to the most portable equivalent form: graph, model or module."""

    def __init__(self, worker: Worker, code: str, attachments: Path, case_name: str) -> None:
        """Run `code`. `attachments` is the directory with the files that `code` may read."""
        self._worker, self.directory = worker, Path(tempfile.mkdtemp(dir=worker.scratch_directory))
        self._case_file, self._result = self.directory / case_name, ImportResult()
        self._generated_files: list[Path] = []
        self._code, self._functions = (
            self._reserve_file("code.py"),
            self._reserve_file("functions.py"),
        )
        self._attachments = [
            self.directory / f.relative_to(attachments)
            for f in find_dependencies(code, attachments)
        ]
        for copy in self._attachments:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(attachments / copy.relative_to(self.directory), copy)
        self._code.write_text(code, "utf-8")
        self._case_file.touch()  # error messages refer to this file
        self._definitions = _FUNCTIONS_HEADER.format(case_file=case_name, code=self._code.name)
        self._expected: dict[Path, Mapping[int, ExpectedOutput]] = {}
        self._outcome = run_script(worker, self._code)
        self.capture = self._outcome.capture

    def _reserve_file(self, suffix: str) -> Path:
        self._generated_files.append(self.directory / f"{self._case_file.stem}_{suffix}")
        return self._generated_files[-1]

    def import_cases(self) -> ImportResult:
        result, seen_keys = self._result, set[object]()
        result.faults += self.capture.faults
        outcome = self._outcome

        # Programs with a target, data or expected values sort first, so their duplicates are
        # skipped.
        def rank(program: CapturedProgram) -> tuple[bool, bool, bool]:
            expected = outcome.references.find_expected(program.call_ids, program.results)
            return not program.target, not program.data, not expected

        for program in sorted(self.capture.programs, key=rank):
            arguments = _compute_arguments_key(program)
            if (_compute_program_key(program), arguments) in seen_keys:
                continue
            program_keys = (
                _compute_program_key(program),
                _compute_program_key(replace(program, target=None)),
            )
            seen_keys.update(itertools.product(program_keys, [arguments, None]))
            name = f"main_{len(result.tables) + 1}" if result.tables else "main"
            try:
                result.tables[name] = self._build_table(name, program)
            except (InvalidCase, UsageError, WorkerFailure) as error:
                cause = str(error).rpartition(f"{self._case_file.name}:0: {name}: ")[2]
                result.faults.append(f"a program cannot be converted to a case: {cause}")
        if outcome.failure:
            result.script_failure, result.case_failure = outcome.failure, self._find_case_failure()
        tables_text = repr(result.tables)
        result.files = {
            file for file in self._generated_files if repr(file.name)[1:-1] in tables_text
        }
        if self._functions in result.files:
            result.files |= {self._code, *self._attachments}
        return result

    def _load_case(self, name: str, table: Table) -> Case:
        return load_table(self._case_file, name, case_serializer.normalize_table(table))

    def _build_table(self, name: str, program: CapturedProgram) -> Table:
        """Return the program's table, with the script's expected values as its `reference`."""
        if _select_expected(program, self._outcome, ()):
            # The expected values may depend on the initial contents of a PrimFunc's output
            # buffers, so treat those buffers as inputs.
            program = replace(program, results=())
        table = self._build_portable_table(name, program)
        inputs = self._load_case(name, table).inputs
        output_buffers = program.results if len(inputs) < len(program.inputs) else ()
        expected = _select_expected(program, self._outcome, output_buffers)
        if not expected or any(x.values is None and not x.file for x in inputs):
            return table
        self._expected[file := self._reserve_file(f"{name}_expected.npz")] = expected
        self._save_expected(is_exact=False)
        line = next(filter(None, (output.line for output in expected.values())), None)
        lines = self._code.read_text("utf-8").split("\n")
        source = f"`{lines[line - 1].strip()}`" if line else "PyTorch"
        self._result.reference_sources[name] = source
        return table | {"reference": file.name}

    def _save_expected(self, is_exact: bool) -> None:
        for file, outputs in self._expected.items():
            RecordedOutputs({n: x.to_recorded(is_exact) for n, x in outputs.items()}).save(file)

    def _find_case_failure(self) -> str | None:
        """Return the first failed check of a case, retrying with the script's exact tolerances."""
        cases = list(itertools.starmap(self._load_case, self._result.tables.items()))
        if failure := find_failed_check(self._worker, cases):
            return failure
        self._save_expected(is_exact=True)
        failure = find_failed_check(self._worker, (case for case in cases if case.reference))
        self._save_expected(is_exact=bool(failure))
        return failure

    def _build_portable_table(self, name: str, program: CapturedProgram) -> Table:
        settings: Table = {
            "config": program.config,
            "context": program.context,
            "target": program.target,
        }
        if program.passes is None:
            settings["pipeline"] = self._define_function(
                f"{name}_passes", f"passes_at(CODE, {program.event})"
            )
        else:
            settings["passes"] = list(program.passes)
        if program.model:
            return self._build_model_table(name, program, Path(program.model)) | settings
        forms: list[Callable[[], Table]] = [
            lambda: self._build_module_table(name, program, program.results)
        ]
        if isinstance(program, PrintedProgram):
            forms.insert(0, lambda: self._build_graph_table(name, program))
        if program.results:  # the function may also read the buffers that it writes
            forms.append(lambda: self._build_module_table(name, program, ()))
        for form in forms[:-1]:
            with contextlib.suppress(InvalidCase, UsageError, WorkerFailure):
                return self._verify_table(name, form() | settings, program)
        return self._verify_table(name, forms[-1]() | settings, program)

    def _verify_table(self, name: str, table: Table, program: CapturedProgram) -> Table:
        case = self._load_case(name, table)
        validate_case(case)
        if program.fingerprint is None:  # the script fails while building the module
            return table
        with CaseRun(self._worker, case) as run:
            if (
                run.oracle.sources.get_process(self._worker).call.compute_fingerprint()
                != program.fingerprint
            ):
                raise InvalidCase("the script builds a different module on each run")
            if len(case.inputs) < len(program.inputs):
                try:
                    _ = run.oracle.reference_source
                except Undecidable as reason:
                    if UNINITIALIZED_OUTPUT_MESSAGE in str(reason):
                        raise InvalidCase(UNINITIALIZED_OUTPUT_MESSAGE) from None
        return table

    def _define_function(self, function: str, call: str) -> str:
        if f"def {function}(" not in self._definitions:
            self._definitions += f"\n\ndef {function}():\n    return replay.{call}\n"
            self._functions.write_text(self._definitions, "utf-8")
        return f"{self._functions.name}:{function}"

    def _attach_data(self, name: str, tensor: Tensor, file: str | None) -> Tensor:
        """Return `tensor` with the data in `file`: inline if it is small, else as a copied file."""
        if not file or (array := np.load(file)).shape != tensor.shape:
            return tensor
        if array.size <= _MAX_INLINE_ELEMENTS:
            return case_serializer.inline_values(tensor, array)
        copy = shutil.copy(file, self._reserve_file(f"{name}_{tensor.name}.npy"))
        return replace(tensor, range=None, file=str(copy))

    def _attach_input_data(
        self, name: str, tensors: Sequence[Tensor], program: CapturedProgram
    ) -> list[Tensor]:
        return [
            self._attach_data(name, x, program.data.get(index)) for index, x in enumerate(tensors)
        ]

    def _build_graph_table(self, name: str, program: PrintedProgram) -> Table:
        try:
            tree = ast.parse(program.script)
        except SyntaxError as error:
            raise InvalidCase(f"TVM printed invalid Python: {error}") from None
        function = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        table = translate_function(function, [tensor.name for tensor in program.weights])
        for input_name, tensor in zip(table["inputs"], program.inputs, strict=True):
            bind_input_shape(table, input_name, tensor.shape)
        weights = tuple(self._attach_data(name, x, x.file) for x in program.weights)
        table["weights"] = {x.name: case_serializer.serialize_tensor(x) for x in weights}
        case = self._load_case(name, table)
        steps = {step: _remove_default_arguments(call) for step, call in case.graph.steps.items()}
        inputs = tuple(self._attach_input_data(name, case.inputs, program))
        case = replace(case, graph=Graph(steps, case.graph.output), inputs=inputs)
        return case_serializer.serialize_case(case)

    def _build_model_table(self, name: str, program: CapturedProgram, saved: Path) -> Table:
        file, options = (
            Path(shutil.copy(saved, self._reserve_file(name + saved.suffix))),
            dict(program.frontend),
        )
        if file.suffix == ".onnx":
            from tvmbench.authoring.model_import import onnx_inputs
            from tvmbench.reference import networks

            data = {index: np.load(path) for index, path in program.data.items()}
            shapes = options.pop("shape_dict", {})
            if not all(type(size) is int for shape in shapes.values() for size in shape):
                shapes, options["shape_dict"] = {}, shapes
            inputs = onnx_inputs.infer_inputs(networks.load_model(str(file)), shapes, {}, data)
        else:
            inputs = self._worker.call_in_child(lambda root: root.read_exported_inputs(str(file)))
        tensors = self._attach_input_data(name, inputs.tensors, program)
        rows = inputs.sizes[:1] if any(t.values or t.file for t in tensors) else inputs.sizes
        table = build_model_table(file.name, ModelInputs(tuple(tensors), rows))
        only = {} if program.passes is None else {"schedule": ["stock", "dlight"]}
        table |= {"frontend": options, "only": only, "expect": _ANY_COPIES}
        validate_case(self._load_case(name, table))
        return table

    def _build_module_table(
        self, name: str, program: CapturedProgram, results: Sequence[int]
    ) -> Table:
        """Return a `module` table. Buffers at the indices in `results` are outputs, not inputs."""
        event = f"module_at(CODE, {program.event}, {program.entry!r})"
        tensors = self._attach_input_data(name, program.inputs, program)
        sizes = {
            k: v for k, v in program.sizes.items() if k.isidentifier() and k not in RESERVED_NAMES
        }
        if len(sizes) < len(program.sizes):
            tensors = [replace(tensor, dims=tensor.shape) for tensor in tensors]
        # Any integer input may be an index, and 0 and 1 are valid for nearly every tensor.
        tensors = [
            replace(t, range=(0, 1))
            if t.is_default and np.dtype(t.dtype).kind in "iu" and "8" not in t.dtype
            else t
            for t in tensors
        ]
        row = {**sizes, **program.scalars}
        return {
            "module": self._define_function(name, event),
            "params": [row] if row else [],
            "inputs": {
                t.name: case_serializer.serialize_tensor(t)
                for index, t in enumerate(tensors)
                if index not in results
            },
            "only": {"schedule": "stock"},
            "expect": _ANY_COPIES,
        }


def _select_expected(
    program: CapturedProgram, outcome: ScriptOutcome, output_buffers: Sequence[int]
) -> dict[int, ExpectedOutput]:
    """Return the outputs to record. If there are none, the case keeps its default reference."""
    expected = outcome.references.find_expected(program.call_ids, output_buffers)
    if program.model or program.framework_outputs:  # more reliable than printed values
        expected = {n: x for n, x in expected.items() if x.kind is not ComparisonKind.PRINT}
    complete = {index: output for index, output in expected.items() if output.mask is None}
    if program.framework_outputs:
        outputs = enumerate(program.framework_outputs)
        return {n: ExpectedOutput(n, values, values.dtype.name) for n, values in outputs} | complete
    # The default reference checks every element. Partial expected values replace it only if the
    # script fails, or if the program comes from a converter.
    needs_script = outcome.failure or program.converter
    return expected if needs_script or len(complete) == program.output_count else {}


def _compute_program_key(program: CapturedProgram) -> object:
    root = Path(program.model).read_bytes() if program.model else program.fingerprint
    passes = program.event if program.passes is None or not root else program.passes
    return root, repr((program.frontend, passes, program.config, program.context, program.target))


def _compute_arguments_key(program: CapturedProgram) -> object:
    """Return a key for the argument values of `program`, or None if the script passes none."""
    if not program.data and not program.scalars:
        return None
    return repr(({index: hash_file(file) for index, file in program.data.items()}, program.scalars))


def _remove_default_arguments(call: Call) -> Call:
    if call.op not in OPERATORS:
        return call
    parameters = OPERATORS[call.op].signature.parameters
    kwargs = {
        k: v for k, v in call.kwargs.items() if k not in parameters or parameters[k].default != v
    }
    return replace(call, kwargs=kwargs)
