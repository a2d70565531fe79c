"""Compares a program's outputs with the reference.

An output matches if each element is within its interval. Before a mismatch is reported, it is
retested against more perturbed runs and against sequential summation orders.
"""

import functools
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tvmbench.model.result import Fault, Finding
from tvmbench.model.tensor_files import widen_narrow_floats
from tvmbench.reference.evaluate import Reference
from tvmbench.reference.intervals import CALIBRATION_ELEMENT_COUNT, Intervals, merge_output_findings
from tvmbench.reference.operators.table import Array
from tvmbench.reference.perturbation import Jitter, SequentialSummation, ToleranceFlags

_MAX_PAIR_COUNT = 12
# The terms per accumulator for which sequential summation is simulated. With fewer, the perturbed
# runs already cover the accumulated rounding error. With more, a float32 sum loses entire terms.
_MIN_TERMS_PER_LANE, _MAX_TERMS_PER_LANE = 128, 2**24
# The tolerated bias. Rounding a constant to float16 changes it by up to 0.05%, and a graph may have
# many constants.
_BIAS_THRESHOLD = 0.01
_BIAS_MARGIN = 2


class Undecidable(Exception):
    """The `values` check is meaningless, because incorrect outputs would also pass on this data."""


class Unverified(Undecidable):
    """The outputs of one program can't be shown to be either correct or incorrect."""


