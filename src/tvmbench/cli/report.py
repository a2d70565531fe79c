"""`tvmbench report`."""

from pathlib import Path
from typing import Annotated

import typer

from tvmbench.cli.command_registry import log_message, print_lines, register_command
from tvmbench.model.errors import Exit, UsageError
from tvmbench.storage.files import REPORTS


@register_command("report")
def report(
    results: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Files that --json wrote, or directories of them. Default: reports/.",
            show_default=False,
        ),
    ] = None,
    asv: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="CONFIG",
            help="An ASV configuration whose history to publish. "
            "Default without RESULTS: each asv.*.json in the current directory that has results.",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The output directory.", file_okay=False)] = REPORTS,
) -> Exit:
    """Convert saved results to a static site, a Markdown summary and CSV files."""
    from tvmbench.asv.offline import install_site_libraries
    from tvmbench.asv.published import Timeline
    from tvmbench.report.site import Site

    timelines = [Timeline(configuration) for configuration in asv or ()]
    for configuration, timeline in zip(asv or (), timelines, strict=True):
        if not timeline.has_results:
            raise UsageError(f"{configuration} has no results yet: use asv run")
    if not (results or asv):
        results = [REPORTS] if REPORTS.is_dir() else []
        timelines = [t for t in map(Timeline, sorted(Path().glob("asv.*.json"))) if t.has_results]
    result_files = [
        file
        for path in results or ()
        for file in (sorted(path.glob("*.json")) if path.is_dir() else [path])
    ]
    if not (result_files or timelines):
        raise UsageError("no saved results: create some with tvmbench run or asv run")

    site = Site(out)
    site.add_result_files(result_files)
    for timeline in timelines:
        directory = out / timeline.site_name
        log_message(f"publishing {directory}")
        timeline.publish(directory)
        install_site_libraries(directory, log_message)
        for history in timeline.iter_histories(directory):
            site.add(f"history{timeline.site_name.removeprefix('asv')}", history)
    print_lines(*site.write())
    return Exit.OK
