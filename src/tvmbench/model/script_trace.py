"""The calls of compiled programs and the array comparisons in one run of a report's script."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy.typing as npt

Array = npt.NDArray[Any]
Tolerance = tuple[float, float]
"""The relative and the absolute tolerance, as in `numpy.isclose`."""
CallId = tuple[tuple[int, int], int]
"""The `Event` (script line, TVM call index) that compiled a program, and a call's index."""
Site = tuple[int, int, int]
"""A comparison's line, the number of earlier comparisons on that line, and its tuple index."""


class RunMode(enum.Enum):
    CAPTURE = enum.auto()
    """Nothing is compiled, and outputs are zeros."""
    MARK = enum.auto()
    """Nothing is compiled, and outputs are marker values that identify them in a comparison."""
    MARK_INVERTED = enum.auto()
    """Like `MARK`, with the markers' sort order reversed, to distinguish indexing from sorting."""
    EXECUTE = enum.auto()
    """Programs are compiled and run, and assertions are enabled."""


class ComparisonKind(enum.IntEnum):
    """Sorted by how reliably the other operand is an expected value, most reliable first."""

    ASSERTION = enum.auto()
    PREDICATE = enum.auto()
    """A function such as `numpy.allclose`."""
    OPERATOR = enum.auto()
    """`-`, `==` or `!=`."""
    PRINT = enum.auto()
    """A single operand, printed under a name or a label such as `expected`."""


@dataclass(frozen=True)
class Comparison:
    kind: ComparisonKind
    operands: tuple[Array, ...]
    call_count: int
    """The number of calls of compiled programs that preceded it."""
    is_asserted: bool
    """Whether it is an assertion function, or is inside an `assert` statement."""
    tolerance: Tolerance | None = None
    checks_dtype: bool = False


@dataclass(frozen=True)
class ProgramCall:
    arguments: Sequence[Any]
    """The tensor arguments, before the call."""
    outputs: Sequence[Array]
    has_known_shapes: bool = True
    """False if the module does not state the shapes of `outputs`, which are then arbitrary."""


@dataclass(frozen=True)
class ScriptTrace:
    calls: Mapping[CallId, ProgramCall] = field(default_factory=dict)
    comparisons: Mapping[Site, Comparison] = field(default_factory=dict)
    failure: str | None = None
    """The first failed assertion or TVM error, in `RunMode.EXECUTE`."""
