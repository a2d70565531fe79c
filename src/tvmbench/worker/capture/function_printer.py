"""Prints a Relax function for the importers' TVMScript translator."""

import ast
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np

from tvmbench.model.case import DTYPES, Tensor
from tvmbench.model.tensor_files import widen_narrow_floats
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.lookup import find_required
from tvmbench.tvm_api.traversal import UnsupportedConstruct

_METADATA_REFERENCE = re.compile(r'metadata\["([\w.]+)"\]\[(\d+)\]')
_METADATA_JSON = re.compile(r'load_json\((""".*?""")\)', re.DOTALL)


def print_function(function: Any, directory: str) -> tuple[str, tuple[Tensor, ...]]:
    """Return `function` in TVMScript, and its tensor constants, which are saved in `directory`.

    In the text, each `metadata[...]` is replaced by the name of its constant.
    """
    script = str(function.script())
    if not (references := {match[0]: match for match in _METADATA_REFERENCE.finditer(script)}):
        return script, ()
    if not (json := _METADATA_JSON.search(function.script(show_meta=True))):
        raise UnsupportedConstruct("metadata that is not printed as JSON")
    metadata = find_required("ir").load_json(ast.literal_eval(json[1]))
    used_names = set(re.findall(r"\w+", script))
    names = (f"w{index}" for index in itertools.count() if f"w{index}" not in used_names)
    weights = {
        text: _save_constant(metadata[match[1]][int(match[2])], next(names), directory)
        for text, match in references.items()
    }
    script = _METADATA_REFERENCE.sub(lambda match: weights[match[0]].name, script)
    return script, tuple(weights.values())


def _save_constant(constant: Any, name: str, directory: str) -> Tensor:
    tensor = compat.get_constant_tensor(constant) if compat.is_constant(constant) else None
    if tensor is None or (dtype := str(getattr(tensor, "dtype", None))) not in DTYPES:
        raise UnsupportedConstruct("metadata that is not a tensor of a supported dtype")
    array, file = widen_narrow_floats(tensor.numpy()), str(Path(directory, f"{name}.npy"))
    np.save(file, array)
    return Tensor(name, dtype, array.shape, array.shape, file=file)
