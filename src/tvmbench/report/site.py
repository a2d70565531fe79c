"""Writes several reports as a static site, with an index page and a Markdown summary."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from tvmbench.analysis.trends import build_trends
from tvmbench.model.errors import UsageError
from tvmbench.model.saved import History, SavedRun
from tvmbench.report import exports
from tvmbench.report.html import TEMPLATES, Saved, build_overview, render_html
from tvmbench.storage import files, result_files

_GENERATOR_TAG = b'<meta name="generator" content="tvmbench">'


def _check_overwritable(page: Path, companion: Path) -> None:
    """Raise `UsageError` if either file exists, unless tvmbench generated `page`."""
    is_generated = page.exists() and _GENERATOR_TAG in page.read_bytes()
    for file in (page, companion):
        if file.exists() and not is_generated:
            raise UsageError(f"tvmbench did not write {file}; move it, or choose another --out")


class Site:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._index, self._summary = directory / "index.html", directory / "summary.md"
        self._reports: dict[str, Saved] = {}
        files.check_writable(self._index)
        _check_overwritable(self._index, self._summary)

    def add(self, name: str, saved: Saved) -> None:
        """Add a report, under a unique and URL-safe form of `name`."""
        name = re.sub(r"[^\w.-]+", "-", name)
        used_names = {"index", *map(str.casefold, self._reports)}
        candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        name = next(candidate for candidate in candidates if candidate.casefold() not in used_names)
        _check_overwritable(self._directory / f"{name}.html", self._directory / f"{name}.csv")
        self._reports[name] = saved

    def add_result_files(self, paths: Sequence[Path]) -> None:
        """Add a report for each file that `--json` wrote, and the trends of the runs among them."""
        loaded = [(path, result_files.load_results(path)) for path in paths]
        for path, saved in loaded:
            self.add(path.stem, saved)
        for trend in build_trends({str(p): run for p, run in loaded if isinstance(run, SavedRun)}):
            self.add("trend", trend)

    def write(self) -> list[Path]:
        """Write the site, and return the paths of its index page and its summary."""
        overviews, asv_urls = {}, {}
        for name, saved in self._reports.items():
            overview = overviews[name] = build_overview(saved)
            links = {"All reports": self._index.name, "CSV": f"{name}.csv"}
            if isinstance(saved, History) and saved.site:
                links["ASV's site"] = asv_urls[name] = saved.site
            files.write_text(self._directory / f"{name}.html", render_html(saved, overview, links))
            files.write_text(self._directory / f"{name}.csv", exports.render_csv(overview))
        newest_first = dict(sorted(overviews.items(), key=lambda pair: pair[1].date, reverse=True))
        index = TEMPLATES.get_template("index.html").render(reports=newest_first, asv_urls=asv_urls)
        files.write_text(self._index, index)
        files.write_text(self._summary, exports.render_markdown(list(newest_first.values())))
        return [self._index, self._summary]
