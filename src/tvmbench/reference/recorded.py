"""Expected outputs that are stored in an .npz file, each with its own tolerance."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvmbench.model.result import Fault, Finding
from tvmbench.model.script_trace import Array, Tolerance
from tvmbench.model.tensor_files import widen_narrow_floats
from tvmbench.reference.evaluate import make_output_reference
from tvmbench.reference.intervals import Intervals, merge_output_findings
from tvmbench.reference.tolerance import ExpectedOutputs, Undecidable


def compute_rounding_tolerance(values: Array) -> Tolerance:
    """Return the tolerance for an output that another implementation computed as `values`."""
    return ExpectedOutputs(make_output_reference([values]), {}).tolerances[0]


def find_mismatches(actual: Array, expected: Array, tolerance: Tolerance) -> Array:
    """Return a boolean array that is true where `actual` is outside `tolerance`."""
    with np.errstate(all="ignore"):
        if not any(tolerance) and actual.dtype.kind != "f":  # float64 would round large integers
            return np.asarray(actual != expected)
        operands = actual.astype(np.float64), expected.astype(np.float64)
        return np.asarray(~np.isclose(*operands, *tolerance, equal_nan=True))


@dataclass(frozen=True)
class RecordedOutput:
    values: Array
    tolerance: Tolerance
    mask: Array | None = None
    """The elements to compare. None means all."""
    dtype: str | None = None
    """The dtype that the output must have. None accepts any."""

    def compare(self, name: str, actual: Array, source: str) -> Finding | None:
        expected_type = f"{self.dtype or actual.dtype}{list(self.values.shape)}"
        if (actual_type := f"{actual.dtype}{list(actual.shape)}") != expected_type:
            message = (
                f"{name} should be {expected_type} according to {source}, but is {actual_type}"
            )
            return Finding("values", message, kind=Fault.WRONG_TYPE)
        actual = widen_narrow_floats(actual)
        mismatches = find_mismatches(actual, self.values, self.tolerance)
        indices = np.flatnonzero(mismatches if self.mask is None else mismatches & self.mask)
        if not indices.size:
            return None
        with np.errstate(all="ignore"):
            intervals = Intervals(self.values, [self.values], self.values.dtype.name)
            intervals.relative, intervals.absolute = self.tolerance
            return intervals.describe_mismatches(name, actual, indices, source)


@dataclass(frozen=True)
class RecordedOutputs:
    outputs: Mapping[int, RecordedOutput]
    """By output index. An output without an entry is not compared."""
    source: str = ""

    @classmethod
    def load(cls, file: Path) -> RecordedOutputs:
        """Load `file`. Raise `Undecidable` if it does not have the format that `save` writes."""
        try:
            with np.load(file) as arrays:
                matches = filter(None, (re.fullmatch(r"output(\d+)", key) for key in arrays))
                outputs = {int(match[1]): _read_output(arrays, match[1]) for match in matches}
        except Exception as error:
            raise Undecidable(f"cannot read the reference {file.name}: {error}") from None
        if not outputs:
            raise Undecidable(f"the reference {file.name} has no array named output0, output1, ...")
        return cls(outputs, file.name)

    def save(self, file: Path) -> None:
        arrays: dict[str, Any] = {}
        for index, output in self.outputs.items():
            fields = {"output": output.values, "tolerance": output.tolerance}
            fields |= {"mask": output.mask, "dtype": output.dtype}
            arrays |= {f"{key}{index}": value for key, value in fields.items() if value is not None}
        np.savez_compressed(file, **arrays)

    @property
    def size(self) -> int:
        """The size of the outputs in bytes."""
        return sum(output.values.nbytes for output in self.outputs.values())

    def compare(self, actual: Sequence[Array]) -> Finding | None:
        if len(actual) <= max(self.outputs):
            message = f"expected at least {max(self.outputs) + 1} outputs, found {len(actual)}"
            return Finding("values", message, kind=Fault.WRONG_TYPE)
        return merge_output_findings(
            [
                output.compare(
                    f"output{i}" if len(actual) > 1 else "output", actual[i], self.source
                )
                for i, output in sorted(self.outputs.items())
            ]
        )


def _read_output(arrays: Mapping[str, Array], index: str) -> RecordedOutput:
    values, tolerance = arrays[f"output{index}"], arrays.get(f"tolerance{index}")
    rtol, atol = compute_rounding_tolerance(values) if tolerance is None else tolerance.tolist()
    dtype = arrays.get(f"dtype{index}")
    mask = arrays.get(f"mask{index}")
    return RecordedOutput(values, (rtol, atol), mask, None if dtype is None else str(dtype))
