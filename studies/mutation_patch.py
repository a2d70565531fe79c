"""A patch for TVM: `relax.transform.Mutate(kind, seed)` injects one fault into a scheduled kernel.

The kernel is edited in TVM's JSON form, a list of nodes whose fields are indices into that list.
Each `kind` is a function below that yields the candidate edits.
"""

import json
import random
from collections.abc import Callable, Iterator
from typing import Any

import tvm
from tvm import relax, tirx

Nodes = list[dict[str, Any]]
Edit = tuple[int, dict[str, Any]]
"""An index into `Nodes`, and the replacement for that node."""
_attach_global_symbol = relax.transform.AttachGlobalSymbol
_OTHER_OPERATOR = {
    **{"Add": "Sub", "Sub": "Add", "Mul": "Add", "Div": "Mul", "Max": "Min", "Min": "Max"},
    **{"FloorDiv": "FloorMod", "FloorMod": "FloorDiv", "And": "Or", "Or": "And"},
    **{"LT": "LE", "LE": "LT", "GT": "GE", "GE": "GT", "EQ": "NE"},
}


def _find_nodes(nodes: Nodes, *kinds: str) -> list[tuple[int, Any]]:
    indexed_nodes = enumerate(nodes)
    return [
        (node_index, node["data"])
        for node_index, node in indexed_nodes
        if node["type"].split(".")[-1] in kinds
    ]


def _replace_fields(nodes: Nodes, node_index: int, **fields: Any) -> Edit:
    return node_index, {
        "type": nodes[node_index]["type"],
        "data": nodes[node_index]["data"] | fields,
    }


def _append_node(nodes: Nodes, kind: str, data: Any) -> int:
    nodes.append({"type": kind, "data": data})
    return len(nodes) - 1


def _get_dtype(nodes: Nodes, node_index: int) -> str:
    return str(nodes[nodes[node_index]["data"]["ty"]]["data"]["dtype"])


def _append_binary_node(nodes: Nodes, node_index: int, operator: str, number: float) -> int:
    """Append the expression `nodes[node_index] <operator> number`, and return its index."""
    common = {"span": 0, "ty": nodes[node_index]["data"]["ty"]}
    if _get_dtype(nodes, node_index).startswith("float"):
        other = _append_node(nodes, "ir.FloatImm", common | {"value": float(number)})
    else:
        other = _append_node(
            nodes, "ir.IntImm", common | {"value": _append_node(nodes, "int", int(number))}
        )
    return _append_node(nodes, f"prim.{operator}", common | {"a": node_index, "b": other})


def replace_operator(nodes: Nodes) -> Iterator[Edit]:
    for node_index, data in _find_nodes(nodes, *_OTHER_OPERATOR):
        package, _, name = nodes[node_index]["type"].rpartition(".")
        yield node_index, {"type": f"{package}.{_OTHER_OPERATOR[name]}", "data": data}


def swap_operands(nodes: Nodes) -> Iterator[Edit]:
    for node_index, data in _find_nodes(nodes, "Sub", "Div", "LT", "LE"):
        yield _replace_fields(nodes, node_index, a=data["b"], b=data["a"])


def scale_constant(nodes: Nodes) -> Iterator[Edit]:
    for node_index, data in _find_nodes(nodes, "FloatImm"):
        yield _replace_fields(nodes, node_index, value=data["value"] * 1.01 or 0.01)


def scale_stored_value(nodes: Nodes) -> Iterator[Edit]:
    for node_index, data in _find_nodes(nodes, "BufferStore"):
        if _get_dtype(nodes, data["value"]) == "float32":
            yield _replace_fields(
                nodes, node_index, value=_append_binary_node(nodes, data["value"], "Mul", 1.001)
            )


def _shift_indices(nodes: Nodes, kind: str) -> Iterator[Edit]:
    for node_index, data in _find_nodes(nodes, kind):
        indices = nodes[data["indices"]]["data"]
        for axis, index in enumerate(indices):
            if _get_dtype(nodes, index) in ("int32", "int64"):
                moved = [
                    *indices[:axis],
                    _append_binary_node(nodes, index, "Add", 1),
                    *indices[axis + 1 :],
                ]
                yield _replace_fields(
                    nodes, node_index, indices=_append_node(nodes, "ffi.Array", moved)
                )


def shift_load_index(nodes: Nodes) -> Iterator[Edit]:
    return _shift_indices(nodes, "TensorLoad")


def shift_store_index(nodes: Nodes) -> Iterator[Edit]:
    return _shift_indices(nodes, "BufferStore")


def swap_indices(nodes: Nodes) -> Iterator[Edit]:
    for node_index, data in _find_nodes(nodes, "TensorLoad"):
        if len(indices := nodes[data["indices"]]["data"]) > 1:
            *others, row, column = indices
            yield _replace_fields(
                nodes, node_index, indices=_append_node(nodes, "ffi.Array", [*others, column, row])
            )


def shrink_loop(nodes: Nodes) -> Iterator[Edit]:
    for node_index, data in _find_nodes(nodes, "For"):
        if data["kind"] != tirx.ForKind.VECTORIZED:
            yield _replace_fields(
                nodes, node_index, extent=_append_binary_node(nodes, data["extent"], "Sub", 1)
            )


def extend_loop(nodes: Nodes) -> Iterator[Edit]:
    for node_index, data in _find_nodes(nodes, "For"):
        if data["kind"] != tirx.ForKind.VECTORIZED:
            yield _replace_fields(
                nodes, node_index, extent=_append_binary_node(nodes, data["extent"], "Add", 1)
            )


def drop_statement(nodes: Nodes) -> Iterator[Edit]:
    for node_index, data in _find_nodes(nodes, "BufferStore"):
        yield node_index, {"type": "tirx.Evaluate", "data": {"span": 0, "value": data["value"]}}


def parallelize_loop(nodes: Nodes) -> Iterator[Edit]:
    loops = _find_nodes(nodes, "For")
    if all(data["kind"] == tirx.ForKind.SERIAL for _, data in loops):
        for node_index, _ in loops:
            yield _replace_fields(nodes, node_index, kind=int(tirx.ForKind.PARALLEL))


def _mutate_kernel(module: Any, edits: Callable[[Nodes], Iterator[Edit]], seed: int) -> Any:
    rng, module = random.Random(seed), module.clone()
    kernels = sorted(module.functions_items(), key=lambda item: item[0].name_hint)
    for name, function in rng.sample(kernels, len(kernels)):
        if isinstance(function, tirx.PrimFunc) and "tirx.is_host_func" not in function.attrs:
            graph = json.loads(tvm.ir.save_json(function))
            if options := list(edits(graph["nodes"])):
                node_index, graph["nodes"][node_index] = rng.choice(options)
                module[name] = tvm.ir.load_json(json.dumps(graph))
                return module
    raise LookupError(f"no kernel has a node that {edits.__name__} applies to")


def _schedule_mutation(kind: str, seed: int) -> Any:
    """Inject the fault before the pipeline's last pass, so that GPU emulation also includes it."""

    def mutate_module(module: Any, _: Any) -> Any:
        return _mutate_kernel(module, globals()[kind], seed)

    mutation = tvm.transform.module_pass(mutate_module, opt_level=0)
    relax.transform.AttachGlobalSymbol = lambda: tvm.transform.Sequential(
        [mutation, _attach_global_symbol()]
    )
    return tvm.transform.Sequential([])


relax.transform.Mutate = _schedule_mutation
