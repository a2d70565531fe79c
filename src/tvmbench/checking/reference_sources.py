"""Selects the reference for a case's values, preferring the one most independent of TVM."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tvmbench.ipc.process import WorkerProcess
from tvmbench.ipc.protocols import RunsUnoptimizedModule, RunsUserReference
from tvmbench.model.case import Case
from tvmbench.model.errors import InvalidCase
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.graph import BIND
from tvmbench.model.messages import UNINITIALIZED_OUTPUT_MESSAGE
from tvmbench.reference.data import make_data
from tvmbench.reference.evaluate import (
    Reference,
    make_function_reference,
    make_graph_reference,
    make_output_reference,
)
from tvmbench.reference.model_tolerance import PerturbableModel
from tvmbench.reference.modules import (
    UnsupportedOperator,
    list_unsupported_operators,
    make_module_reference,
)
from tvmbench.reference.operators import OPERATORS
from tvmbench.reference.operators.table import Array
from tvmbench.reference.perturbation import Jitter
from tvmbench.reference.recorded import RecordedOutputs
from tvmbench.reference.tir.errors import NotEvaluable, UndefinedBehavior, UnwrittenResult
from tvmbench.reference.tolerance import Undecidable

Data = Mapping[str, Array]
_NUMPY_OPERATORS = "tvmbench's NumPy operators"
_ADVICE = "give the case a 'reference'"


@dataclass(frozen=True)
class ReferenceSource:
    reference: Reference | None
    """None if there is nothing to compare with. `unverified_reason` then says why."""
    name: str = "NumPy"
    """The name of the reference in findings."""
    detail: str | None = None
    """The description in `Result.reference`, if the case file does not name the reference."""
    graph: Case | None = None
    """The equivalent case with a graph of known operators, if there is one."""
    unverified_reason: str | None = None
    """Why outputs that match `reference` remain unverified. A mismatch is still a finding."""
    model: PerturbableModel | None = None
    """Calibrates a wider tolerance for outputs that fail the default one."""
    recorded: RecordedOutputs | None = None
    """Expected outputs from an .npz file, whose tolerances replace the calibrated tolerance."""


@dataclass(frozen=True)
class _TorchModel(PerturbableModel):
    process: WorkerProcess[RunsUserReference]
    inputs: list[Array]

    def compute_perturbed_outputs(self, jitter: Jitter) -> list[Array]:
        return self.process.call.compute_perturbed_outputs(self.inputs, jitter.seed, jitter.sign)


def load_recorded(case: Case) -> ReferenceSource:
    """Load the .npz file that is the case's `reference`."""
    recorded = RecordedOutputs.load(Path(str(case.reference)))
    if case.tolerance:
        tolerance = case.tolerance["rtol"], case.tolerance["atol"]
        outputs = {
            i: replace(output, tolerance=tolerance) for i, output in recorded.outputs.items()
        }
        recorded = replace(recorded, outputs=outputs)
    reference = make_output_reference([output.values for output in recorded.outputs.values()])
    graph = case if case.is_graph else None
    return ReferenceSource(reference, recorded.source, graph=graph, recorded=recorded)


def load_onnx(file: str, data: Data) -> ReferenceSource:
    from tvmbench.reference.networks import compute_outputs  # imports optional dependencies
    from tvmbench.reference.onnx_perturbation import OnnxModel

    inputs = list(data.values())
    reference = make_output_reference(compute_outputs(file, inputs))
    return ReferenceSource(reference, "ONNX Runtime", model=OnnxModel(file, inputs))


def load_python_reference(
    case: Case, data: Data, process: WorkerProcess[RunsUserReference]
) -> ReferenceSource:
    """Return the case's `reference` function, or else its PyTorch model, run in `process`."""
    if not case.reference:
        inputs = list(data.values())
        reference = make_output_reference(process.call.compute_outputs(inputs))
        return ReferenceSource(reference, "PyTorch", model=_TorchModel(process, inputs))
    reference = make_function_reference(
        lambda *arrays: process.call.compute_outputs(list(arrays)), data
    )
    return ReferenceSource(reference, Path(case.reference).name)


