"""The paired measurements of one machine's history, stored in its ASV results directory.

The file is append-only, with one JSON record per line. `tests/storage/golden` pins the format.
"""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

# Not .json, which ASV would parse as a results file.
FILE_NAME = "paired.jsonl"


@dataclass(frozen=True)
class Anchor:
    """The baseline commit of a series on one processor, and that commit's time."""

    series: str
    processor: str
    commit: str
    seconds: float
    scale: str
    """The commit whose unpaired time `seconds` derives from.

    Times with the same `scale` are comparable.
    """


@dataclass(frozen=True)
class Point:
    """The measurement of one program, which applies to every commit that generates that program."""

    series: str
    program: str
    commit: str
    scale: str
    seconds: float | None
    """None for a gap, which means that `pairs` are inconclusive so far."""
    margin: float = 0.0
    """Half the width of the confidence interval of log(seconds), relative to the anchor."""
    anchor: str | None = None
    pairs: tuple[tuple[float, float], ...] = ()
    """The anchor's time and this commit's time in each pair.

    Stored only for a gap, or if `seconds` differs from all earlier times on this `scale`.
    """


_RECORD = TypeAdapter[Anchor | Point](Anchor | Point)


class PairedLog:
    """The records of one machine. If `persist` is false, new records stay in memory only.

    The file is read once, so a writer must exclude other writers for this object's lifetime.
    """

    def __init__(self, machine_directory: Path, persist: bool = True) -> None:
        self._file, self._persist = machine_directory / FILE_NAME, persist
        self._anchors: dict[str, list[Anchor]] = defaultdict(list)
        self._points: dict[str, dict[str, Point]] = defaultdict(dict)
        self.gaps: set[tuple[str, str]] = set()
        """The series and the commit of each point whose time is inconclusive."""
        for line in self._file.read_bytes().splitlines() if self._file.exists() else ():
            with contextlib.suppress(ValidationError):  # skip a truncated line
                self._index_record(_RECORD.validate_json(line))

    def _index_record(self, record: Anchor | Point) -> None:
        if isinstance(record, Anchor):
            self._anchors[record.series].append(record)
        else:
            self._points[record.series][record.program] = record
            (self.gaps.discard if record.seconds else self.gaps.add)((record.series, record.commit))

    def add(self, record: Anchor | Point) -> None:
        self._index_record(record)
        if self._persist:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab") as file:
                file.write(b"\n" + _RECORD.dump_json(record, by_alias=True))

    def list_anchors(self, series: str, processor: str) -> list[Anchor]:
        """Return the anchors of `series` on `processor`, newest first."""
        return [
            anchor for anchor in reversed(self._anchors[series]) if anchor.processor == processor
        ]

    def get_point(self, series: str, program: str) -> Point | None:
        return self._points[series].get(program)

    def get_levels(self, series: str, scale: str) -> dict[float, float]:
        """Return a mapping from each distinct time of `series` on `scale` to its margin."""
        points = (point for point in self._points[series].values() if point.scale == scale)
        measured = {point.seconds: point.margin for point in points if point.seconds}
        return measured | {a.seconds: 0.0 for a in self._anchors[series] if a.scale == scale}

    def get_scales(self, *series: str) -> dict[float, str]:
        """Return a mapping from each paired time to its scale, for `series` or else all series."""
        return {
            record.seconds: record.scale
            for name in series or list(self._anchors)
            for group in (self._anchors[name], self._points[name].values())
            for record in group
            if record.seconds
        }
