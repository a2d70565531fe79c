"""Pairs the results of two saved runs, and estimates time ratios from their unpaired samples."""

import statistics
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tvmbench.analysis.changes import compare_results
from tvmbench.analysis.gates import apply_policy, get_case_policy
from tvmbench.model.case import Case
from tvmbench.model.change import MEASURES, Change, Policy, Ratio, Verdict
from tvmbench.model.result import Result, Status
from tvmbench.model.saved import SavedRun
from tvmbench.model.variant import Schedule, Variant

type _Samples = tuple[Sequence[float], Sequence[float]]
# The largest speedup of identical code that is attributed to noise.
_MAX_NOISE = 1.25
# The factor allowed for machine drift between two runs, beyond what their samples show.
_DRIFT = 1.15
_TUNED_DIFFERENTLY = (
    "The runs were tuned differently, so tuned variants are compared only by checks."
)
_ABSENT = "this run does not have this variant of the same computation"


def compare_saved(
    base: SavedRun,
    new: SavedRun,
    case_ids: Collection[str],
    variants: Sequence[Variant],
    cases: Mapping[str, Case],
    policy: Policy,
) -> tuple[list[Change], list[str]]:
    """Return the changes in the selected cases and variants, and the caveats for the reader."""
    caveats = list(_list_header_caveats(base, new))
    if not any(result.timing for run in (base, new) for result in run.results):
        # Neither run has timings, as after `tvmbench check`. Other gated measures stay required.
        policy = replace(policy, waived=(*policy.waived, MEASURES[0]))
    pairs = list(_match_results(base, new, case_ids, variants))
    changes = [
        replace(compare_results(a, b), same_as=b.same_as if a.same_as == b.same_as else None)
        for a, b in pairs
    ]
    if base.header["settings"].get("tuning") != new.header["settings"].get("tuning"):
        caveats.append(_TUNED_DIFFERENTLY)
        changes = [
            _keep_only_checks(c) if c.variant.schedule is Schedule.TUNED else c for c in changes
        ]
    if "time" not in policy.waived:
        samples = [_get_samples(*pair, _is_same_machine(base, new), caveats) for pair in pairs]
        is_same_build = base.header["tvm"]["build_hash"] == new.header["tvm"]["build_hash"]
        identical = [s for s, c in zip(samples, changes, strict=True) if s and not c.code_changed]
        drift = max((_compute_separation(*pair) for pair in identical), default=1)
        noise = _estimate_noise(identical, policy)
        for index, (change, pair) in enumerate(zip(changes, samples, strict=True)):
            if not change.is_timeable:
                continue
            if pair and (change.code_changed or is_same_build):
                ratio = compute_unpaired_ratio(*pair, drift, identical=not change.code_changed)
                changes[index] = replace(change, measures={"time": ratio})
            elif not is_same_build and all(result.correct for result in pairs[index]):
                case_policy = get_case_policy(cases.get(change.case), policy)
                changes[index] = _check_runtime(change, pair, noise, case_policy)
    if absent := sorted({r.case for pair in pairs for r in pair if r.reason == _ABSENT}):
        names = ", ".join(absent)
        caveats.append(f"Missing from one run, or edited between them, so not compared: {names}")
    changes = [apply_policy(c, get_case_policy(cases.get(c.case), policy)) for c in changes]
    return changes, list(dict.fromkeys(caveats))


def _keep_only_checks(change: Change) -> Change:
    """Drop the differences in code, which the tuning records may have caused."""
    unverified = (*change.unverified, *(["time"] if change.is_timeable else []))
    reason = change.reason or _TUNED_DIFFERENTLY
    missing = (*change.missing_metrics, *change.metrics)  # a gated one is then unverified
    change = replace(change, metrics={}, missing_metrics=missing, is_timeable=False)
    return replace(change, unverified=unverified, reason=reason)


def _get_machine(run: SavedRun) -> dict[str, object]:
    return {key: run.header["machine"][key] for key in ("cpu", "cores")}


def _is_same_machine(base: SavedRun, new: SavedRun) -> bool:
    return _get_machine(base) == _get_machine(new) and None not in _get_machine(base).values()


