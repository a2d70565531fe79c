"""Reads one machine's results from ASV's result files."""

import ast
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from asv.results import iter_results_for_machine

from tvmbench.environments.repositories import run_git
from tvmbench.model.saved import Series
from tvmbench.model.variant import AXES, Fusion, Schedule, Target, Variant
from tvmbench.storage.paired_log import PairedLog

type Benchmark = Mapping[str, Any]
"""A benchmark as ASV describes it in `benchmarks.json`."""
type _Row = Sequence[float | None] | None


def select_case_benchmarks(benchmarks: Mapping[str, Benchmark]) -> dict[str, Benchmark]:
    """Return those of `benchmarks` that `benchmarks_for` generated from cases."""
    return {
        name: benchmark
        for name, benchmark in benchmarks.items()
        if benchmark["param_names"] == list(AXES) and ".track_" in name
    }


def split_benchmark_name(benchmark: Benchmark) -> tuple[str, str]:
    """Return the case slug and the quantity of `benchmark`."""
    case, _, rest = benchmark["name"].rpartition(".track_")
    return case, rest.removeprefix("tuned_")


def format_series_name(benchmark: str, version: str, variant: Variant) -> str:
    """Return the key of a series in the paired log."""
    return f"{benchmark} {version} {variant.id}"


def list_commits_with_gaps(log: PairedLog, benchmarks: Mapping[str, Benchmark]) -> set[str]:
    """Return the commits with an inconclusive timing in `log` for a benchmark's current version."""
    current_versions = {f"{name} {benchmark['version']}" for name, benchmark in benchmarks.items()}
    return {commit for series, commit in log.gaps if series.rpartition(" ")[0] in current_versions}


def list_variants(benchmark: Benchmark) -> list[Variant]:
    """Return the variant of each column of the results of `benchmark`."""
    rows = itertools.product(*([*map(ast.literal_eval, axis)] for axis in benchmark["params"]))
    return [Variant(Target(t), Fusion(f), Schedule(s), threads) for t, f, s, threads in rows]


def _read_cell(row: _Row, column: int) -> float | None:
    """Return the value in `column` of `row`, or None if it failed, was skipped or was not run."""
    cell = row[column] if row else None
    return None if cell is None or math.isnan(cell) else cell


def iter_series(
    benchmark: Benchmark, rows: Sequence[_Row], scales: Mapping[float, str]
) -> Iterator[Series]:
    """Yield a series for each variant that has values. `rows` has one row per commit."""
    case, quantity = split_benchmark_name(benchmark)
    for column, variant in enumerate(list_variants(benchmark)):
        values = [_read_cell(row, column) for row in rows]
        if any(value is not None for value in values):
            series_scales = {
                value: scales[value] for value in filter(None, values) if value in scales
            }
            yield Series(case, variant, quantity, values, scales=series_scales)


class StoredResults:
    """The stored results of `machine` for `benchmarks`, loaded on first use."""

    def __init__(
        self, conf: Any, repo: Any, machine: str, benchmarks: Mapping[str, Benchmark]
    ) -> None:
        self._conf, self._repo, self._machine = conf, repo, machine
        self._benchmarks = select_case_benchmarks(benchmarks)

    @functools.cached_property
    def _rows(self) -> dict[str, dict[str, Any]]:
        """The result rows, by commit hash and benchmark name."""
        rows_by_commit: dict[str, dict[str, Any]] = {}
        for results in iter_results_for_machine(self._conf.results_dir, self._machine):
            rows_by_commit.setdefault(results.commit_hash, {}).update(
                (name, results.get_result_value(name, self._benchmarks[name]["params"]))
                for name in results.get_result_keys(self._benchmarks)
            )
        return rows_by_commit

    @functools.cached_property
    def _commit_indices(self) -> dict[str, int]:
        commits = run_git(Path(self._repo._path), "rev-list", "--all", "--date-order", "--reverse")
        return {commit: index for index, commit in enumerate(commits.split())}

    @functools.cached_property
    def commits(self) -> list[str]:
        """The commits that have results, oldest first."""
        return sorted(
            self._rows.keys() & self._commit_indices, key=self._commit_indices.__getitem__
        )

    def get_value(self, commit: str, benchmark: str, column: int) -> float | None:
        return _read_cell(self._rows[commit].get(benchmark), column)

    def sort_by_distance(self, commit: str) -> list[str]:
        """Return the commits that have results, nearest to `commit` first."""
        index = self._commit_indices.get(commit, len(self._commit_indices))
        return sorted(self.commits, key=lambda other: abs(self._commit_indices[other] - index))

    def has_results(self, commit: str) -> bool:
        return any(Path(self._conf.results_dir, self._machine).glob(f"{commit[:8]}-*.json"))

    def list_series(self) -> list[Series]:
        scales = PairedLog(Path(self._conf.results_dir, self._machine)).get_scales()
        return [
            series
            for name, benchmark in self._benchmarks.items()
            for series in iter_series(
                benchmark, [self._rows[commit].get(name) for commit in self.commits], scales
            )
        ]

    def list_nearest_values(self, commit: str, series: str) -> list[tuple[str, float]]:
        """Return the (commit, value) pairs of `series`, nearest to `commit` first."""
        name, _, variant_id = series.split()
        column = [variant.id for variant in list_variants(self._benchmarks[name])].index(variant_id)
        return [
            (other_commit, value)
            for other_commit in self.sort_by_distance(commit)
            if (value := self.get_value(other_commit, name, column))
        ]
