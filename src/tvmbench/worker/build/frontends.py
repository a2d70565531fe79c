"""Convert an ONNX or PyTorch model with the frontend of the TVM under test."""

import inspect
import warnings
from pathlib import Path
from typing import Any

from tvmbench.model.case import Case
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.graph import list_symbols, resolve
from tvmbench.tvm_api import core
from tvmbench.tvm_api.failure_attribution import attribute_failures
from tvmbench.tvm_api.lazy_imports import import_with_fallback
from tvmbench.tvm_api.sizes import make_size_scope
from tvmbench.worker.build.user_code import attribute_errors_to_case


def load_exported_program(file: str) -> Any:
    """Load the .pt2 `file`. PyTorch is limited to one thread, so that forking stays safe."""
    try:
        torch = import_with_fallback("torch")
    except ImportError as error:
        message = f"a .pt2 model needs PyTorch ({error}): install the extra 'torch'"
        raise WorkerFailure(message, by_tvm=False) from None
    torch.set_num_threads(1)
    with attribute_errors_to_case(file), Path(file).open("rb") as content:
        return torch.export.load(content)


def _get_onnx_shapes(model: Any, case: Case) -> dict[str, list[Any]]:
    """Return the frontend's `shape_dict`, or {} if `case` and `model` share all dynamic axes."""
    weights = {weight.name for weight in model.graph.initializer}
    declared = [value_info for value_info in model.graph.input if value_info.name not in weights]
    shapes, scope, all_as_declared = {}, make_size_scope(case.dynamic), bool(case.dynamic)
    for value_info, tensor in zip(declared, case.inputs, strict=True):
        shapes[value_info.name] = resolve(tensor.dims, scope)
        is_dynamic = [
            not dim.HasField("dim_value") for dim in value_info.type.tensor_type.shape.dim
        ]
        all_as_declared &= is_dynamic == [bool(list_symbols(dim)) for dim in tensor.dims]
    return {} if all_as_declared else shapes


def _check_options(frontend: Any, case: Case) -> None:
    with attribute_errors_to_case("frontend"):
        inspect.signature(frontend).bind_partial(**case.frontend)


def convert_model(case: Case, file: str) -> core.IRModule:
    warnings.simplefilter("ignore")
    if file.lower().endswith(".pt2"):
        program = load_exported_program(file)
        with attribute_failures():
            from tvm.relax.frontend.torch import from_exported_program

            _check_options(from_exported_program, case)
            return from_exported_program(program, **case.frontend)
    model = import_with_fallback("onnx").load(file)
    options = {"shape_dict": _get_onnx_shapes(model, case), **case.frontend}
    with attribute_failures():
        from tvm.relax.frontend.onnx import from_onnx

        _check_options(from_onnx, case)
        return from_onnx(model, **options)