def _list_header_caveats(base: SavedRun, new: SavedRun) -> Iterator[str]:
    machines = _get_machine(base), _get_machine(new)
    if any(None in machine.values() for machine in machines):
        yield "Times are not compared: a file does not say which machine it is from."
    elif machines[0] != machines[1]:
        yield "Times are not compared: the machines differ, {} and {}.".format(*machines)
    if base.header["settings"] != new.header["settings"]:
        yield f"The settings differ: {base.header['settings']} and {new.header['settings']}."


def _match_results(
    base: SavedRun, new: SavedRun, case_ids: Collection[str], variants: Sequence[Variant]
) -> Iterator[tuple[Result, Result]]:
    """Yield both results of each variant. A missing result gets `Status.SKIP`."""
    before, after = (
        {
            (r.case, r.variant): r
            for r in run.results
            if r.case in case_ids and r.variant in variants
        }
        for run in (base, new)
    )
    for key in before | after:
        absent = Result(*key, Status.SKIP, reason=_ABSENT)
        is_edited = key in before and base.digests.get(key[0]) != new.digests.get(key[0])
        yield before.get(key, absent), absent if is_edited else after.get(key, absent)


def _get_samples(
    base: Result, new: Result, is_same_machine: bool, caveats: list[str]
) -> _Samples | None:
    """Return both results' samples, or None if not comparable. Append warnings to `caveats`."""
    if not (is_same_machine and base.timing and new.timing):
        return None
    if base.timing.timed_on != new.timing.timed_on:
        devices = f"{base.timing.timed_on} and {new.timing.timed_on}"
        caveats.append(f"Times are not compared where the devices differ, {devices}.")
        return None
    caveats.append(
        "Saved times were not interleaved, so they show only large changes. "
        "To see 1%, and to measure the runtime, compare the TVMs themselves."
    )
    return base.timing.samples, new.timing.samples


def _estimate_noise(identical: Iterable[_Samples], policy: Policy) -> float:
    """Estimate the noise factor as the largest speedup of identical code, up to `_MAX_NOISE`.

    Slowdowns are excluded, because they may be regressions of TVM's runtime.
    """
    minima = ((min(base), min(new)) for base, new in identical)
    gains = (base / new for base, new in minima if base - new >= policy.min_added_seconds)
    return min(max(gains, default=1), _MAX_NOISE)


def _check_runtime(
    change: Change, samples: _Samples | None, noise: float, policy: Policy
) -> Change:
    """Mark the time of identical code inconclusive if it increased, or if `samples` is None.

    Both the median and the minimum must increase: machine load can distort the median, and one
    unusually fast process the minimum.
    """
    ratio = Ratio(Verdict.INCONCLUSIVE)
    if samples:
        base, new = samples
        ratio = replace(
            compute_unpaired_ratio(base, new, noise, identical=False), verdict=ratio.verdict
        )
        factor = min(min(new) / min(base), statistics.median(new) / statistics.median(base))
        added_seconds = min(new) - min(base)
        if factor < policy.limit * noise * _DRIFT or added_seconds < policy.min_added_seconds:
            return change
    return replace(change, measures={"time": ratio}, suspected=not change.code_changed)


def _compute_separation(base: Sequence[float], new: Sequence[float]) -> float:
    """Return the factor by which all samples of one side exceed all of the other's, at least 1."""
    return max(min(new) / max(base), min(base) / max(new), 1)


def compute_unpaired_ratio(
    base: Sequence[float], new: Sequence[float], drift: float, identical: bool
) -> Ratio:
    """Estimate a ratio from samples that were not interleaved, which shows only a large change.

    `drift` is the largest separation of any unchanged code between the same two runs. `identical`
    means that one TVM build generated the same code on both sides.
    """
    slack = drift * _DRIFT
    low, high = min(new) / max(base) / slack, max(new) / min(base) * slack
    verdict = Verdict.SAME if identical else Verdict.INCONCLUSIVE
    if not low <= 1 <= high:
        verdict = Verdict.SLOWER if low > 1 else Verdict.FASTER
    return Ratio(verdict, statistics.median(new) / statistics.median(base), low, high)
