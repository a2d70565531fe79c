"""Runs case benchmarks inside ASV's process, since workers already isolate TVM.

A process per value, as in ASV, would import TVM and compile the case each time. A benchmark that
the user wrote runs in a subprocess in the commit's environment, through `TvmEnvironment.run`.
"""

import contextlib
import io
import json
import math
import traceback
from pathlib import Path
from typing import Any

from asv import runner

from tvmbench.asv.environment import TvmEnvironment
from tvmbench.asv.tracking import discover_case_benchmarks, to_asv_value
from tvmbench.model.errors import SetupError


def _discover_importable(benchmark_dir: str) -> dict[str, Any]:
    """Return the case benchmarks, ignoring modules that import only with a commit's TVM."""
    # `ignore_import_errors` also suppresses KeyboardInterrupt, so it is only the fallback.
    with contextlib.suppress(Exception):
        return discover_case_benchmarks(benchmark_dir)
    with contextlib.redirect_stderr(io.StringIO()):
        return discover_case_benchmarks(benchmark_dir, ignore_import_errors=True)


class InProcessSpawner(runner.Spawner):  # type: ignore[misc]
    def __init__(self, env: TvmEnvironment, benchmark_dir: str) -> None:
        super().__init__(env, benchmark_dir)
        self._case_benchmarks = _discover_importable(self.benchmark_dir)
        self._all_failed: dict[str, bool] = {}
        """For each benchmark, whether it has failed for every parameter that has run so far."""

    def run(self, name: str, result_file_name: str, **options: Any) -> Any:
        """Run `name`, which has the form `BENCHMARK-COLUMN`. Return its output and exit status."""
        benchmark_name, _, column = name.partition("-")
        if benchmark_name not in self._case_benchmarks:
            return super().run(name, result_file_name=result_file_name, **options)
        if self.env.skip_cause:
            return f"skipped: {self.env.skip_cause}", 1
        try:
            value = self._get_value(benchmark_name, int(column))
        except SetupError as error:  # this TVM is unusable for every benchmark
            self.env.skip_commit(error)
            return f"skipped: {error}", 1
        except Exception as error:
            self._all_failed.setdefault(benchmark_name, True)
            return "".join(traceback.format_exception_only(error)), 1
        if not (isinstance(value, float) and math.isnan(value)):
            self._all_failed[benchmark_name] = False
        elif self._all_failed.get(benchmark_name):
            return "", 1  # `asv find` would treat NaN as a result, and not skip the commit
        Path(result_file_name).write_text(json.dumps(value))
        return "", 0

    def _get_value(self, name: str, column: int) -> Any:
        benchmark, get_equivalent_value = self._case_benchmarks[name], self.env.get_equivalent_value
        if get_equivalent_value and (value := get_equivalent_value(name, column)) is not None:
            return to_asv_value(benchmark.func.tvmbench_tracks[1], value)
        benchmark.set_param_idx(column)
        return benchmark.do_run()
