"""Provides a case's data and expected outputs."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tvmbench.case.locate import locate_error
from tvmbench.checking import reference_sources
from tvmbench.checking.reference_sources import Data, ReferenceSource
from tvmbench.checking.sources import SourceProcesses
from tvmbench.environments.tvm_worker import Worker
from tvmbench.ipc.once import Once
from tvmbench.ipc.process import WorkerProcess
from tvmbench.ipc.protocols import RunsUnoptimizedModule
from tvmbench.model.case import Case, Tensor
from tvmbench.model.errors import InvalidCase
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.result import Finding
from tvmbench.model.tensor_files import load_array, save_array
from tvmbench.model.variant import Variant
from tvmbench.reference.case_data import choose_distributions, has_explicit_values
from tvmbench.reference.data import make_data
from tvmbench.reference.evaluate import Reference, make_graph_reference
from tvmbench.reference.model_tolerance import ModelTolerance
from tvmbench.reference.operators.table import Array
from tvmbench.reference.perturbation import ToleranceFlags
from tvmbench.reference.recorded import RecordedOutputs
from tvmbench.reference.tolerance import ExpectedOutputs, Undecidable


class Oracle:
    """Computes a case's data and expected outputs lazily, and caches them. Thread-safe.

    `reference` takes the data and returns a replacement for the case's reference. If it returns
    None, outputs are not compared.
    """

    def __init__(
        self,
        case: Case,
        worker: Worker,
        reference: Callable[[Mapping[str, Array]], Reference | None] | None = None,
    ) -> None:
        self._case, self._once, self._reference = case, Once(), reference
        self._directory = tempfile.TemporaryDirectory(
            dir=worker.scratch_directory, ignore_cleanup_errors=True
        )
        self._processes = contextlib.ExitStack()
        self.workers = [worker]
        """The TVMs that share this oracle, in order of preference as the reference's source."""
        self.sources = SourceProcesses(
            case, lambda: self.save_tensors(case.weights), self.directory
        )

    def close(self) -> None:
        self._once = Once()
        self._processes.close()
        self.sources.close()
        self._directory.cleanup()

    @property
    def directory(self) -> str:
        """A scratch directory that is deleted by `close`."""
        return self._directory.name

    def save_tensors(self, tensors: Sequence[Tensor]) -> dict[str, str]:
        """Save each tensor's data for workers to read, and return the files by tensor name."""
        return {tensor.name: self._save_tensor(tensor) for tensor in tensors}

    @property
    def inputs(self) -> list[str]:
        """The files of the program's arguments, in order."""
        return list(self.save_tensors(self._case.inputs).values())

    @property
    def output_bytes(self) -> int:
        return self._get_expected_outputs(ToleranceFlags.NONE).size

    @property
    def reference_source(self) -> ReferenceSource:
        """The case's reference. Raises `Undecidable` if it can't be loaded."""
        return self._once("reference source", self._choose_reference_source)

    def compare_outputs(
        self,
        outputs: Sequence[str],
        tolerance_flags: ToleranceFlags,
        built_by: tuple[Worker, Variant] | None = None,
    ) -> Finding | None:
        """Compare the files `outputs` with the reference, and return a finding if they differ.

        Agreement verifies the outputs only if `reference_source` has no `unverified_reason`. If
        `built_by`, the worker and variant that produced `outputs`, is given, `ModelTolerance` tests
        whether rounding explains a model's mismatch, and may raise `Unverified`.
        """
        if self.reference_source.reference is None:
            return None
        actual = list(map(load_array, outputs))
        finding = self._get_expected_outputs(ToleranceFlags.NONE).compare(actual)
        if finding and tolerance_flags:
            finding = self._get_expected_outputs(tolerance_flags).compare(actual)
        if finding and built_by and self.reference_source.model and not self._case.tolerance:
            tolerance = self._once("model tolerance", self._make_model_tolerance)
            return tolerance.verify_mismatch(
                actual, finding, functools.partial(self._run_model, *built_by)
            )
        return finding

    def _make_model_tolerance(self) -> ModelTolerance:
        source = self.reference_source
        assert source.model
        assert source.reference
        return ModelTolerance(
            source.model, source.reference(None), self._data, source.name, self.directory
        )

    def _run_model(self, worker: Worker, variant: Variant, model_file: str) -> list[Array] | str:
        from tvmbench.checking.recorded_runs import record_outputs  # avoids an import cycle

        case = replace(self._case, model=model_file)
        run = functools.partial(record_outputs, worker, case, variant)
        return self._once(("model", worker, variant, model_file), run)

    def _save_tensor(self, tensor: Tensor) -> str:
        def save() -> str:
            distributions = self._once("distributions", lambda: choose_distributions(self._case))
            stem = Path(self.directory, f"tensor{self._case.tensors.index(tensor)}")
            array = make_data(tensor, distributions.get(tensor.name))
            return save_array(stem, array, tensor.packed)

        return self._once(("data", tensor.name), save)

    @property
    def _data(self) -> Data:
        return {
            name: load_array(path) for name, path in self.save_tensors(self._case.tensors).items()
        }

    def _choose_reference_source(self) -> ReferenceSource:
        case, data = self._case, self._data
        if self._reference:
            return ReferenceSource(self._reference(data))
        if str(case.reference).endswith(".npz"):
            return reference_sources.load_recorded(case)
        if case.is_graph and not case.reference:
            return ReferenceSource(make_graph_reference(case, data), graph=case)
        if not case.reference and str(case.model).lower().endswith(".onnx"):
            return reference_sources.load_onnx(str(case.model), data)
        if case.module and not case.reference:
            starters = [functools.partial(self._fork_source, worker) for worker in self.workers]
            return reference_sources.choose_for_module(case, data, starters)
        for worker in self.workers:
            try:
                process = worker.fork(lambda root: root.create_user_reference(case))
                return reference_sources.load_python_reference(
                    case, data, self._processes.enter_context(process)
                )
            except WorkerFailure as error:
                failure = error
        raise Undecidable("\n".join([str(failure), *failure.evidence]))

    def _fork_source(self, worker: Worker) -> WorkerProcess[RunsUnoptimizedModule]:
        process = self.sources.get_process(worker).fork(
            lambda source: source.create_module_reference()
        )
        return self._processes.enter_context(process)

    def _get_expected_outputs(self, flags: ToleranceFlags) -> ExpectedOutputs | RecordedOutputs:
        case = self._case

        def compute() -> ExpectedOutputs | RecordedOutputs:
            try:
                source, allows_non_finite = self.reference_source, has_explicit_values(case)
                if source.recorded:
                    return source.recorded
                if source.reference is None:
                    raise Undecidable(source.unverified_reason)
                return ExpectedOutputs(
                    source.reference,
                    self._data,
                    allows_non_finite,
                    flags,
                    source.name,
                    case.tolerance,
                )
            except InvalidCase as error:
                raise locate_error(error, case.file, case.table) from None

        return self._once(("expected", flags), compute)
