"""Describes a script's programs for the harness, and saves their models and their data."""

import contextlib
import itertools
import keyword
import re
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tvm import relax

from tvmbench.model.captured import (
    SYMBOLIC_SIZE,
    Capture,
    CapturedProgram,
    Event,
    list_variable_names,
)
from tvmbench.model.case import DTYPES, Tensor
from tvmbench.model.graph import list_symbols, resolve
from tvmbench.model.messages import Settings
from tvmbench.model.pass_tracking import is_literal
from tvmbench.model.printed_program import PrintedProgram
from tvmbench.model.tensor_files import is_float, widen_narrow_floats
from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.tvm_api.sizes import bind_symbols, get_dimensions, translate_size
from tvmbench.tvm_api.traversal import UnsupportedConstruct, list_field_names
from tvmbench.worker import exported
from tvmbench.worker.build.targets import get_unsupported_reason
from tvmbench.worker.build.user_module import (
    find_entry_name,
    find_written_parameters,
    list_parameters,
    with_entry,
)
from tvmbench.worker.capture.function_printer import print_function
from tvmbench.worker.capture.module_tracking import ModuleState
from tvmbench.worker.capture.programs import list_programs
from tvmbench.worker.capture.script_run import ScriptRun
from tvmbench.worker.capture.stubs import copy_argument, flatten_arguments
from tvmbench.worker.source import hash_module

MAX_PROGRAMS = 24
_TENSOR_CLASS_NAMES = "ndarray", "Tensor"
_DERIVED_TARGET_KEYS = "tag", "keys", "host", "features"


def capture_script(file: str, fatal: Collection[Event]) -> Capture:
    """Run the script `file`, and save its models and data below its directory.

    `fatal` has the events that crashed or hung a previous run.
    """
    run = ScriptRun(Path(file), fatal=fatal)
    programs, faults = [], list(run.faults)
    states = list_programs(run) if run.is_valid else []
    if states[MAX_PROGRAMS:]:
        faults.append(f"only the first {MAX_PROGRAMS} of {len(states)} programs are imported")
    for state in states[:MAX_PROGRAMS]:
        try:
            programs.append(
                _ProgramDescriber(run, state, tempfile.mkdtemp(dir=Path(file).parent)).describe()
            )
        except UnsupportedConstruct as error:
            faults.append(f"a case cannot express a program with {error}")
    return Capture(
        programs,
        list(dict.fromkeys(faults)),
        may_need_another_tvm=bool(run.faults),
        trace=run.trace,
        not_executable_reason=_get_not_executable_reason(run, states),
    )


def _get_not_executable_reason(run: ScriptRun, states: Sequence[ModuleState]) -> str | None:
    if run.implicit_vm_state.arguments is not None and not run.hooks.failure_count:
        return "it calls a `vm` that it does not define"
    for state in states:
        if state.target is not None:
            options = _export_target(state.target)
            if options["kind"] != "llvm":
                return f"it compiles for {options['kind']}"
            if reason := get_unsupported_reason(Settings(options)):
                return reason
    return None


def _export_target(argument: Any) -> dict[str, Any]:
    """Return the options of a `Target`, or of its specification, without the derived options."""
    target = argument if isinstance(argument, core.Target) else core.Target(argument)
    options = target.export().items()
    return {str(k): _convert_to_python(v) for k, v in options if k not in _DERIVED_TARGET_KEYS}


def _convert_to_python(value: Any) -> Any:
    """Convert a TVM object to built-in Python types, recursively."""
    if isinstance(value, Mapping):
        return {str(key): _convert_to_python(item) for key, item in value.items()}
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Sequence):
        return list(map(_convert_to_python, value))
    if hasattr(type(value), "__tvm_ffi_type_info__") and not compat.is_scalar(value):
        fields = list_field_names(value)  # a pass configuration object
        return {name: _convert_to_python(getattr(value, name)) for name in fields}
    return translate_size(value)


