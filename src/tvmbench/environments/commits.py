"""Resolves a commit of the user's TVM clone to a release, a wheel or a source build."""

import re
from dataclasses import dataclass
from pathlib import Path

from tvmbench.environments.installs import find_environment
from tvmbench.environments.repositories import BuildInputs, hash_build_inputs, run_git
from tvmbench.environments.source_builds import Builder, CommitUnavailable
from tvmbench.model.errors import ProgressLogger, UsageError

_RELEASE_TAG = re.compile(r"v(\d+\.\d+\.\d+(\.?rc\d+|\.post\d+)?)")


@dataclass(frozen=True)
class Commits:
    """Resolves each commit of the TVM clone `repo` to a release, a wheel or a source build."""

    repo: Path
    wheels: Path | None = None
    """A directory of wheels whose paths contain at least 7 leading digits of a commit hash."""
    build: str | None = None
    """A shell command that builds the checkout in its working directory."""

    def resolve(self, name: str) -> str:
        """Return the commit hash of `name`, preferring a tag: TVM has branches named like tags."""
        tags = run_git(self.repo, "tag", "--list", "--", name, f"v{name}").split()
        revision = f"refs/tags/{tags[0]}" if tags else name
        return run_git(
            self.repo, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"
        )

    def list_between(self, good: str, bad: str) -> list[str]:
        """Return `good`, then the first-parent commits of `good..bad`, oldest first.

        `good` need not be an ancestor of `bad`: release tags are not on the main branch.
        """
        good, bad = self.resolve(good), self.resolve(bad)
        commits = run_git(
            self.repo, "rev-list", "--first-parent", "--reverse", f"{good}..{bad}"
        ).split()
        if not commits:
            raise UsageError(f"BAD ({bad[:10]}) must come after GOOD ({good[:10]})")
        return [good, *commits]

    def find_last_backport(self, good: str, bad: str) -> str | None:
        """Return the latest commit up to `bad` that has a cherry-pick in `good`, or None."""
        revision_range = f"{self.resolve(good)}...{self.resolve(bad)}"
        marked_commits = run_git(
            self.repo, "rev-list", "--right-only", "--cherry-mark", revision_range
        ).split()
        return next((line[1:] for line in marked_commits if line.startswith("=")), None)

    def describe(self, commit: str) -> str:
        return run_git(self.repo, "log", "-1", "--format=%h %s", commit)

    def resolve_spec(self, commit: str, report_progress: ProgressLogger) -> str:
        """Return the `--tvm` value for `commit`: its release, else its wheel, else its build."""
        for version in self._list_releases(commit):
            try:
                find_environment(version, report_progress)
            except UsageError:  # tagged, but never published
                continue
            return version
        if wheel := self._find_wheel(commit):
            return str(wheel)
        if self.build:
            return Builder(self.repo, self.build).resolve_spec(commit, report_progress)
        raise CommitUnavailable(
            f"{commit[:10]} has no release or wheel, and no build command is set"
        )

    def get_build_inputs(self, commit: str) -> BuildInputs | None:
        """Return the build inputs of `commit`, or None if it is not built from source."""
        is_built = self.build and not (self._list_releases(commit) or self._find_wheel(commit))
        return hash_build_inputs(self.repo, commit) if is_built else None

    def _list_releases(self, commit: str) -> list[str]:
        tags = map(_RELEASE_TAG.fullmatch, run_git(self.repo, "tag", "--points-at", commit).split())
        return [tag[1] for tag in tags if tag]

    def _find_wheel(self, commit: str) -> Path | None:
        for wheel in sorted(self.wheels.rglob("apache_tvm-*.whl")) if self.wheels else ():
            hashes = re.findall(r"[0-9a-f]{7,40}", str(wheel.relative_to(self.wheels or "")))
            if any(map(commit.startswith, hashes)):
                return wheel
        return None
