"""Stores each finished case's outcome, so that an interrupted command can resume."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

from filelock import FileLock
from pydantic import ConfigDict, TypeAdapter, ValidationError

from tvmbench.model.case import Case
from tvmbench.model.errors import ProgressLogger
from tvmbench.storage.cache import get_cache_directory

_RETENTION_SECONDS = 24 * 3600
_KEEP_INFINITY = ConfigDict(ser_json_inf_nan="constants")


def hash_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


class Journal[T]:
    """A file of outcomes in the cache, which is deleted when the command completes.

    If the cache is unwritable, the command runs but can't be resumed.
    """

    def __init__(self, outcome_type: type[T], log: ProgressLogger, fresh: bool = False) -> None:
        self._entry_adapter = TypeAdapter(tuple[str, outcome_type], config=_KEEP_INFINITY)  # type: ignore[valid-type]
        self._log, self._fresh = log, fresh
        self._stack = contextlib.ExitStack()
        self._file: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._stack, contextlib.suppress(OSError):
            if self._file and not failure:
                self._file.unlink(missing_ok=True)
            elif self._file and self._file.exists():
                self._log("the finished cases are saved; run the same command again to resume")

    def iter_outcomes(
        self,
        key: str | None,
        cases: Sequence[Case],
        compute_outcomes: Callable[[Sequence[Case]], Iterator[T]],
        is_reusable: Callable[[T], bool],
    ) -> Iterator[T]:
        """Yield the outcome of each of `cases`, calling `compute_outcomes` for those not stored.

        `key` identifies the command, and None disables the journal. An outcome is stored only if
        `is_reusable` accepts it and its case runs no user code, whose dependencies are unknown.
        """
        case_keys = [hash_repr((case, case.compute_digest())) for case in cases]
        stored = self._open(hash_repr((key, [case.id for case in cases]))) if key else {}
        remaining = [
            case for case, case_key in zip(cases, case_keys, strict=True) if case_key not in stored
        ]
        if stored_count := len(cases) - len(remaining):
            self._log(
                f"resuming after {stored_count} of {len(cases)} cases; use --fresh to restart"
            )
        outcomes = compute_outcomes(remaining)
        for case, case_key in zip(cases, case_keys, strict=True):
            if case_key in stored:
                yield stored[case_key]
                continue
            outcome = next(outcomes)
            if self._file and not case.runs_code and is_reusable(outcome):
                entry = self._entry_adapter.dump_json((case_key, outcome), by_alias=True)
                with contextlib.suppress(OSError), self._file.open("ab") as file:
                    file.write(b"\n" + entry)
            yield outcome
        next(outcomes, None)  # exhaust the generator, so that its cleanup runs

    def _open(self, name: str) -> dict[str, T]:
        """Lock the journal `name`, and return its outcomes by case key.

        If another process holds the lock, this command runs without a journal.
        """
        stored: dict[str, T] = {}
        with contextlib.suppress(OSError):  # this includes the lock's Timeout
            (directory := get_cache_directory() / "unfinished").mkdir(exist_ok=True)
            for file in directory.iterdir():
                if time.time() - file.stat().st_mtime > _RETENTION_SECONDS:
                    file.unlink()
            self._stack.enter_context(FileLock(directory / f"{name}.lock", timeout=0))
            self._file = directory / f"{name}.jsonl"
            if self._fresh:
                self._file.unlink(missing_ok=True)
            for line in self._file.read_bytes().splitlines():
                with contextlib.suppress(ValidationError):  # skip a truncated line
                    stored.update([self._entry_adapter.validate_json(line)])
        return stored
