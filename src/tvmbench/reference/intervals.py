"""Computes the interval that each output element must lie in, calibrated on perturbed runs.

The float64 result is taken as exact. Perturbed runs in the graph's declared dtypes estimate the
error of a correct program. The tolerance is their median error times a margin, up to a maximum. An
element with a larger error is at a near-tie: a discontinuity, such as a comparison of nearly equal
values, at which rounding decides the result. Its interval spans its values in all runs.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvmbench.model.messages import POISON
from tvmbench.model.result import Finding
from tvmbench.model.tensor_files import get_float_limits
from tvmbench.reference.operators.table import Array

_MARGIN = 8
_MAX_RELATIVE_TOLERANCES = {
    **{"float16": 5e-2, "float32": 1e-3, "float64": 1e-3},
    **{"bfloat16": 0.15, "float8_e4m3fn": 0.15, "float8_e5m2": 0.3},
}
_SHIFT_ERROR = 1e-3
_ALL_ELEMENTS = 2**31
CALIBRATION_ELEMENT_COUNT = 2**16
"""The approximate number of output elements that are sampled to calibrate a tolerance."""


def get_noise_limit(dtype: str) -> float:
    """Return the largest relative noise of perturbed runs that a tolerance can still cover."""
    return _MAX_RELATIVE_TOLERANCES[dtype] / _MARGIN


class Intervals:
    """The intervals of one output. If NumPy lacks its `dtype`, the arrays are float32."""

    def __init__(self, exact: Array, runs: Sequence[Array], dtype: str) -> None:
        self.exact, self.dtype = exact, dtype
        self.relative = self.absolute = 0.0
        self.is_explicit = False
        """Whether the case has set the tolerance."""
        self.max_bias = 0.0
        """The largest absolute bias of the perturbed runs. It is 0 except for 16-bit floats."""
        if exact.dtype.kind == "f":
            self._calibrate(runs)
        self._low, self._high = exact.copy(), exact.copy()
        self._may_be_nan = np.isnan(exact)
        self.include_runs([exact, *runs])

    def set_tolerance(self, rtol: float, atol: float) -> None:
        """Replace every interval, of integers too, by `exact ± (atol + rtol * |exact|)`."""
        self.relative, self.absolute, self.is_explicit = rtol, atol, True
        if self.exact.dtype != bool and (rtol or atol):
            exact = self.exact.astype(np.float64)
            slack = np.where(np.isfinite(exact), atol + rtol * np.abs(exact), 0)
            self._low, self._high = exact - slack, exact + slack
        else:
            self._low = self._high = self.exact

    def _calibrate(self, runs: Sequence[Array]) -> None:
        info, cap = get_float_limits(self.dtype), _MAX_RELATIVE_TOLERANCES[self.dtype]
        subsample = slice(None, None, self.exact.size // (4 * CALIBRATION_ELEMENT_COUNT) * 2 + 1)
        exact = self.exact.ravel()[subsample].astype(np.float64)
        error = np.max([np.abs(run.ravel()[subsample] - exact) for run in runs], axis=0)
        magnitude, error = np.abs(exact[np.isfinite(error)]), error[np.isfinite(error)]
        median_magnitude = float(np.median(magnitude[magnitude > 0])) if magnitude.any() else 0.0
        is_rounding_error = (error > 0) & (error <= cap * np.maximum(magnitude, median_magnitude))
        magnitude, error = magnitude[is_rounding_error], error[is_rounding_error]
        # Correct programs may flush float32 subnormals to zero, but not float16 subnormals.
        self.absolute = float(2 * info.smallest_subnormal if info.nexp <= 5 else info.tiny)
        if error.size:
            # Exclude exact zeros, whose error is absolute.
            ratios = error / np.maximum(magnitude, self.absolute)
            ratio = float(np.median(ratios[magnitude > 0] if magnitude.any() else ratios))
            self.relative = min(_MARGIN * ratio, cap)
            # Errors above the relative tolerance indicate cancellation, and need an absolute one.
            excess = error[error > self.relative * magnitude]
            if excess.size:
                allowed = min(_MARGIN * float(np.quantile(excess, 0.9)), cap * median_magnitude)
                self.absolute = max(self.absolute, allowed)

    def include_runs(self, runs: Sequence[Array]) -> None:
        """Widen the intervals to contain the values of `runs`, plus the tolerance."""
        low, high = runs[0].copy(), runs[0].copy()
        for run in runs:
            np.fmin(low, run, out=low)
            np.fmax(high, run, out=high)
            self._may_be_nan |= np.isnan(run)
            self.max_bias = max(self.max_bias, abs(self.compute_bias(run)))
        if self.exact.dtype.kind == "f":
            magnitude = np.abs(self.exact.ravel())
            slack = magnitude * self.relative + self.absolute
            # At a near-tie the runs don't show the rounding error, so use the maximum tolerance.
            magnitude *= _MAX_RELATIVE_TOLERANCES[self.dtype]
            np.maximum(
                slack, magnitude, out=slack, where=(high - low).ravel() > magnitude + magnitude
            )
            slack[~np.isfinite(slack)] = 0
            low -= slack.reshape(low.shape)
            high += slack.reshape(low.shape)
        np.fmin(self._low, low, out=self._low)
        np.fmax(self._high, high, out=self._high)

    def find_mismatches(self, actual: Array) -> Array:
        """Return the flat indices of the elements of `actual` that are outside their intervals."""
        if actual.dtype == bool:
            actual = actual.view(np.uint8)  # unwritten memory is neither 0 nor 1
        outside = np.flatnonzero(~((actual >= self._low) & (actual <= self._high)))
        return outside[~(np.isnan(actual.ravel()[outside]) & self._may_be_nan.ravel()[outside])]

    def find_shifted_mismatches(self, centre: Array, actual: Array, indices: Array) -> Array:
        """Return the `indices` that still mismatch after shifting the intervals to `centre`."""
        actual_values, centre_values = actual.ravel()[indices], centre.ravel()[indices]
        if actual.dtype.kind != "f":
            return np.asarray(indices[actual_values != centre_values])
        shift = centre_values.astype(np.float64) - self.exact.ravel()[indices]
        # `centre` has rounding error too, even where `exact` is 0 and its interval has no width.
        slack = _SHIFT_ERROR * np.abs(shift)
        low, high = self._low.ravel()[indices] - slack, self._high.ravel()[indices] + slack
        is_inside = (actual_values - shift >= low) & (actual_values - shift <= high)
        return np.asarray(indices[~is_inside])

    def compute_bias(self, actual: Array) -> float:
        """Return the least-squares slope of `actual` against `exact`, minus 1, for 16-bit floats.

        Their intervals are wide enough to hide a systematic error. The slope reveals it, because
        rounding errors cancel over the elements. Return 0 for other dtypes.
        """
        if self.dtype not in ("float16", "bfloat16"):
            return 0.0
        usable = np.isfinite(actual) & np.isfinite(self.exact)
        exact = self.exact[usable].astype(np.float64)
        return float((actual[usable] - exact) @ exact / (exact @ exact)) if exact.any() else 0.0

    @property
    def is_degenerate(self) -> bool:
        """Whether `exact` has no finite element and at most one sign of infinity."""
        has_both_signs = np.isposinf(self.exact).any() and np.isneginf(self.exact).any()
        return self.exact.size > 0 and not (np.isfinite(self.exact).any() or has_both_signs)

    @property
    def is_noise_dominated(self) -> bool:
        """Whether a zeroed or a doubled output would pass."""
        if self.exact.dtype.kind != "f":
            return False
        magnitude = np.abs(self.exact)
        is_significant = np.isfinite(magnitude) & (
            magnitude > 4 * float(get_float_limits(self.dtype).tiny)
        )
        zero_fails = (self._low > 0) | (self._high < 0)
        double_fails = (2 * self.exact < self._low) | (2 * self.exact > self._high)
        return bool(is_significant.any() and not (zero_fails.any() and double_fails.any()))

    def describe_mismatches(
        self, name: str, actual: Array, indices: Array, reference_name: str
    ) -> Finding:
        mismatched, exact = actual.ravel()[indices], self.exact.ravel()[indices]
        distance = np.nan_to_num(np.abs(mismatched.astype(float) - exact.astype(float)), nan=np.inf)
        evidence = []
        for worst in np.argsort(-distance, kind="stable")[:5]:
            index = [int(i) for i in np.unravel_index(indices[worst], actual.shape)]
            evidence.append(
                f"{name}{index}: expected {exact[worst]!s}, found {mismatched[worst]!s}"
            )
        poisoned = (
            (mismatched.view(np.uint8).reshape(mismatched.size, -1) == POISON).all(axis=1).sum()
        )
        if poisoned and (actual.itemsize > 1 or poisoned == mismatched.size):
            evidence.append(f"{poisoned} of them were never written")
        if self.relative or (self.absolute and self.is_explicit):
            evidence.append(f"tolerance: {self.relative:.2g} x |expected| + {self.absolute:.2g}")
        message = f"{indices.size:,} of {actual.size:,} elements differ from {reference_name}"
        return Finding(
            "values",
            message,
            tuple(evidence),
            summary=_summarize_mismatches(mismatched, actual.size),
            mismatch_counts=(indices.size,),
            max_error=min(float(distance.max()), sys.float_info.max),
        )


def merge_output_findings(findings: Sequence[Finding | None]) -> Finding | None:
    """Return the first finding, with the mismatch counts and maximum error of all outputs."""
    if not (first := next(filter(None, findings), None)):
        return None
    # A type mismatch or a bias counts as a mismatch of every element.
    counts = (sum(f.mismatch_counts or [_ALL_ELEMENTS]) if f else 0 for f in findings)
    errors = [f.max_error for f in findings if f and f.max_error is not None]
    return replace(first, mismatch_counts=tuple(counts), max_error=max(errors, default=None))


def _summarize_mismatches(mismatched: Array, size: int) -> str:
    """Return a signature of the mismatch, rounded so that it is the same on every processor."""
    first, finite = (
        float(mismatched[0]),
        np.abs(mismatched[np.isfinite(mismatched)].astype(np.float64)),
    )
    parts = [f"{mismatched.size} of {size} wrong", f"the first is {first + 0:.3g}"]
    if mismatched.size > 1 and finite.size:
        parts.append(f"their mean size is {finite.mean():.3g}")
    return ", ".join(parts)
