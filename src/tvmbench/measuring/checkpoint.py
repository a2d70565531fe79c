"""Resumes an interrupted command, if nothing that could affect its results has changed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from tvmbench.environments.tvm_worker import Worker
from tvmbench.machine.description import get_machine_identity
from tvmbench.model.case import Case
from tvmbench.model.variant import Target, Variant
from tvmbench.storage.journal import Journal, hash_repr


class _Outcome(Protocol):
    @property
    def is_sound(self) -> bool:
        """Whether the outcome can be reused. If false, a resumed command computes it again."""


def resume_from_journal[Outcome: _Outcome](
    journal: Journal[Outcome],
    workers: Sequence[Worker],
    cases: Sequence[Case],
    variants: Sequence[Variant],
    options: object,
    compute: Callable[[Sequence[Case]], Iterator[Outcome]],
) -> Iterator[Outcome]:
    """Yield each case's outcome, from `journal` if it is there and otherwise from `compute`."""
    key = _compute_journal_key(workers, variants, options)
    return journal.iter_outcomes(key, cases, compute, lambda outcome: outcome.is_sound)


def _list_file_stamps(files: Iterable[Path]) -> list[object]:
    return [(file, (status := file.stat()).st_size, status.st_mtime_ns) for file in sorted(files)]


def _compute_journal_key(
    workers: Sequence[Worker], variants: Sequence[Variant], options: object
) -> str | None:
    """Hash every input of an outcome except its case. Return None if the inputs are unknown."""
    # A user's pipeline may import files that the key does not cover.
    if any(worker.settings.pipeline for worker in workers):
        return None
    on_cuda = any(variant.target is Target.CUDA for variant in variants)
    sides = [
        (_list_file_stamps(w.files), w.settings, w.timeout, on_cuda and w.cuda) for w in workers
    ]
    tvmbench_stamps = _list_file_stamps(Path(__file__).parents[1].rglob("*.py"))
    return hash_repr((sides, tvmbench_stamps, get_machine_identity(), variants, options))
