"""Converts symbolic sizes between TIR expressions and the expressions of `model.graph`."""

from collections.abc import Iterable, Mapping
from typing import Any

from tvmbench.model.graph import Arithmetic, Symbol
from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.traversal import UnsupportedConstruct

_OPERATIONS = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "FloorMod": "%"},
    **{"Min": "T.min", "Max": "T.max"},
}


def make_size_scope(names: Iterable[str]) -> dict[str, Any]:
    """Return a scope that maps the size `names`, `T.min` and `T.max` to their TIR equivalents."""
    functions = {"T.min": core.make_min, "T.max": core.make_max}
    return functions | {name: compat.make_size_variable(name) for name in names}


def translate_size(expr: Any) -> Any:
    """Translate the TIR expression `expr` to a number, a `Symbol` or an `Arithmetic`."""
    kind = type(expr).__name__
    if isinstance(expr, int | float):
        return expr
    if kind in ("IntImm", "FloatImm"):
        return bool(expr.value) if compat.get_dtype(expr) == "bool" else expr.value
    if kind in ("Var", "SizeVar"):
        return Symbol(compat.get_name(expr))
    if kind == "Cast":
        return translate_size(expr.value)
    if kind in _OPERATIONS:
        return Arithmetic(_OPERATIONS[kind], translate_size(expr.a), translate_size(expr.b))
    raise UnsupportedConstruct(f"a {kind} in a size expression")


def get_dimensions(typed: Any) -> tuple[Any, ...] | None:
    """Return the dimensions of a buffer or a tensor type, or None if its shape is unknown."""
    shape = getattr(typed, "shape", None)
    if shape is None or isinstance(shape, core.ScalarVar) or type(shape).__name__ == "Var":
        return None
    return tuple(map(translate_size, getattr(shape, "values", shape)))


def bind_symbols(dims: Iterable[Any], shape: Iterable[int]) -> Mapping[str, int]:
    """Map the name of each `Symbol` in `dims` to the corresponding size in `shape`."""
    pairs = zip(dims, shape, strict=False)
    return {dim.name: size for dim, size in pairs if isinstance(dim, Symbol)}
