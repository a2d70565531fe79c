"""Resolves `--tvm SPEC` to an interpreter that imports the specified TVM."""

import contextlib
import hashlib
import importlib.metadata
import os
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from tvmbench.environments import package_index
from tvmbench.environments.installer import install
from tvmbench.environments.repositories import get_revision
from tvmbench.environments.source_trees import (
    FFI,
    find_library_directory,
    find_packages,
    find_venv_python,
)
from tvmbench.environments.tvm_worker import Worker
from tvmbench.model.errors import ProgressLogger, SetupError, UsageError
from tvmbench.model.messages import Environment
from tvmbench.releases import NUMPY, RELEASES, get_compatible_ffi
from tvmbench.storage.cache import UnwritableCache, get_cache_directory, read_entry, write_entry

# A TVM wheel works only with the wheels of these packages that were built together with it.
_COMPANION_PACKAGES = "apache_tvm_tirx", "apache_tvm_ffi_orcjit"


def find_environment(
    spec: str | None, report_progress: ProgressLogger = lambda _: None
) -> Environment:
    """Return the environment for the `--tvm` value `spec`, or the current one if it is None.

    Releases and wheels are installed into the cache on first use.
    """
    if spec is None:
        return Environment(sys.executable)
    path = Path(spec).expanduser().absolute()
    if spec == "latest" and not path.exists():
        return find_environment(package_index.list_tvm_versions()[-1], report_progress)
    if path.suffix == ".whl" and path.is_file():
        return _install_wheel(path, report_progress)
    if path.is_file() and os.access(path, os.X_OK):
        return Environment(str(path))
    if (path / "python/tvm/__init__.py").is_file():
        return _make_source_environment(path, report_progress)
    if (path / "bin/python").is_file():
        return Environment(str(path / "bin/python"))
    try:
        version = str(Version(spec))
    except InvalidVersion:
        raise UsageError(
            f"{spec!r} is not a TVM release number, a wheel, a built TVM source tree "
            "(with python/tvm) or a Python interpreter"
        ) from None
    is_installed = version == importlib.metadata.version("apache-tvm")
    if is_installed and _has_ffi(get_compatible_ffi(version)):
        return Environment(sys.executable)
    requirements = [f"apache-tvm=={version}"]
    if release := next((release for release in RELEASES if release.version == version), None):
        return _install_tvm(version, requirements, version, release.ffi, report_progress)
    return _install_with_compatible_ffi(version, requirements, version, report_progress)


def _has_ffi(version: str | None) -> bool:
    return version == importlib.metadata.version("apache-tvm-ffi")


def _install_wheel(path: Path, report_progress: ProgressLogger) -> Environment:
    try:
        version = str(parse_wheel_filename(path.name)[1])
    except InvalidWheelFilename as error:
        raise UsageError(str(error)) from None
    wheels = [path, *_find_companions(path)]
    digest = hashlib.sha256()
    for wheel in wheels:
        with wheel.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    name, requirements = f"wheel-{digest.hexdigest()[:16]}", [wheel.as_uri() for wheel in wheels]
    if len(ffi := list(path.parent.glob("apache_tvm_ffi-*.whl"))) == 1:
        with contextlib.suppress(SetupError):  # the FFI wheel may belong to another TVM wheel
            return verify_environment(
                _install_tvm(name, requirements, version, ffi[0], report_progress)
            )
    return _install_with_compatible_ffi(name, requirements, version, report_progress)


def _find_companions(wheel: Path) -> list[Path]:
    """Return the wheels of `_COMPANION_PACKAGES` that `wheel` requires, from its directory."""
    candidates = {name: list(wheel.parent.glob(f"{name}-*.whl")) for name in _COMPANION_PACKAGES}
    if not any(candidates.values()):
        return []
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(next(n for n in archive.namelist() if n.endswith("info/METADATA")))
    if not re.search(rb"Requires-Dist: apache.tvm.(tirx|ffi.orcjit)", metadata):
        return []
    for name, wheels in candidates.items():
        if len(wheels) > 1:
            raise UsageError(
                f"{wheel.parent} has {len(wheels)} wheels of {name}, and only one belongs to "
                f"{wheel.name}: put each commit's wheels in a separate directory"
            )
    return [companion for wheels in candidates.values() for companion in wheels]


