"""Builds a case for each distinct layer of an ONNX model."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmbench.authoring.model_import.onnx_layers import extract_layers
from tvmbench.case.load import load_table
from tvmbench.model.captured import ModelInputs
from tvmbench.model.case import Tensor
from tvmbench.model.errors import InvalidCase
from tvmbench.reference.data import make_data
from tvmbench.reference.validation import validate_case

_VARIANTS = {"fusion": "on", "schedule": ["stock", "tuned"]}


def _exclude_negatives(tensor: Tensor) -> Tensor:
    """Clamp `tensor.range` to nonnegative values, since Relax's `take` has no negative indices."""
    return replace(tensor, range=tensor.range and (max(tensor.range[0], 0), tensor.range[1]))


def build_layer_tables(
    model: Any, inputs: ModelInputs, file: Path, case_file: Path
) -> tuple[dict[str, dict[str, Any]], Counter[str]]:
    """Return a case table for each distinct layer, and the counts of unsupported operators."""
    data = [make_data(_exclude_negatives(tensor)) for tensor in inputs.tensors]
    layers, unsupported = extract_layers(model, data)
    tables: dict[str, dict[str, Any]] = {}
    for number, occurrences in enumerate(layers, 1):
        table, count = occurrences[0], len(occurrences)
        name = f"{number:02}_{table.pop('name')}"
        table = {"about": f"{count} in {file.name}.", "tags": ["layer"], **table, "only": _VARIANTS}
        try:
            validate_case(load_table(case_file, name, table))
            tables[name] = table
        except InvalidCase as error:
            unsupported[str(error).splitlines()[0]] += count
    return tables, unsupported
