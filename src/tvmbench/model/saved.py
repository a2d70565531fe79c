"""Stored results: a run, a comparison, and a history."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvmbench.model.change import Anomaly, Change, CompileChange, ProbeChange
from tvmbench.model.peer_times import PeerTimes
from tvmbench.model.result import Result
from tvmbench.model.variant import Variant


@dataclass(frozen=True)
class Defect:
    """A `known` row, as saved for reports."""

    fails: tuple[str, ...]
    why: str
    where: str
    releases: Mapping[str, bool]
    """Maps each published release to whether the row applies to it."""


@dataclass(frozen=True)
class Description:
    """The parts of a case that reports show, stored so that a report needs no case file."""

    about: str = ""
    source: str = ""
    listing: str = ""
    """The case's params, tensors, passes and graph, as text."""
    defects: tuple[Defect, ...] = ()
    is_model: bool = False
    """Whether the case has a `module`, which `reduce` may be unable to split."""
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class SavedRun:
    header: Mapping[str, Any]
    """The run's `date`, `tvm`, `machine` and `settings`."""
    digests: Mapping[str, str]
    """Maps each case id to `Case.compute_digest()`."""
    results: Sequence[Result]
    anomalies: Sequence[Anomaly] = ()
    descriptions: Mapping[str, Description] = field(default_factory=dict)
    arguments: Sequence[str] = ()
    """The command-line arguments that select the same cases, TVM and settings."""
    peer_times: Sequence[PeerTimes] = ()
    caveats: Sequence[str] = ()


@dataclass(frozen=True)
class SavedComparison:
    base: SavedRun
    new: SavedRun
    changes: Sequence[Change]
    anomalies: Sequence[Anomaly] = ()
    descriptions: Mapping[str, Description] = field(default_factory=dict)
    arguments: Sequence[str] = ()
    caveats: Sequence[str] = ()
    probes: Sequence[ProbeChange] = ()
    compile_change: CompileChange | None = None


@dataclass(frozen=True)
class Commit:
    """A point in a history: a commit, or a saved run."""

    name: str
    """The commit's tag or the start of its hash, or the run's date."""
    url: str | None
    argument: str | None = None
    """The command-line argument that selects the commit, if that differs from `name`."""
    date: str | None = None


@dataclass(frozen=True)
class Step:
    """A change in a series, from the commit at index `since` to the commit at index `at`."""

    since: int
    at: int
    before: float
    after: float
    is_persistent: bool
    """Whether the step persists: the latest level still differs from `before` in this direction."""


@dataclass(frozen=True)
class Series:
    """The values of one quantity for one variant, over a history of commits."""

    case: str
    variant: Variant
    quantity: str
    values: Sequence[float | None]
    """One value for each commit, or None where there is no result."""
    steps: Sequence[Step] = ()
    scales: Mapping[float, str] = field(default_factory=dict)
    """Maps each value from a paired timing to its scale, an id shared by comparable values."""

    def is_on_one_scale(self, *values: float | None) -> bool:
        scales = {self.scales.get(value or 0) for value in values}
        return len(scales) == 1 and None not in scales

    def is_paired(self, step: Step) -> bool:
        """Return whether both values of `step` are on one scale, which makes the step confirmed."""
        return self.is_on_one_scale(self.values[step.since], self.values[step.at])

    @property
    def unpaired(self) -> list[int]:
        """The indices of the values that have no scale."""
        return [
            index for index, value in enumerate(self.values) if value and value not in self.scales
        ]


@dataclass(frozen=True)
class History:
    """One machine's results on one of ASV's timelines, or in a series of saved runs."""

    project: str
    machine: Mapping[str, Any]
    commits: Sequence[Commit]
    series: Sequence[Series]
    descriptions: Mapping[str, Description]
    confirmation: Sequence[str]
    """The command that confirms a step, without the arguments for its two commits and its case."""
    case_files: Mapping[str, str]
    site: str | None = None
    """The URL of ASV's own site, relative to the report."""