class _ProgramDescriber:
    def __init__(self, run: ScriptRun, state: ModuleState, directory: str) -> None:
        self._run, self._state, self._directory = run, state, directory

    def describe(self) -> CapturedProgram:
        state = self._state
        if state.unsupported_reason:
            raise UnsupportedConstruct(state.unsupported_reason)
        config = {
            k: v
            for context in state.contexts
            for k, v in _convert_to_python(context.config).items()
        }
        common = CapturedProgram(
            state.event,
            "main",
            state.format_passes(),
            self._get_target_options(),
            config,
            self._get_context_options(),
            {},
            call_ids=state.call_ids,
            output_count=max(
                (len(self._run.trace.calls[key].outputs) for key in state.call_ids), default=0
            ),
            converter=state.conversion.function if state.conversion else None,
        )
        if state.model is not None and is_literal(state.frontend):
            return self._describe_model(common)
        if state.root is None and state.conversion:
            inputs = state.conversion.declare_inputs()
            arguments = self._find_arguments([tensor.name for tensor in inputs])
            values = [
                value if getattr(value, "shape", None) == tensor.shape else None
                for tensor, value in zip(inputs, arguments, strict=True)
            ]
            return self._add_data(replace(common, inputs=inputs), values)
        if state.root is None:
            raise UnsupportedConstruct("a failing frontend call with non-literal options")
        return self._describe_module(common, state.root)

    def _get_context_options(self) -> dict[str, Any]:
        defaults = core.PassContext()
        return {
            name: value
            for context in self._state.contexts
            for name in ("opt_level", "required_pass", "disabled_pass")
            if (value := _convert_to_python(getattr(context, name)))
            != _convert_to_python(getattr(defaults, name))
        }

    def _get_target_options(self) -> dict[str, Any] | None:
        """Return the target options that differ from the defaults, or None if no target is set."""
        target = self._state.target
        if target is None or self._run.placeholder_target.same_as(target):
            return None
        options = _export_target(target)
        if (kind := options["kind"]) not in ("llvm", "cuda"):
            raise UnsupportedConstruct(f"the target {kind}: only llvm and cuda are supported")
        defaults = _export_target(kind)
        return {"kind": kind} | {k: v for k, v in options.items() if v != defaults.get(k)}

    def _find_arguments(self, names: Sequence[str]) -> list[Any]:
        """Return each parameter's value, from the script's call or else from a variable."""
        for arguments in (self._state.arguments, self._run.implicit_vm_state.arguments):
            if arguments is not None:
                return [*flatten_arguments(arguments), *[None] * len(names)][: len(names)]
        scopes = self._run.scopes[::-1]
        tables = (value for scope in scopes for value in scope.values() if isinstance(value, dict))
        namespaces = [*self._run.hooks.feeds, *tables, *scopes]

        def find_variable(name: str) -> Any:
            keys = list_variable_names(name)
            values = (namespace.get(key) for namespace in namespaces for key in keys)
            return next(
                (copy_argument(x) for x in values if type(x).__name__ in _TENSOR_CLASS_NAMES), None
            )

        return list(map(find_variable, names))

    def _save_arguments(self, arguments: Sequence[Any]) -> dict[int, str]:
        files = {}
        for index, value in enumerate(arguments):
            if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
                files[index] = str(Path(self._directory, f"input{index}.npy"))
                np.save(files[index], widen_narrow_floats(value))
        return files

    def _describe_model(self, common: CapturedProgram) -> CapturedProgram:
        model = self._state.model
        if hasattr(model, "SerializeToString"):
            weights = {weight.name for weight in model.graph.initializer}
            names = [
                graph_input.name
                for graph_input in model.graph.input
                if graph_input.name not in weights
            ]
            (file := Path(self._directory, "model.onnx")).write_bytes(model.SerializeToString())
            arguments = self._find_arguments(names)
        else:
            model.example_inputs = self._state.examples
            sys.modules["torch"].export.save(model, file := Path(self._directory, "model.pt2"))
            arguments = exported.get_example_inputs(model)
            if self._state.arguments is not None:
                arguments = self._find_arguments([""] * len(arguments))
        data, frontend = self._save_arguments(arguments), self._state.frontend
        return replace(common, model=str(file), frontend=frontend, data=data)

    def _describe_module(self, common: CapturedProgram, root: core.IRModule) -> CapturedProgram:
        entry = self._state.entry or find_entry_name(root)
        module = with_entry(root, entry)
        function, parameters = module["main"], list_parameters(module["main"])
        parameters = parameters[: len(parameters) - len(function.attrs.get("params", ()))]
        arguments = self._find_arguments([name for name, _, _ in parameters])
        tensors = [(p, a) for p, a in zip(parameters, arguments, strict=True) if p[2]]
        values = [
            value if _matches_type(relax_type, value) else None
            for (_, relax_type, _), value in tensors
        ]
        sizes: dict[str, int] = {}
        for ((_, relax_type, _), _), value in zip(tensors, values, strict=True):
            sizes |= (
                {} if value is None else bind_symbols(get_dimensions(relax_type) or (), value.shape)
            )
        scalars = {
            name: _get_scalar_value(name, relax_type, value, sizes)
            for (name, relax_type, is_tensor), value in zip(parameters, arguments, strict=True)
            if not is_tensor
        }
        inputs = _declare_inputs(
            [(name, relax_type) for (name, relax_type, _), _ in tensors], values, sizes
        )
        results = []
        if isinstance(function, tirx.PrimFunc):
            written = itertools.compress(
                find_written_parameters(function), [p[2] for p in parameters]
            )
            results = [index for index, is_written in enumerate(written) if is_written]
        program = replace(
            common,
            entry=entry,
            fingerprint=None if self._state.error else hash_module(module),
            inputs=inputs,
            results=results,
            sizes=sizes,
            scalars=scalars,
        )
        # A graph would hard-code one TVM's frontend output, but each TVM must run its own frontend.
        needs_module = scalars or self._state.error or self._run.uses_frontend
        is_single_function = isinstance(function, relax.Function) and len(module.functions) == 1
        if is_single_function and not needs_module and len(inputs) == len(function.params):
            with contextlib.suppress(Exception):  # if printing fails, import it as a module
                script, weights = print_function(function, self._directory)
                program = PrintedProgram(**vars(program), script=script, weights=weights)
        return self._add_data(program, values)

    def _add_data(self, program: CapturedProgram, values: Sequence[Any]) -> CapturedProgram:
        """Add the input values, and the outputs that a converted model has for them."""
        conversion = self._state.conversion
        if conversion and (result := conversion.run_framework(program.inputs, values)):
            values, outputs = result
            program = replace(program, framework_outputs=outputs)
        return replace(program, data=self._save_arguments(values))


