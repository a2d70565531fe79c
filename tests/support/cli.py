"""Runs commands in the test's process, to avoid importing TVM once for each command."""

import contextlib
import copy
import subprocess

import pytest
from typer.testing import CliRunner

from tvmbench.cli import app
from tvmbench.cli.option_groups import Setup


class InProcessCli:
    """A replacement for `run_tvmbench` that keeps each TVM's worker alive between commands.

    `default_worker` serves the commands that name no TVM, and those that name `default_spec`.
    """

    def __init__(self, default_worker, default_spec):
        self._workers = {None: default_worker, str(default_spec): default_worker}
        self._exit_stack = contextlib.ExitStack()

    def close(self):
        self._exit_stack.close()

    def __call__(self, *arguments, cwd="."):
        start_worker = Setup.start_worker

        def reuse_worker(setup, variants, tvm=None):
            if (spec := tvm or setup.tvm) not in self._workers:
                self._workers[spec] = self._exit_stack.enter_context(
                    start_worker(Setup(), [], spec)
                )
            _ = self._workers[spec].installation  # cache it on the original
            # The copy shares the fork server, and has this command's settings.
            worker = copy.copy(self._workers[spec])
            worker.settings = setup.read_settings(variants)
            return contextlib.nullcontext(worker)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Setup, "start_worker", reuse_worker)
            patch.chdir(cwd)
            result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        return subprocess.CompletedProcess(
            arguments, result.exit_code, result.stdout, result.stderr
        )
