"""A case file as a pytest collector, with a test for each variant of each case."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from tvmbench.case.load import load_file
from tvmbench.case.locate import format_path
from tvmbench.checking import suite
from tvmbench.measuring.session import Session
from tvmbench.measuring.timing import SamplingBudget
from tvmbench.model.case import Case
from tvmbench.model.errors import SetupError, UsageError
from tvmbench.model.outcome import Outcome
from tvmbench.model.result import Result, Status
from tvmbench.model.variant import Variant, select_variants
from tvmbench.pytest_plugin import OUTCOME_PROPERTY, VARIANT_KEYWORD
from tvmbench.pytest_plugin.options import (
    get_sampling_budget,
    get_settings,
    record_time,
    suppress_unused_warning,
)
from tvmbench.report.terminal import format_failure

_SESSION_KEY = pytest.StashKey[Session]()


def _select_variants(config: pytest.Config) -> list[Variant]:
    return select_variants(target=config.getoption("tvm_target"))


def _get_session(config: pytest.Config) -> Session:
    if _SESSION_KEY not in config.stash:
        settings = get_settings(config, _select_variants(config))
        session = Session(
            config.getoption("tvm"), config.getoption("tvm_timeout"), settings=settings
        )
        config.stash[_SESSION_KEY] = session
        config.add_cleanup(session.close)
    return config.stash[_SESSION_KEY]


class CaseFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            cases = load_file(self.path)
            suite.validate_cases(cases)
        except (UsageError, MemoryError) as error:
            raise self.CollectError(str(error)) from None
        for case in cases:
            for variant in case.filter_variants(_select_variants(self.config)):
                yield VariantTest.from_variant(self, case, variant)


class VariantTest(pytest.Function):
    case: Case
    variant: Variant
    _sampling_budget: SamplingBudget | None
    _result: Result

    @classmethod
    def from_variant(cls, parent: CaseFile, case: Case, variant: Variant) -> VariantTest:
        def check_variant() -> None:
            test.report_result(test._result)

        def time_variant(benchmark: Any) -> None:
            tvm = _get_session(config).get_run(case).worker.installation
            record_time(benchmark, test._result, tvm)
            test.report_result(test._result)

        config = parent.config
        sampling_budget = get_sampling_budget(config)
        name = f"{case.id.partition('/')[2]}[{variant.id}]"
        test = cls.from_parent(
            parent, name=name, callobj=time_variant if sampling_budget else check_variant
        )
        test.case, test.variant, test._sampling_budget = case, variant, sampling_budget
        test.keywords[VARIANT_KEYWORD] = True
        if config.pluginmanager.hasplugin("xdist"):  # variants share programs and a reference
            test.add_marker(pytest.mark.xdist_group(case.compute_digest()[:8]))
        test.extra_keyword_matches.update([case.id, *case.tags])
        return test

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.case.id} {self.variant.id}"

    def setup(self) -> None:
        """Run the check during setup, so that pytest reports a harness error as ERROR."""
        super().setup()
        if self._sampling_budget:
            suppress_unused_warning(self.funcargs["benchmark"])
        try:
            self._result = _get_session(self.config).get_result(
                self.case, self.variant, self._sampling_budget
            )
        except (SetupError, UsageError, MemoryError) as error:
            if not isinstance(error, UsageError):
                self.user_properties.append((OUTCOME_PROPERTY, str(Outcome.UNVERIFIED)))
            self.session.shouldfail = "tvmbench can't continue after a setup error"
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        self.user_properties.append((OUTCOME_PROPERTY, str(self._result.outcome or "skipped")))
        if self._result.outcome is Outcome.UNVERIFIED:
            self.report_result(self._result)

    def report_result(self, result: Result) -> None:
        """Fail, skip or xfail this test according to `result`, and record its properties."""
        spec = self.config.getoption("tvm")
        context = [format_path(self.path), *(["--tvm", spec] if spec else [])]
        if result.outcome in (Outcome.FAILED, Outcome.UNVERIFIED):
            pytest.fail(format_failure(result, context), pytrace=False)
        self.user_properties += [("unchecked", text) for text in result.unchecked]
        if result.device:
            self.user_properties.append(("device", result.device))
        for note in result.stale:
            warnings.warn(note, stacklevel=1)
        if result.status is Status.SKIP:
            raise pytest.skip.Exception(str(result.reason), _use_item_location=True)
        if result.status is Status.KNOWN:
            pytest.xfail(" ".join(dict.fromkeys(str(finding.known) for finding in result.findings)))
