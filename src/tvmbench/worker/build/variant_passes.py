"""Create the passes that each variant runs."""

import importlib
from typing import Any

from tvmbench.model.case import Case
from tvmbench.model.errors import InvalidCase, format_unknown_name
from tvmbench.model.failures import RetiredFeature
from tvmbench.model.graph import resolve
from tvmbench.model.variant import Fusion, Schedule, Target, Variant
from tvmbench.tvm_api import core
from tvmbench.tvm_api.namespaces import ir
from tvmbench.tvm_api.pass_lists import (
    RETIRED_PASSES,
    build_default_pipeline,
    list_dlight_passes,
    list_pass_factories,
)
from tvmbench.tvm_api.target_scope import make_pass


def _find_factory(name: str) -> Any:
    """Return the factory of the pass `name`. `tuned` is imported only if TVM has no such pass."""
    factories = list_pass_factories()
    if name not in factories and name in RETIRED_PASSES:
        raise RetiredFeature(f"this TVM has retired the pass {name}")
    if name not in factories:
        tuned = importlib.import_module("tvmbench.tuned")
        factories |= {key: getattr(tuned, key) for key in tuned.__all__ if key[0].isupper()}
    if name not in factories:
        raise InvalidCase(format_unknown_name("pass", name, factories))
    return factories[name]


def make_case_passes(case: Case, target: Any) -> list[Any]:
    """Instantiate `case.passes`, which may name Relax passes, TIR passes or passes of `tuned`."""
    passes = []
    for index, call in enumerate(case.passes):
        try:
            factory = _find_factory(call.op)
        except InvalidCase as error:
            raise InvalidCase(f"TVM {core.VERSION}: {error}", "passes", index) from None
        try:
            args, kwargs = resolve(call.args, {}), resolve(call.kwargs, {})
            passes.append(make_pass(factory, target, *args, **kwargs))
        except Exception as error:
            raise InvalidCase(f"{call.op}: {error}", "passes", index) from None
        if not isinstance(passes[-1], ir.transform.Pass):
            raise InvalidCase(f"{call.op} is not a pass", "passes", index)
    return passes


def make_variant_pipeline(variant: Variant, target: Any) -> Any:
    """Return the Relax pipeline of `variant`, whose fusion setting must be `on` or `off`."""
    if (variant.fusion, variant.schedule) == (Fusion.ON, Schedule.STOCK):
        return core.get_default_pipeline(target)
    fusion = variant.fusion is Fusion.ON
    if variant.schedule is Schedule.TUNED:
        from tvmbench import tuned

        return tuned.get_pipeline(target, fusion, variant.block_threads)
    adds_dlight = (variant.target, variant.schedule) == (Target.CPU, Schedule.DLIGHT)
    return build_default_pipeline(
        target, (), list_dlight_passes(target) if adds_dlight else (), fusion
    )
