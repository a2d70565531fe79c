"""Reduces a model to its failing layer, and converts a module to an equivalent graph."""

import bisect
import contextlib
import functools
import tempfile
from collections.abc import Callable, Generator
from dataclasses import replace

import numpy as np

from tvmbench.checking.oracle import Oracle
from tvmbench.environments.tvm_worker import Worker
from tvmbench.ipc.protocols import ExtractsSubgraphs
from tvmbench.model.case import Case, Tensor
from tvmbench.model.errors import InvalidCase
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.tensor_files import load_array, widen_narrow_floats
from tvmbench.reference.data import make_data
from tvmbench.reference.tolerance import Undecidable


@contextlib.contextmanager
def _open_extractor(worker: Worker, case: Case, file: str) -> Generator[ExtractsSubgraphs]:
    with contextlib.closing(Oracle(case, worker)) as oracle:
        if file.lower().endswith(".onnx"):
            # Both imports need the `onnx` extra. `networks` is first, to report if it is missing.
            from tvmbench.reference.networks import load_model

            # isort: split
            from tvmbench.authoring.model_import.onnx_subgraphs import SubgraphExtractor

            yield SubgraphExtractor(
                load_model(file), list(map(load_array, oracle.inputs)), bool(case.dynamic)
            )
        else:
            with worker.fork(
                lambda root: root.create_subgraph_extractor(file, oracle.inputs)
            ) as process:
                yield process.call


def find_failing_layer(worker: Worker, case: Case, is_failing: Callable[[Case], bool]) -> Case:
    """Bisect for the shortest failing prefix of the operators, then for its shortest failing
    suffix.

    The returned case's inputs have their reference values from the complete model. Its `text`
    lists its operators, and its files are deleted when `worker` closes.
    """
    model_file = str(case.model)
    with _open_extractor(worker, case, model_file) as extractor:
        names = extractor.list_operator_names()

        @functools.cache
        def check_subgraph(start: int, stop: int) -> Case | None:
            directory = tempfile.mkdtemp(dir=worker.scratch_directory)
            file = f"{directory}/part.{model_file.rpartition('.')[2].lower()}"
            try:
                inputs, arrays = extractor.extract_subgraph(start, stop, file)
            except InvalidCase, WorkerFailure:
                return None
            tensors = tuple(
                replace(t, range=None, file=f"{directory}/{t.name}.npy") for t in inputs.tensors
            )
            for tensor, array in zip(tensors, arrays, strict=True):
                np.save(str(tensor.file), widen_narrow_floats(array))
            sizes, text = dict(inputs.sizes[0]), "\n".join(names[start:stop])
            frontend = {key: value for key, value in case.frontend.items() if "_dict" not in key}
            subgraph = replace(
                case, model=file, inputs=tensors, dynamic=sizes, text=text, frontend=frontend
            )
            return subgraph if is_failing(subgraph) else None

        count = len(names)
        stop = bisect.bisect_left(
            range(count), True, 1, key=lambda index: bool(check_subgraph(0, index))
        )
        # Most defects need at most three consecutive operators, so try those suffixes first.
        for length in range(1, min(stop, 3) + 1):
            if subgraph := check_subgraph(stop - length, stop):
                return subgraph
        start = (
            bisect.bisect_left(
                range(stop), True, 1, key=lambda index: not check_subgraph(index, stop)
            )
            - 1
        )
        return check_subgraph(start, stop) or replace(case, text="\n".join(names))


def convert_to_graph(worker: Worker, case: Case, max_values: int) -> Case | None:
    """Return `case` with a graph instead of its module, or None if no graph can express it.

    A constant with more than `max_values` elements gets random values in the same range.
    """

    def inline_data(tensor: Tensor) -> Tensor:
        if not tensor.file:
            return tensor
        data = widen_narrow_floats(make_data(tensor))
        if tensor.size > max_values:
            return replace(tensor, file=None, range=(data.min().item(), data.max().item()))
        return replace(tensor, file=None, values=tuple(data.ravel().tolist()))

    with contextlib.closing(Oracle(case, worker)) as oracle, contextlib.suppress(Undecidable):
        if graph := oracle.reference_source.graph:
            return replace(graph, weights=tuple(map(inline_data, graph.weights)))
    return None
