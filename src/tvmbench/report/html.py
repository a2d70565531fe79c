"""Renders a run, a comparison or a history as one self-contained HTML file."""

import base64
import functools
import gzip
import importlib.metadata
from collections.abc import Callable
from typing import Any

import jinja2

from tvmbench.model.saved import Description, History, SavedComparison, SavedRun
from tvmbench.report import (
    causes,
    charts,
    comparison_report,
    comparison_text,
    defects,
    diffs,
    formatting,
    history_report,
    peer_tables,
    run_report,
    table,
    terms,
)
from tvmbench.report.overview import Overview
from tvmbench.storage.cache import get_cache_directory, read_entry, write_entry

Saved = SavedRun | SavedComparison | History
_TEMPLATE_NAMES = {
    SavedRun: "run.html",
    SavedComparison: "comparison.html",
    History: "history.html",
}
_OVERVIEW_BUILDERS: dict[type, Callable[[Any], Overview]] = {
    SavedRun: run_report.build_overview,
    SavedComparison: comparison_report.build_overview,
    History: history_report.build_overview,
}

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tvmbench.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
TEMPLATES.filters["zip"] = zip
TEMPLATES.globals.update(
    Description=Description,
    causes=causes,
    charts=charts,
    comparison_report=comparison_report,
    comparison_text=comparison_text,
    defects=defects,
    diffs=diffs,
    formatting=formatting,
    history_report=history_report,
    peer_tables=peer_tables,
    run_report=run_report,
    table=table,
    terms=terms,
)


@functools.cache
def _load_chart_library() -> str:
    """Return Vega-Lite as gzipped base64. It is cached on disk, because bundling takes over 1 s."""
    file = get_cache_directory() / f"charts-{importlib.metadata.version('vl-convert-python')}"
    if not (library := read_entry(file)):
        import vl_convert

        script = vl_convert.javascript_bundle().encode()  # type: ignore[call-arg]
        library = base64.b64encode(gzip.compress(script, mtime=0)).decode()
        write_entry(file, library)
    return library


def build_overview(saved: Saved) -> Overview:
    return _OVERVIEW_BUILDERS[type(saved)](saved)


def render_html(
    saved: Saved, overview: Overview | None = None, links: dict[str, str] | None = None
) -> str:
    """Render `saved` as HTML. `links` maps navigation labels to relative URLs."""
    return TEMPLATES.get_template(_TEMPLATE_NAMES[type(saved)]).render(
        saved=saved,
        overview=overview or build_overview(saved),
        links=links or {},
        chart_library=_load_chart_library(),
    )
