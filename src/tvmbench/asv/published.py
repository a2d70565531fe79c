"""Publishes ASV's site, and reads each machine's history from it."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from asv import util
from asv.config import Config
from asv.graph import Graph

from tvmbench.analysis.steps import add_steps
from tvmbench.asv import site_data
from tvmbench.asv.stored import iter_series
from tvmbench.asv.tracking import discover_case_benchmarks
from tvmbench.case.describe import describe_cases
from tvmbench.model.errors import SetupError, UsageError
from tvmbench.model.saved import Commit, History
from tvmbench.releases import TAG_PAGES
from tvmbench.storage.paired_log import PairedLog


class Timeline:
    """The results and the site that one ASV configuration file specifies."""

    def __init__(self, configuration: Path) -> None:
        self._configuration_file = configuration.absolute()
        self._root = self._configuration_file.parent
        try:
            self._conf = Config.load(str(self._configuration_file))
        except util.UserError as error:
            raise UsageError(str(error)) from None
        self._results_directory = Path(self._root, self._conf.results_dir)
        self.site_name = Path(self._conf.html_dir).name

    @property
    def has_results(self) -> bool:
        return (self._results_directory / "benchmarks.json").is_file()

    def publish(self, site: Path) -> None:
        """Run `asv publish` into `site`. ASV deletes `site`, so it must be empty or an ASV site."""
        if site.exists() and any(site.iterdir()) and not (site / "asv.js").is_file():
            raise UsageError(f"{site} is not empty and is not an ASV site; move it or change --out")
        options = "--config", str(self._configuration_file), "--html-dir", str(site.absolute())
        command = [sys.executable, "-m", "asv", "publish", "--no-pull", *options]
        process = subprocess.run(command, capture_output=True, text=True, cwd=self._root)
        if process.returncode:
            raise SetupError(f"asv publish failed:\n{(process.stdout + process.stderr)[-2000:]}")
        site_data.fill_summary_graphs(site)
        site_data.add_reports_link(site)

    def iter_histories(self, site: Path) -> Iterator[History]:
        """Yield one history per machine from `site`. Times from two machines are not comparable."""
        index = json.loads((site / "index.json").read_bytes())
        benchmarks = discover_case_benchmarks(str(self._root / self._conf.benchmark_dir))
        case_by_benchmark = {
            name: benchmark.func.tvmbench_tracks[0]
            for name, benchmark in benchmarks.items()
            if name in index["benchmarks"]
        }
        cases = {case.id: case for case in case_by_benchmark.values()}.values()
        common_fields: dict[str, Any] = {
            "descriptions": describe_cases(cases),
            "confirmation": self._get_confirmation_command(),
            "case_files": {case.id: os.path.relpath(case.file, self._root) for case in cases},
            "site": f"{site.name}/index.html",
        }
        for machine in index["graph_param_list"]:
            graphs = {
                name: dict(json.loads(file.read_bytes()))
                for name in case_by_benchmark
                if (file := site / f"{Graph.get_file_path(machine, name)}.json").exists()
            }
            revisions = sorted({revision for graph in graphs.values() for revision in graph})
            scales = PairedLog(self._results_directory / machine["machine"]).get_scales()
            all_series = [
                replace(series, case=case_by_benchmark[name].id)
                for name, graph in graphs.items()
                for series in iter_series(
                    index["benchmarks"][name], [*map(graph.get, revisions)], scales
                )
            ]
            if all_series:
                commits = [self._read_commit(index, revision) for revision in revisions]
                yield History(
                    index["project"], machine, commits, add_steps(all_series), **common_fields
                )

    def _get_confirmation_command(self) -> list[str]:
        """Return the command that confirms a step, without its two commit arguments."""
        if self._conf.dvcs == "tvm-releases":
            return ["tvmbench", "compare"]
        settings = getattr(self._conf, "tvmbench", {})
        if settings.get("commits_of") == "tvmbench":
            return ["asv", "continuous", "--config", self._configuration_file.name]
        sources = (
            f"--{name}={settings[name]}" for name in ("wheels", "build") if settings.get(name)
        )
        return ["tvmbench", "bisect", "--repo", self._conf.repo, *sources]

    def _read_commit(self, index: Mapping[str, Any], revision: int) -> Commit:
        commit_hash = index["revision_to_hash"][str(revision)]
        name = next(
            (tag for tag, tag_revision in index["tags"].items() if tag_revision == revision),
            commit_hash[:10],
        )
        if self._conf.dvcs == "tvm-releases":
            return Commit(name, TAG_PAGES + name, argument=name.removeprefix("v"))
        prefix = index["show_commit_url"]
        url = prefix + commit_hash if prefix.startswith(("https:", "http:")) else None
        date = datetime.fromtimestamp(index["revision_to_date"][str(revision)] / 1000, UTC)
        return Commit(name, url, date=f"{date:%Y-%m-%d}")
