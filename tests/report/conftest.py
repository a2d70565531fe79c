import contextlib
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright
from support.cli import InProcessCli

from tvmbench.model.result import Timing
from tvmbench.storage import result_files


@pytest.fixture(scope="module")
def run_cli(worker, faulty_tvm):
    with contextlib.closing(InProcessCli(worker, faulty_tvm)) as cli:
        yield cli


@pytest.fixture(scope="module")
def save_run(run_cli):
    """A function that saves a real `check` to a file, with synthetic times added."""

    def add_timing(result):
        if not result.correct:
            return result
        seconds = 1e-6 + 1e-10 * result.metrics["bytes_read"]
        return replace(result, timing=Timing((0.9 * seconds, seconds, 1.1 * seconds), 100))

    def check_and_save(file, *arguments, cwd, expected_status=0):
        process = run_cli("check", *arguments, "--json", file, cwd=cwd)
        assert process.returncode == expected_status, process.stdout + process.stderr
        run = result_files.load_results(file)
        result_files.save_results(file, replace(run, results=list(map(add_timing, run.results))))

    return check_and_save


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "install Chromium to run the report's tests"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page that fails the test if it logs a message, throws, or requests a remote URL."""
    problems = []
    page = browser.new_page()

    def reject_request(route):
        problems.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(("file:", "http://127.0.0.1:")), reject_request)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    yield page
    page.close()
    assert problems == []
