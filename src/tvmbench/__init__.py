"""A benchmark and regression suite for Apache TVM."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tvmbench.module_check import CheckFailed, check_module

__all__ = ["CheckFailed", "check_module"]


def __getattr__(name: str) -> Any:
    """Import the public names on first use, so that the command line starts quickly."""
    if name in __all__:
        return getattr(importlib.import_module("tvmbench.module_check"), name)
    raise AttributeError(f"module 'tvmbench' has no attribute {name!r}")
