"""Concurrent ASV commands that write one machine's results, and their interruption by Ctrl-C."""

import contextlib
import importlib.metadata
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import history, make_case_toml, start_interruptible
from support.asv_project import (
    ONE_VARIANT,
    get_variables,
    make_clone_project,
    read_stored_values,
)

from tvmbench.storage.paired_log import FILE_NAME, PairedLog

CASE = make_case_toml("exp(x)", extra=ONE_VARIANT)


@pytest.fixture
def start_run(tmp_path):
    """A function that starts `asv run` for a commit that is tagged as the installed release."""
    _, options = make_clone_project(tmp_path, [history.UNCHANGED], CASE)
    history.run_git(tmp_path / "tvm", "tag", f"v{importlib.metadata.version('apache-tvm')}")
    with contextlib.ExitStack() as stack:

        def start_process():
            process = start_interruptible(
                [sys.executable, "-um", "asv", "run", "-b", "it.track_time", *options],
                env=get_variables(tmp_path),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_process


def wait_for_output(process, text):
    """Read up to `text` by character, since ASV ends a line only when it begins the next."""
    output = ""
    while not output.endswith(text):
        character = process.stdout.read(1)
        assert character, f"no {text!r} in:\n{output}"
        output += character


def test_runs_are_serialised_and_ctrl_c_exits_with_130(start_run, tmp_path):
    first = start_run()
    wait_for_output(first, "Discovering benchmarks")
    first.send_signal(signal.SIGSTOP)
    second = start_run()
    wait_for_output(second, "Waiting for another ASV command")
    first.send_signal(signal.SIGCONT)
    assert first.wait(300) == 0

    wait_for_output(second, "Benchmarking")
    while not psutil.Process(second.pid).children():  # until a benchmark has started a worker
        assert second.poll() is None
        time.sleep(0.01)
    second.send_signal(signal.SIGINT)
    output, _ = second.communicate(timeout=300)
    assert (second.returncode, "Traceback" in output) == (130, False)

    (directory,) = tmp_path.glob(".asv/results-clone/*/")
    assert (directory / FILE_NAME).read_text().count('"processor"') == 1, "expected one anchor"
    (anchor_seconds,) = PairedLog(directory).get_scales()
    (file,) = directory.glob("*-tvmbench-*.json")
    assert read_stored_values(file, "mine.it.track_time")["cpu on stock 1"] == anchor_seconds
