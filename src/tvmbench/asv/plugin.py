"""The ASV plugin. `"plugins": [".tvmbench.asv.plugin"]` loads it before each ASV command.

ASV has few extension hooks, so `setup` wraps its functions. Each wrapper in this module receives
the function that it replaces as its first argument, `original`.
"""

import contextlib
import functools
import math
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

from asv import runner, util
from asv.commands import asv_profiling, compare, continuous, find, run
from asv.console import log
from asv.machine import Machine, MachineCollection
from asv.plugins import regressions
from asv.plugins.summarylist import SummaryList
from asv.repo import get_repo

from tvmbench.asv import current, run_output, run_state, site_data
from tvmbench.asv.environment import TvmEnvironment
from tvmbench.asv.spawner import InProcessSpawner
from tvmbench.asv.stored import StoredResults
from tvmbench.asv.timeline import CloneRepository, ReleaseRepository
from tvmbench.environments.source_builds import BuildFailed
from tvmbench.measuring.history_timing import AnchoredSession
from tvmbench.storage.paired_log import FILE_NAME, PairedLog

_DEFAULT_FACTOR = 1.1
_FAILED_STATUS = 2
_INTERRUPTED_STATUS = 128 + signal.SIGINT
type _Function = Callable[..., Any]


def _wrap_function(owner: Any, name: str, wrapper: _Function, **wrapper_kwargs: Any) -> Any:
    """Return a patch that replaces `owner.name` with `partial(wrapper, original)`."""
    replacement = functools.partial(wrapper, getattr(owner, name), **wrapper_kwargs)
    return patch.object(owner, name, staticmethod(replacement))


def _get_machine_name(options: Mapping[str, Any]) -> str:
    return str(Machine.load(machine_name=options.get("machine"), interactive=True).machine)


def _report_interruption(original: _Function, *arguments: Any, **options: Any) -> Any:
    """Run a command, and return 130 on Ctrl-C, which ASV may have converted to a `UserError`."""
    try:
        return original(*arguments, **options)
    except (KeyboardInterrupt, util.UserError) as error:
        if KeyboardInterrupt not in (type(error), type(error.__context__)):
            raise
    log.error("Interrupted. The results of the finished commits are saved.")
    return _INTERRUPTED_STATUS


def _run_exclusively(original: _Function, conf: Any, *arguments: Any, **options: Any) -> Any:
    """Run a command while holding the lock on its machine's results."""
    with run_state.lock_results(Path(conf.results_dir, _get_machine_name(options))):
        return original(conf, *arguments, **options)


def _get_spawner(
    original: _Function, env: Any, benchmark_dir: str, launch_method: str | None
) -> Any:
    if isinstance(env, TvmEnvironment):
        return InProcessSpawner(env, benchmark_dir)
    return original(env, benchmark_dir, launch_method)


def _measure_commit(
    original: _Function,
    benchmarks: Any,
    env: Any,
    results: Any = None,
    should_save: bool = True,
    **options: Any,
) -> Any:
    """Run `benchmarks` with the commit selected in `env` as the result source."""
    if not isinstance(env, TvmEnvironment):
        return original(benchmarks, env, results=results, **options)
    case_logger, machine = run_output.CaseLogger(benchmarks), results and results.params["machine"]
    source = None if env.skip_cause else env.open_source(machine, benchmarks, should_save)
    with (
        patch.multiple(runner, log=case_logger, log_benchmark_result=case_logger.log_result),
        current.use_source(source) if source else contextlib.nullcontext(),
    ):
        commit_results = original(benchmarks, env, results=results, **options)
    if isinstance(source, AnchoredSession) and source.has_gap:
        env.commits_with_gaps.add(results.commit_hash)
    return commit_results


def _measure_for_find(original: _Function, benchmarks: Any, env: Any, **options: Any) -> Any:
    """Measure a commit for `asv find`. Raise if its timing is inconclusive, to end the search."""
    commit_results = _measure_commit(original, benchmarks, env, **options)
    if isinstance(env, TvmEnvironment) and env.commits_with_gaps:
        raise util.UserError("Timing this commit was inconclusive: the machine is too busy.")
    return commit_results


def _run_and_summarise(original: _Function, conf: Any, *arguments: Any, **options: Any) -> Any:
    """Run `asv run`, and print a summary.

    Commits that were unusable or have gaps (inconclusive timings) are measured again.
    """
    machine = _get_machine_name(options)
    measured_commits, commits_with_gaps = set[str](), set[str]()
    machine_directory = Path(conf.results_dir, machine)
    unfinished_commits = run_state.list_unfinished_commits(conf, machine_directory)
    is_continuous, should_save = "_returns" in options, not options.get("dry_run")
    run_outputs = options.setdefault("_returns", {})

    def measure_and_record(
        original: _Function, benchmarks: Any, env: Any, results: Any, **options: Any
    ) -> Any:
        commit_results = _measure_commit(original, benchmarks, env, results, should_save, **options)
        if should_save and isinstance(env, TvmEnvironment):
            measured_commits.add(results.commit_hash)
            commits_with_gaps.update(env.commits_with_gaps)
            # A failed build would fail again with the same commit and build command.
            should_retry = not isinstance(env.skip_cause, BuildFailed | None)
            run_state.mark_unusable(machine_directory, results.commit_hash, should_retry)
        return commit_results

    def iter_finished_results(
        original: _Function, results_directory: str, machine: str, commit: str
    ) -> Any:
        return () if commit in unfinished_commits else original(results_directory, machine, commit)

    with (
        _wrap_function(run, "run_benchmarks", measure_and_record),
        _wrap_function(run, "iter_results_for_machine_and_hash", iter_finished_results),
        patch.object(CloneRepository, "unfinished_commits", unfinished_commits),
        patch.object(CloneRepository, "selects_new", options.get("range_spec") == "NEW"),
    ):
        status = original(conf, *arguments, **options)
    if not measured_commits:
        return status
    repo = get_repo(conf)
    tags = {commit: tag for tag, commit in repo.get_tags().items()}
    stored = StoredResults(conf, repo, machine, run_outputs["benchmarks"])
    summary = run_output.format_summary(stored, tags, measured_commits, commits_with_gaps)
    log.flush()
    print("", *summary, sep="\n")
    for cause in sorted(current.missing_causes):
        print(f"Some values are missing: {cause}")
    # With status 0, `asv continuous` would report a gap as no change.
    return _FAILED_STATUS if is_continuous and commits_with_gaps else status