class ExpectedOutputs:
    """A case's expected outputs and their tolerances, computed once and shared by its variants.

    With `allows_non_finite`, an output that is all NaN or infinite is not `Undecidable`.
    `tolerance` has the keys `rtol` and `atol`, and replaces the calibration. `reference_name` and
    `output_names` are used in findings.
    """

    def __init__(
        self,
        reference: Reference,
        data: Mapping[str, Array],
        allows_non_finite: bool = False,
        flags: ToleranceFlags = ToleranceFlags.NONE,
        reference_name: str = "NumPy",
        tolerance: Mapping[str, float] | None = None,
        output_names: Sequence[str] = (),
    ) -> None:
        self._reference: Reference = lambda apply: list(map(widen_narrow_floats, reference(apply)))
        self._data, self._reference_name = data, reference_name
        self._allows_non_finite, self._flags = allows_non_finite, flags
        self._output_names = output_names
        self._lock = threading.Lock()
        self._pair_count, self._max_term_count = 0, 0.0
        self._compute_sequential_outputs = functools.cache(
            lambda *order: self._reference(SequentialSummation(*order))
        )
        exact = reference(None)
        self.size = sum(array.nbytes for array in exact)
        largest = max(array.size for array in [*exact, *data.values()])
        pair_count = int(np.clip(CALIBRATION_ELEMENT_COUNT // max(largest, 1), 1, _MAX_PAIR_COUNT))
        if tolerance:
            self._pair_count = _MAX_PAIR_COUNT
        runs = (
            [[widen_narrow_floats(array)] for array in exact]
            if tolerance
            else self._run_perturbed_pairs(pair_count)
        )
        with np.errstate(all="ignore"):
            self._outputs = [
                Intervals(widen_narrow_floats(array), output_runs, array.dtype.name)
                for array, output_runs in zip(exact, runs, strict=True)
            ]
            if tolerance:
                for output in self._outputs:
                    output.set_tolerance(**tolerance)
            self._undecidable_reason = next(self._iter_undecidable_reasons(), None)

    @property
    def tolerances(self) -> list[tuple[float, float]]:
        """The relative and absolute tolerance of each output."""
        return [(output.relative, output.absolute) for output in self._outputs]

    def _get_output_name(self, index: int) -> str:
        if self._output_names:
            return self._output_names[index]
        return f"output{index}" if len(self._outputs) > 1 else "output"

    def _iter_undecidable_reasons(self) -> Iterator[str]:
        """Yield each reason why incorrect outputs could match the reference."""
        for index, output in enumerate(self._outputs):
            if output.is_degenerate and not self._is_non_finite_intended():
                name = self._get_output_name(index)
                yield (
                    f"on this data every element of the reference's {name} is NaN or "
                    f"infinite, so wrong values would pass; give {', '.join(self._data)} a range "
                    "or values for which the result is finite"
                )
            if output.is_noise_dominated and not output.is_explicit:
                yield (
                    "rounding error dominates this graph's result, so wrong values would pass; "
                    "give it better-conditioned inputs"
                )

    def _is_non_finite_intended(self) -> bool:
        special = (not (x.size and np.isfinite(x).all()) for x in self._data.values())
        return self._allows_non_finite or any(special)

    def _run_perturbed_pairs(self, pair_count: int) -> list[Sequence[Array]]:
        """Run `pair_count` more pairs of perturbed runs, and return the values of each output."""
        seeds = range(self._pair_count, self._pair_count + pair_count)
        self._pair_count += pair_count
        jitters = [Jitter(seed, sign, self._flags) for seed in seeds for sign in (1, -1)]
        if self._pair_count == _MAX_PAIR_COUNT:
            jitters.append(Jitter(0, sign=0))
        runs = list(zip(*map(self._reference, jitters), strict=True))
        self._max_term_count = jitters[0].max_term_count
        return list(runs)

    def _add_perturbed_pair(self) -> bool:
        if self._pair_count >= _MAX_PAIR_COUNT:
            return False
        for output, runs in zip(self._outputs, self._run_perturbed_pairs(1), strict=True):
            output.include_runs(runs)
        return True

    def compare(self, actual: Sequence[Array]) -> Finding | None:
        if len(actual) != len(self._outputs):
            message = f"expected {len(self._outputs)} outputs, found {len(actual)}"
            return Finding("values", message, kind=Fault.WRONG_TYPE)
        with self._lock, np.errstate(all="ignore"):
            findings = list(itertools.starmap(self._compare_output, enumerate(actual)))
        if finding := merge_output_findings(findings):
            return finding
        if self._undecidable_reason:
            raise Undecidable(self._undecidable_reason)
        return None

    def _compare_output(self, index: int, actual: Array) -> Finding | None:
        name, output = self._get_output_name(index), self._outputs[index]
        expected_type = f"{output.dtype}{list(output.exact.shape)}"
        actual_type, actual = f"{actual.dtype}{list(actual.shape)}", widen_narrow_floats(actual)
        if expected_type != actual_type:
            message = f"{name} should be {expected_type}, but is {actual_type}"
            return Finding("values", message, kind=Fault.WRONG_TYPE)
        if (mismatches := self._find_mismatches(index, actual)).size:
            return output.describe_mismatches(name, actual, mismatches, self._reference_name)
        if not output.is_explicit and (bias := self._find_unexplained_bias(index, actual)):
            difference = f"{abs(bias):.1%} {'larger' if bias > 0 else 'smaller'}"
            evidence = ("each element is within rounding error, but rounding has no such bias",)
            message = f"{name} is {difference} than {self._reference_name}'s as a whole"
            return Finding("values", message, evidence)
        return None

    def _list_lane_counts(self) -> list[int]:
        """Return the accumulator counts with which to simulate the longest sum sequentially."""
        return [
            2**power
            for power in range(32)
            if _MIN_TERMS_PER_LANE <= self._max_term_count / 2**power <= _MAX_TERMS_PER_LANE
        ]

    def _find_mismatches(self, index: int, actual: Array) -> Array:
        output = self._outputs[index]
        mismatches = output.find_mismatches(actual)
        for is_sequential, lanes in itertools.product((False, True), self._list_lane_counts()):
            if mismatches.size:
                drifted = self._compute_sequential_outputs(lanes, "float32", is_sequential)[index]
                mismatches = output.find_shifted_mismatches(drifted, actual, mismatches)
        # A few mismatches may be near-ties that more perturbed runs would reveal.
        while 0 < mismatches.size <= 64 + actual.size // 100 and self._add_perturbed_pair():
            mismatches = np.intersect1d(mismatches, output.find_mismatches(actual))
        return mismatches

    def _find_unexplained_bias(self, index: int, actual: Array) -> float | None:
        output = self._outputs[index]
        bias = output.compute_bias(actual)
        while abs(bias) > _BIAS_THRESHOLD + _BIAS_MARGIN * output.max_bias:
            if not self._add_perturbed_pair():
                orders = (
                    self._compute_sequential_outputs(lanes, "float16")
                    for lanes in self._list_lane_counts()
                )
                drifts = (output.compute_bias(outputs[index]) for outputs in orders)
                return None if any(abs(bias - x) <= _BIAS_THRESHOLD for x in drifts) else bias
        return None
