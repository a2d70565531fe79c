"""Looks up TVM names whose module differs between TVM versions."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi

from tvmbench.model.failures import MissingName

CORE_PACKAGE = sys.modules.get("tvm_tirx", tvm)
"""The package that defines the IR and the runtime: `tvm` up to TVM 0.27, then `tvm_tirx`."""
_PACKAGES = tuple(dict.fromkeys([tvm, CORE_PACKAGE, tvm_ffi]))


def _get_member(owner: Any, name: str) -> Any:
    if inspect.ismodule(owner) and not hasattr(owner, name):
        module_name = f"{owner.__name__}.{name}"
        try:
            importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if error.name != module_name:
                raise
    return getattr(owner, name, None)


def find_optional(*paths: str) -> Any:
    """Return the object at the first of the dotted `paths` that exists, or None.

    A path is relative to any of TVM's packages.
    """
    for path in paths:
        for package in _PACKAGES:
            if (value := functools.reduce(_get_member, path.split("."), package)) is not None:
                return value
    return None


def find_required(*paths: str) -> Any:
    """Return the object at the first of `paths` that exists, or raise `MissingName`."""
    if (value := find_optional(*paths)) is None:
        raise MissingName(f"this TVM has no {paths[0]}")
    return value


class Namespace:
    """Resolves each attribute on first use, by formatting its name into the path `templates`.

    `successors` maps a name to the one that replaces it in later versions.
    """

    def __init__(self, *templates: str, **successors: str) -> None:
        self._templates, self._successors = templates, successors

    def __getattr__(self, name: str) -> Any:
        names = dict.fromkeys([name, self._successors.get(name, name)])
        value = find_required(*(template.format(n) for n in names for template in self._templates))
        setattr(self, name, value)
        return value


@functools.cache
def list_parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    """Return the parameter names of a TVM function or class, to detect a changed signature."""
    return tuple(inspect.signature(function).parameters)
