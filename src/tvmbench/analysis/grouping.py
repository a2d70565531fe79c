"""Groups the changes of a comparison by their cause."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tvmbench.analysis.explain import find_changed_launches
from tvmbench.analysis.runtime_costs import PROBES, isolate_probe_changes, iter_used_probes
from tvmbench.model.change import Change, Ratio, Verdict
from tvmbench.model.result import Result
from tvmbench.model.saved import SavedComparison
from tvmbench.model.variant import Variant

# If a pass changes the kernels of more operators than this, its changes are reported as one cause.
_MAX_GROUPS_PER_PASS = 3
_Results = Mapping[tuple[str, Variant], Result]


@dataclass
class Group:
    """Changes that have one cause, the most severe first."""

    changes: list[Change]
    operators: list[str] = field(default_factory=list)
    """The operators that all the changed kernels have in common."""

    @property
    def cases(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(change.case for change in self.changes))


def get_time_ratio(change: Change) -> Ratio:
    return change.measures.get("time", Ratio(Verdict.INCONCLUSIVE))


def sort_by_severity(changes: Iterable[Change]) -> list[Change]:
    def get_severity(change: Change) -> tuple[bool, bool, bool, float]:
        time = get_time_ratio(change)
        size = (time.changed and time.value) or 1
        is_slower = time.verdict is Verdict.SLOWER
        return not change.regressions, not change.undecided, not is_slower, -max(size, 1 / size)

    return sorted(changes, key=get_severity)


def group_changes(changes: Iterable[Change], key: Callable[[Change], object]) -> list[Group]:
    groups: dict[object, Group] = {}
    for change in sort_by_severity(changes):
        groups.setdefault(key(change), Group([])).changes.append(change)
    return list(groups.values())


def get_symptom(change: Change) -> str:
    """Return the first line of the evidence, without the numbers and kernel names that vary."""
    line = next(iter(change.evidence), change.reason or "").partition("\n")[0]
    return re.sub(r"\bin \S+:|[\d,.]+", "", line)


def index_results(comparison: SavedComparison) -> tuple[_Results, _Results]:
    base, new = (
        {(r.case, r.variant): r for r in run.results} for run in (comparison.base, comparison.new)
    )
    return base, new


def group_by_kernel_change(
    changes: Iterable[Change], results: tuple[_Results, _Results]
) -> list[Group]:
    """Group the changes that share their symptom, first differing pass and changed operator."""

    def list_changed_operators(change: Change) -> list[str]:
        base, new = (side.get((change.case, change.variant)) for side in results)
        sides = [side.launches if side else () for side in (base, new)]
        kernels = (
            a[index] for a, b in (sides[::-1], sides) for index in find_changed_launches(a, b)
        )
        return list(dict.fromkeys(name for kernel in kernels for name in kernel.operators))

    def get_origin(change: Change) -> object:
        first_pass = change.explanation and change.explanation.first_pass
        return change.newly_failed, change.newly_failed and get_symptom(change), first_pass

    all_groups = []
    for origin_group in group_changes(changes, get_origin):
        groups: list[Group] = []
        # Changes with fewer operators come first: they isolate the cause within a fused kernel.
        for change in sorted(
            origin_group.changes, key=lambda change: len(list_changed_operators(change))
        ):
            changed_operators = list_changed_operators(change)
            overlapping = (
                g
                for g in groups
                if g.operators == changed_operators or set(g.operators) & set(changed_operators)
            )
            if not (group := next(overlapping, None)):
                groups.append(group := Group([], changed_operators))
            group.changes.append(change)
            group.operators = [name for name in group.operators if name in changed_operators]
        all_groups += [origin_group] if len(groups) > _MAX_GROUPS_PER_PASS else groups
    return [Group(sort_by_severity(group.changes), group.operators) for group in all_groups]


@dataclass(frozen=True)
class RuntimeGroup:
    """Probes that changed in one direction, and the identical programs that changed with them."""

    verdict: Verdict
    probes: Mapping[str, float]
    """The change in seconds per use of each probe. Empty if no probe explains `changes`."""
    changes: list[Change]


def group_by_runtime_change(
    comparison: SavedComparison, changes: Sequence[Change]
) -> Iterator[RuntimeGroup]:
    """Group the slowdowns, and then the speedups, by the runtime probes that explain them.

    Each direction has up to three groups: fixed overheads, maths functions and unexplained changes.
    """
    probe_changes, new = isolate_probe_changes(comparison.probes), index_results(comparison)[1]

    def is_explained(probes: Mapping[str, float], change: Change) -> bool:
        result = new.get((change.case, change.variant))
        used = [
            (p, n)
            for p, n in iter_used_probes(result.runtime_calls if result else {})
            if p.name in probes
        ]
        predicted = sum(probes[probe.name] * uses for probe, uses in used)
        return (
            any(probe.maths for probe, _ in used)
            or predicted / get_time_ratio(change).added > 1 / 4
        )

    for verdict, sign in ((Verdict.SLOWER, 1), (Verdict.FASTER, -1)):
        remaining = sort_by_severity(
            change for change in changes if get_time_ratio(change).verdict is verdict
        )
        moved = {name: seconds for name, seconds in probe_changes.items() if seconds * sign > 0}
        for is_maths in (False, True):
            if probes := {n: s for n, s in moved.items() if bool(PROBES[n].maths) == is_maths}:
                explained = [change for change in remaining if is_explained(probes, change)]
                remaining = [change for change in remaining if change not in explained]
                yield RuntimeGroup(verdict, probes, explained)
        if remaining:
            yield RuntimeGroup(verdict, {}, remaining)
