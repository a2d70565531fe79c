"""References that run in a worker: the user's function, PyTorch, and the unoptimized module."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tvmbench.model import relax
from tvmbench.model.case import Case, Tensor
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import POISON, UNINITIALIZED_OUTPUT_MESSAGE, GraphForm
from tvmbench.model.tensor_files import get_float_limits, is_float, load_array
from tvmbench.tvm_api import core
from tvmbench.tvm_api.launches import get_prim_funcs
from tvmbench.tvm_api.lookup import find_required
from tvmbench.tvm_api.relax_translation import translate_module
from tvmbench.tvm_api.runtime import flatten_outputs, start_threads
from tvmbench.tvm_api.target_scope import make_pass, use_target
from tvmbench.tvm_api.tir_building import set_loop_kinds
from tvmbench.tvm_api.traversal import UnsupportedConstruct
from tvmbench.worker.build import frontends
from tvmbench.worker.build.graph_form import GraphReader
from tvmbench.worker.build.user_code import attribute_errors_to_case, load_function
from tvmbench.worker.build.user_module import KERNEL_NAME
from tvmbench.worker.execute.guard_pages import ALLOC_TENSOR, poison_tensor
from tvmbench.worker.exported import run_exported_program

Arrays = list[npt.NDArray[Any]]
_UNOPTIMISED = {"kind": "llvm", "opt-level": 0}


def _as_list(result: Any) -> Arrays:
    return list(map(np.asarray, result if isinstance(result, tuple | list) else [result]))


class UserReference:
    """Computes a case's expected outputs with its `reference` function, or else with PyTorch."""

    def __init__(self, case: Case) -> None:
        self._case = case

    def compute_outputs(self, arrays: Arrays) -> Arrays:
        if function := self._case.reference:
            with attribute_errors_to_case(function):
                return _as_list(load_function(function)(*arrays))
        program = self._program
        with attribute_errors_to_case(str(self._case.model)):
            return run_exported_program(program, arrays)

    @functools.cached_property
    def _program(self) -> Any:
        return frontends.load_exported_program(str(self._case.model))

    def compute_perturbed_outputs(self, arrays: Arrays, seed: int, sign: int) -> Arrays:
        """Run the PyTorch model with each float input and weight perturbed by a rounding error."""
        rng = np.random.default_rng(seed)

        def perturb_array(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
            if not is_float(array.dtype):
                return array
            # The float32 error of a long sum is several times that of one operation.
            amplitude = float(get_float_limits(array.dtype).eps) * (8 if array.itemsize > 2 else 1)
            factors = 1 + sign * amplitude * rng.choice([-1, 1], array.shape)
            return np.asarray(array.astype(np.float64) * factors).astype(array.dtype)

        with attribute_errors_to_case(str(self._case.model)):
            return run_exported_program(
                self._program, list(map(perturb_array, arrays)), perturb_array
            )


class ModuleReference:
    """A reference that evaluates a case's module as it is before schedules and passes.

    `parameter_files` contain the weights that are passed as arguments after `inputs`.
    """

    def __init__(
        self,
        module: core.IRModule,
        inputs: Sequence[Tensor],
        parameter_files: Sequence[str],
        directory: str,
        was_scheduled: bool,
    ) -> None:
        self._module, self._inputs, self._parameter_files = module, inputs, parameter_files
        self._directory, self._was_scheduled = directory, was_scheduled

    def get_name(self) -> str:
        subject = "function" if KERNEL_NAME in self._module else "module"
        return f"the {'unscheduled' if self._was_scheduled else 'source'} {subject}"

    def read_graph(self) -> GraphForm | None:
        """Return the module as a graph of operators, or None if no graph can express it."""
        if not get_prim_funcs(self._module):
            with contextlib.suppress(UnsupportedConstruct):
                return GraphReader(self._module, self._directory).read(self._inputs)
        return None

    def translate_module(self, legalized_operators: set[str]) -> relax.Module | str:
        """Return the module as plain data, or a description of the first unsupported construct.

        TVM first replaces each call of the `legalized_operators` by its TIR.
        """
        try:
            module = translate_module(self._module)
            if not legalized_operators:
                return module
            skipped = [f"relax.{name}" for name in module.operators - legalized_operators]
            target = core.Target(_UNOPTIMISED)
            legalize = make_pass(
                find_required("relax.transform.LegalizeOps"), target, skip_ops=skipped
            )
            with use_target(target):
                return translate_module(legalize(self._module))
        except UnsupportedConstruct as error:
            return str(error)

    def load_parameters(self) -> Arrays:
        """Return the weights that a frontend has kept as arguments."""
        return [np.array(load_array(file)) for file in self._parameter_files]

    def compute_outputs(self, arrays: Arrays) -> Arrays:
        """Compile the module with serial loops and without optimisation, and run it."""
        module = self._module.clone()
        for name, function in get_prim_funcs(module).items():
            module[name] = set_loop_kinds(function, {})
        start_threads(1)
        with core.PassContext(opt_level=0):
            executable = core.compile_module(module, core.Target(_UNOPTIMISED))
        machine = core.VirtualMachine(executable, core.get_cpu())
        machine.set_instrument(_poison_new_tensors)
        results = [
            x.numpy() for x in flatten_outputs(machine["main"](*map(core.make_tensor, arrays)))
        ]
        if any(map(_is_partly_unwritten, results)):
            raise WorkerFailure(UNINITIALIZED_OUTPUT_MESSAGE, by_tvm=False)
        return results


def _poison_new_tensors(_: Any, name: str, before: bool, result: Any, *args: Any) -> int:
    if name == ALLOC_TENSOR and not before:
        poison_tensor(result)
    return 0


def _is_partly_unwritten(array: npt.NDArray[Any]) -> bool:
    """Return whether `array` has elements that are still filled with the `POISON` byte.

    In 1- and 2-byte dtypes that pattern is a plausible value, so all elements must have it.
    """
    poisoned = (array.reshape(-1, 1).view(np.uint8) == POISON).all(axis=1)
    return bool(poisoned.any() if array.itemsize > 2 else poisoned.size > 4 and poisoned.all())
