"""Collects the source and the expected outputs of a module that no graph can express."""

import contextlib
import re
from dataclasses import dataclass, field, replace

import numpy as np

from tvmbench.checking.oracle import Oracle
from tvmbench.environments.tvm_worker import Worker
from tvmbench.model.case import Case
from tvmbench.model.errors import UsageError
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.script_trace import Array
from tvmbench.reference.tolerance import Undecidable

_OPERATOR_CALL = re.compile(r"= R\.([a-z][\w.]*)\(")


@dataclass(frozen=True)
class ModuleReproducer:
    source: str
    """The module in TVMScript, or in JSON. Its `main` takes the case's inputs."""
    expected: dict[int, Array] = field(default_factory=dict)
    """The expected outputs, by output index. Elements without an expected value are masked."""

    @property
    def operators(self) -> list[str]:
        return _OPERATOR_CALL.findall(self.source) or ["main"]


def build_reproducer(worker: Worker, case: Case, check: str) -> ModuleReproducer:
    with contextlib.closing(Oracle(case, worker)) as oracle:
        try:
            reproducer = ModuleReproducer(
                oracle.sources.get_process(worker).call.serialize_program()
            )
        except WorkerFailure as failure:
            message = f"{case.id}: nothing to reduce, because building its module fails: {failure}"
            raise UsageError(message) from None
        if check in ("values", "bounds"):
            with contextlib.suppress(Undecidable):  # `reduce` reports a script that does not fail
                return replace(reproducer, expected=_get_expected(oracle))
        return reproducer


def _get_expected(oracle: Oracle) -> dict[int, Array]:
    if not (recorded := oracle.reference_source.recorded):
        reference = oracle.reference_source.reference
        return dict(enumerate(reference(None))) if reference else {}
    return {
        index: output.values
        if output.mask is None
        else np.ma.array(output.values, mask=~output.mask)
        for index, output in recorded.outputs.items()
    }
