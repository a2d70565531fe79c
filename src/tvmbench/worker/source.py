"""The process that holds a case's module, as built by a frontend or by the user's function.

The module is built once for each TVM. Every variant is compiled in a child of this process.
"""

import contextlib
import gc
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm import relax

from tvmbench.model.case import Case, Tensor
from tvmbench.model.messages import BuildRequest
from tvmbench.model.tensor_files import save_array
from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.launches import get_prim_funcs
from tvmbench.tvm_api.lazy_imports import TENSOR_INTRINSICS
from tvmbench.tvm_api.lookup import find_required
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.tvm_api.runtime import load_tensor
from tvmbench.tvm_api.sizes import make_size_scope
from tvmbench.tvm_api.tir_reading import get_loop_kind
from tvmbench.tvm_api.traversal import walk_statements
from tvmbench.worker.build import frontends
from tvmbench.worker.build.relax_module import build_graph_module
from tvmbench.worker.build.schedules import ScheduleTracker
from tvmbench.worker.build.user_code import (
    attribute_errors_to_case,
    call_with_accepted_keywords,
    load_function,
)
from tvmbench.worker.build.user_module import as_module, as_program, find_entry_name, with_entry
from tvmbench.worker.execute.references import ModuleReference
from tvmbench.worker.program import Compiler


def build_source_module(
    case: Case, weights: Mapping[str, str], schedules: ScheduleTracker
) -> core.IRModule:
    """Build the module of `case` from its model, its Python function or its graph."""
    if case.model:
        return frontends.convert_model(case, case.model)
    if not case.module:
        return build_graph_module(case, weights)
    symbols = make_size_scope(case.dynamic)
    keywords = {key: symbols.get(key, value) for key, value in case.params.items() if key != "id"}
    with attribute_errors_to_case(case.module), schedules.track():
        return as_module(call_with_accepted_keywords(load_function(case.module), keywords))


def hash_module(module: core.IRModule) -> int:
    """Return a structural hash of `module` that ignores the name of its entry function."""
    return int(tvm_ffi.structural_hash(with_entry(module, find_entry_name(module))))


def _has_scheduled_loops(function: tirx.PrimFunc) -> bool:
    loops = (node for node in walk_statements(function.body) if isinstance(node, tirx.For))
    return any(get_loop_kind(loop) != "serial" for loop in loops)


class SourceModule:
    """A case's module, from which the compilers and the reference are created."""

    def __init__(self, case: Case, weights: Mapping[str, str], directory: str) -> None:
        self._case, self._weights, self._directory = case, weights, directory
        self._schedules = ScheduleTracker()
        self._original = build_source_module(case, weights, self._schedules)
        module, detached = relax.frontend.detach_params(self._original)
        # With `keep_params_in_input`, a frontend makes the weights trailing parameters.
        arrays = [tensor.numpy() for tensor in detached.get(find_entry_name(self._original), ())]
        self._parameter_files = [
            save_array(Path(directory, f"p{n}"), a) for n, a in enumerate(arrays)
        ]
        self._module = module if detached else self._original
        self._case_with_parameters = append_parameter_inputs(case, arrays, self._parameter_files)
        self._program = self._as_program(self._mark_scheduled_functions(self._module))
        gc.freeze()

    def _as_program(self, module: core.IRModule) -> core.IRModule:
        return (
            module
            if self._case.is_graph
            else as_program(module, self._case_with_parameters, self._weights)
        )

    def _mark_scheduled_functions(self, module: core.IRModule) -> core.IRModule:
        """Mark the scheduled functions of `module`, so that `dlight` and `tuned` skip them."""
        marked = module.clone()
        for name, function in get_prim_funcs(module).items():
            if _has_scheduled_loops(function) or self._schedules.has_changed(function):
                marked[name] = function.with_attr("tirx.is_scheduled", True)
        return marked

    def list_parameters(self) -> list[str]:
        return self._parameter_files

    def compute_fingerprint(self) -> int:
        return hash_module(self._original)

    def serialize_program(self) -> str:
        """Return the program as TVMScript, or as JSON if the TVMScript does not round-trip.

        Weights that a frontend kept as parameters are bound to their values.
        """
        module = self._program.clone()
        if self._parameter_files:
            parameters = module["main"].params[-len(self._parameter_files) :]
            constants = (compat.make_constant(load_tensor(file)) for file in self._parameter_files)
            module["main"] = module["main"].bind_params(
                dict(zip(parameters, constants, strict=True))
            )
        with contextlib.suppress(Exception):
            text = str(module.script(show_meta=True))
            if tvm_ffi.structural_equal(find_required("script").from_source(text), module):
                return text
        return str(find_required("ir").save_json(module))

    def import_intrinsics(self) -> None:
        importlib.import_module(TENSOR_INTRINSICS)

    def create_compiler(self, request: BuildRequest) -> Compiler:
        return Compiler(request, self._program)

    def create_module_reference(self) -> ModuleReference:
        unscheduled, functions = self._module.clone(), get_prim_funcs(self._module)
        for name, function in functions.items():
            unscheduled[name] = self._schedules.get_unscheduled(function)
        was_scheduled = any(map(self._schedules.has_changed, functions.values()))
        program, inputs = self._as_program(unscheduled), self._case_with_parameters.inputs
        return ModuleReference(
            program, inputs, self._parameter_files, self._directory, was_scheduled
        )


def append_parameter_inputs(case: Case, arrays: Sequence[Any], files: Sequence[str]) -> Case:
    """Return `case` with an additional input for each of `arrays`, which are saved in `files`."""
    parameters = (
        Tensor(f"parameter_{index}", array.dtype.name, array.shape, array.shape, file=file)
        for index, (array, file) in enumerate(zip(arrays, files, strict=True))
    )
    return replace(case, inputs=(*case.inputs, *parameters))
