"""Searches for the fastest options of `tuned` on one case, one decision at a time."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tvmbench.analysis.ratio_estimate import RUN_TIME
from tvmbench.analysis.sequential_test import confirm_ratio_above, measure_ratio
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.tvm_worker import Worker
from tvmbench.measuring.paired_timing import ProgramPair, Side
from tvmbench.model.case import Case
from tvmbench.model.change import Ratio, Verdict
from tvmbench.model.result import Result
from tvmbench.model.variant import Variant

# An option replaces the default only if it is faster by this factor.
_MIN_SPEEDUP = 1.02


@dataclass
class Search:
    """The outcome of tuning one case."""

    default: Result
    winners: Mapping[str, str] = field(default_factory=dict)
    """The fastest option of each decision whose default was replaced."""
    ratio: Ratio | None = None
    """The time with `winners`, divided by the time with the defaults."""
    tried: int = 0
    rejected: list[tuple[str, Result]] = field(default_factory=list)
    """The candidates that failed a check."""


def tune(worker: Worker, case: Case, variant: Variant) -> Search:
    """Search for options that are faster with `variant.threads`, and no slower with 1 thread."""
    with contextlib.ExitStack() as stack:
        default = best = stack.enter_context(CaseRun(worker, case))
        search, decided = Search(default.check(variant)), set[str]()
        # An option can change the kernels, so the remaining decisions are listed again each time.
        while search.default.correct and (remaining := _list_decisions(best, variant, decided)):
            name, options = remaining[0]
            decided.add(name)
            for option in options[1:]:
                winners = {**search.winners, name: option}
                settings = replace(worker.settings, tuning={case.compute_digest(): winners})
                candidate = stack.enter_context(CaseRun(worker, case, default.oracle, settings))
                result = candidate.check(variant)
                search.tried += 1
                if not result.correct:
                    search.rejected.append((f"{name} = {option}", result))
                elif result.status is search.default.status and _is_better(
                    candidate, best, variant
                ):
                    best, search.winners = candidate, winners
                    continue
                candidate.close()
        if search.winners:  # the best of many candidates has a selection bias, so it is remeasured
            programs = ProgramPair(Side(default, variant), Side(best, variant))
            search.ratio = measure_ratio(programs.sample, RUN_TIME, programs.sample_relinked)
            if search.ratio.verdict is not Verdict.FASTER:
                search.winners = {}
        return search


def _list_decisions(
    run: CaseRun, variant: Variant, decided: set[str]
) -> list[tuple[str, Sequence[str]]]:
    """Return the name and the options, default first, of each decision that is not in `decided`."""
    choices = run.builds.get_build(variant).lowered.choices
    return [(name, options) for name, options in choices.items() if name not in decided]


def _is_faster(run: CaseRun, other: CaseRun, variant: Variant) -> bool:
    programs = ProgramPair(Side(run, variant), Side(other, variant))
    return bool(confirm_ratio_above(programs.sample, _MIN_SPEEDUP))


def _is_better(candidate: CaseRun, best: CaseRun, variant: Variant) -> bool:
    return _is_faster(candidate, best, variant) and (
        variant == variant.baseline or not _is_faster(best, candidate, variant.baseline)
    )