def _run_continuous(original: _Function, conf: Any, *arguments: Any, **options: Any) -> Any:
    """Run `asv continuous`, and print its table even if some benchmarks failed.

    The exit status is 2 if any benchmark failed or is unverified.
    """
    failure_statuses = []

    def run_both_commits(original: _Function, *arguments: Any, **options: Any) -> Any:
        status = original(*arguments, **options)
        env = next(iter(options["_returns"].get("environments", ())), None)
        # The table would show an inconclusive timing as no change, a skipped commit as a failure.
        if not isinstance(env, TvmEnvironment) or env.commits_with_gaps or env.has_skipped:
            return status
        failure_statuses.append(status)
        return 0

    with _wrap_function(run.Run, "run", run_both_commits):
        status = original(conf, *arguments, **options)
    if any(failure_statuses) or current.missing_causes:
        log.error("Some benchmarks failed or are unverified, and could not be compared.")
        return _FAILED_STATUS
    return status


def _print_comparison(original: _Function, conf: Any, *arguments: Any, **options: Any) -> Any:
    """Print the table of `asv compare` and `asv continuous`, with per-quantity thresholds."""
    paired_logs = (PairedLog(file.parent) for file in Path(conf.results_dir).glob(f"*/{FILE_NAME}"))
    scales = {
        seconds: scale
        for paired_log in paired_logs
        for seconds, scale in paired_log.get_scales().items()
    }
    with (
        _wrap_function(compare, "_is_result_better", _is_better, scales=scales),
        _wrap_function(compare, "unroll_result", _list_rows_with_values),
    ):
        return original(conf, *arguments, **options)


def _is_better(
    original: _Function,
    a: Any,
    b: Any,
    a_stats: Any,
    b_stats: Any,
    factor: float,
    scales: dict[float, str],
    **options: Any,
) -> Any:
    """Return whether `a` is significantly less than `b`, with a threshold for their quantity.

    Any difference is significant for counts, and for paired times under the default `factor`.
    Values that come from a single sample must differ by at least a factor of 2.
    """
    if a in scales and scales[a] == scales.get(b):
        return a < b / (1 if factor == _DEFAULT_FACTOR else factor)
    if isinstance(a, int) and isinstance(b, int):
        factor = 1
    elif a_stats and a_stats[0] and a_stats[0].get("repeat") == 1:
        factor = max(factor, 2)
    return original(a, b, a_stats, b_stats, factor, **options)


def _list_rows_with_values(original: _Function, *arguments: Any) -> list[Any]:
    """Return a benchmark's rows without skipped variants, or its first row if all were skipped."""
    rows = list(original(*arguments))
    return [row for row in rows if row[1] is None or not math.isnan(row[1])] or rows[:1]


def _detect_regressions(original: _Function, levels: Any, threshold: float) -> Any:
    """Detect regressions. If `levels` have no error, a level of a single commit counts too."""
    is_exact = not any(error for *_, error in levels)
    return original(levels, threshold, **({"min_size": 1} if is_exact else {}))


def _publish_summary_list(
    original: _Function, conf: Any, repo: Any, benchmarks: Any, graphs: Any, *arguments: Any
) -> None:
    """Replace ASV's detected steps with tvmbench's, then publish ASV's summary list page.

    That page is the first to read the steps, so the later pages use the replacements too.
    """
    site_data.replace_steps(conf, benchmarks, graphs)
    original(conf, repo, benchmarks, graphs, *arguments)
    site_data.drop_empty_rows(Path(conf.html_dir))
    if isinstance(repo, ReleaseRepository):
        conf.show_commit_url = site_data.link_releases(Path(conf.html_dir), repo.get_tags())


# The owner, the attribute and the wrapper of each patch. A later wrapper encloses an earlier one.
_PATCHES: tuple[tuple[Any, str, _Function], ...] = (
    (runner, "get_spawner", _get_spawner),
    (run.Run, "run", _run_and_summarise),
    (run.Run, "run", _run_exclusively),
    (find.Find, "run", _run_exclusively),
    (continuous.Continuous, "run", _run_continuous),
    *(
        (command, "run_from_conf_args", _report_interruption)
        for command in (run.Run, continuous.Continuous, find.Find, asv_profiling.Profile)
    ),
    (find, "run_benchmarks", _measure_for_find),
    (asv_profiling, "run_benchmarks", _measure_commit),
    (compare.Compare, "print_table", _print_comparison),
    (SummaryList, "publish", _publish_summary_list),
    (regressions, "detect_regressions", _detect_regressions),
)


def setup() -> None:
    """Apply `_PATCHES`, and register this machine. ASV calls this hook."""
    for owner, attribute, wrapper in _PATCHES:
        _wrap_function(owner, attribute, wrapper).start()
    name = Machine.get_unique_machine_name()
    try:
        MachineCollection.load(name)
    except util.UserError:  # an unregistered machine would make ASV prompt the user
        MachineCollection.save(name, Machine.get_defaults())
