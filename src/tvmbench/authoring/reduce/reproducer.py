"""Renders a standalone reproducer script for an upstream bug report."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tvmbench.authoring.case_serializer import assign_step_names, format_expression
from tvmbench.authoring.reduce.module_reproducer import ModuleReproducer
from tvmbench.model.case import Case
from tvmbench.model.graph import BIND, Call, find_references
from tvmbench.model.messages import Settings
from tvmbench.model.result import CHECKS, Result, Role
from tvmbench.model.variant import Schedule
from tvmbench.reference.case_data import make_case_data
from tvmbench.reference.evaluate import make_graph_reference
from tvmbench.reference.non_finite import has_non_finite_data
from tvmbench.reference.operators.table import Array
from tvmbench.reference.tolerance import ExpectedOutputs

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tvmbench.authoring.reduce"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_MAX_INLINE_ELEMENTS = 100
_MODEL_TOLERANCE = 1e-4, 1e-4
_HOST_TARGET = '{"kind": "llvm", "mcpu": get_system_cpu()}'


def _format_array(array: Array) -> str:
    if isinstance(array, np.ma.MaskedArray):
        data, mask = np.ma.getdata(array), np.ma.getmaskarray(array)
        return f"np.ma.array({_format_array(data)}, mask={_format_array(mask)})"
    shape, flat = list(array.shape), array.ravel()
    if flat.size > 1 and (flat == flat[0]).all():
        return f"np.full({shape}, {flat[0]!s}, {array.dtype.name!r})"
    return f"np.array([{', '.join(map(str, flat))}], {array.dtype.name!r}).reshape({shape})"


def _format_similar_array(array: Array) -> str:
    """Format an expression for random data with the shape, dtype and range of `array`."""
    if array.size <= _MAX_INLINE_ELEMENTS or not np.isfinite(array).all():
        return _format_array(array)
    bounds = f"{float(array.min()):.6g}, {float(array.max()):.6g}"
    sample = f"np.random.default_rng(0).uniform({bounds}, {list(array.shape)})"
    return f"{sample}.astype({array.dtype.name!r})"


def _format_builder_calls(case: Case, names: Mapping[str, str]) -> list[str]:
    """Return the `BlockBuilder` statements that build the graph of `case`."""
    graph, lines = case.graph, []
    outputs = graph.find_block_outputs()
    for block, steps in graph.blocks:
        lines += ["with builder.dataflow():"] if block.is_dataflow else []
        for name, call in steps.items():
            value = f"relax.op.{format_expression(call, names, 'relax.const')}"
            if call.op == BIND:
                value = format_expression(call.args[0], names, "relax.const")
                is_shape = isinstance(call.args[0], tuple) and not find_references(call)
                value = f"relax.ShapeExpr({value})" if is_shape else value
            emit = "emit_output" if name in outputs else "emit"
            lines.append(f"{'    ' * block.is_dataflow}{names[name]} = builder.{emit}({value})")
    return [*lines, f"builder.emit_func_output({format_expression(graph.output, names)})"]


def _format_pass(call: Call) -> str:
    package, _, name = call.op.rpartition(".")
    text = format_expression(replace(call, op=name), {})
    if package:
        return f"(T if hasattr(T.transform, {name!r}) else tvm.s_tir).transform.{text}"
    return f"relax.{text}" if name == "get_pipeline" else f"relax.transform.{text}"


def render_script(
    case: Case,
    result: Result,
    check: str,
    version: str,
    settings: Settings,
    table: Mapping[str, Any],
    module: ModuleReproducer | None = None,
) -> str:
    """Render the script, which must be saved next to the case file that contains `table`."""
    case = replace(case, graph=case.graph.with_named_outputs())
    data, is_measured = make_case_data(case), check not in (*CHECKS, "copy_kernels")
    # The suffix keeps tensor names from shadowing the script's variables.
    names = assign_step_names(case) | {tensor.name: f"{tensor.name}_" for tensor in case.tensors}
    declared = [f"{names[t.name]} = relax.const(data[{names[t.name]!r}])" for t in case.weights]
    for tensor in case.inputs:
        kind = f"Tensor({format_expression(tensor.dims, {})}, {tensor.dtype!r})"
        declared.append(f"{names[tensor.name]} = relax.Var({tensor.name!r}, {kind})")
    texts = {
        t.name: f"np.load(SCRIPT_DIRECTORY / {Path(t.file).name!r}).astype({t.dtype!r})"
        if t.file
        else (_format_similar_array if is_measured else _format_array)(data[t.name])
        for t in case.tensors
    }
    expected, (relative, absolute) = [], _MODEL_TOLERANCE
    if case.tolerance:
        relative, absolute = case.tolerance["rtol"], case.tolerance["atol"]
    if module:
        outputs = map(module.expected.get, range(max(module.expected, default=-1) + 1))
        expected = ["None" if output is None else _format_array(output) for output in outputs]
    if case.is_graph:
        reference = make_graph_reference(case, data)
        relative, absolute = np.max(
            ExpectedOutputs(reference, data, tolerance=case.tolerance).tolerances, axis=0
        )
        expected = [] if is_measured else list(map(_format_array, reference(None)))
    return _TEMPLATES.get_template("reproduce.py.jinja").render(
        check=check,
        is_measured=is_measured,
        version=version,
        variant=result.variant,
        is_tuned=result.variant.schedule is Schedule.TUNED,
        has_non_finite_data=has_non_finite_data(case),
        data={names[name]: text for name, text in texts.items()},
        model=table.get("model"),
        module_source=module and module.source,
        frontend=dict(case.frontend),
        symbols=case.dynamic,
        tensors=declared,
        inputs=[names[tensor.name] for tensor in case.inputs],
        attrs=dict(case.attrs),
        lines=_format_builder_calls(case, names) if case.is_graph else [],
        target=repr(dict(settings.target)) if settings.target else _HOST_TARGET,
        context={**case.context, "config": dict(case.config)},
        passes=list(map(_format_pass, case.passes)),
        pipeline=table.get("pipeline"),
        copies=[kernel.name for kernel in result.launches if kernel.role is Role.COPY],
        expected=expected,
        relative=f"{relative:.2g}",
        absolute=f"{absolute:.2g}",
    )
