"""Helpers shared by the tests."""

import functools
import signal
import subprocess
import sys
from pathlib import Path

from studies.altered import create_patched_tvm

__all__ = [
    "FAULTS",
    "ROOT",
    "create_patched_tvm",
    "make_case_toml",
    "run_tvmbench",
    "start_interruptible",
]
ROOT = Path(__file__).parents[2]
FAULTS = Path(__file__).with_name("faults.py")


def run_tvmbench(*arguments, **options):
    command = [sys.executable, "-m", "tvmbench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def start_interruptible(command, **options):
    """Start `command` with the default SIGINT handler, which background jobs don't inherit."""
    restore_sigint = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        command, preexec_fn=restore_sigint, **{"stdout": subprocess.DEVNULL} | options
    )


def make_case_toml(graph, shape="3, 5", extra="", dtype="float32", name="it"):
    """Return the TOML of a case called `name`, with one input `x` and the lines in `extra`."""
    return f"[{name}]\ninputs.x = '{dtype}[{shape}]'\ngraph = '''{graph}'''\n{extra}\n"