def choose_for_module(
    case: Case,
    data: Data,
    start_processes: Sequence[Callable[[], WorkerProcess[RunsUnoptimizedModule]]],
) -> ReferenceSource:
    """Evaluate the module's source in NumPy, using the first TVM whose IR can be translated.

    Otherwise fall back to TVM's unoptimized build, with an `unverified_reason`. Each of
    `start_processes` forks a process that holds one TVM's module.
    """
    sources: list[tuple[WorkerProcess[RunsUnoptimizedModule], str]] = []
    for start_process in start_processes:
        try:
            process = start_process()
        except WorkerFailure as error:
            build_failure = error
            continue
        try:
            return _evaluate_graph(case, data, process) or _evaluate_module(case, data, process)
        except UnwrittenResult as error:
            raise _make_no_reference_error(UNINITIALIZED_OUTPUT_MESSAGE, str(error)) from None
        except UndefinedBehavior as error:
            return ReferenceSource(
                None, unverified_reason=f"the source is undefined: {error}; {_ADVICE}"
            )
        except (NotEvaluable, WorkerFailure) as error:
            sources.append((process, f"NumPy can't evaluate the source: {error}; {_ADVICE}"))
    if not sources:
        raise _make_no_reference_error(str(build_failure), *build_failure.evidence)
    for process, reason in sources:
        try:
            name = f"{process.call.get_name()}, compiled without optimisation"
            outputs = process.call.compute_outputs(_get_inputs(case, data, process))
        except WorkerFailure as error:
            if error.message == UNINITIALIZED_OUTPUT_MESSAGE:
                raise _make_no_reference_error(UNINITIALIZED_OUTPUT_MESSAGE) from None
        else:
            return ReferenceSource(
                make_output_reference(outputs), name, name, unverified_reason=reason
            )
    return ReferenceSource(None, unverified_reason=sources[0][1])


def _make_no_reference_error(cause: str, *evidence: str) -> Undecidable:
    lines = [f"the module's source can't be used as a reference: {cause}", *evidence, _ADVICE]
    return Undecidable("\n".join(lines))


def _get_inputs(
    case: Case, data: Data, process: WorkerProcess[RunsUnoptimizedModule]
) -> list[Array]:
    return [*(data[tensor.name] for tensor in case.inputs), *process.call.load_parameters()]


def _evaluate_graph(
    case: Case, data: Data, process: WorkerProcess[RunsUnoptimizedModule]
) -> ReferenceSource | None:
    """Evaluate the module as a graph of tvmbench's operators. Return None if that is impossible."""
    form = process.call.read_graph()
    if not form or any(call.op not in (*OPERATORS, BIND) for call in form.graph.steps.values()):
        return None
    graph = form.apply_to_case(case)
    inputs = {tensor.name: data[tensor.name] for tensor in case.inputs}
    tensors = {t.name: inputs[t.name] if t.name in inputs else make_data(t) for t in graph.tensors}
    reference = make_graph_reference(graph, tensors)
    try:
        exact = reference(None)
    except InvalidCase, KeyError:
        return None
    return ReferenceSource(
        lambda apply: reference(apply) if apply else exact, detail=_NUMPY_OPERATORS, graph=graph
    )


def _evaluate_module(
    case: Case, data: Data, process: WorkerProcess[RunsUnoptimizedModule]
) -> ReferenceSource:
    """Interpret the module in NumPy, or raise `NotEvaluable`.

    An operator without a NumPy implementation is replaced by its legalised TIR. That can't reveal
    a defect in the legalisation, so the result then has an `unverified_reason`.
    """
    name, inputs = process.call.get_name(), _get_inputs(case, data, process)
    legalized: set[str] = set()
    while True:
        if isinstance(module := process.call.translate_module(legalized), str):
            raise NotEvaluable(f"it has {module}")
        if unsupported := list_unsupported_operators(module) - legalized:
            legalized |= unsupported
            continue
        try:
            reference = make_module_reference(module, inputs)
            break
        except UnsupportedOperator as error:
            if error.operator in legalized:
                raise
            legalized.add(error.operator)
    reason = (
        f"tvmbench has no NumPy implementation of this call of {', '.join(sorted(legalized))}, "
        f"so the reference uses TVM's own legalisation; {_ADVICE}"
    )
    detail = f"{name}, interpreted in NumPy"
    return ReferenceSource(reference, name, detail, unverified_reason=reason if legalized else None)
