"""Parses the tensor declarations in `inputs` and `weights`."""

import keyword
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvmbench.case.expressions import parse_type
from tvmbench.case.schema import TensorTable
from tvmbench.model.case import MAX_TENSOR_BYTES, NARROW_FLOATS, Tensor
from tvmbench.model.errors import InvalidCase
from tvmbench.model.graph import Call, Graph, Ref, find_references, resolve
from tvmbench.model.tensor_files import get_float_limits, is_float

MAX_RANK = 16
_INT4_RANGE = -8, 7


def parse_tensor(
    name: str,
    table: TensorTable,
    names: Mapping[str, Any],
    sizes: Mapping[str, int],
    directory: Path,
) -> Tensor:
    """Parse the declaration `table` of the tensor `name`.

    `names` is the row of `params`, with a `Symbol` for each dynamic dimension. `sizes` has the
    values of those symbols.
    """
    if not name.isidentifier() or keyword.iskeyword(name):
        raise InvalidCase(f"{name!r} can't be used as a name in the graph")
    dtype, dims = parse_type(table.type, names)
    if dtype != "int4":
        return _build_tensor(name, table, dtype, dims, tuple(resolve(dims, sizes)), directory)
    tensor = _build_tensor(name, table, "int8", dims, tuple(resolve(dims, sizes)), directory)
    values = np.load(tensor.file) if tensor.file else np.array(tensor.values or tensor.range or ())
    if ((values < _INT4_RANGE[0]) | (values > _INT4_RANGE[1])).any():
        raise InvalidCase(f"int4 values must be from {_INT4_RANGE[0]} to {_INT4_RANGE[1]}")
    return replace(tensor, packed=True, range=tensor.range or _INT4_RANGE)


def _build_tensor(
    name: str, table: TensorTable, dtype: str, dims: Any, shape: tuple[int, ...], directory: Path
) -> Tensor:
    if not all(type(size) is int and size >= 0 for size in shape):
        raise InvalidCase(f"dimensions must be non-negative integers, got {list(shape)}")
    if len(shape) > MAX_RANK:
        raise InvalidCase(f"{name!r} has more than the limit of {MAX_RANK} dimensions")
    if math.prod(max(size, 1) for size in shape) * np.dtype(dtype).itemsize > MAX_TENSOR_BYTES:
        raise InvalidCase(f"{name!r} is larger than the limit of {MAX_TENSOR_BYTES >> 30} GiB")
    if len(table.model_fields_set) > 2:
        raise InvalidCase("give only one of 'values', 'range' and 'file'")

    if table.values is not None:
        if len(table.values) != math.prod(shape):
            count = f"{math.prod(shape)} values, not {len(table.values)}"
            raise InvalidCase(f"{dtype}{list(shape)} needs {count}", "values")
        _check_representable(table.values, dtype, "values")
        return Tensor(name, dtype, shape, dims, values=tuple(table.values))
    if table.range is not None:
        low, high = table.range
        if not (low <= high and math.isfinite(high - low)):
            raise InvalidCase(
                f"'range' must be [low, high] with finite low <= high, got {table.range}", "range"
            )
        _check_representable(table.range, dtype, "range")
        return Tensor(name, dtype, shape, dims, range=(low, high))
    if table.file is not None:
        return Tensor(
            name, dtype, shape, dims, file=_resolve_data_file(directory, table.file, dtype, shape)
        )
    return Tensor(name, dtype, shape, dims)


def _check_representable(values: list[Any], dtype: str, key: str) -> None:
    for value in values:
        if is_float(dtype):
            fits = not math.isfinite(value) or abs(value) <= float(get_float_limits(dtype).max)
        else:
            low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            fits = low <= value <= high and value == int(value)
        if not fits:
            raise InvalidCase(f"{value} does not fit {dtype}", key)


def resolve_inside_directory(directory: Path, name: str, key: str) -> Path:
    """Return the absolute path of `name`, or raise `InvalidCase` if it is outside `directory`."""
    if not (path := (directory / name).resolve()).is_relative_to(directory.resolve()):
        raise InvalidCase(f"{name!r} is outside the case file's directory", key)
    return path


def _resolve_data_file(directory: Path, name: str, dtype: str, shape: tuple[int, ...]) -> str:
    path = resolve_inside_directory(directory, name, "file")
    try:
        data = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InvalidCase(f"can't read {name!r} as a .npy file: {error}", "file") from None
    stored = "float32" if dtype in NARROW_FLOATS else dtype  # .npy has no narrow floats
    if (data.dtype.name, data.shape) != (stored, shape):
        actual_type = f"{data.dtype.name}{list(data.shape)}"
        raise InvalidCase(f"{name!r} holds {actual_type}, not {stored}{list(shape)}", "file")
    return str(path)


def check_packed(graph: Graph, tensors: Sequence[Tensor]) -> None:
    """Reject an operator that uses an int4 tensor without widening it, as NumPy has no int4."""
    packed = [Ref(tensor.name) for tensor in tensors if tensor.packed]
    if not packed:
        return
    for call in (*graph.steps.values(), Call("the output", graph.outputs, {})):
        widens = call.op == "astype" or "out_dtype" in call.kwargs
        if not widens and any(ref in packed for ref in find_references((call.args, call.kwargs))):
            message = "has an int4 operand, which requires astype or an operator with out_dtype="
            raise InvalidCase(f"{call.op} {message}", line=call.line or None)
