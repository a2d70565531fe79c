"""The IR attributes that `tuned` records. Reading them does not require importing `tuned`."""

import contextlib
import contextvars
from collections.abc import Generator
from typing import Any

REWRITES_ATTRIBUTE, RULE_ATTRIBUTE = "tvmbench.rewrites", "tvmbench.rule"
_saved_kernels: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("before_tensorize")


def rewrites_of(module: Any) -> tuple[str, ...]:
    """Return the names of the rewrites that have changed a module."""
    return tuple(map(str, module.get_attr(REWRITES_ATTRIBUTE) or ()))


def rule_of(function: Any) -> str | None:
    """Return the name of the rule that scheduled a PrimFunc."""
    has_rule = function is not None and RULE_ATTRIBUTE in function.attrs
    return str(function.attrs[RULE_ATTRIBUTE]) if has_rule else None


@contextlib.contextmanager
def before_tensorize(kernels: dict[str, Any]) -> Generator[None]:
    """Inside the context, save each CUDA kernel in `kernels`, by name, before it is tensorized."""
    token = _saved_kernels.set(kernels)
    try:
        yield
    finally:
        _saved_kernels.reset(token)


def save_kernel(name: str, function: Any) -> None:
    """Save a PrimFunc for `before_tensorize`."""
    _saved_kernels.get({})[name] = function
