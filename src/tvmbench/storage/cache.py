"""The cache directory, which holds environments, builds, tuning records and journals."""

import contextlib
import os
import shutil
from collections.abc import Generator
from pathlib import Path

import platformdirs
from filelock import FileLock

from tvmbench.model.errors import SetupError, UsageError
from tvmbench.storage.files import write_text

FINISHED = "finished"
"""The marker file in a cache entry whose creation has completed."""
_DEFAULT_BUILDS_GIB = 20
# One command can use this many builds at once: a bisection's endpoints and midpoint, or a commit
# and its anchors (the commits that it is timed against).
_MIN_RETAINED_BUILDS = 4


def get_cache_directory() -> Path:
    """Return the cache directory, which may be read-only or impossible to create."""
    cache = Path(os.environ.get("TVMBENCH_CACHE") or platformdirs.user_cache_dir("tvmbench"))
    with contextlib.suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
    return cache.absolute()


def read_entry(file: Path) -> str | None:
    """Return the text of an entry that can be recomputed, or None if it can't be read."""
    try:
        return file.read_text("utf-8")
    except OSError, UnicodeDecodeError:
        return None


def write_entry(file: Path, text: str) -> None:
    """Store an entry that can be recomputed, unless the cache is unwritable or full."""
    with contextlib.suppress(OSError):
        write_text(file, text)


class UnwritableCache(SetupError):
    """Raised when a cache entry must be created, but the cache directory is not writable."""


@contextlib.contextmanager
def lock_entry(path: Path) -> Generator[None]:
    """Hold the lock for creating the entry `path`, or raise `UnwritableCache`."""
    try:
        held_lock = FileLock(f"{path}.lock").acquire()
    except OSError as error:
        raise UnwritableCache(
            f"can't create {path}: {error.strerror}; set TVMBENCH_CACHE to a writable directory"
        ) from None
    with held_lock:
        yield


def prune_builds() -> None:
    """Delete the least recently used builds that don't fit in `TVMBENCH_BUILDS_GIB`."""
    limit_gib = os.environ.get("TVMBENCH_BUILDS_GIB") or str(_DEFAULT_BUILDS_GIB)
    if not limit_gib.replace(".", "", 1).isdecimal():
        raise UsageError(f"TVMBENCH_BUILDS_GIB must be a number, got {limit_gib!r}")
    sizes: dict[int, int] = {}  # by inode, since builds share files
    newest_first = sorted(
        get_cache_directory().glob("build-*/"), key=lambda build: -build.stat().st_mtime
    )
    for index, directory in enumerate(newest_first):
        files = [(parent / name).lstat() for parent, _, names in directory.walk() for name in names]
        merged_sizes = sizes | {file.st_ino: file.st_size for file in files}
        if index < _MIN_RETAINED_BUILDS or sum(merged_sizes.values()) <= float(limit_gib) * 2**30:
            sizes = merged_sizes
        else:
            shutil.rmtree(directory)
