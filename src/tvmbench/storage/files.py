"""Validates output paths and writes files atomically."""

import filecmp
import itertools
import os
import shutil
import tempfile
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from tvmbench.model.errors import UsageError

REPORTS = Path("reports")


def make_report_path() -> Path:
    """Return a report path that is unique to this process and time."""
    return REPORTS / f"run-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}.html"


def check_writable(path: Path) -> None:
    """Create the parent directory of `path`, and raise `UsageError` unless `path` is writable."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise UsageError(f"can't write {path}: it is a directory")
        if path.is_file() or not path.exists():
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise UsageError(f"can't write {path}: {error.strerror}") from None


def check_new_paths(*paths: Path, remedy: str = "remove it, or choose another --out") -> None:
    """Raise `UsageError` if any of `paths` exists or is unwritable."""
    for path in paths:
        if path.exists():
            raise UsageError(f"{path} exists already; {remedy}")
    for path in paths:
        check_writable(path)


def copy_new_files(destinations: Mapping[Path, Path]) -> None:
    """Copy each key of `destinations` to its value, skipping identical files.

    Raise `UsageError` before copying anything if a destination has different content.
    """
    pending = {
        source: path
        for source, path in destinations.items()
        if not (path.is_file() and filecmp.cmp(source, path, shallow=False))
    }
    check_new_paths(*pending.values())
    for source, path in pending.items():
        shutil.copyfile(source, path)


def find_unused_path(path: Path, *sibling_suffixes: str) -> Path:
    """Return `path`, numbered if it exists with its own suffix or one of `sibling_suffixes`."""
    candidates = itertools.chain(
        [path], (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    )
    suffixes = path.suffix, *sibling_suffixes
    return next(
        candidate
        for candidate in candidates
        if not any(candidate.with_suffix(suffix).exists() for suffix in suffixes)
    )


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, keeping the mode of an existing file."""
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_text(text, encoding="utf-8", newline="")
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary_path.write_text(text, encoding="utf-8", newline="")
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(f"can't write {path}: {error.strerror}") from None
    finally:
        temporary_path.unlink(missing_ok=True)
