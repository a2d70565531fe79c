"""Rewrites `expect` and `known` rows to match results, preserving comments and layout."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit
from packaging.version import Version

from tvmbench.analysis.checks import list_expectations
from tvmbench.authoring.case_serializer import make_inline_value
from tvmbench.model.case import Case, Expectation, KnownFailure
from tvmbench.model.result import CHECKS, METRICS, Result, Status
from tvmbench.model.variant import Target, Variant, select_variants
from tvmbench.releases import RELEASES, matches_release
from tvmbench.storage.files import write_text

Build = tuple[Case, Variant]
_KNOWN_KEYS = ("fails", "seen", "tvm", "why", "strict")


def update_case_files(
    cases: Sequence[Case], results: Sequence[Result], version: str, bounds: bool = False
) -> list[str]:
    """Update the case files from `results`, and return the names of the changed tables.

    `cases` must include every case of those files, selected or not. A failure of `compile`,
    `bounds`, `run` or `values` is never added to `known`, and that build's metrics are ignored.
    If `bounds` is true, counts are recorded as upper bounds.
    """
    changed = []
    for file, in_file in itertools.groupby(cases, lambda case: case.file):
        raw = Path(file).read_bytes().decode()
        document = tomlkit.parse(raw.removeprefix("\ufeff"))
        for name, members in itertools.groupby(in_file, lambda case: case.table):
            before = tomlkit.dumps(document)
            table = _TableUpdater(document[name], list(members), results, version)
            table.update_expectations(bounds)
            table.update_known()
            if tomlkit.dumps(document) != before:
                changed.append(f"{Path(file).stem}/{name}")
        byte_order_mark = "\ufeff" if raw.startswith("\ufeff") else ""
        if (text := byte_order_mark + tomlkit.dumps(document)) != raw:
            write_text(
                Path(file),
                text.replace("\r\n", "\n").replace("\n", "\r\n") if "\r\n" in raw else text,
            )
    return changed


class _TableUpdater:
    def __init__(
        self, toml: Any, cases: list[Case], results: Sequence[Result], version: str
    ) -> None:
        self._toml, self._cases, self._version = toml, cases, version
        self._results_by_build = defaultdict[object, list[Result]](list)
        for result in results:
            if result.status not in (Status.SKIP, Status.ERROR) and not result.unverified:
                self._results_by_build[result.case, result.variant.build_key].append(result)
        # Always include CPU builds, so that CUDA results can't rewrite a row for both targets.
        variants = select_variants(target=[Target.CPU, *(r.variant.target for r in results)])
        self._builds = [(c, v) for c in cases for v in c.filter_variants(variants)]

    def _get_results(self, build: Build) -> list[Result]:
        """Return the results of `build`. On a CPU, all thread counts share one build."""
        return self._results_by_build[build[0].id, build[1].build_key]

    def _get_rows(self, key: str) -> Any:
        if key not in self._toml or isinstance(self._toml[key], Mapping):
            self._toml[key] = make_inline_value(
                [self._toml[key].unwrap()] if key in self._toml else []
            )
        return self._toml[key]

    def _append_row(self, key: str, row: Mapping[str, Any]) -> None:
        rows = self._get_rows(key)
        rows.append(dict(row) if isinstance(rows, tomlkit.items.AoT) else make_inline_value(row))

    def _iter_row_filters(self, builds: Sequence[Build]) -> Iterator[dict[str, Any]]:
        """Yield row filters that together match exactly `builds`."""
        by_case = {case.id: [v for c, v in builds if c is case] for case in self._cases}
        is_uniform = len(set(map(tuple, by_case.values()))) == 1
        for case in self._cases[:1] if is_uniform else self._cases:
            identity = {"id": case.params["id"]} if "id" in case.params else case.params
            case_filter = {} if is_uniform else identity
            on_cpu = [v for v in by_case[case.id] if v.target is Target.CPU]
            yield from ({**case_filter, **v.axes} for v in by_case[case.id] if v not in on_cpu)
            fusions: dict[tuple[str, ...], list[str]] = {}
            for schedule in dict.fromkeys(variant.schedule.value for variant in on_cpu):
                schedule_variants = (v for v in on_cpu if v.schedule == schedule)
                key = tuple(dict.fromkeys(variant.fusion.value for variant in schedule_variants))
                fusions.setdefault(key, []).append(schedule)
            for fusion, schedules in fusions.items():
                axes = {"fusion": list(fusion), "schedule": schedules}
                yield {
                    **case_filter,
                    **{
                        axis: values[0] if len(values) == 1 else values
                        for axis, values in axes.items()
                    },
                }

    def _find_violations(self, build: Build) -> Iterator[tuple[Expectation, Any]]:
        """Yield each expectation that `build` violates, with its value. Skip known failures."""
        results = self._get_results(build)
        metrics = next((result.metrics for result in results if result.metrics), {})
        known_failures = {name for row in self._get_known_rows(build) for name in row.fails}
        for row in list_expectations(*build) if _is_correct(results) else ():
            actual = None if row.metric in known_failures else metrics.get(row.metric)
            if actual is not None and not row.is_satisfied_by(actual):
                yield row, actual

    def update_expectations(self, bounds: bool) -> None:
        violations: dict[tuple[int, str, str], tuple[Expectation, Any, list[Build]]] = {}
        for build in self._builds:
            for row, actual in self._find_violations(build):
                value = _make_condition(row, actual, bounds)
                key = row.row, row.metric, repr(value)
                violations.setdefault(key, (row, value, []))[2].append(build)
        for (index, metric, _), (row, value, builds) in violations.items():
            applicable_builds = [
                b
                for b in self._builds
                if any((e.row, e.metric) == (index, metric) for e in list_expectations(*b))
            ]
            if len(builds) == len(applicable_builds) and index >= 0:
                self._get_rows("expect")[index][metric] = make_inline_value(value)
                continue
            old_row = self._get_rows("expect")[index].unwrap() if index >= 0 else {}
            for new_filter in (
                self._iter_row_filters(builds) if len(builds) < len(applicable_builds) else [{}]
            ):
                # A row overrides another only if it has more filter keys.
                new_filter = {key: old_row[key] for key in row.filter_keys} | new_filter
                neutral_filters: list[dict[str, Any]] = [
                    {"target": "cpu"},
                    {"threads": [1, 2, 4, 8]},
                ]
                while index >= 0 and neutral_filters and new_filter.keys() <= set(row.filter_keys):
                    new_filter = neutral_filters.pop(0) | new_filter
                self._append_row("expect", {**new_filter, metric: value})

    def _get_known_rows(self, build: Build) -> list[KnownFailure]:
        rows = (row for row in build[0].known if row.where.matches(build[1]))
        return [row for row in rows if matches_release(row.releases, self._version)]

    def update_known(self) -> None:
        rows = {row.row: row for build in self._builds for row in self._get_known_rows(build)}
        for index, row in sorted(rows.items(), reverse=True):
            states: dict[str, tuple[dict[str, Any], list[Build]]] = {}
            for build in (
                b for b in self._builds if index in [k.row for k in self._get_known_rows(b)]
            ):
                state = _compute_known_state(
                    row, [r for r in self._get_results(build) if row.where.matches(r.variant)]
                )
                states.setdefault(repr(state), (state, []))[1].append(build)
            if list(states) != [repr(_compute_known_state(row, []))]:
                self._replace_known(index, row, list(states.values()))

    def _replace_known(
        self, index: int, row: KnownFailure, states: list[tuple[dict[str, Any], list[Build]]]
    ) -> None:
        """Exclude the checked release from `row`, and add a row for each of `states` that fails."""
        release, rows = Version(self._version).base_version, self._get_rows("known")
        old_row, ranges = rows[index].unwrap(), row.releases or ("",)
        is_latest = Version(release) >= Version(Version(RELEASES[-1].version).base_version)
        other_releases, this_release = (
            (f"<{release}", f">={release}") if is_latest else (f"!={release}", f"=={release}")
        )
        other_ranges = [",".join(filter(None, [text, other_releases])) for text in ranges]
        has_other_releases = any(
            matches_release(other_ranges, supported.version) for supported in RELEASES
        )
        for state, builds in states:
            if state["fails"]:
                row_filter = {
                    key: value for key, value in old_row.items() if key not in _KNOWN_KEYS
                }
                for new_filter in self._iter_row_filters(builds) if len(states) > 1 else [{}]:
                    notes = {
                        key: old_row[key] for key in ("tvm", "why", "strict") if key in old_row
                    }
                    new = {
                        **{k: v for k, v in state.items() if v},
                        **row_filter,
                        **new_filter,
                        **notes,
                    }
                    self._append_row(
                        "known", new | ({"tvm": this_release} if has_other_releases else {})
                    )
        if has_other_releases:
            rows[index]["tvm"] = other_ranges if len(other_ranges) > 1 else other_ranges[0]
        else:
            del rows[index]
        if not rows:
            del self._toml["known"]


def _is_correct(results: Sequence[Result]) -> bool:
    """Return whether no check failed. The metrics of an incorrect program are not recorded."""
    return not any(set(result.failed) & set(CHECKS) for result in results)


def _compute_known_state(row: KnownFailure, results: Sequence[Result]) -> dict[str, Any]:
    """Return `fails` and `seen` of `row`, updated from `results`.

    A check that did not run stays in `fails`.
    """

    def has_passed(check: str) -> bool:
        return bool(results) and all(check in r.checked and check not in r.failed for r in results)

    fails = [check for check in row.fails if not (row.strict and has_passed(check))]
    metrics = results[0].metrics if results and _is_correct(results) else {}
    return {
        "fails": fails,
        "seen": {m: metrics.get(m, row.seen[m]) for m in row.seen if m in fails},
    }


def _make_condition(row: Expectation, actual: Any, bounds: bool) -> Any:
    if row.relation in ("has", "lacks"):
        return f"not {row.value}" if row.relation == "has" else row.value
    if METRICS[row.metric] is int and (row.relation != "==" or bounds):
        return f"{'>=' if '>' in row.relation else '<='}{actual}"
    return actual
