"""Collects case files as tests. The rest of tvmbench is imported only once a case file is found."""

import re
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from tvmbench.model.case import is_case_file_name
from tvmbench.model.errors import Exit
from tvmbench.model.messages import DEFAULT_TIMEOUT
from tvmbench.model.outcome import Outcome, get_exit_status
from tvmbench.model.variant import AXES

VARIANT_KEYWORD = "tvmbench_variant"
OUTCOME_PROPERTY = "outcome"
running_tests: list[pytest.Item] = []
"""The tests that are running, innermost last. `check_module` reads pytest's options from them."""
_CASE_KEY = re.compile(rb"^\s*(inputs\b|(graph|module)\s*=)", re.MULTILINE)
_TENSOR_TYPE = re.compile(rb"""["']\s*(b?float\w+|u?int\d+|bool)\s*\[""", re.IGNORECASE)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tvmbench")
    group.addoption(
        "--tvm",
        metavar="SPEC",
        help="The TVM for case files: a release, a wheel, a built source tree or an interpreter.",
    )
    group.addoption(
        "--tvm-target", action="append", choices=AXES["target"], help="Default: cpu. Repeatable."
    )
    group.addoption(
        "--tvm-target-config", metavar="JSON", help="Same as tvmbench's --target-config."
    )
    group.addoption("--tvm-rpc", metavar="HOST:PORT[/KEY]", help="Same as tvmbench's --rpc.")
    group.addoption(
        "--tvm-compile-only", action="store_true", help="Same as tvmbench's --compile-only."
    )
    group.addoption(
        "--tvm-time", action="store_true", help="Time the variants, through pytest-benchmark."
    )
    group.addoption(
        "--tvm-timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="The timeout of each compilation and run.",
    )
    parser.addini(
        "tvmbench_cases", "Directories in which every .toml file is a case file.", "paths"
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("tvm_time") and config.getoption("numprocesses", None):
        raise pytest.UsageError("--tvm-time can't be used with -n: parallel tests distort timings")
    config.pluginmanager.register(_ExitStatusPlugin())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    running_tests.append(item)
    try:
        return (yield)
    finally:
        running_tests.pop()


class _ExitStatusPlugin:
    """Sets the exit status to 3 if no test failed, but variants were unverified or all skipped."""

    def __init__(self) -> None:
        self._outcomes: set[Outcome | None] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        properties = dict(report.user_properties)
        if VARIANT_KEYWORD in report.keywords and OUTCOME_PROPERTY in properties:
            value = properties[OUTCOME_PROPERTY]
            self._outcomes.add(None if value == "skipped" else Outcome(value))
            if value == Outcome.UNVERIFIED:
                return
        if report.failed:
            self._outcomes.add(Outcome.FAILED)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._outcomes.add(Outcome.FAILED)

    @property
    def _is_unverified(self) -> bool:
        return bool(self._outcomes) and get_exit_status(self._outcomes) is Exit.INCONCLUSIVE

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_complete = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if is_complete and self._is_unverified:
            session.exitstatus = Exit.INCONCLUSIVE

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._outcomes == {None}:
            terminalreporter.write_line("tvmbench: every variant was skipped; nothing was verified")


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    calls = (report for report in reports if getattr(report, "when", None) == "call")
    unchecked_counts = Counter(
        text for report in calls for key, text in report.user_properties if key == "unchecked"
    )
    for text, count in unchecked_counts.items():
        terminalreporter.write_line(f"tvmbench: not checked in {count} of the variants: {text}")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not is_case_file_name(file_path):
        return None
    is_declared = any(map(file_path.is_relative_to, parent.config.getini("tvmbench_cases")))
    if not is_declared:
        content = file_path.read_bytes()
        if not (_CASE_KEY.search(content) and _TENSOR_TYPE.search(content)):
            return None
    from tvmbench.pytest_plugin.items import CaseFile

    return CaseFile.from_parent(parent, path=file_path)
