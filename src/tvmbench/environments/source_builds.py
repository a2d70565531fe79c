"""Runs the user's build command on commits, and caches the build outputs of each commit.

All commits of a clone are built in one persistent checkout, so that builds are incremental.
"""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tvmbench.environments import repositories
from tvmbench.environments.installer import lock_if_incomplete
from tvmbench.environments.installs import find_environment, verify_environment
from tvmbench.environments.repositories import BuildInputs, compute_short_hash, run_git
from tvmbench.environments.source_trees import LIBRARY_DIRECTORIES, LOCAL_PACKAGES, find_packages
from tvmbench.model.errors import ProgressLogger, SetupError
from tvmbench.storage import cache

_SCRIPT_SUFFIXES = ".sh", ".bash", ".py", ".cmake", ".mk"
_INTERPRETER = re.compile(r"(ba|z|da)?sh|python[\d.]*|source|\.|-f")
_OUTPUT_DIRECTORIES = "python", "include", *LIBRARY_DIRECTORIES


class CommitUnavailable(Exception):
    """No TVM can be installed or built for a commit."""


class BuildFailed(CommitUnavailable):
    """The build command failed on a commit."""


@dataclass(frozen=True)
class Builder:
    """Builds commits of the TVM clone `repo`, by running the shell `command` in a checkout."""

    repo: Path
    command: str

    @cached_property
    def _build_key(self) -> str:
        return compute_short_hash(
            [self.command.encode(), *map(Path.read_bytes, _find_scripts(self.command))]
        )

    @cached_property
    def _tree(self) -> Path:
        return cache.get_cache_directory() / f"tree-{repositories.hash_path(self.repo)}"

    def resolve_spec(self, commit: str, report_progress: ProgressLogger) -> str:
        """Return the `--tvm` value for `commit`, and build it unless the cache has its outputs."""
        inputs = repositories.hash_build_inputs(self.repo, commit)
        directory = (
            cache.get_cache_directory() / f"build-{commit[:16]}-{self._build_key}-{inputs.native}"
        )
        with lock_if_incomplete(self._tree, (directory / cache.FINISHED).exists) as is_incomplete:
            if is_incomplete:
                shutil.rmtree(directory, ignore_errors=True)
                self._create_entry(commit, inputs, directory, report_progress)
                cache.prune_builds()
        with contextlib.suppress(OSError):  # the modification time only orders cache eviction
            directory.touch()
        return _get_spec(directory / "source")

    def _create_entry(
        self, commit: str, inputs: BuildInputs, directory: Path, report_progress: ProgressLogger
    ) -> None:
        source, log = directory / "source", directory / "build.log"
        source.mkdir(parents=True)
        if previous_build := self._find_reusable_build(inputs):
            self._reuse_build(previous_build, commit, source)
        else:
            self._build_commit(commit, log, report_progress)
            self._copy_outputs(source, report_progress)
        if not (_list_wheels(source) or (source / "python/tvm/__init__.py").is_file()):
            raise CommitUnavailable(
                f"the build left neither a wheel in dist/ nor python/tvm; see {log}"
            )
        if not _list_wheels(source) and (revision := repositories.get_revision(self.repo, commit)):
            (version_file := source / "python/tvm/_version.py").unlink(missing_ok=True)
            version_file.write_text(
                f"__version__ = version = {revision.version!r}\ncommit_id = 'g{revision.commit}'\n"
            )
        # If verification fails, `cache.FINISHED` is not written, so the next command rebuilds.
        with contextlib.suppress(SetupError):
            verify_environment(find_environment(_get_spec(source), report_progress))
            (directory / cache.FINISHED).write_text(commit)

    def _find_reusable_build(self, inputs: BuildInputs) -> Path | None:
        """Return the directory of a finished source build that has the same `inputs.native`."""
        pattern = f"build-*-{self._build_key}-{inputs.native}/{cache.FINISHED}"
        for file in cache.get_cache_directory().glob(pattern):
            is_known = repositories.has_commit(self.repo, file.read_text())
            if is_known and not _list_wheels(file.parent / "source"):
                return file.parent
        return None

    def _reuse_build(self, previous_build: Path, commit: str, source: Path) -> None:
        """Hard-link `previous_build` into `source`, and update its Python files to `commit`."""
        shutil.copytree(
            previous_build / "source",
            source,
            symlinks=True,
            copy_function=os.link,
            dirs_exist_ok=True,
        )
        repositories.fetch_files(self.repo, commit)
        commits = (previous_build / cache.FINISHED).read_text(), commit
        changes = run_git(
            self.repo, "diff", "--name-status", "--no-renames", "-z", *commits, "--", "python"
        )
        fields = changes.split("\0")[:-1]
        for status, name in zip(fields[::2], fields[1::2], strict=True):
            (file := source / name).unlink(missing_ok=True)
            if status == "D":
                # Python would import the remaining directory as a namespace package.
                if not any(file.parent.rglob("*.py")):
                    shutil.rmtree(file.parent, ignore_errors=True)
            else:
                file.parent.mkdir(parents=True, exist_ok=True)
                command = ["git", "-C", str(self.repo), "cat-file", "blob", f"{commit}:{name}"]
                file.write_bytes(subprocess.check_output(command))

    def _build_commit(self, commit: str, log: Path, report_progress: ProgressLogger) -> None:
        """Run the build command on `commit`, or raise `BuildFailed`.

        A failed incremental build is retried in a clean checkout, unless an incremental build with
        this command has succeeded before.
        """
        report_progress(f"building {commit[:10]} in {self._tree}")
        is_incremental = self._tree.exists()
        incremental_marker = self._tree / ".git" / f"incremental-{self._build_key}"
        repositories.check_out(self.repo, commit, self._tree)
        shutil.rmtree(self._tree / "dist", ignore_errors=True)
        if self._run_command(commit, log):
            if is_incremental:
                incremental_marker.touch()
            return
        if is_incremental and not incremental_marker.exists():
            with tempfile.TemporaryDirectory(dir=self._tree.parent) as directory:
                saved_tree = self._tree.rename(Path(directory, "used"))
                repositories.check_out(self.repo, commit, self._tree)
                if self._run_command(commit, log):
                    return
                shutil.rmtree(self._tree)
                saved_tree.rename(self._tree)
        raise BuildFailed(f"the build failed; see {log}")

    def _run_command(self, commit: str, log: Path) -> bool:
        with log.open("wb") as output:
            return not subprocess.call(
                self.command,
                shell=True,
                cwd=self._tree,
                env={**os.environ, "TVMBENCH_COMMIT": commit},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def _copy_outputs(self, source: Path, report_progress: ProgressLogger) -> None:
        """Copy the build outputs to `source`, since the next build overwrites the checkout."""
        tree, ignore = self._tree, shutil.ignore_patterns("__pycache__", "*.a")
        if _list_wheels(tree):
            shutil.copytree(tree / "dist", source / "dist")
            return
        for name in (name for name in _OUTPUT_DIRECTORIES if (tree / name).is_dir()):
            shutil.copytree(tree / name, source / name, symlinks=True, ignore=ignore)
        if (tree / ".venv").is_dir():
            (source / ".venv").symlink_to(tree / ".venv")
        for package, directory in find_packages(tree, report_progress).items():
            # The FFI locates its shared library through its dist-info directory.
            for path in [directory / package, *directory.glob(f"apache_{package}-*.dist-info")]:
                shutil.copytree(path, source / LOCAL_PACKAGES / path.name, ignore=ignore)


def _list_wheels(source: Path) -> list[Path]:
    return sorted(source.glob("dist/apache_tvm-*.whl"))


def _get_spec(source: Path) -> str:
    return str(next(iter(_list_wheels(source)), source))


def _find_scripts(command: str) -> list[Path]:
    """Return the scripts that `command` names by absolute path or through `PATH`.

    Scripts inside the checkout are omitted, since the commit determines their content.
    """
    tokens = re.findall(r"""[^\s'";&|()=]+""", os.path.expandvars(command))
    with contextlib.suppress(ValueError):  # an unclosed quote, which the shell reports
        tokens += shlex.split(os.path.expandvars(command))  # for paths with spaces
    scripts = set()
    for previous_token, token in itertools.pairwise(["", *tokens]):
        file = Path(os.path.expanduser(shutil.which(token) or token))  # noqa: PTH111  (never raises)
        if file.is_absolute() and os.access(file, os.R_OK) and file.is_file():
            with file.open("rb") as stream:
                is_script = stream.read(2) == b"#!" or file.suffix in _SCRIPT_SUFFIXES
            if is_script or _INTERPRETER.fullmatch(Path(previous_token).name or previous_token):
                scripts.add(file)
    return sorted(scripts)
