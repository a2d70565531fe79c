"""A captured program in TVMScript, from which the dynamic importer derives a graph."""

from dataclasses import dataclass

from tvmbench.model.captured import CapturedProgram
from tvmbench.model.case import Tensor


@dataclass(frozen=True, kw_only=True)
class PrintedProgram(CapturedProgram):
    """A program whose module consists of one Relax function."""

    script: str
    """The function as TVM prints it, except that its tensor constants are free variables."""
    weights: tuple[Tensor, ...]
    """The tensor constants of `script`, each with its variable's name and an .npy file."""
