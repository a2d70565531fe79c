"""Decides whether rounding explains a model's mismatch under the default tolerance.

The tolerance is calibrated on perturbed runs, as for a graph. That fails for a *chaotic* model,
which amplifies rounding errors beyond any useful tolerance. A model that is chaotic or has a
discontinuous operator is checked layer by layer: TVM rebuilds it with the tensors between layers as
additional outputs, and the reference computes each layer from the inputs that TVM's build gave it.
"""

import abc
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tvmbench.model.errors import InvalidCase
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.result import Fault, Finding
from tvmbench.model.tensor_files import is_float
from tvmbench.reference.evaluate import Apply, Reference, make_output_reference
from tvmbench.reference.intervals import get_noise_limit
from tvmbench.reference.operators.table import Array
from tvmbench.reference.perturbation import Jitter
from tvmbench.reference.tolerance import ExpectedOutputs, Unverified

_PAIR_COUNT = 3
# The fraction of a tensor's elements that may be near-ties or ill-conditioned.
_MAX_NOISY_FRACTION = 0.01
# An error this many times that of the worst perturbed run is a defect, even in a chaotic model.
_GROSS_ERROR_FACTOR = 4


@dataclass(frozen=True)
class Layers:
    """A model `file` split into layers. `names` are its outputs, the original ones first."""

    file: str
    names: Sequence[str]
    make_reference: Callable[[Sequence[Array]], Reference]
    """Takes TVM's outputs for `file`, and returns a reference that uses them as layer inputs."""


class PerturbableModel(abc.ABC):
    @abc.abstractmethod
    def compute_perturbed_outputs(self, jitter: Jitter) -> list[Array]: ...

    def has_discontinuities(self) -> bool:
        """Return whether the model is known to have a discontinuous operator, such as quantize."""
        return False

    def split_into_layers(self, file: str) -> Layers | None:
        """Save the model to `file` with the tensors between layers as outputs, if supported."""
        return None


def is_noisy(exact: Array, perturbed: Array) -> bool:
    """Return whether `perturbed` differs from `exact` by more than a tolerance can cover."""
    if exact.shape != perturbed.shape:
        return True
    if not is_float(exact.dtype):
        return bool(np.count_nonzero(exact != perturbed) > _MAX_NOISY_FRACTION * exact.size)
    limit, is_finite = get_noise_limit(exact.dtype.name), np.isfinite(exact)
    expected, actual = (array[is_finite].astype(np.float64) for array in (exact, perturbed))
    scale = np.maximum(np.abs(expected), np.abs(expected).mean() if expected.size else 0)
    noisy_count = np.count_nonzero(~(np.abs(actual - expected) <= limit * scale))
    return bool(noisy_count > _MAX_NOISY_FRACTION * exact.size)


def _compute_rms_error(exact: Array, actual: Array) -> float:
    """Return the root-mean-square error, which is infinite if a non-finite element differs."""
    if exact.shape != actual.shape:
        return np.inf
    differs = ~((exact == actual) | (np.isnan(exact) & np.isnan(actual)))
    with np.errstate(all="ignore"):
        errors = exact[differs].astype(np.float64) - actual[differs].astype(np.float64)
        squared_error = np.square(errors).sum() / max(exact.size, 1)
    return np.inf if np.isnan(squared_error) else float(np.sqrt(squared_error))


class ModelTolerance:
    """The tolerance of one model, shared by a case's variants.

    `exact` are the outputs computed by the library `reference_name`.
    """

    def __init__(
        self,
        model: PerturbableModel,
        exact: Sequence[Array],
        data: Mapping[str, Array],
        reference_name: str,
        directory: str,
    ) -> None:
        self._model, self._exact, self._data, self._reference_name = (
            model,
            exact,
            data,
            reference_name,
        )
        self._layers_file, self._lock = str(Path(directory, "layers.onnx")), threading.Lock()

    @functools.cached_property
    def _perturbed_runs(self) -> dict[tuple[int, int], list[Array]]:
        keys = [(seed, sign) for seed in range(_PAIR_COUNT) for sign in (1, -1)]
        return {key: self._model.compute_perturbed_outputs(Jitter(*key)) for key in keys}

    @functools.cached_property
    def _is_chaotic(self) -> bool:
        runs = self._perturbed_runs.values()
        return any(any(map(is_noisy, self._exact, run, strict=True)) for run in runs)

    @functools.cached_property
    def _calibrated(self) -> ExpectedOutputs:
        def compute_outputs(apply: Apply | None) -> list[Array]:
            key = (apply.seed % _PAIR_COUNT, apply.sign) if isinstance(apply, Jitter) else (0, 0)
            return make_output_reference(self._perturbed_runs.get(key, self._exact))(apply)

        return ExpectedOutputs(compute_outputs, self._data, reference_name=self._reference_name)

    @functools.cached_property
    def _layers(self) -> Layers | None:
        return self._model.split_into_layers(self._layers_file)

    def verify_mismatch(
        self,
        actual: Sequence[Array],
        mismatch: Finding,
        run_model: Callable[[str], list[Array] | str],
    ) -> Finding | None:
        """Return a finding unless rounding explains `mismatch`. Raise `Unverified` if undecided.

        `run_model` builds and runs a model file with the same TVM and variant that produced
        `actual`. It returns the outputs, or an error message.
        """
        if mismatch.kind is Fault.WRONG_TYPE:
            return mismatch
        with self._lock:
            try:
                if not (self._model.has_discontinuities() or self._is_chaotic):
                    return self._calibrated.compare(actual)
                layers = self._layers
            except InvalidCase, WorkerFailure:  # the library can't run the perturbed model
                return mismatch
        if not layers:
            cause = f"a {self._reference_name} model can't be checked layer by layer"
        elif isinstance(outputs := run_model(layers.file), str):
            cause = f"TVM can't run it layer by layer: {outputs}"
        elif finding := self._check_layers(layers, outputs):
            evidence = f"layer by layer, {finding.message}", *finding.evidence
            return replace(mismatch, evidence=evidence)
        elif self._compare(make_output_reference(outputs[: len(actual)]), actual):
            cause = (
                "each layer matches, but the full model's outputs differ from the layered build's"
            )
        else:
            return None
        with self._lock:
            if self._is_gross_error(actual):
                return mismatch
        raise Unverified(
            f"{mismatch.message}, but this model's rounding error is equally large, and "
            f"{cause}; give the case a 'tolerance'"
        )

    def _compare(
        self, reference: Reference, actual: Sequence[Array], names: Sequence[str] = ()
    ) -> Finding | None:
        # An intermediate tensor, such as a mask, may legitimately be all infinite.
        expected = ExpectedOutputs(
            reference,
            self._data,
            allows_non_finite=True,
            reference_name=self._reference_name,
            output_names=names,
        )
        return expected.compare(actual)

    def _check_layers(self, layers: Layers, outputs: Sequence[Array]) -> Finding | None:
        """Compare each layer's output with the reference, evaluated on that layer's inputs."""
        names = [f"the tensor {name!r}" for name in layers.names]
        try:
            return self._compare(layers.make_reference(outputs), outputs, names)
        except InvalidCase as error:
            return Finding("values", f"a layer's inputs are invalid: {error}")

    def _is_gross_error(self, actual: Sequence[Array]) -> bool:
        for index, exact in enumerate(self._exact):
            noise = max(
                _compute_rms_error(exact, run[index]) for run in self._perturbed_runs.values()
            )
            is_gross = _compute_rms_error(exact, actual[index]) > _GROSS_ERROR_FACTOR * noise
            if is_gross and self._compare(make_output_reference([exact]), [actual[index]]):
                return True
        return False
