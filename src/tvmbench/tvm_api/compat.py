"""Wraps the Relax and runtime APIs that differ between TVM versions, by feature detection."""

import re
from collections.abc import Sequence
from typing import Any

import tvm

from tvmbench.tvm_api import core
from tvmbench.tvm_api.core import TensorType as TensorType
from tvmbench.tvm_api.lookup import CORE_PACKAGE, find_required, list_parameters

DYNAMIC_LAUNCH = "vm.builtin.call_tir_dyn"


def get_type(expr: Any) -> Any:
    """Return the tensor or tuple type of the Relax expression `expr`."""
    return expr.struct_info if hasattr(expr, "struct_info") else expr.ty


def get_dtype(value: Any) -> str:
    """Return the dtype of a scalar expression, a buffer or a tensor type."""
    dtype = value.dtype if hasattr(value, "dtype") else getattr(value.ty, "dtype", "handle")
    return str(getattr(dtype, "dtype", dtype))


def get_name(variable: Any) -> str:
    return str(variable.name if hasattr(variable, "name") else variable.name_hint)


def get_loaded_libraries() -> dict[str, Any]:
    """Return the ctypes handles of the libraries of TVM and its core package, by library name."""
    if hasattr(tvm.base, "_LOADED_LIBS"):
        return {**CORE_PACKAGE.base._LOADED_LIBS, **tvm.base._LOADED_LIBS}
    return {"tvm_runtime": tvm.base._LIB_RUNTIME, "tvm_compiler": tvm.base._LIB}


def make_size_variable(name: str) -> Any:
    return core.ScalarVar(name, "int64")


def make_constant(tensor: Any) -> Any:
    """Make a Relax constant from `tensor`. Unlike `relax.const`, this accepts every dtype."""
    if "value" not in list_parameters(core.Constant):
        return core.Constant(tensor)
    return core.Constant(value=tensor, ty=TensorType(list(tensor.shape), str(tensor.dtype)))


def is_constant(expr: Any) -> bool:
    return isinstance(expr, core.Constant)


def get_constant_tensor(constant: Any) -> Any:
    return constant.value if "value" in list_parameters(core.Constant) else constant.data


def get_constant_array(constant: Any) -> Any:
    """Return the value of a Relax `constant` as a NumPy array."""
    return get_constant_tensor(constant).numpy()


def is_scalar(expr: Any) -> bool:
    """Return whether `expr` is a TIR scalar rather than a Relax tensor, shape or tuple."""
    return isinstance(expr if core.PrimValue else getattr(expr, "ty", None), core.ScalarType)


def wrap_scalar(value: Any) -> Any:
    """Convert the TIR expression `value` to an argument of a Relax call."""
    return core.PrimValue(value) if core.PrimValue else value


def unwrap_scalar(expr: Any) -> Any:
    """Return the TIR expression or dtype that `expr` wraps, or `expr` if it is not a wrapper."""
    wrappers = "PrimValue", "DataTypeImm"
    return expr.value if type(expr).__name__ in wrappers else expr


def make_one_hot(indices: Any, on_value: Any, off_value: Any, depth: int, axis: int = -1) -> Any:
    values = [
        wrap_scalar(core.make_scalar(value, "float64" if type(value) is float else "int64"))
        for value in (on_value, off_value)
    ]
    return core.operators.one_hot(indices, *values, depth=depth, axis=axis)


def call_kernel(kernel: Any, arguments: Sequence[Any], result_type: Any) -> Any:
    """Make a Relax call of the global variable `kernel`, whose last parameter is its result."""
    if "ty_args" in list_parameters(core.operators.call_tir):
        return core.operators.call_tir(kernel, list(arguments), ty_args=[result_type])
    return core.operators.call_tir(kernel, list(arguments), result_type)


def call_kernel_directly(kernel: Any, arguments: Sequence[Any]) -> Any:
    """Make a Relax call of the global variable `kernel` that passes every parameter explicitly."""
    if hasattr(core.operators, "call_tir_packed"):
        return core.operators.call_tir_packed(kernel, list(arguments))
    return find_required("relax.Call")(kernel, list(arguments))


def call_te(
    builder: Any, compute: Any, *args: Any, name: str | None = None, attrs: Any = None
) -> Any:
    """Make a Relax call of a kernel that has `name` and `attrs`, built from the TE `compute`."""
    # TVM's `call_te` reads these keywords from `**kwargs`, so look in `co_consts` for their names.
    is_renamed = "function_name_hint" in core.BlockBuilder.call_te.__code__.co_consts
    prefix = "function" if is_renamed else "primfunc"
    return builder.call_te(
        compute, *args, **{f"{prefix}_name_hint": name, f"{prefix}_attrs": attrs}
    )


def emit_te(builder: Any, compute: Any, *args: Any, **options: Any) -> Any:
    """Emit the result of `call_te` with `builder`, and return the bound variable."""
    return builder.emit(call_te(builder, compute, *args, **options))


def make_time_evaluator(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Return TVM's time evaluator for a function of the runtime `module`."""
    if hasattr(type(module), "time_evaluator"):
        return module.time_evaluator(*args, **kwargs)
    return core.time_evaluator(module, *args, **kwargs)


def list_dynamic_launch_names(executable: Any) -> Sequence[str]:
    """Return the names of the kernels that `executable` calls through `DYNAMIC_LAUNCH`, in order.

    A VM instrument receives only the builtin's name, so the names are parsed from the bytecode.
    """
    return re.findall(rf"{re.escape(DYNAMIC_LAUNCH)} +in: f\[(.+?)\]", executable.as_text())
