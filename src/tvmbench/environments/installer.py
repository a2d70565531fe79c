"""Installs packages into the cache, with uv."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Generator, Sequence
from pathlib import Path

from uv import find_uv_bin

from tvmbench.environments import package_index
from tvmbench.environments.repositories import hash_path
from tvmbench.model.errors import ProgressLogger, SetupError, UsageError
from tvmbench.storage.cache import FINISHED, get_cache_directory, lock_entry, read_entry


@contextlib.contextmanager
def lock_if_incomplete(path: Path, is_complete: Callable[[], bool]) -> Generator[bool]:
    """Yield whether a cache entry must be created, and hold the lock on `path` if it must.

    A complete entry needs no lock, so a read-only cache works.
    """
    if is_complete():
        yield False
    else:
        with lock_entry(path):
            yield not is_complete()  # another process may have created it during the wait


def install(
    directory: Path, requirements: Sequence[str], description: str, report_progress: ProgressLogger
) -> str:
    """Install `requirements` in a virtual environment in `directory`, and return its interpreter.

    An environment that is incomplete, or was created for other requirements, is recreated.
    """
    python, marker_text = directory / "bin/python", "\n".join(requirements)

    def is_installed() -> bool:
        return python.exists() and read_entry(directory / FINISHED) == marker_text

    with lock_if_incomplete(directory, is_installed) as is_incomplete:
        if is_incomplete:
            report_progress(f"installing {description} into {directory}")
            _run_uv(description, "venv", "--clear", "--python", sys.executable, str(directory))
            options = "--python", str(python), "--compile-bytecode"
            _run_uv(description, "pip", "install", *options, *requirements)
            (directory / FINISHED).write_text(marker_text)
    return str(python)


def install_package(
    name: str, requirement: str, python: str, report_progress: ProgressLogger
) -> Path:
    """Install `requirement` without dependencies, and return the directory to import it from.

    `name` is the cache key. The oldest version that satisfies `requirement` is installed.
    """
    directory = get_cache_directory() / f"{name}-{hash_path(Path(python))}"
    with lock_if_incomplete(directory, (directory / FINISHED).exists) as is_incomplete:
        if is_incomplete:
            report_progress(f"installing {requirement} into {directory}")
            location = "--python", python, "--target", str(directory)
            options = "--reinstall", "--no-deps", "--resolution=lowest", "--compile-bytecode"
            _run_uv(requirement, "pip", "install", *location, *options, requirement)
            (directory / FINISHED).touch()
    return directory


def _run_uv(description: str, *arguments: str) -> None:
    process = subprocess.run([find_uv_bin(), "--quiet", *arguments], capture_output=True, text=True)
    if process.returncode:
        if "no version of apache-tvm==" in " ".join(process.stderr.split()):
            versions = ", ".join(package_index.list_tvm_versions())
            raise UsageError(f"{description} is not published; published versions: {versions}")
        raise SetupError(f"can't install {description}:\n{process.stderr.strip()}")
