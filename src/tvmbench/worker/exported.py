"""Describe, run and extract subgraphs from a `torch.export` program."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from tvmbench.model.captured import ModelInputs
from tvmbench.model.case import Tensor
from tvmbench.model.errors import InvalidCase
from tvmbench.model.graph import Arithmetic, Symbol

_VIEW_OPERATORS = (
    "view",
    "reshape",
    "unsqueeze",
    "squeeze",
    "expand",
    "to",
    "flatten",
    "slice",
    "select",
)


def to_torch_tensor(array: npt.NDArray[Any]) -> Any:
    """Copy `array` to a tensor through an integer view, since PyTorch can't read ml_dtypes."""
    torch = sys.modules["torch"]
    bits = torch.from_numpy(np.array(array).view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def to_numpy_array(tensor: Any) -> npt.NDArray[Any]:
    torch = sys.modules["torch"]
    bits = tensor.detach().contiguous().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return np.array(bits.numpy()).view(str(tensor.dtype).removeprefix("torch."))


def _fill_inputs(program: Any, tensors: Iterable[Any]) -> list[Any]:
    """Return the flat inputs of `program`, with `tensors` in place of the placeholders."""
    remaining = iter(tensors)
    return [next(remaining) if is_tensor(entry) else entry for entry in get_user_inputs(program)]


def build_call_arguments(program: Any, tensors: Iterable[Any]) -> Any:
    """Return the positional and keyword arguments of `program`, filled in from `tensors`."""
    pytree = sys.modules["torch"].utils._pytree
    return pytree.tree_unflatten(_fill_inputs(program, tensors), program.call_spec.in_spec)


def flatten_to_arrays(result: Any) -> list[npt.NDArray[Any]]:
    torch = sys.modules["torch"]
    leaves = torch.utils._pytree.tree_leaves(result)
    return [to_numpy_array(torch.as_tensor(leaf)) for leaf in leaves if leaf is not None]


def run_exported_program(
    program: Any,
    arrays: Sequence[npt.NDArray[Any]],
    map_weight: Callable[[npt.NDArray[Any]], npt.NDArray[Any]] | None = None,
) -> list[npt.NDArray[Any]]:
    """Run `program`, with `map_weight` applied to a copy of each of its parameters."""
    torch, module = sys.modules["torch"], program.module()
    positional, keywords = build_call_arguments(program, map(to_torch_tensor, arrays))
    with torch.no_grad():
        if not map_weight:
            return flatten_to_arrays(module(*positional, **keywords))
        weights = {
            name: to_torch_tensor(map_weight(to_numpy_array(x)))
            for name, x in module.named_parameters()
        }
        return flatten_to_arrays(
            torch.func.functional_call(module, weights, tuple(positional), keywords)
        )


def is_tensor(entry: Any) -> bool:
    return hasattr(entry, "meta")


def get_user_inputs(program: Any) -> list[Any]:
    """Return the placeholder node of each tensor input, and the value of each other input."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    entries = program.graph_signature.user_inputs
    return [nodes.get(entry, entry) if isinstance(entry, str) else entry for entry in entries]


def get_example_inputs(program: Any) -> list[npt.NDArray[Any]]:
    leaves = sys.modules["torch"].utils._pytree.tree_leaves(program.example_inputs)
    return [to_numpy_array(leaf) for leaf in leaves if hasattr(leaf, "detach")]


def _convert_size(expression: Any, names: Mapping[Any, str]) -> Any:
    """Convert a SymPy `expression` to a case's size expression. `names` maps symbols to names."""
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return Symbol(names[expression])
    operands = [_convert_size(operand, names) for operand in expression.args]
    return functools.reduce(
        functools.partial(Arithmetic, "+" if expression.is_Add else "*"), operands
    )


def _choose_second_size(size: int, bounds: Any) -> int:
    """Return a size other than `size` within `bounds`, preferably odd, or `size` if none fits."""
    low, high = (2, math.inf) if bounds is None else (int(bounds.lower), float(bounds.upper))
    return next(
        (n for n in (size * 3 // 4 | 1, size + 1, size - 1) if n != size and low <= n <= high), size
    )


def _infer_index_range(node: Any) -> tuple[int, int] | None:
    """Return the index range that is valid wherever `node` or a view of it is used as an index."""
    ranges = []
    for user in node.users:
        name, operands = str(user.target).split(".")[1:2], user.args
        if name and name[0] in _VIEW_OPERATORS:
            ranges.append(_infer_index_range(user))
        elif name == ["embedding"] and operands[1] is node:
            ranges.append((0, int(operands[0].meta["val"].shape[0]) - 1))
        elif name in (["index_select"], ["gather"]) and operands[2] is node:
            size = operands[0].meta["val"].shape[operands[1]]
            ranges.append((0, size - 1 if type(size) is int else 1))
        elif name == ["index"] and node in operands[1]:
            size = operands[0].meta["val"].shape[operands[1].index(node)]
            ranges.append((-size, size - 1) if type(size) is int else (-2, 1))
    known = list(filter(None, ranges))
    return (max(low for low, _ in known), min(high for _, high in known)) if known else None


def describe_inputs(program: Any) -> ModelInputs:
    """Return the inputs at the example's sizes, with a second set of sizes if any is dynamic."""
    import sympy

    nodes, examples = list(filter(is_tensor, get_user_inputs(program))), get_example_inputs(program)
    if len(examples) != len(nodes):
        raise InvalidCase("the exported program has no example inputs; specify the case's 'inputs'")
    names, sizes, tensors = dict[Any, str](), dict[Any, int](), []
    for node, example in zip(nodes, examples, strict=True):
        shape = node.meta["val"].shape
        dims = [sympy.Integer(dim) if type(dim) is int else dim.node.expr for dim in shape]
        for axis, (dim, size) in enumerate(zip(dims, example.shape, strict=True)):
            for symbol in dim.free_symbols - names.keys():
                names[symbol] = f"{node.name}_{axis}"
                sizes[symbol] = int(sympy.solve(dim.subs(sizes) - size, symbol)[0])
        tensor = Tensor(
            node.name,
            example.dtype.name,
            example.shape,
            tuple(_convert_size(d, names) for d in dims),
        )
        if example.dtype.kind in "iu" and example.size:
            example_range = int(example.min()), int(example.max())
            tensor = replace(tensor, range=_infer_index_range(node) or example_range)
        tensors.append(tensor)
    bounds = {str(symbol): constraint for symbol, constraint in program.range_constraints.items()}
    first = {names[symbol]: size for symbol, size in sizes.items()}
    second = {names[s]: _choose_second_size(size, bounds.get(str(s))) for s, size in sizes.items()}
    return ModelInputs(tuple(tensors), [first] if first == second else [first, second])


class SubgraphExtractor:
    """Extracts a contiguous range of the operators that depend on a program's inputs."""

    def __init__(self, program: Any, arrays: Sequence[npt.NDArray[Any]]) -> None:
        torch = sys.modules["torch"]
        self._module = program.module(check_guards=False)
        interpreter = torch.fx.Interpreter(self._module, garbage_collect_values=False)
        leaves = _fill_inputs(program, map(to_torch_tensor, arrays))
        with torch.no_grad():
            interpreter.run(*leaves, enable_io_processing=False)
        self._values, self._input_dependent = interpreter.env, set[Any]()
        self._operators = []
        for node in self._module.graph.nodes:
            operands = set(node.all_input_nodes)
            depends_on_input = node.op == "placeholder" or operands & self._input_dependent
            value = self._values.get(node)
            if depends_on_input and node.op != "output" and _contains_tensors(value):
                self._input_dependent.add(node)
                if node.op != "placeholder" and isinstance(value, torch.Tensor):
                    self._operators.append(node)

    def list_operator_names(self) -> list[str]:
        """Return the operators' names. A multi-output operator is listed once for each output."""
        producers = (n.args[0] if n.target is operator.getitem else n for n in self._operators)
        return [str(producer.target) for producer in producers]

    def extract_subgraph(
        self, start: int, stop: int, file: str
    ) -> tuple[ModelInputs, list[npt.NDArray[Any]]]:
        """Save operators `start:stop` to `file`, and return the new inputs and their values."""
        torch, selected = sys.modules["torch"], self._operators[start:stop]
        graph, copies, input_nodes = torch.fx.Graph(), dict[Any, Any](), list[Any]()

        def copy_node(node: Any) -> Any:
            if node in copies:
                return copies[node]
            value = self._values[node]
            is_external = node in self._input_dependent and node not in selected
            if is_external and isinstance(value, torch.Tensor):
                first_operator = next(n for n in graph.nodes if n.op != "placeholder")
                with graph.inserting_before(first_operator):
                    copies[node] = graph.placeholder(f"input_{len(input_nodes)}")
                input_nodes.append(node)
            else:
                copies[node] = (
                    value if node.op == "placeholder" else graph.node_copy(node, copy_node)
                )
            return copies[node]

        output_node = graph.output(())
        with graph.inserting_before(output_node):
            for node in selected:
                copy_node(node)
        output_node.args = (
            tuple(copies[n] for n in selected if n is selected[-1] or {*n.users} - {*copies}),
        )
        examples = tuple(self._values[node].clone() for node in input_nodes)
        shapes = [enumerate(node.meta["val"].shape) for node in input_nodes]
        dynamic = [{a: torch.export.Dim.AUTO for a, n in s if type(n) is not int} for s in shapes]
        subgraph_module = torch.fx.GraphModule(self._module, graph)
        program = torch.export.export(subgraph_module, examples, dynamic_shapes=tuple(dynamic))
        torch.export.save(program, file)
        return describe_inputs(program), list(map(to_numpy_array, examples))


def _contains_tensors(value: Any) -> bool:
    return any(
        hasattr(leaf, "detach") for leaf in (value if isinstance(value, tuple | list) else [value])
    )