def verify_environment(environment: Environment) -> Environment:
    """Return `environment`, or raise `SetupError` if its TVM is unusable."""
    with Worker(environment) as worker:
        _ = worker.installation
    return environment


def _make_source_environment(tree: Path, report_progress: ProgressLogger) -> Environment:
    """Return the environment for the built source `tree` and its dependencies."""
    revision = get_revision(tree, "HEAD") if (tree / ".git").exists() else None
    python, packages = find_venv_python(tree), find_packages(tree, report_progress)
    if not (python or FFI in packages):
        version_file = tree / "python/tvm/_version.py"
        version_match = version_file.is_file() and re.search(
            r"version = ['\"](\d+\.\d+)", version_file.read_text()
        )
        version = revision.version if revision else version_match and version_match[1]
        if version and (ffi := get_compatible_ffi(version)) and not _has_ffi(ffi):
            python = _install_tvm(
                "bare", ["typing-extensions"], version, ffi, report_progress
            ).python
    path = tuple(map(str, dict.fromkeys([tree / "python", *packages.values()])))
    library_directory = find_library_directory(tree)
    return Environment(
        python or sys.executable,
        path,
        revision,
        str(library_directory) if library_directory else None,
    )


def _install_with_compatible_ffi(
    name: str, requirements: Sequence[str], version: str, report_progress: ProgressLogger
) -> Environment:
    """Install `requirements` with each FFI candidate until TVM works. Cache the FFI version."""
    ffi_file = get_cache_directory() / f"{name}.ffi"
    if (ffi := read_entry(ffi_file)) is not None:
        return _install_tvm(name, requirements, version, ffi or None, report_progress)
    failures = []
    for ffi in _iter_ffi_candidates(version):
        try:
            environment = verify_environment(
                _install_tvm(name, requirements, version, ffi, report_progress)
            )
        except UnwritableCache:
            raise
        except SetupError as failure:
            failures.append(failure)
        else:
            write_entry(ffi_file, ffi or "")
            return environment
    raise SetupError(f"{failures[0]}\nNo other published apache-tvm-ffi works with this TVM.")


def _iter_ffi_candidates(version: str) -> Iterator[str | None]:
    """Yield FFI versions for TVM `version`, best match first. None means the oldest allowed."""
    if expected_ffi := get_compatible_ffi(version):
        yield expected_ffi
    yield None
    yield from (ffi for ffi in reversed(package_index.list_ffi_versions()) if ffi != expected_ffi)


def _install_tvm(
    name: str,
    requirements: Sequence[str],
    version: str,
    ffi: str | Path | None,
    report_progress: ProgressLogger,
) -> Environment:
    """Install `requirements` with `ffi`: a version, a wheel, or None for the oldest allowed."""
    if isinstance(ffi, Path):
        pin, label = [ffi.as_uri()], ffi.name.split("-")[1]
    elif ffi:
        pin, label = [f"apache-tvm-ffi=={ffi}"], ffi
    else:
        pin, label = ["--resolution=lowest-direct", "apache-tvm-ffi"], "oldest"
    directory = get_cache_directory() / f"{name}-ffi{label}-{sys.implementation.cache_tag}"
    # ml-dtypes 0.7.0 is slow to import. The lower bound limits `--resolution=lowest-direct`.
    dependencies = [*pin, NUMPY, "ml-dtypes>=0.5.4,!=0.7.0", "--only-binary=:all:"]
    return Environment(
        install(directory, [*requirements, *dependencies], f"TVM {version}", report_progress)
    )
