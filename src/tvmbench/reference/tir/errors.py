"""The exceptions of the TIR interpreter."""

from tvmbench.model import tir


class NotEvaluable(Exception):
    """The interpreter can't evaluate the program. The message is a clause that gives the cause."""


class WorkLimitExceeded(NotEvaluable):
    """The interpretation would take more operations than its limit."""


class UndefinedBehavior(NotEvaluable):
    """The source program has undefined behaviour on this data, so it has no reference result."""


class UnwrittenResult(UndefinedBehavior):
    """A function reads an element of a result before it writes it, or never writes it."""


class Dependence(Exception):
    """The iterations of `loop` can't be vectorized. `buffer` carries the dependence, if known."""

    def __init__(self, loop: tir.For, buffer: tir.Buffer | None = None) -> None:
        self.loop, self.buffer = loop, buffer
