"""The programs that a bug report's script passed to TVM, as recorded by `import --run`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvmbench.model.case import Tensor
from tvmbench.model.script_trace import Array, CallId, ScriptTrace

SYMBOLIC_SIZE = 7
"""The default value of a symbolic dimension that the script does not bind."""
EXPECTED_NAME = re.compile(r"expect|want|after|golden|desired", re.IGNORECASE)
"""Matches the variable names that TVM's tests use for an expected module."""
Event = tuple[int, int]
"""Identifies a call to TVM by its line number and the number of previous calls on that line.

Calls to frontends other than `from_onnx` and `from_exported_program` are counted separately,
from -1 downwards, because the events in existing case files do not count them.
"""
_DEFAULT_PIPELINE_PREFIX = [
    f"{name}()"
    for name in ("LegalizeOps", "AnnotateTIROpPattern", "FoldConstant", "FuseOps", "FuseTIR")
]


def strip_default_passes(passes: Sequence[str]) -> list[str]:
    """Return `passes` without its longest suffix that is a prefix of TVM's default pipeline."""
    normalized = [re.sub(r"enable_warning=\w+", "", call) for call in passes]
    starts = (
        index
        for index in range(len(normalized) + 1)
        if normalized[index:] == _DEFAULT_PIPELINE_PREFIX[: len(normalized) - index]
    )
    return list(passes[: next(starts)])


def list_variable_names(parameter: str) -> list[str]:
    """Return the names that scripts give to the data for `parameter`, most likely first."""
    return [
        parameter,
        f"{parameter}_np",
        f"np_{parameter}",
        f"{parameter}_data",
        f"{parameter}_val",
    ]


def parse_target_string(text: str) -> dict[str, Any]:
    """Convert a legacy target string, such as `llvm -mcpu=haswell`, to a dictionary of options."""
    kind, *options = text.split()
    target: dict[str, Any] = {"kind": kind}
    for option in options:
        name, _, value = option.lstrip("-").partition("=")
        is_list = name in ("mattr", "keys", "libs")
        target[name] = value.split(",") if is_list else int(value) if value.isdigit() else value
    return target


@dataclass(frozen=True)
class ModelInputs:
    """A model's input tensors, and candidate values for their symbolic dimensions."""

    tensors: tuple[Tensor, ...]
    sizes: Sequence[Mapping[str, int]]
    """Rows of values for the symbolic dimensions. The tensors' shapes are for the first."""


@dataclass(frozen=True)
class CapturedProgram:
    """A module or a model, with the passes, target and data that the script used for it."""

    event: Event
    entry: str
    passes: Sequence[str] | None
    """None if a pass can't be written as a call with literal arguments."""
    target: Mapping[str, Any] | None
    config: Mapping[str, Any]
    context: Mapping[str, Any]
    data: Mapping[int, str]
    """Maps an input's index to the file with the values that the script passed."""
    model: str | None = None
    frontend: Mapping[str, Any] = field(default_factory=dict)
    fingerprint: int | None = None
    """The module's structural hash, if there was a module."""
    inputs: Sequence[Tensor] = ()
    """The entry function's tensor parameters, including the outputs of a PrimFunc."""
    results: Sequence[int] = ()
    """The indices of the buffers that a PrimFunc writes without an apparent previous read."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    scalars: Mapping[str, Any] = field(default_factory=dict)
    """The entry function's non-tensor arguments."""
    call_ids: Sequence[CallId] = ()
    """The script's calls of the program with `data`."""
    output_count: int = 0
    """The number of outputs of those calls."""
    converter: str | None = None
    """The frontend function that made the module, if there is no `model`."""
    framework_outputs: Sequence[Array] = ()
    """What the converted model computes from `data` in its own framework."""


@dataclass(frozen=True)
class Capture:
    programs: Sequence[CapturedProgram]
    faults: Sequence[str]
    """An error message for each statement of the script that failed."""
    may_need_another_tvm: bool
    trace: ScriptTrace = field(default_factory=ScriptTrace)
    not_executable_reason: str | None = None
    """Why the script cannot be run with TVM's real compiler and runtime on this machine."""