def _matches_type(relax_type: Any, value: Any) -> bool:
    if not isinstance(value, np.ndarray):
        return False
    dims, dtype = get_dimensions(relax_type), compat.get_dtype(relax_type)
    if dims is not None:
        pairs = zip(dims, value.shape, strict=False)
        if len(dims) != value.ndim or any(type(dim) is int and dim != size for dim, size in pairs):
            return False
    return dtype == value.dtype.name or dtype not in DTYPES


def _get_scalar_value(name: str, relax_type: Any, argument: Any, sizes: dict[str, int]) -> Any:
    """Return the value of a scalar or shape parameter, and add the symbols it binds to `sizes`."""
    if "Shape" in type(relax_type).__name__:
        dims = tuple(map(translate_size, relax_type.values or [SYMBOLIC_SIZE] * relax_type.ndim))
        sizes |= bind_symbols(dims, argument or ())
        return list(map(int, argument or _resolve_dims(dims, sizes)))
    if (dtype := compat.get_dtype(relax_type)) not in DTYPES:
        raise UnsupportedConstruct(
            f"the parameter {name}, which is not a tensor, a shape or a scalar"
        )
    if is_float(dtype):
        return 1.5 if argument is None else float(argument)
    return sizes.setdefault(name, SYMBOLIC_SIZE if argument is None else int(argument))


def _resolve_dims(dims: tuple[Any, ...], sizes: dict[str, int]) -> tuple[int, ...]:
    for name in list_symbols(dims):
        sizes.setdefault(name, SYMBOLIC_SIZE)
    return tuple(resolve(dims, sizes))


def _declare_inputs(
    parameters: Sequence[tuple[str, Any]], values: Sequence[Any], sizes: dict[str, int]
) -> list[Tensor]:
    """Return a tensor for each parameter. If any name is invalid in a case, all are renamed."""
    names = [name for name, _ in parameters]
    reserved = {
        symbol
        for _, relax_type in parameters
        for symbol in list_symbols(get_dimensions(relax_type))
    } | {*sizes}
    are_usable = all(re.fullmatch(r"[A-Za-z_]\w*", n) and not keyword.iskeyword(n) for n in names)
    if not are_usable or len({*names} - reserved) < len(names):
        names = [f"input_{index}" for index in range(len(names))]
    tensors = []
    for name, (_, relax_type), value in zip(names, parameters, values, strict=True):
        dims, dtype = get_dimensions(relax_type), compat.get_dtype(relax_type)
        if dims is None:
            dims = (SYMBOLIC_SIZE,) * max(relax_type.ndim, 1) if value is None else value.shape
        if dtype in ("", "void", "None"):
            dtype = "float32" if value is None else value.dtype.name
        if dtype not in DTYPES:
            raise UnsupportedConstruct(f"an input of {dtype}")
        tensors.append(Tensor(name, dtype, _resolve_dims(dims, sizes), dims))
    return tensors
