"""Exit statuses, and the errors that end a command with a message instead of a traceback."""

import difflib
from collections.abc import Callable, Iterable
from enum import IntEnum

ProgressLogger = Callable[[str], None]
"""Shows the user a message about a slow operation in progress, such as an installation."""


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    INCONCLUSIVE = 3


class UsageError(Exception):
    """An invalid argument or case file. The exit status is 2."""


class SetupError(Exception):
    """The TVM under test can't be installed or started. The exit status is 3."""


class InvalidCase(Exception):
    """An error in a case. `locate_error` adds the file name and the line number.

    `keys` is the path from the case's table to the invalid value. If that value is a multiline
    string, `line` is the 1-based line number within it.
    """

    def __init__(self, message: str, *keys: str | int, line: int | None = None) -> None:
        super().__init__(message)
        self.keys = keys
        self.line = line


def format_unknown_name(kind: str, name: str, choices: Iterable[str]) -> str:
    """Return a message that `name` is not in `choices`, with the closest match or the choices."""
    names = sorted(choices)
    message = f"unknown {kind} {name!r}"
    if close_matches := difflib.get_close_matches(name, names, n=1):
        return f"{message}; did you mean {close_matches[0]!r}?"
    return f"{message}; expected one of: {', '.join(names)}" if 0 < len(names) <= 24 else message
