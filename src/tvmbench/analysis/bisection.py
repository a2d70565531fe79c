"""Finds the first bad step in a sequence in which some steps cannot be tested."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvmbench.model.change import MEASURES, Change, Verdict

# Testing a step may require a build, so the search ends after this many consecutive skips.
_MAX_CONSECUTIVE_SKIPS = 8


def find_first_bad[T](
    steps: Sequence[T], is_bad: Callable[[T], bool | None], try_first: T | None = None
) -> Sequence[T]:
    """Return the candidates for the first bad step. `steps[0]` must be good, and `steps[-1]` bad.

    `is_bad` returns None to skip a step, which can leave several candidates.
    """
    good, bad, skipped, consecutive_skips = 0, len(steps) - 1, set[int](), 0
    index = (
        steps.index(try_first)
        if try_first in steps[1:-1]
        else _choose_next_index(good, bad, skipped)
    )
    while index is not None and consecutive_skips < _MAX_CONSECUTIVE_SKIPS:
        if (verdict := is_bad(steps[index])) is None:
            skipped.add(index)
            consecutive_skips += 1
        else:
            good, bad, consecutive_skips = (good, index, 0) if verdict else (index, bad, 0)
        index = _choose_next_index(good, bad, skipped)
    return steps[good + 1 : bad + 1]


def _choose_next_index(good: int, bad: int, skipped: set[int]) -> int | None:
    """Return the middle of the longest untested range between the indices `good` and `bad`.

    Skipped steps tend to be consecutive, so ranges adjacent to `good` or `bad` are preferred.
    """
    tried = sorted({good, bad, *(index for index in skipped if good < index < bad)})
    ranges = [range(a + 1, b) for a, b in itertools.pairwise(tried)]
    longest = max(ranges[0], ranges[-1], key=len) or max(ranges, key=len)
    return longest[len(longest) // 2] if longest else None


@dataclass(frozen=True)
class Symptom:
    """One regression of one variant, between the good step and the bad step."""

    change: Change
    name: str

    def is_present_in(self, change: Change, checked: Sequence[str]) -> bool | None:
        """Return whether a step has this symptom, or None if that is inconclusive.

        `change` compares the step with the good step. `checked` lists the checks that ran on it.
        """
        if not change.compared or self.name in change.unverified:
            return None
        if self.name in self.change.newly_failed:
            return self.name in change.newly_failed if self.name in checked else None
        if self.name not in MEASURES:
            return self.name in change.regressions if "values" in checked else None
        ratio, total_ratio = change.measures.get(self.name), self.change.measures[self.name].value
        if ratio is None or ratio.value is None or ratio.high is None or total_ratio is None:
            return None
        halfway = total_ratio**0.5
        if ratio.verdict is Verdict.SLOWER:
            return bool(ratio.value > halfway)
        return False if ratio.verdict is not Verdict.INCONCLUSIVE or ratio.high < halfway else None


def find_worst_symptom(changes: Sequence[Change]) -> Symptom | None:
    """Select the regression to bisect.

    Failed checks come first and exact metrics second, because they are deterministic. The largest
    slowdown comes last.
    """

    def get_priority(symptom: Symptom) -> tuple[bool, bool, float]:
        ratio = symptom.change.measures.get(symptom.name)
        return symptom.name in symptom.change.newly_failed, not ratio, (ratio and ratio.value) or 0

    symptoms = [Symptom(change, name) for change in changes for name in change.regressions]
    return max(symptoms, key=get_priority, default=None)
