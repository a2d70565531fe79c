"""Finds the packages that a built source tree of TVM needs.

They are the core (`tvm_tirx`), the FFI (`tvm_ffi`) and the JIT (`tvm_ffi_orcjit`).
"""

import contextlib
import re
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tvmbench.environments.installer import install_package
from tvmbench.environments.repositories import compute_short_hash, run_git
from tvmbench.model.errors import ProgressLogger, SetupError, UsageError

LOCAL_PACKAGES = ".local/python"
"""The directory in a source tree in which TVM's contributors install the FFI."""
LIBRARY_DIRECTORIES = "build/lib", "lib"
FFI, CORE, JIT = "tvm_ffi", "tvm_tirx", "tvm_ffi_orcjit"


def find_venv_python(tree: Path) -> str | None:
    python = tree / ".venv/bin/python"
    return str(python) if python.is_file() else None


def find_library_directory(tree: Path) -> Path | None:
    """Return the directory of the core runtime library, if the build of `tree` has made one."""
    directories = (tree / name for name in LIBRARY_DIRECTORIES)
    return next((path for path in directories if any(path.glob("*tvm_runtime.*"))), None)


def _list_submodules(tree: Path) -> list[Path]:
    """Return the submodules that the checked-out commit declares, including nested ones.

    A stale submodule directory from another commit survives `git clean`, and is not listed.
    """
    if not (file := tree / ".gitmodules").is_file():
        return []
    paths = [tree / path for path in re.findall(r"^\s*path *= *(\S+)", file.read_text(), re.M)]
    return [*paths, *(nested for path in paths for nested in _list_submodules(path))]


def _find_core_source(tree: Path) -> Path | None:
    candidates = [tree / "tirx", *_list_submodules(tree)]
    return next((p for p in candidates if (p / "python" / CORE / "__init__.py").is_file()), None)


def _find_installed(tree: Path, package: str) -> Path | None:
    directories = tree / LOCAL_PACKAGES, *tree.glob(".venv/lib/*/site-packages")
    return next((path for path in directories if (path / package / "__init__.py").is_file()), None)


def _read_requirements(project: Path) -> list[str]:
    """Return the dependencies of a source directory, or of the core installed in `project`."""
    if (file := project / "pyproject.toml").is_file():
        return list(tomllib.loads(file.read_text()).get("project", {}).get("dependencies", ()))
    texts = (file.read_text() for file in project.glob("apache_tvm_tirx-*.dist-info/METADATA"))
    return [
        line for text in texts for line in re.findall(r"^Requires-Dist: ([^;\n]+)$", text, re.M)
    ]


class _Dependencies:
    def __init__(self, tree: Path, report_progress: ProgressLogger) -> None:
        self._tree, self._report_progress = tree, report_progress
        self._python = find_venv_python(tree) or sys.executable
        self._projects = [tree]

    def _install_declared(self, package: str) -> Path | None:
        """Install `package` from the index, if the tree or its core depends on it."""
        for text in (text for project in self._projects for text in _read_requirements(project)):
            if canonicalize_name(Requirement(text).name) == canonicalize_name(f"apache_{package}"):
                name = f"{package}-{compute_short_hash([text.encode()])}"
                return install_package(name, text, self._python, self._report_progress)
        return None

    def find_core(self) -> Path | None:
        source = _find_core_source(self._tree)
        if source and find_library_directory(self._tree):
            self._projects.append(source)
            return source / "python"
        # The build has linked against an installed core, or the commit has no separate core.
        if directory := _find_installed(self._tree, CORE) or self._install_declared(CORE):
            self._projects.append(directory)
        return directory

    def find_ffi(self) -> Path | None:
        if (directory := _find_installed(self._tree, FFI)) or (self._tree / ".venv").exists():
            return directory
        sources = (path for path in _list_submodules(self._tree) if path.name == "tvm-ffi")
        if not (source := next((path for path in sources if (path / ".git").exists()), None)):
            return self._install_declared(FFI) if self._projects[1:] else None
        name = f"ffi-{run_git(source, 'rev-parse', 'HEAD')[:12]}"
        # A tagged commit has a published wheel, which saves minutes of building.
        with contextlib.suppress(UsageError, SetupError):
            version = run_git(source, "describe", "--tags", "--exact-match").removeprefix("v")
            return install_package(
                name, f"apache-tvm-ffi=={version}", self._python, self._report_progress
            )
        return install_package(name, str(source), self._python, self._report_progress)

    def find_jit(self) -> Path | None:
        return _find_installed(self._tree, JIT) or self._install_declared(JIT)


def find_packages(tree: Path, report_progress: ProgressLogger) -> dict[str, Path]:
    """Return the import directory of each package that `tree` contains, pins or depends on.

    The core comes first on the import path, since the FFI's directory may contain a stale core.
    """
    dependencies = _Dependencies(tree, report_progress)
    directories = {
        CORE: dependencies.find_core(),
        FFI: dependencies.find_ffi(),
        JIT: dependencies.find_jit(),
    }
    return {package: directory for package, directory in directories.items() if directory}
