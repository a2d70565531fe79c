"""The TVM releases that the bundled cases are checked on."""

from collections.abc import Sequence
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version


class Release(NamedTuple):
    version: str
    ffi: str
    """A compatible apache-tvm-ffi version. The wheel also allows newer, incompatible versions."""


RELEASES = (
    Release("0.25.0", "0.1.12"),
    Release("0.26.0", "0.1.14.post1"),
    Release("0.27.0.post1", "0.1.14.post1"),
)
TAG_PAGES = "https://github.com/apache/tvm/tree/"
NUMPY = "numpy>=2.5,<2.6"
"""The NumPy requirement of every release. The FFI converts NumPy 2.6 scalars to tensors."""


def matches_release(ranges: Sequence[str], version: str) -> bool:
    """Return whether `version` is in any of `ranges`. An empty list matches every version.

    A development version counts as its upcoming release, unless the range contains "dev".
    """
    release = Version(version).base_version
    return not ranges or any(
        SpecifierSet(text).contains(version if "dev" in text else release, prereleases=True)
        for text in ranges
    )


def is_after_known_releases(version: str) -> bool:
    return Version(version) > Version(RELEASES[-1].version)


def list_adjacent_releases(version: str) -> list[str]:
    """Return the versions whose known defects are accepted for `version`.

    For a development version, the list also has the preceding release, unless `version` is newer
    than all of `RELEASES`. A defect that reappears in such a version is thus reported.
    """
    parsed = Version(version)
    if not parsed.is_devrelease or is_after_known_releases(version):
        return [version]
    major, minor, micro = parsed.major, parsed.minor, parsed.micro
    return [version, f"{major}.{minor}.{micro - 1}" if micro else f"{major}.{max(minor - 1, 0)}"]


def get_compatible_ffi(version: str) -> str | None:
    """Return an FFI version that works with the minor release of `version`, if one is known."""
    series = Version(version).release[:2]
    return next((r.ffi for r in RELEASES if Version(r.version).release[:2] == series), None)
