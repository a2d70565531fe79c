"""Lists the published versions of TVM and its FFI, from uv's configured package index."""

import contextlib
import functools
import subprocess
import sys

from packaging.version import InvalidVersion, Version
from uv import find_uv_bin

from tvmbench.model.errors import UsageError
from tvmbench.releases import RELEASES
from tvmbench.storage.cache import get_cache_directory, read_entry, write_entry

_INDEX_TIMEOUT_SECONDS = 15


def list_tvm_versions() -> list[str]:
    """Return every published version of TVM that tvmbench supports, oldest first."""
    known_versions = tuple(release.version for release in RELEASES)
    return _list_versions("apache-tvm", f"{known_versions[0]}a0", known_versions)


def list_ffi_versions() -> list[str]:
    """Return the FFI's final versions, from the oldest that a supported TVM works with."""
    known_versions = tuple(release.ffi for release in RELEASES)
    versions = _list_versions("apache-tvm-ffi", known_versions[0], known_versions)
    return [version for version in versions if not Version(version).is_prerelease]


def list_releases_between(good: str, bad: str) -> list[str]:
    """List the published versions from `good` to `bad`, including both."""
    try:
        first, last = Version(good), Version(bad)
    except InvalidVersion as error:
        raise UsageError(f"{error}; to bisect commits, pass --repo") from None
    if first >= last:
        raise UsageError(f"BAD ({bad}) must come after GOOD ({good})")
    return [
        good,
        *(version for version in list_tvm_versions() if first < Version(version) < last),
        bad,
    ]


@functools.cache
def _list_versions(package: str, min_version: str, known_versions: tuple[str, ...]) -> list[str]:
    """Return the versions of `package` from `min_version` on, except development releases.

    The versions are cached on disk, so the list is still available when the index is unreachable.
    """
    file = get_cache_directory() / f"{package}-versions.txt"
    seen_versions = {*known_versions, *(read_entry(file) or "").split()}
    # An override in uv's configuration can resolve every requirement to the same version.
    while (
        version := _find_unseen_version(package, min_version, seen_versions)
    ) and version not in seen_versions:
        seen_versions.add(version)
    write_entry(file, "\n".join(ordered := sorted(seen_versions, key=Version)))
    return [version for version in ordered if not Version(version).is_devrelease]


def _find_unseen_version(package: str, min_version: str, seen_versions: set[str]) -> str | None:
    """Return a version of `package` outside `seen_versions`, or None if uv resolves none.

    uv has no command that lists versions, so this resolves a requirement that excludes those seen.
    """
    requirement = ",".join(
        [f"{package}>={min_version}", *(f"!={version}" for version in seen_versions)]
    )
    options = "--no-deps", "--no-header", "--no-annotate", "--prerelease=allow"
    command = [find_uv_bin(), "pip", "compile", "--only-binary=:all:", *options, "-"]
    with contextlib.suppress(subprocess.SubprocessError):
        process = subprocess.run(
            [*command, "--python", sys.executable],
            input=requirement,
            capture_output=True,
            text=True,
            timeout=_INDEX_TIMEOUT_SECONDS,
            check=True,
        )
        return process.stdout.strip().rpartition("==")[2]
    return None
