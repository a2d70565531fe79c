"""Builds the case table for a complete model, with its dynamic dimensions symbolic."""

from typing import Any

from tvmbench.authoring.case_serializer import serialize_tensor
from tvmbench.model.captured import ModelInputs


def build_model_table(file_name: str, inputs: ModelInputs) -> dict[str, Any]:
    rows = [dict(row) for row in inputs.sizes if row]
    return {
        "model": file_name,
        "params": rows,
        "dynamic": list(next(iter(rows), ())),
        "inputs": {tensor.name: serialize_tensor(tensor) for tensor in inputs.tensors},
    }
