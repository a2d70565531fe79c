"""Runs Python in the environment of the TVM under test, where no other TVM can shadow it."""

import itertools
import os
import re
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvmbench.ipc.watchdog import Watchdog
from tvmbench.model.messages import EXTRAS_DIRECTORY_VARIABLE, Environment

# These variables could replace the selected TVM, or one of its libraries, by another.
_OVERRIDE_VARIABLES = re.compile(
    r"PYTHON(PATH|HOME|SAFEPATH)|TVM_(\w+_)?(LIBRARY_PATH|USE_RUNTIME_LIB)"
)
# The dynamic loader searches these paths, as does TVM if its package lacks a library.
_SEARCH_PATHS = (
    "PATH",
    "LD_LIBRARY_PATH",
    "DYLD_LIBRARY_PATH",
    "LD_PRELOAD",
    "DYLD_INSERT_LIBRARIES",
)
# As in a worker, the harness's packages come last, for a script that needs ONNX or PyTorch.
_RUN_SCRIPT = (
    f"import os, runpy, sys; sys.path += sys.argv[1], os.environ[{EXTRAS_DIRECTORY_VARIABLE!r}]; "
    "del sys.argv[:2]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


def _contains_tvm_library(entry: str) -> bool:
    return Path(entry).name.startswith("libtvm") or any(Path(entry).glob("libtvm*"))


def isolate_variables(environment: Environment, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the `inherited` environment variables, without any that selects another TVM."""
    variables = {k: v for k, v in inherited.items() if not _OVERRIDE_VARIABLES.fullmatch(k)}
    for name in variables.keys() & _SEARCH_PATHS:
        entries = re.split(r"[: ]" if name == "LD_PRELOAD" else ":", variables[name])
        variables[name] = ":".join(itertools.filterfalse(_contains_tvm_library, entries))
    if environment.library_directory:
        variables["TVM_TIRX_LIBRARY_PATH"] = environment.library_directory
    variables[EXTRAS_DIRECTORY_VARIABLE] = sysconfig.get_path("platlib")
    return variables


def build_script_command(
    environment: Environment, arguments: Sequence[str], inherited: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment variables that run the script `arguments[0]`."""
    variables = isolate_variables(environment, inherited)
    variables["PYTHONPATH"] = os.pathsep.join(environment.path)
    package_parent = str(Path(__file__).parents[2])
    return [environment.python, "-c", _RUN_SCRIPT, package_parent, *arguments], variables


def run_with_watchdog(
    command: Sequence[str], variables: Mapping[str, str], directory: Path, timeout: float
) -> subprocess.CompletedProcess[str]:
    """Run `command` and capture its output. Raises `TimeoutExpired` if it hangs."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, env=variables, cwd=directory, stdout=pipe, stderr=pipe, text=True
    ) as process:
        watchdog = Watchdog(process.pid, lambda: timeout)
        try:
            while not watchdog.has_expired():
                try:
                    stdout, stderr = process.communicate(timeout=watchdog.seconds_until_sample)
                except subprocess.TimeoutExpired:
                    continue
                return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
            raise subprocess.TimeoutExpired(command, timeout)
        finally:
            if process.returncode is None:
                watchdog.kill_descendants()
                process.kill()
