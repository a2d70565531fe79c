"""Distinguishes kernel launches from the virtual machine's other calls."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvmbench.tvm_api import compat, core

BUILTIN_PREFIX = "vm.builtin."
"""The name prefix of the virtual machine's built-in functions."""


def get_prim_funcs(module: core.IRModule) -> dict[str, Any]:
    items = module.functions_items()
    return {name.name_hint: f for name, f in items if isinstance(f, core.PrimFunc)}


def is_host_function(function: Any) -> bool:
    """Return whether `function` computes shapes for the virtual machine, and is not a kernel."""
    return "tirx.is_host_func" in function.attrs


class LaunchFilter:
    """Classifies the VM calls of one run of `executable`, which was compiled from `functions`."""

    def __init__(self, executable: Any, functions: Mapping[str, Any]) -> None:
        self.library: Any = next(iter(executable.mod.imports), None)
        """The runtime module that contains the compiled kernels."""
        self._host_function_names = {name for name, f in functions.items() if is_host_function(f)}
        self._dynamic_launch_names = iter(compat.list_dynamic_launch_names(executable))

    def is_generated(self, name: str) -> bool:
        """Return whether `name` is a compiled kernel rather than an external library function."""
        return bool(self.library is not None and self.library.implements_function(name))

    def match_launch(
        self, function: Any, name: str, arguments: Sequence[Any]
    ) -> tuple[Any, str, Sequence[Any]] | None:
        """Return the kernel, its name and its arguments, or None if the call is not a launch."""
        if name == compat.DYNAMIC_LAUNCH:
            kernel, *tensors, sizes = arguments
            return kernel, next(self._dynamic_launch_names), [*tensors, *sizes]
        is_relax_function = not callable(function)
        if (
            name.startswith(BUILTIN_PREFIX)
            or name in self._host_function_names
            or is_relax_function
        ):
            return None
        return function, name, arguments
