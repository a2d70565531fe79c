"""Records the outputs of a checked run."""

import contextlib
from collections.abc import Sequence

import numpy as np

from tvmbench.checking.case_run import CaseRun
from tvmbench.checking.oracle import Oracle
from tvmbench.environments.tvm_worker import Worker
from tvmbench.model.case import Case
from tvmbench.model.result import Finding
from tvmbench.model.tensor_files import load_array
from tvmbench.model.variant import Variant
from tvmbench.reference.operators.table import Array
from tvmbench.reference.perturbation import ToleranceFlags


class RecordingOracle(Oracle):
    """Stores the first outputs that it compares in `outputs`, and again once it is cleared."""

    outputs: Sequence[Array] = ()

    def compare_outputs(
        self,
        outputs: Sequence[str],
        tolerance_flags: ToleranceFlags,
        built_by: tuple[Worker, Variant] | None = None,
    ) -> Finding | None:
        self.outputs = self.outputs or [np.array(load_array(file)) for file in outputs]
        return super().compare_outputs(outputs, tolerance_flags, built_by)


def record_outputs(worker: Worker, case: Case, variant: Variant) -> list[Array] | str:
    """Return the unchecked outputs of the first call of `variant`, or why there are none."""
    with (
        contextlib.closing(RecordingOracle(case, worker, reference=lambda _: None)) as oracle,
        CaseRun(worker, case, oracle) as run,
    ):
        result = run.check(variant)
        causes = [*(finding.message for finding in result.findings), result.reason or result.status]
        return list(oracle.outputs) or str(causes[0])
