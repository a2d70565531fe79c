"""Queries a clone of TVM with git, and checks its commits out into other directories."""

import contextlib
import hashlib
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from tvmbench.model.errors import UsageError
from tvmbench.model.messages import Revision

_GIT_DESCRIPTION = re.compile(r"v(?P<tag>.+)-(?P<distance>\d+)-g(?P<commit>[0-9a-f]+)")
# The top-level entries of TVM's repository that no build reads.
_NON_BUILD_ENTRY = re.compile(
    r"docs|tests|web|ci|docker|jvm|licenses|KEYS|LICENSE|NOTICE|.*\.md|\.(?!gitmodules$).*"
)


class BuildInputs(NamedTuple):
    """Hashes of the parts of a commit that its TVM depends on."""

    native: str
    """The hash of every build input except the Python package."""
    python: str


def run_git(repo: Path, *arguments: str) -> str:
    """Run git in `repo` and return its output, or raise `UsageError` if it fails."""
    process = subprocess.run(["git", "-C", repo, *arguments], capture_output=True, text=True)
    if process.returncode:
        raise UsageError(f"{repo}: {process.stderr.strip() or f'git {arguments[0]} failed'}")
    return process.stdout.strip()


def has_commit(repo: Path, commit: str) -> bool:
    with contextlib.suppress(UsageError):
        return run_git(repo, "cat-file", "-t", commit) == "commit"
    return False


def check_out(repo: Path, commit: str, directory: Path) -> None:
    """Check out `commit` of `repo` in `directory`, which is cloned first if necessary.

    Ignored files and submodules in `directory` are preserved. The work tree of `repo` is unchanged.
    """
    fetch_files(repo, commit)
    # The checkout shares the objects of `repo`, which a re-clone or a rebase may have deleted.
    if not ((directory / ".git").is_dir() and has_commit(directory, "HEAD")):
        shutil.rmtree(directory, ignore_errors=True)
        run_git(repo, "clone", "--quiet", "--shared", "--no-checkout", ".", str(directory))
    run_git(directory, "checkout", "--quiet", "--force", "--detach", commit)
    run_git(directory, "clean", "--quiet", "--force", "-d")


def fetch_files(repo: Path, commit: str) -> None:
    """If `repo` is a partial clone, run a diff to fetch all blobs of `commit` in one request."""
    if re.search(r"promisor=true|partialclone", run_git(repo, "config", "--list", "--local")):
        empty_tree = run_git(repo, "hash-object", "-t", "tree", "/dev/null")
        run_git(repo, "diff", "--shortstat", empty_tree, commit)


def hash_build_inputs(repo: Path, commit: str) -> BuildInputs:
    entries = dict(line.split("\t")[::-1] for line in run_git(repo, "ls-tree", commit).splitlines())
    python = entries.pop("python", "")
    native = (
        f"{name} {entry}" for name, entry in entries.items() if not _NON_BUILD_ENTRY.fullmatch(name)
    )
    return BuildInputs(
        compute_short_hash(map(str.encode, native)), compute_short_hash([python.encode()])
    )


def compute_short_hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:8]


def hash_path(path: Path) -> str:
    return compute_short_hash([bytes(path.resolve())])


def get_revision(repo: Path, commit: str) -> Revision | None:
    """Return the version and hash that a wheel of `commit` would have, or None without a tag."""
    with contextlib.suppress(UsageError, InvalidVersion):
        text = run_git(
            repo, "describe", "--tags", "--long", "--abbrev=9", "--match=v[0-9]*", commit
        )
        if match := _GIT_DESCRIPTION.fullmatch(text):
            tag, distance = Version(match["tag"]), int(match["distance"])
            if tag.pre:
                development_version = (
                    f"{tag.base_version}{tag.pre[0]}{tag.pre[1] + 1}.dev{distance}"
                )
            elif tag.is_prerelease:
                development_version = f"{tag.base_version}.dev{distance}"
            else:
                development_version = f"{tag.major}.{tag.minor}.{tag.micro + 1}.dev{distance}"
            return Revision(development_version if distance else str(tag), match["commit"])
    return None
