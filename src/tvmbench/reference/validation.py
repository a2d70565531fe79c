"""Evaluates a case's reference cheaply, to validate the case and to count its operations."""

from typing import Any

import numpy as np

from tvmbench.model.case import Case
from tvmbench.reference import memory
from tvmbench.reference.case_data import choose_distributions
from tvmbench.reference.data import make_data
from tvmbench.reference.evaluate import Apply, apply_exactly, evaluate
from tvmbench.reference.operators.table import Array, Operator

_MAX_RANDOM_TENSOR_SIZE = 2**16


def _make_validation_data(case: Case) -> dict[str, Array]:
    """Return the case's data, with ones for large float32 tensors not in `distributions`."""
    distributions = choose_distributions(case)
    return {
        tensor.name: np.broadcast_to(np.ones((), tensor.dtype), tensor.shape)
        if tensor.dtype == "float32"
        and tensor.size > _MAX_RANDOM_TENSOR_SIZE
        and tensor.name not in distributions
        else make_data(tensor, distributions.get(tensor.name))
        for tensor in case.tensors
    }


def validate_case(case: Case, apply: Apply = apply_exactly) -> None:
    """Raise `InvalidCase` for incompatible shapes, dtypes or arguments. Cheaper than `evaluate`.

    Only graphs and ONNX models are validated here. Workers validate cases that run user code.
    """
    if case.model and case.model.lower().endswith(".onnx"):
        from tvmbench.reference import networks  # imports optional dependencies

        networks.compute_outputs(case.model, list(_make_validation_data(case).values()))
    elif case.is_graph:
        size = sum(tensor.size * np.dtype(tensor.dtype).itemsize for tensor in case.tensors)
        memory.run_with_memory_limit(
            lambda: evaluate(case, _make_validation_data(case), apply, np.float32), size
        )


def count_multiply_adds(case: Case) -> int:
    """Count the multiply-adds of convolutions and products: output size * terms per element."""
    counts = []

    def apply_and_count(operator: Operator, arguments: dict[str, Any], dtype: str) -> Any:
        result = operator.function(**arguments)
        if operator.terms and operator.multiplies:
            counts.append(int(np.size(result) * operator.terms(arguments)))
        return result

    validate_case(case, apply_and_count)
    return sum(counts)
