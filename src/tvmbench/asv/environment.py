"""The ASV environment that resolves each commit to a TVM, and runs benchmarks on it."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from asv import util
from asv.console import log
from asv.environment import Environment
from asv.runner import BENCHMARK_RUN_SCRIPT
from pydantic import BaseModel, ValidationError

from tvmbench.asv import current
from tvmbench.asv.self_benchmark import TvmbenchCommitSource, install_commit
from tvmbench.asv.stored import StoredResults
from tvmbench.environments.commits import Commits
from tvmbench.environments.installs import find_environment, verify_environment
from tvmbench.environments.source_builds import CommitUnavailable
from tvmbench.ipc.scripts import build_script_command
from tvmbench.measuring.history_timing import AnchoredSession, HistoryContext
from tvmbench.measuring.session import Session
from tvmbench.model.errors import SetupError, UsageError
from tvmbench.model.messages import Environment as TvmLocation
from tvmbench.storage.paired_log import PairedLog

_MAX_EQUIVALENCE_CANDIDATES = 4
_MEASURING_SUBCOMMANDS = "run", "setup_cache"


@cache
def _find_verified_environment(spec: str) -> TvmLocation:
    return verify_environment(find_environment(spec))


class _TimelineSettings(BaseModel, extra="forbid"):
    """The `tvmbench` key of ASV's configuration."""

    commits_of: Literal["tvm", "tvmbench"] = "tvm"
    wheels: Path | None = None
    build: str | None = None


class TvmEnvironment(Environment):  # type: ignore[misc]
    """The ASV environment type `tvmbench`. It selects a TVM in place of ASV's build step."""

    tool_name = "tvmbench"
    matches_python_fallback = False
    skip_cause: Exception | None = None
    """The error that makes the selected commit's TVM unavailable."""
    has_skipped = False
    """Whether any commit of this command was skipped."""
    get_equivalent_value: Callable[[str, int], float | None] | None = None
    """Maps a benchmark name and a column to the value at a commit with the same build inputs."""

    def __init__(self, conf: Any, python: str, requirements: Any, variables: Any) -> None:
        self._process_id = os.getpid()
        self.commits_with_gaps: set[str] = set()
        self._requirements = requirements  # the base constructor reads this before assigning it
        super().__init__(conf, python, requirements, variables)
        try:
            self._settings = _TimelineSettings.model_validate(getattr(conf, "tvmbench", {}))
        except ValidationError as error:
            raise util.UserError(f'"tvmbench" in the configuration: {error}') from None

    def create(self) -> None:
        pass

    def check_presence(self) -> bool:
        return True

    @property
    def installed_commit_hash(self) -> None:
        return None

    def install_project(self, conf: Any, repo: Any, commit_hash: str) -> None:
        """Select the TVM of `commit_hash`.

        A commit without a TVM is skipped, since an exception would abort `asv find`.
        """
        if os.getpid() != self._process_id:  # a subprocess can't update the parent's environment
            raise util.UserError("tvmbench's environment can't be used with --parallel")
        self.get_equivalent_value = self.skip_cause = None
        self._conf, self._repo, self._commit = conf, repo, commit_hash
        try:
            if self._settings.commits_of == "tvmbench":
                self._spec = install_commit(Path(repo._path), commit_hash, log.info)
            else:
                self._spec = self._resolve_spec(commit_hash)
        except (CommitUnavailable, SetupError, UsageError) as error:
            self.skip_commit(error)

    @property
    def _commits(self) -> Commits:
        wheels = self._settings.wheels and self._settings.wheels.expanduser().resolve()
        return Commits(Path(self._repo._path), wheels, self._settings.build)

    def _resolve_spec(self, commit: str) -> str:
        return self._commits.resolve_spec(commit, log.info)

    def _find_equivalent_commit(self, stored: StoredResults) -> str | None:
        """Return a nearby commit that has results and the same build inputs, or None."""
        inputs = self._commits.get_build_inputs(self._commit)
        if not inputs or stored.has_results(self._commit):  # an explicit rerun is measured again
            return None
        for candidate in stored.sort_by_distance(self._commit)[:_MAX_EQUIVALENCE_CANDIDATES]:
            if self._commits.get_build_inputs(candidate) == inputs:
                return candidate
        return None

    def open_source(
        self, machine: str | None, benchmarks: Mapping[str, Any], should_save: bool
    ) -> current.ResultSource:
        """Return the result source of the selected commit.

        If `machine` is set, each time is measured against an anchor commit of that machine's
        history. If `should_save`, the measurements are appended to its `PairedLog`.
        """
        if self._settings.commits_of == "tvmbench":
            return TvmbenchCommitSource(self._spec, current.SAMPLING_BUDGET)
        if not machine:
            return Session(self._spec, prefetch=True)
        stored = StoredResults(self._conf, self._repo, machine, benchmarks)
        if equivalent_commit := self._find_equivalent_commit(stored):
            self.get_equivalent_value = partial(stored.get_value, equivalent_commit)
        paired_log = PairedLog(Path(self._conf.results_dir, machine), should_save)
        list_nearest_values = partial(stored.list_nearest_values, self._commit)
        context = HistoryContext(
            self._commit, paired_log, list_nearest_values, stored.has_results, self._resolve_spec
        )
        return AnchoredSession(self._spec, context)

    def skip_commit(self, cause: Exception) -> None:
        log.warning(f"Skipping this commit: {cause}")
        self.has_skipped, self.skip_cause = True, cause

    def find_commit_environment(self) -> TvmLocation | None:
        """Return the selected commit's environment, or skip the commit if its TVM is unusable."""
        try:
            return None if self.skip_cause else _find_verified_environment(self._spec)
        except (SetupError, UsageError) as error:
            self.skip_commit(error)
            return None

    def run(self, args: list[str], **options: Any) -> Any:
        """Run Python with `args`. A benchmark always runs on the selected commit's TVM."""
        variables = dict(options.pop("env", os.environ))
        if self._settings.commits_of == "tvmbench":
            variables[current.SELF_TIMELINE_VARIABLE] = "1"
        subcommand = args[1] if args[0] == BENCHMARK_RUN_SCRIPT else None
        if subcommand in _MEASURING_SUBCOMMANDS:
            if not (environment := self.find_commit_environment()):
                return f"skipped: {self.skip_cause}", "", 1
            return self._run_in_environment(environment, args, variables, options)
        try:
            return util.check_output([sys.executable, *args], env=variables, **options)
        except util.ProcessError:
            # A benchmark module may import a name that only the commit's TVM has.
            if subcommand != "discover" or not (environment := self.find_commit_environment()):
                raise
            log.info("Discovering the benchmarks with this commit's TVM instead")
            return self._run_in_environment(environment, args, variables, options)

    def _run_in_environment(
        self,
        environment: TvmLocation,
        args: list[str],
        inherited: Mapping[str, str],
        options: Mapping[str, Any],
    ) -> Any:
        command, variables = build_script_command(environment, args, inherited)
        # ASV's script removes the entries of PYTHONPATH unless ASV_PYTHONPATH is set.
        import_path = filter(None, [*environment.path, inherited.get("ASV_PYTHONPATH")])
        variables["PYTHONPATH"] = variables["ASV_PYTHONPATH"] = os.pathsep.join(import_path)
        executable_path = str(Path(environment.python).parent), variables.get("PATH", os.defpath)
        variables["PATH"] = os.pathsep.join(executable_path)
        variables[current.COMMIT_TVM_VARIABLE] = self._spec
        return util.check_output(command, env=variables, **options)
