"""A case: a program, its input data, and the expectations on the compiled code."""

import hashlib
import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvmbench.model.file_dependencies import hash_file, list_code_and_data, list_external_data
from tvmbench.model.graph import Call, Graph, serialize_argument
from tvmbench.model.variant import VARIANTS, Target, Variant

MAX_TENSOR_BYTES = 2**31
NARROW_FLOATS = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
"""The floating-point dtypes that NumPy supports only through ml_dtypes."""
DTYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
    *NARROW_FLOATS,
)
RELATIONS: Mapping[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "has": operator.contains,
    "lacks": lambda names, name: name not in names,
}


def is_case_file_name(file: Path) -> bool:
    return file.suffix.lower() == ".toml" and not file.name.startswith((".", "pyproject.toml"))


@dataclass(frozen=True)
class Tensor:
    """The type and the data source of an input or a weight."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    dims: tuple[Any, ...]
    """The shape as it is compiled, with symbols for the dynamic dimensions."""
    values: tuple[float, ...] | None = None
    range: tuple[float, float] | None = None
    file: str | None = None
    packed: bool = False
    """Whether the tensor is declared as int4. NumPy has no int4, so `dtype` is then int8."""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_default(self) -> bool:
        """Whether the case gives no values, range or file, so that tvmbench chooses the data."""
        return self.values is None and self.range is None and self.file is None

    @property
    def declared_dtype(self) -> str:
        return "int4" if self.packed else self.dtype


@dataclass(frozen=True)
class RowFilter:
    """A filter on variants. `axes` maps an axis name to its allowed values."""

    axes: Mapping[str, tuple[Any, ...]]

    def matches(self, variant: Variant) -> bool:
        return all(variant.axes[axis] in values for axis, values in self.axes.items())


@dataclass(frozen=True)
class Expectation:
    """A condition on one metric, from an `expect` row."""

    metric: str
    relation: str
    value: Any
    where: RowFilter
    filter_keys: tuple[str, ...] = ()
    """The row's variant axes and parameters, sorted."""
    row: int = -1
    """The row's index in the table's `expect` list, or -1 for a default expectation."""

    def is_satisfied_by(self, actual: Any) -> bool:
        return RELATIONS[self.relation](actual, self.value)

    def __str__(self) -> str:
        prefixes = {"==": "", "has": "a list with ", "lacks": "a list without "}
        return f"{prefixes.get(self.relation, self.relation)}{self.value!r}"


@dataclass(frozen=True)
class KnownFailure:
    """A known defect of TVM. `row` is its index in the table's `known` list."""

    row: int
    fails: tuple[str, ...]
    seen: Mapping[str, Any]
    """Maps a metric to its observed value, or a check to substrings of its `Finding.symptom`."""
    releases: tuple[str, ...]
    """The version ranges in which the defect occurs. If empty, it occurs in every release."""
    why: str
    strict: bool
    where: RowFilter


@dataclass(frozen=True)
class Case:
    id: str
    file: str
    table: str
    about: str
    source: str
    tags: tuple[str, ...]
    text: str
    """The source text of the graph."""
    params: Mapping[str, Any]
    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    graph: Graph
    dynamic: Mapping[str, int]
    passes: tuple[Call, ...]
    config: Mapping[str, Any]
    only: RowFilter
    expect: tuple[Expectation, ...]
    known: tuple[KnownFailure, ...]
    fail_on: tuple[str, ...] | None
    fail_above: float | None
    model: str | None = None
    """An .onnx or a .pt2 file, which is compiled instead of a graph."""
    frontend: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments for the frontend that converts the model."""
    module: str | None = None
    """`FILE:FUNCTION` of a function that builds an IRModule from `params`, instead of a graph."""
    reference: str | None = None
    """`FILE:FUNCTION` of a function that computes the expected outputs, or an .npz file of them."""
    pipeline: str | None = None
    """`FILE:FUNCTION` of a pipeline that replaces TVM's default."""
    target: Mapping[str, Any] | None = None
    """The TVM target options, or None for the host."""
    context: Mapping[str, Any] = field(default_factory=dict)
    """The PassContext's arguments other than `config`."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """The attributes of a graph's function."""
    tolerance: Mapping[str, float] = field(default_factory=dict)
    """`rtol` and `atol`, which replace the calibrated tolerance. It is empty by default."""

    @property
    def is_graph(self) -> bool:
        return not (self.model or self.module)

    @property
    def runs_code(self) -> bool:
        """Whether checking the case runs the user's Python."""
        is_pickled = (self.model or "").lower().endswith(".pt2")
        return bool(self.module or self.reference or self.pipeline or is_pickled)

    def filter_variants(self, selected: Sequence[Variant]) -> list[Variant]:
        """Return the variants in `selected` that the case's `only` filter allows.

        If the case has a CUDA `target` and `selected` has no CUDA variant, the CUDA variants with
        the same fusion and schedule are used instead.
        """
        if self.target and self.target["kind"] == "cuda":
            builds = {variant.build[1:] for variant in selected}
            baselines = [v for v in VARIANTS if v == v.baseline and v.build[1:] in builds]
            selected = _filter_cuda_variants(selected) or _filter_cuda_variants(baselines)
        return [variant for variant in selected if self.only.matches(variant)]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs + self.weights

    def compute_digest(self) -> str:
        """Return a hash of the program and its data, but not of descriptions or expectations.

        ASV benchmark versions include it, so it must not depend on class or field names.
        """
        components: tuple[Any, ...] = (
            [
                [_compute_tensor_key(tensor) for tensor in group]
                for group in (self.inputs, self.weights)
            ],
            [serialize_argument(call) for call in (*self.graph.steps.values(), *self.passes)],
            serialize_argument(self.graph.output),
            dict(self.dynamic),
            dict(self.config),
        )
        if self.model:
            components += tuple(map(hash_file, [Path(self.model), *list_external_data(self.model)]))
        optional_components = {
            "frontend": self.frontend,
            "target": self.target,
            "context": self.context,
            "attrs": self.attrs,
            "params": self.module and {k: v for k, v in self.params.items() if k != "id"},
            "module": self.module and _compute_function_key(self.module),
            "pipeline": self.pipeline and _compute_function_key(self.pipeline),
        }
        components += tuple({key: value} for key, value in optional_components.items() if value)
        text = json.dumps(components, sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def _filter_cuda_variants(variants: Sequence[Variant]) -> list[Variant]:
    return [variant for variant in variants if variant.target is Target.CUDA]


def _compute_function_key(function: str) -> list[str]:
    file, _, name = function.rpartition(":")
    return [name, *map(hash_file, list_code_and_data(Path(file)))]


def _compute_tensor_key(tensor: Tensor) -> list[Any]:
    content = tensor.file and hash_file(tensor.file)
    dims = serialize_argument(tensor.dims)
    return [tensor.name, tensor.declared_dtype, dims, tensor.values, tensor.range, content]
