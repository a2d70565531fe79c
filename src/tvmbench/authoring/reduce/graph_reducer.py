"""Greedily shrinks a failing graph, one change at a time, while the failure is preserved."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from tvmbench.authoring.case_serializer import count_elements, inline_values
from tvmbench.model.case import Case, Tensor
from tvmbench.model.errors import InvalidCase
from tvmbench.model.graph import Call, Graph, Ref, find_references, map_leaves, resolve
from tvmbench.reference.case_data import make_case_data
from tvmbench.reference.data import make_data
from tvmbench.reference.evaluate import evaluate_steps, to_declared_dtypes
from tvmbench.reference.validation import validate_case

MAX_INLINE_VALUES = 20_000
"""The largest tensor, in elements, whose values are written out in a case file."""
_OPTIONS = "config", "context", "attrs"


def _replace_graph(case: Case, steps: Mapping[str, Call], output: Any, *inputs: Tensor) -> Case:
    """Return `case` with `steps`, `output` and additional `inputs`, after dead code elimination."""
    needed = {ref.name for ref in find_references(output)}
    for name in reversed(list(steps)):
        needed |= {ref.name for ref in find_references(steps[name])} if name in needed else set()
    used_inputs = tuple(tensor for tensor in (*case.inputs, *inputs) if tensor.name in needed)
    symbols = {getattr(dim, "name", None) for tensor in used_inputs for dim in tensor.dims}
    return replace(
        case,
        graph=Graph({name: call for name, call in steps.items() if name in needed}, output),
        inputs=used_inputs,
        weights=tuple(tensor for tensor in case.weights if tensor.name in needed),
        dynamic={name: size for name, size in case.dynamic.items() if name in symbols},
    )


def map_tensors(case: Case, convert: Callable[[Tensor], Tensor]) -> Case:
    """Return `case` with `convert` applied to each of its inputs and weights."""
    inputs, weights = tuple(map(convert, case.inputs)), tuple(map(convert, case.weights))
    return replace(case, inputs=inputs, weights=weights)


def _substitute_reference(case: Case, old: Ref, new: Ref, *inputs: Tensor) -> Case:
    def substitute(value: Any) -> Any:
        return map_leaves(value, lambda item: new if item == old else item)

    return _replace_graph(
        case, substitute(dict(case.graph.steps)), substitute(case.graph.output), *inputs
    )


def _remove_operators(case: Case) -> Iterator[Case]:
    steps = case.graph.steps
    scope = evaluate_steps(case, make_case_data(case))
    used = [
        ref
        for ref in dict.fromkeys(find_references((*steps.values(), case.graph.output)))
        if ref.name in steps
    ]
    arrays = {
        ref: to_declared_dtypes(resolve(ref, scope))
        for ref in find_references((*steps.values(), *used))
    }
    used_names = {tensor.name for tensor in case.tensors}
    new_name = next(name for n in itertools.count() if (name := f"x{n}") not in used_names)
    for ref in dict.fromkeys([*used, *map(Ref, steps)]):  # an unused step can also fail
        yield _replace_graph(case, steps, ref)
    for ref in used:
        if len(arrays[ref]) == 1:
            (array,) = arrays[ref]
            new_input = Tensor(new_name, array.dtype.name, array.shape, array.shape)
            yield _substitute_reference(case, ref, Ref(new_name), new_input)
            if array.size <= MAX_INLINE_VALUES:
                yield _substitute_reference(
                    case, ref, Ref(new_name), inline_values(new_input, array)
                )
            for operand in find_references(steps[ref.name]):
                yield _substitute_reference(case, ref, operand)
    for index in range(len(case.passes)):
        yield replace(case, passes=case.passes[:index] + case.passes[index + 1 :])
    for key in _OPTIONS:
        for option in (options := getattr(case, key)):
            changes: dict[str, Any] = {key: {k: v for k, v in options.items() if k != option}}
            yield replace(case, **changes)


def _shrink_axes(case: Case, axes: Collection[tuple[str, int]], size: int) -> Case:
    """Shrink `axes`, each a tensor name and an axis index, to `size`.

    Explicit values are cropped to a window that contains the element of largest magnitude.
    """

    def shrink(tensor: Tensor) -> Tensor:
        shape = tuple(size if (tensor.name, i) in axes else n for i, n in enumerate(tensor.shape))
        dims = (n if type(dim) is int else dim for n, dim in zip(shape, tensor.dims, strict=True))
        smaller = replace(tensor, shape=shape, dims=tuple(dims))
        if not tensor.values:
            return smaller
        data = make_data(tensor)
        peak_index = np.unravel_index(np.argmax(np.abs(data.astype(float))), data.shape)
        starts = np.minimum(peak_index, np.subtract(data.shape, shape))
        return inline_values(smaller, data[tuple(map(slice, starts, starts + shape, strict=True))])

    case = map_tensors(case, shrink)
    sizes = {
        dim.name: dim_size
        for tensor in case.inputs
        for dim, dim_size in zip(tensor.dims, tensor.shape, strict=True)
        if hasattr(dim, "name")
    }
    return replace(case, dynamic=sizes)


def _replace_integer_arguments(case: Case, old: int, new: int) -> Case:
    steps = map_leaves(dict(case.graph.steps), lambda x: new if type(x) is int and x == old else x)
    return replace(case, graph=replace(case.graph, steps=steps))


def _shrink_dimensions(case: Case) -> Iterator[Case]:
    """Yield copies of `case` with smaller dimensions.

    Equal sizes usually must shrink together, and may also appear in operator arguments.
    """
    for old in {size for tensor in case.tensors for size in tensor.shape}:
        axes = [(t.name, axis) for t in case.tensors for axis, n in enumerate(t.shape) if n == old]
        for new in {size for size in (1, 2, 3, old // 2, old * 3 // 4) if 0 < size < old}:
            yield (smaller := _shrink_axes(case, axes, new))
            yield _replace_integer_arguments(smaller, old, new)
            for name, axis in axes:
                # NumPy accepts a size of 1 by broadcasting, where Relax may not. So try size 1
                # only for an axis that can also grow independently of the others.
                grown = (_extend_axis(case, name, axis, size) for size in (old + 1, 2 * old))
                if new > 1 or any(map(_is_valid, grown)):
                    yield _shrink_axes(case, [(name, axis)], new)


def _extend_axis(case: Case, name: str, axis: int, size: int) -> Case:
    def extend(tensor: Tensor) -> Tensor:
        shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
        return replace(tensor, shape=shape, dims=shape, values=None)

    return map_tensors(case, lambda tensor: extend(tensor) if tensor.name == name else tensor)


def _remove_explicit_values(case: Case) -> Iterator[Case]:
    for tensor in case.inputs:
        if tensor.values:
            inputs = (replace(t, values=None) if t is tensor else t for t in case.inputs)
            yield replace(case, inputs=tuple(inputs))


def _compute_size(case: Case) -> tuple[int, ...]:
    explicit_value_count = sum(len(tensor.values or ()) for tensor in case.inputs)
    return (
        len(case.graph.steps),
        len(case.graph.outputs),
        len(case.passes) + sum(len(getattr(case, key)) for key in _OPTIONS),
        count_elements(case),
        explicit_value_count,
    )


def _is_valid(case: Case) -> bool:
    with contextlib.suppress(InvalidCase, KeyError):
        validate_case(case)
        return all(ref.name in case.graph.steps for ref in case.graph.outputs)
    return False


def inline_data_files(case: Case) -> Case:
    """Return `case` with its data files replaced by explicit values."""

    def inline(tensor: Tensor) -> Tensor:
        if tensor.file and tensor.size > MAX_INLINE_VALUES:
            raise InvalidCase(
                f"{tensor.name}'s file has more than the limit of {MAX_INLINE_VALUES:,} values"
            )
        return inline_values(tensor, make_data(tensor)) if tensor.file else tensor

    return map_tensors(case, inline)


def shrink_graph(case: Case, is_failing: Callable[[Case], bool], thread_count: int) -> Case:
    """Shrink `case` while `is_failing` is true. Candidates run in parallel, smallest first."""
    tried: set[str] = set()

    def is_new(candidate: Case) -> bool:
        before = len(tried)
        tried.add(candidate.compute_digest())
        return len(tried) > before

    with ThreadPoolExecutor(thread_count) as pool:
        while True:
            smaller = (
                candidate
                for propose in (_remove_operators, _shrink_dimensions, _remove_explicit_values)
                for candidate in sorted(propose(case), key=_compute_size)
                if _compute_size(candidate) < _compute_size(case)
                and is_new(candidate)
                and _is_valid(candidate)
            )
            while batch := list(itertools.islice(smaller, thread_count)):
                if failing := list(itertools.compress(batch, list(pool.map(is_failing, batch)))):
                    tried.difference_update(
                        failing_case.compute_digest() for failing_case in failing
                    )
                    case = failing[0]
                    break
            else:
                return case
