"""Measures a commit of tvmbench itself, with that commit's code and pinned TVM."""

import subprocess
import tempfile
from pathlib import Path

from tvmbench.environments.installer import install
from tvmbench.environments.repositories import check_out
from tvmbench.environments.source_builds import CommitUnavailable
from tvmbench.ipc.once import Once
from tvmbench.measuring.timing import SamplingBudget
from tvmbench.model.case import Case
from tvmbench.model.errors import ProgressLogger
from tvmbench.model.result import Result
from tvmbench.model.variant import Variant
from tvmbench.releases import NUMPY
from tvmbench.storage.cache import get_cache_directory, lock_entry
from tvmbench.storage.result_files import load_run


def install_commit(repo: Path, commit: str, report_progress: ProgressLogger) -> str:
    """Install `commit` of tvmbench in a virtual environment, and return its interpreter."""
    directory = get_cache_directory() / f"tvmbench-{commit[:16]}"
    with lock_entry(source := Path(f"{directory}-source")):
        check_out(repo, commit, source)
        requirements = [source.as_uri(), NUMPY]
        return install(directory, requirements, f"tvmbench {commit[:10]}", report_progress)


class TvmbenchCommitSource:
    """Runs the current cases with `tvmbench run` under `python`, and reads the JSON results."""

    def __init__(self, python: str, sampling_budget: SamplingBudget) -> None:
        self._python, self._min_samples, self._once = python, sampling_budget.min_samples, Once()

    def close(self) -> None:
        pass

    def get_result(
        self, case: Case, variant: Variant, sampling_budget: SamplingBudget | None = None
    ) -> Result:
        return self._once(case.id, lambda: self._run_case(case))[variant]

    def _run_case(self, case: Case) -> dict[Variant, Result]:
        with tempfile.TemporaryDirectory() as directory:
            result_file = Path(directory, "run.json")
            command = [self._python, "-I", "-m", "tvmbench", "run", case.file, "-k", case.id]
            command += ["--json", str(result_file), "--min-samples", str(self._min_samples)]
            process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
            if not result_file.exists():
                message = f"this commit can't run {case.id}: {process.stderr.strip()}"
                raise CommitUnavailable(message)
            return {result.variant: result for result in load_run(result_file).results}
