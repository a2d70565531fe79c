"""Computes results one at a time, for pytest and ASV, which iterate over a case's variants."""

from tvmbench.checking import suite
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.installs import find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.measuring.timing import SamplingBudget, Timings
from tvmbench.model.case import Case
from tvmbench.model.messages import DEFAULT_TIMEOUT, Settings
from tvmbench.model.result import Result
from tvmbench.model.variant import Variant, select_variants


class Session:
    """Starts TVM on first use, and keeps only the programs of the most recent case.

    With `prefetch`, the first request for a case checks all of the target's variants in parallel.
    """

    def __init__(
        self,
        spec: str | None,
        timeout: float = DEFAULT_TIMEOUT,
        prefetch: bool = False,
        settings: Settings | None = None,
    ) -> None:
        self._spec, self._timeout, self._prefetch, self._settings = (
            spec,
            timeout,
            prefetch,
            settings,
        )
        self._worker: Worker | None = None
        self._run: CaseRun | None = None
        self._timings, self._is_prefetched = Timings(), False

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self._run = None

    def get_run(self, case: Case) -> CaseRun:
        """Return the run of `case`, closing the run of any other case."""
        self._worker = self._worker or Worker(
            find_environment(self._spec), self._timeout, self._settings
        )
        if not self._run or self._run.case is not case:
            if self._run:
                self._run.close()
            self._run = None
            suite.validate_setup([case], self._worker)
            self._run, self._timings = CaseRun(self._worker, case), Timings()
            self._is_prefetched = False
        return self._run

    def get_result(
        self, case: Case, variant: Variant, sampling_budget: SamplingBudget | None = None
    ) -> Result:
        """Check `variant`, and also time it if there is a `sampling_budget`."""
        run = self.get_run(case)
        if self._prefetch and not self._is_prefetched:
            list(suite.check_all([run], select_variants(target=[variant.target])))
            self._is_prefetched = True
        result = run.check(variant)
        return (
            self._timings.time_result(run, result, sampling_budget) if sampling_budget else result
        )
