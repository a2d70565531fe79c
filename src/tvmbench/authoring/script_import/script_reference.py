"""Extracts the values that a script expects of each call of a compiled program.

The script runs three times without compiling, and its programs return placeholder outputs: zeros,
markers (values that identify each element), and inverted markers. A comparison's operand that
changes with the markers comes from an output. An operand that is the same in all three runs does
not depend on TVM's results, so it can be a reference.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvmbench.model.script_trace import (
    Array,
    CallId,
    Comparison,
    ComparisonKind,
    ScriptTrace,
    Site,
    Tolerance,
)
from tvmbench.model.tensor_files import is_float, widen_narrow_floats
from tvmbench.reference.recorded import RecordedOutput, compute_rounding_tolerance


@dataclass(frozen=True)
class ExpectedOutput:
    index: int
    values: Array
    output_dtype: str
    line: int | None = None
    """The line of the comparison in the script. None if the model's framework gave `values`."""
    kind: ComparisonKind = ComparisonKind.ASSERTION
    tolerance: Tolerance | None = None
    mask: Array | None = None
    checks_dtype: bool = False

    def to_recorded(self, is_exact: bool) -> RecordedOutput:
        """Convert to the stored form. Unless `is_exact`, widen the tolerance to cover rounding."""
        tolerance = self.tolerance or (0.0, 0.0)
        if is_float(self.output_dtype) and not (is_exact and self.tolerance):
            with np.errstate(all="ignore"):
                rounding = compute_rounding_tolerance(self.values.astype(self.output_dtype))
            tolerance = max(tolerance[0], rounding[0]), max(tolerance[1], rounding[1])
        dtype = self.values.dtype.name if self.checks_dtype else None
        return RecordedOutput(widen_narrow_floats(self.values), tolerance, self.mask, dtype)


def _is_equal(first: Array, *others: Array) -> bool:
    return all(
        np.array_equal(widen_narrow_floats(first), widen_narrow_floats(x), equal_nan=True)
        for x in others
    )


def _find_indices(operands: Sequence[Array], outputs: Sequence[Array]) -> Array | None:
    """Return the flat indices that select each of `operands` from the same run's output."""
    operands, outputs = (
        [widen_narrow_floats(x).ravel() for x in group] for group in (operands, outputs)
    )
    if not (operands[0].size and outputs[0].size) or outputs[0].size != outputs[1].size:
        return None
    if all(map(_is_equal, operands, outputs, strict=True)):
        return np.arange(outputs[0].size)
    markers, positions = np.unique(outputs[0], return_index=True)
    if markers.size < outputs[0].size:
        return None
    indices = positions[np.searchsorted(markers, operands[0]).clip(max=markers.size - 1)]
    is_selection = all(_is_equal(x, y[indices]) for x, y in zip(operands, outputs, strict=True))
    return indices if is_selection else None


