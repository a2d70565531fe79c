"""Tracks the current target.

TVM up to 0.27 supports `with target`. In later versions, passes take a `target` argument.
"""

import contextlib
import contextvars
from collections.abc import Callable, Generator
from typing import Any

from tvmbench.model.failures import MissingApi
from tvmbench.tvm_api import core
from tvmbench.tvm_api.lookup import list_parameters

_TVM_HAS_SCOPE = hasattr(core.Target, "current")
_current_target: contextvars.ContextVar[Any] = contextvars.ContextVar("target", default=None)


@contextlib.contextmanager
def use_target(target: Any) -> Generator[None]:
    """Make `target` current inside the context, as `with target` does where TVM supports it."""
    token = _current_target.set(target)
    try:
        with target if _TVM_HAS_SCOPE else contextlib.nullcontext():
            yield
    finally:
        _current_target.reset(token)


def get_current_target() -> Any:
    """Return the current target, or None."""
    return core.Target.current(allow_none=True) if _TVM_HAS_SCOPE else _current_target.get()


def _has_target_parameter(factory: Callable[..., Any]) -> bool:
    with contextlib.suppress(ValueError):  # a pass class without arguments has no signature
        return "target" in list_parameters(factory)
    return False


def make_pass(factory: Callable[..., Any], target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the pass `factory`, and pass `target` to it if this TVM has no target scope."""
    if not _TVM_HAS_SCOPE and (factory is core.get_pipeline or _has_target_parameter(factory)):
        kwargs.setdefault("target", target)
    try:
        return factory(*args, **kwargs)
    except TypeError as error:  # a changed signature is not a TVM defect
        raise MissingApi(str(error), by_tvm=False) from None
