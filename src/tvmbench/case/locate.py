"""Finds the line number of a value in a TOML file.

`tomllib` records no positions, so this bisects for the shortest prefix of the file that contains
the value. That works for every TOML key syntax.
"""

import bisect
import contextlib
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvmbench.model.errors import InvalidCase, UsageError

# Suffixes that terminate a string, array or inline table that is open at the end of a prefix.
_CLOSERS = ("", '"""', "'''", "]", "]}", "]}]", "]]")


def read_text(file: Path) -> str:
    return file.read_text(encoding="utf-8-sig")


def _parse_prefix(lines: Sequence[str], line_count: int) -> dict[str, Any]:
    for end in range(line_count, len(lines) + 1):
        for closer in _CLOSERS:
            with contextlib.suppress(tomllib.TOMLDecodeError):
                return tomllib.loads("\n".join(lines[:end]) + "\n" + closer)
    return {}


def _resolve_keys(value: Any, keys: Sequence[str | int]) -> tuple[int, Any]:
    """Index `value` by each of `keys` while it exists. Return the depth and the value reached."""
    for depth, key in enumerate(keys):
        if isinstance(key, int) and not isinstance(value, list):
            continue  # a single row, written without the list around it
        try:
            value = value[key]
        except LookupError, TypeError:
            return depth, value
    return len(keys), value


def locate_value(file: str | Path, keys: Sequence[str | int], line: int | None = None) -> str:
    """Return `file:line` for the value at `keys`, or for its nearest existing parent table.

    `line` selects a line within a multiline string.
    """
    text = read_text(Path(file))
    lines = text.split("\n")
    depth, full_value = _resolve_keys(tomllib.loads(text), keys)

    def contains_value(line_count: int) -> bool:
        reached, value = _resolve_keys(_parse_prefix(lines, line_count), keys)
        if reached == depth and line and isinstance(value, str):
            return value == full_value or value.count("\n") >= line
        return reached == depth

    return f"{format_path(file)}:{bisect.bisect_left(range(len(lines)), True, key=contains_value)}"


def format_path(file: str | Path) -> str:
    """Return `file` relative to the working directory if it is inside it, or else unchanged."""
    inside = Path(file).resolve().is_relative_to(Path.cwd())
    return os.path.relpath(file) if inside else str(file)


def locate_error(error: InvalidCase, file: str | Path, table: str, name: str = "") -> UsageError:
    """Return `error` prefixed with its file, its line, and the case's `name` or else `table`."""
    location = locate_value(file, (table, *error.keys), error.line)
    return UsageError(f"{location}: {name or table}: {error}")