class ScriptReferences:
    """The expected values of each call. `marked` and `inverted` are from the runs with markers."""

    def __init__(self, captured: ScriptTrace, marked: ScriptTrace, inverted: ScriptTrace) -> None:
        self._traces = captured, marked, inverted
        self._call_ids = list(marked.calls)
        self._expected = defaultdict[CallId, list[ExpectedOutput]](list)
        self.output_checks: list[Site] = []
        """The comparisons that check a value which depends on an output."""
        printed = []
        for site, comparison in marked.comparisons.items():
            runs = [trace.comparisons.get(site) for trace in self._traces]
            operands = [run.operands for run in runs if run and run.kind is comparison.kind]
            if len(operands) < len(runs):
                continue
            is_constant = [_is_equal(*values) for values in zip(*operands, strict=True)]
            if comparison.kind is ComparisonKind.PRINT:
                if all(is_constant) and not self._is_input(comparison.operands[0]):
                    printed.append((site, comparison))
            elif not all(is_constant) and self._is_check(comparison, is_constant):
                self.output_checks.append(site)
                if any(is_constant):
                    self._add_comparison(site, is_constant.index(False))
        self._add_printed(printed)

    def find_expected(
        self, call_ids: Sequence[CallId], ignored_arguments: Collection[int] = ()
    ) -> dict[int, ExpectedOutput]:
        """Return the most reliable expected values of each output, by its index.

        A call is skipped if one of its arguments depends on an earlier output, except for the
        arguments at the indices in `ignored_arguments`.
        """
        candidates = [
            expected
            for call_id in call_ids
            if self._has_constant_arguments(call_id, ignored_arguments)
            for expected in self._expected[call_id]
        ]
        selected: dict[int, ExpectedOutput] = {}
        for expected in sorted(candidates, key=lambda x: (x.mask is not None, x.kind)):
            previous = selected.setdefault(expected.index, expected)
            if previous.mask is not None and expected.mask is not None:
                values = np.where(previous.mask, previous.values, expected.values)
                mask = previous.mask | expected.mask
                selected[expected.index] = replace(
                    previous, values=values, mask=None if mask.all() else mask
                )
        return selected

    def _has_constant_arguments(self, call_id: CallId, ignored: Collection[int]) -> bool:
        if not all(call_id in trace.calls for trace in self._traces):
            return False
        arguments = zip(*(trace.calls[call_id].arguments for trace in self._traces), strict=False)
        return all(index in ignored or _is_equal(*runs) for index, runs in enumerate(arguments))

    def _is_input(self, values: Array) -> bool:
        calls = self._traces[0].calls.values()
        return any(_is_equal(values, argument) for call in calls for argument in call.arguments)

    def _is_check(self, comparison: Comparison, is_constant: Sequence[bool]) -> bool:
        """Return False for diagnostics and arithmetic: `allclose(out, 0)`, `out - bias`."""
        first, second = comparison.operands
        if comparison.kind is ComparisonKind.OPERATOR and first.size != second.size:
            return not _is_broadcastable(first, second) and not _is_broadcastable(second, first)
        if comparison.is_asserted or not any(is_constant):
            return True
        constant = comparison.operands[is_constant.index(True)]
        return constant.size == max(first.size, second.size) and not self._is_input(constant)

    def _add_comparison(self, site: Site, output_position: int) -> None:
        """Attribute a comparison to the latest preceding call whose output it selects from."""
        marked_traces = self._traces[1:]
        comparison = marked_traces[0].comparisons[site]
        operands = [trace.comparisons[site].operands[output_position] for trace in marked_traces]
        for call_id in reversed(self._call_ids[: comparison.call_count]):
            calls = [trace.calls[call_id] for trace in marked_traces if call_id in trace.calls]
            for index, outputs in enumerate(zip(*(call.outputs for call in calls), strict=False)):
                if len(outputs) < 2 or (indices := _find_indices(operands, outputs)) is None:
                    continue
                expected = ExpectedOutput(
                    index,
                    comparison.operands[1 - output_position],
                    outputs[0].dtype.name,
                    site[0],
                    comparison.kind,
                    comparison.tolerance,
                    checks_dtype=comparison.checks_dtype and operands[0].dtype == outputs[0].dtype,
                )
                has_known_shape = calls[0].has_known_shapes
                if aligned := _align(expected, operands[0], outputs[0], indices, has_known_shape):
                    self._expected[call_id].append(aligned)
                return

    def _add_printed(self, printed: Sequence[tuple[Site, Comparison]]) -> None:
        """Add the `printed` arrays as expected values, if they match each call's outputs 1:1."""
        precedes_calls = any(comparison.call_count == 0 for _, comparison in printed)
        groups = defaultdict[CallId, list[tuple[int, Array]]](list)
        for site, comparison in printed if self._call_ids else ():
            position = min(comparison.call_count - (not precedes_calls), len(self._call_ids) - 1)
            group, (values,) = groups[self._call_ids[position]], comparison.operands
            if not any(_is_equal(values, other) for _, other in group):
                group.append((site[0], values))
        matches = {
            call_id: list(self._match_printed(call_id, groups[call_id])) for call_id in groups
        }
        calls = self._traces[0].calls
        matched_arguments = [calls[key].arguments for key in calls if matches.get(key)]
        # The matching is ambiguous unless every call's arguments are those of a matched call.
        if all(
            any(
                all(map(_is_equal, call.arguments, other, strict=False))
                for other in matched_arguments
            )
            for call in calls.values()
        ):
            for call_id, expected in matches.items():
                self._expected[call_id] += expected

    def _match_printed(
        self, call_id: CallId, printed: Sequence[tuple[int, Array]]
    ) -> Iterator[ExpectedOutput]:
        outputs = self._traces[1].calls[call_id].outputs
        shapes = [output.shape for output in outputs]
        matches = [(line, values) for line, values in printed if values.shape in shapes]
        if not matches and len(outputs) == 1:  # the output may have an incorrect shape
            matches = [
                (line, values) for line, values in printed if values.ndim == len(shapes[0]) > 1
            ]
        if len(matches) == len(outputs):
            for index, (line, values) in enumerate(matches):
                dtype = outputs[index].dtype.name
                yield ExpectedOutput(index, values, dtype, line, ComparisonKind.PRINT)


def _is_broadcastable(source: Array, target: Array) -> bool:
    pairs = zip(source.shape[::-1], target.shape[::-1], strict=False)
    return source.ndim <= target.ndim and all(size in (1, other) for size, other in pairs)


def _align(
    expected: ExpectedOutput, operand: Array, output: Array, indices: Array, has_known_shape: bool
) -> ExpectedOutput | None:
    """Scatter `expected.values`, which were compared with `operand`, to `indices` of `output`."""
    values = expected.values
    is_unchanged = operand.shape == output.shape and _is_equal(operand, output)
    if not has_known_shape:
        return expected if is_unchanged and values.ndim else None
    broadcasts = expected.kind is not ComparisonKind.ASSERTION or not values.ndim
    if values.shape != operand.shape and not (broadcasts and _is_broadcastable(values, operand)):
        return expected if is_unchanged else None  # the output has an incorrect shape
    aligned, mask = np.zeros(output.shape, values.dtype), np.zeros(output.shape, bool)
    aligned.flat[indices] = np.broadcast_to(values, operand.shape).ravel()
    mask.flat[indices] = True
    return replace(expected, values=aligned, mask=None if mask.all() else mask)
