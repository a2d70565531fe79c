"""The three outcomes of a check, and the exit status that follows from them."""

from collections.abc import Iterable

from tvmbench.model.errors import Exit
from tvmbench.model.variant import StringEnum


class Outcome(StringEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNVERIFIED = "unverified"


def combine_outcomes(outcomes: Iterable[Outcome | None]) -> Outcome:
    """Return the worst of `outcomes`, ignoring None (skipped), or `UNVERIFIED` if all are None."""
    present = set(outcomes) - {None}
    if Outcome.FAILED in present:
        return Outcome.FAILED
    return Outcome.PASSED if present == {Outcome.PASSED} else Outcome.UNVERIFIED


def get_exit_status(outcomes: Iterable[Outcome | None]) -> Exit:
    """Return the exit status of a command, given the outcome of each variant."""
    statuses = {Outcome.PASSED: Exit.OK, Outcome.FAILED: Exit.FAILED}
    return statuses.get(combine_outcomes(outcomes), Exit.INCONCLUSIVE)
