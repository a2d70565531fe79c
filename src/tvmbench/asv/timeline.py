"""ASV repository types: a clone of TVM, and a generated repository with a commit per release."""

import subprocess
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from asv.console import log
from asv.plugins.git import Git
from asv.util import ProcessError, UserError
from filelock import FileLock
from packaging.version import Version

from tvmbench.environments import package_index
from tvmbench.environments.repositories import has_commit

_SECONDS_PER_DAY = 24 * 3600
_MAX_LISTED_TAGS = 12
_MAIN_BRANCH = "refs/heads/main"
# Do not change these dates: the commit hashes in stored results depend on them.
_RELEASE_DATES = {"0.25.0": "2026-06-17", "0.26.0": "2026-08-05", "0.27.0.post1": "2026-09-29"}


def _compute_date_offset(version: Version, parent: Version | None) -> int:
    """Return the seconds from the commit of `parent` to that of `version`, less than one day.

    Offsets increase with the version, so that commits with the same parent sort in version order.
    """
    if version.pre:
        stage = 10 * ("a", "b", "rc").index(version.pre[0]) + version.pre[1]
    else:
        stage = 50 if version.post is None else 51 + version.post
    is_new_series = parent is None or version.release[:2] != parent.release[:2]
    return (_SECONDS_PER_DAY // 2 if is_new_series else 0) + 100 * version.micro + stage


def _iter_release_commits(versions: Sequence[str]) -> Iterator[tuple[str, str | None, int, bool]]:
    """Yield each version, its parent, its date, and whether it is on the main branch.

    A commit hash must not depend on versions that are published later. The main branch therefore
    has one version of each minor series, and every other version is a leaf commit. Dates that are
    not in `_RELEASE_DATES` are synthetic, and only define the order.
    """
    known_dates = {
        v: int(datetime.fromisoformat(f"{d}T00:00Z").timestamp()) for v, d in _RELEASE_DATES.items()
    }
    latest_known = max(map(Version, known_dates))
    parent, date = None, min(known_dates.values()) - _SECONDS_PER_DAY
    # Version X.Y.0 is on the main branch even if it was withdrawn from the index.
    final_versions = (v for v in map(Version, versions) if not v.is_prerelease)
    series_starts = {
        first for v in final_versions if Version(first := f"{v.major}.{v.minor}.0") > latest_known
    }
    for text in sorted({*versions, *series_starts}, key=Version):
        version = Version(text)
        if text in known_dates or text in series_starts:
            date = known_dates.get(text, date + _SECONDS_PER_DAY)
            yield text, parent, date, True
            parent = text
        else:
            offset = _compute_date_offset(version, Version(parent) if parent else None)
            yield text, parent, date + offset, False


def write_timeline(directory: Path, versions: Sequence[str]) -> None:
    """Create a bare git repository in `directory` with a tagged commit for each of `versions`.

    Authors and dates are fixed, so the commit hashes are the same on every machine.
    """
    commands = []
    for version, parent, date, is_on_main in _iter_release_commits(versions):
        message = f"TVM {version}"
        commands.append(
            f"reset refs/tags/v{version}\ncommit refs/tags/v{version}\n"
            f"committer tvmbench <> {date} +0000\ndata {len(message)}\n{message}\n"
            + (f"from refs/tags/v{parent}\n" if parent else "")
        )
        if is_on_main:
            commands.append(f"reset {_MAIN_BRANCH}\nfrom refs/tags/v{version}\n")
    directory.mkdir(parents=True, exist_ok=True)
    git = ["git", f"--git-dir={directory}"]
    with FileLock(directory / "timeline.lock"):
        subprocess.run([*git, "init", "--quiet", "--bare"], check=True)
        subprocess.run([*git, "symbolic-ref", "HEAD", _MAIN_BRANCH], check=True)
        stream = "\n".join(commands).encode()
        subprocess.run([*git, "fast-import", "--quiet", "--force"], input=stream, check=True)


class CloneRepository(Git):  # type: ignore[misc]
    """The user's clone of TVM, in which a branch and a tag may have the same release name."""

    dvcs = "tvm-clone"
    unfinished_commits: Collection[str] = ()
    """The commits whose results have gaps, or that had no working TVM."""
    selects_new = False
    """Whether the range is `NEW`. ASV also calls `get_new_branch_commits` for `ALL`."""

    def __init__(self, url: str, mirror_path: str) -> None:
        if not self.is_local_repo(directory := str(Path(url).expanduser())):
            raise UserError(f'"repo" must be the directory of a TVM clone, got {directory}')
        super().__init__(directory, mirror_path)

    def get_tags(self) -> dict[str, str]:
        fields = "--format=%(refname:strip=2) %(*objectname) %(objectname)"
        rows = map(str.split, self._run_git(["for-each-ref", fields, "refs/tags"]).splitlines())
        return {name: commit for name, commit, *_ in rows}

    def get_hashes_from_range(self, range_spec: str) -> Any:
        try:
            return super().get_hashes_from_range(range_spec)
        except ProcessError:
            tags = ", ".join(list(self.get_tags())[-_MAX_LISTED_TAGS:])
            raise UserError(f"{range_spec} names no commits. Tags include {tags}") from None

    def get_new_branch_commits(self, branches: Sequence[str], existing: Sequence[str]) -> list[str]:
        existing = list(existing)
        boundaries = self._find_boundaries(branches, existing) if self.selects_new else existing
        new = super().get_new_branch_commits(branches, boundaries)
        return [*new, *(commit for commit in existing if commit in self.unfinished_commits)]

    def _find_boundaries(self, branches: Sequence[str], existing: Sequence[str]) -> list[str]:
        """Return the commits at which `NEW` stops walking back from the head of each of `branches`.

        A release is not on the main branch, so its merge base is used. If no `existing` commit has
        a merge base with a head, only that head is new.
        """
        measured = [commit for commit in existing if has_commit(Path(self._path), commit)]
        boundaries = list(existing)
        for head in map(self.get_hash_from_name, branches):
            options = {"valid_return_codes": (0, 1)}
            base = self._run_git(["merge-base", head, *measured], **options) if measured else ""
            if not base:
                log.info(f"No earlier commit has results, so NEW starts at {head[:10]}.")
            boundaries += base.split() or self._run_git(["rev-parse", f"{head}^@"]).split()
        return boundaries

    @classmethod
    def url_match(cls, url: str) -> bool:
        return False  # selected only by the "dvcs" setting


class ReleaseRepository(CloneRepository):
    """A generated repository with a commit for each published version of TVM."""

    dvcs = "tvm-releases"

    def __init__(self, url: str, mirror_path: str) -> None:
        write_timeline(Path(url), package_index.list_tvm_versions())
        super().__init__(url, mirror_path)

    def _find_boundaries(self, branches: Sequence[str], existing: Sequence[str]) -> list[str]:
        return list(existing)  # NEW covers all releases: they are few and need no build
