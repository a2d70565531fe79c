"""Finds the compiler passes that appear slower, from the costs of paired compilations."""

import statistics
from collections.abc import Sequence

from tvmbench.analysis.ratio_estimate import Pair
from tvmbench.model.messages import TVMBENCH_PASS_PREFIX, CompileCost

CostPair = tuple[CompileCost, CompileCost]
# Below this duration, a pass's time is mostly page faults and measurement overhead.
_MIN_PASS_SECONDS = 1e-4
_CANDIDATE_RATIO = 1.04
# A pass that only the new side runs is reported if it takes this fraction of the compile time.
_MIN_NEW_PASS_FRACTION = 0.01
# Parallel compilations are noisy, so an outlier needs this ratio and this fraction of the total.
_MIN_OUTLIER_RATIO, _MIN_OUTLIER_FRACTION = 1.6, 0.2


def _list_pass_names(costs: Sequence[CostPair]) -> list[str]:
    """List the passes that the new side ran, except tvmbench's own."""
    names = dict.fromkeys(name for _, new in costs for name in new.stages)
    return [name for name in names if not name.startswith(TVMBENCH_PASS_PREFIX)]


def _get_pass_pair(costs: CostPair, name: str) -> Pair:
    base, new = costs
    return base.stages.get(name) or base.seconds * _MIN_NEW_PASS_FRACTION, new.stages[name]


def list_pass_pairs(costs: Sequence[CostPair], name: str) -> list[Pair]:
    """Return the paired times of the pass `name`.

    If the base lacks the pass, its time is taken as `_MIN_NEW_PASS_FRACTION` of its compile time.
    """
    return [_get_pass_pair(cost_pair, name) for cost_pair in costs if cost_pair[1].stages.get(name)]


def _compute_median_ratio(pairs: Sequence[Pair]) -> float:
    return statistics.median(new / base for base, new in pairs)


def find_candidate_passes(costs: Sequence[CostPair]) -> list[str]:
    """Return the passes whose median time ratio in `costs` exceeds `_CANDIDATE_RATIO`."""
    return [
        name
        for name in _list_pass_names(costs)
        if (pairs := list_pass_pairs(costs, name))
        and _compute_median_ratio(pairs) > _CANDIDATE_RATIO
        and statistics.median(new for _, new in pairs) > _MIN_PASS_SECONDS
    ]


def find_outliers(costs: Sequence[CostPair]) -> list[tuple[str, int, float]]:
    """Return the passes that slowed far more in one compilation than in the others.

    Each entry has the pass, the compilation's index and the pass's median ratio. Entries are sorted
    by the added seconds, descending.
    """
    entries = []
    for name in _list_pass_names(costs):
        pairs = {
            index: _get_pass_pair(entry, name)
            for index, entry in enumerate(costs)
            if entry[1].stages.get(name)
        }
        median_ratio = statistics.median_low([new / base for base, new in pairs.values()] or [1])
        losses = [
            (new - base * median_ratio, index)
            for index, (base, new) in pairs.items()
            if new > base * max(median_ratio, 1) * _MIN_OUTLIER_RATIO
            and new - base > _MIN_OUTLIER_FRACTION * costs[index][0].seconds
        ]
        if losses:
            loss, index = max(losses)
            entries.append((loss, name, index, median_ratio))
    return [entry[1:] for entry in sorted(entries, reverse=True)]
