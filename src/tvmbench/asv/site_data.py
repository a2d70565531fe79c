"""Post-processes the data and pages that `asv publish` writes."""

import html
import json
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

from tvmbench.analysis.steps import add_steps
from tvmbench.asv.stored import Benchmark, iter_series, list_variants, select_case_benchmarks
from tvmbench.model.saved import Series
from tvmbench.releases import TAG_PAGES
from tvmbench.storage.paired_log import PairedLog

type _Segment = tuple[int, int, float, float, float]
"""A level in ASV's format: first revision, last revision + 1, value, minimum and error."""


def replace_steps(conf: Any, benchmarks: MutableMapping[str, Benchmark], graphs: Any) -> None:
    """Set the steps of `graphs` to those of `tvmbench report`, and drop empty `benchmarks`.

    ASV's detector treats a step in a short history as noise, regardless of its size.
    """
    graphs_by_machine: dict[str, list[tuple[Benchmark, Any]]] = {}
    case_benchmarks = select_case_benchmarks(benchmarks)
    for benchmark in case_benchmarks.values():
        for graph in graphs.get_graph_group(benchmark["name"]):
            if "summary" not in graph.params:
                graphs_by_machine.setdefault(graph.params["machine"], []).append((benchmark, graph))
    measured_names = set()
    for machine, machine_graphs in graphs_by_machine.items():
        scales = PairedLog(Path(conf.results_dir, machine)).get_scales()
        all_series, destinations = [], []
        for benchmark, graph in machine_graphs:
            points, columns = graph.get_data(), list_variants(benchmark)
            graph._steps = [[] for _ in columns]
            for series in iter_series(benchmark, [row for _, row, _ in points], scales):
                all_series.append(series)
                destinations.append((graph._steps[columns.index(series.variant)], points))
                measured_names.add(benchmark["name"])
        for series, (segments, points) in zip(add_steps(all_series), destinations, strict=True):
            segments += _iter_segments(series, [revision for revision, *_ in points])
    for name in case_benchmarks.keys() - measured_names:
        del benchmarks[name]


def _iter_segments(series: Series, revisions: Sequence[int]) -> Iterator[_Segment]:
    points = [(index, value) for index, value in enumerate(series.values) if value is not None]
    starts = [points[0][0], *(step.at for step in series.steps)]
    ends = [*(step.since for step in series.steps), points[-1][0]]
    first_value = series.steps[0].before if series.steps else points[-1][1]
    values = [first_value, *(step.after for step in series.steps)]
    for start, end, value in zip(starts, ends, values, strict=True):
        yield revisions[start], revisions[end] + 1, value, value, 0


def drop_empty_rows(site: Path) -> None:
    """Remove the variants that have no value from the site's list of benchmarks."""
    for file in site.glob("graphs/**/summary.json"):
        rows = json.loads(file.read_bytes())
        file.write_text(json.dumps([row for row in rows if row["last_value"] is not None]))


def link_releases(site: Path, tags: Mapping[str, str]) -> str:
    """Write a page that links each commit in `tags` to its release, and return its URL prefix."""
    items = "".join(
        f'<li id="{commit}"><a href="{html.escape(TAG_PAGES + tag)}">{html.escape(tag)}</a>\n'
        for tag, commit in tags.items()
    )
    style = "<style>:target { background: gold }</style>"
    page = f"<!doctype html>\n<title>TVM's releases</title>\n{style}\n<ul>\n{items}</ul>\n"
    (site / "releases.html").write_text(page)
    return "releases.html#"


def fill_summary_graphs(site: Path) -> None:
    """Write a summary graph for each benchmark on the front page of `site`.

    That page draws only lines, so a single point is duplicated at the previous revision.
    """
    for name in json.loads((site / "index.json").read_bytes())["benchmarks"]:
        file = site / "graphs/summary" / f"{name}.json"
        points = json.loads(file.read_bytes()) if file.exists() else []
        points = [[revision, value] for revision, value in points if value is not None]
        if len(points) == 1:
            points.insert(0, [points[0][0] - 1, points[0][1]])
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(points))


def add_reports_link(site: Path) -> None:
    """Add a link to the parent directory's report index to the navigation bar of `site`."""
    page, first_item = site / "index.html", '<li id="nav-li-" '
    link = '<li><a href="../index.html">&larr; All reports</a></li>'
    page.write_text(page.read_text("utf-8").replace(first_item, link + first_item), "utf-8")
