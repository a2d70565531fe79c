"""Interleaved timings of a variant and of the peer libraries, with the machine's roofline."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from tvmbench.model.variant import Variant

PEERS = {"onnxruntime": "ONNX Runtime", "torch": "PyTorch"}


@dataclass(frozen=True)
class Peer:
    """One peer library's timing of a case."""

    name: str
    version: str
    samples: tuple[float, ...] = ()
    """Seconds per call, with one sample for each of TVM's samples."""
    config_name: str | None = field(default=None, metadata={"alias": "how"})
    """The name of the library's fastest configuration."""
    reason: str | None = None
    """Why the library was not timed, if `samples` is empty."""

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None


@dataclass(frozen=True)
class Roofline:
    """The lower bound on time that memory bandwidth and peak arithmetic throughput impose."""

    bytes_moved: int
    bytes_per_second: float
    operations: int
    operations_per_second: float

    @property
    def seconds(self) -> float:
        return max(self._memory_seconds, self.operations / self.operations_per_second)

    @property
    def bottleneck(self) -> str:
        return "memory" if self.seconds == self._memory_seconds else "arithmetic"

    @property
    def _memory_seconds(self) -> float:
        return self.bytes_moved / self.bytes_per_second


@dataclass(frozen=True)
class PeerTimes:
    """One variant's timing samples, and the peers' samples that were interleaved with them."""

    case: str
    variant: Variant
    samples: tuple[float, ...]
    """TVM's seconds per call, including the overhead of calling from Python."""
    peers: Sequence[Peer]
    roofline: Roofline | None = field(metadata={"alias": "limit"})
    """The roofline, or None on a GPU and for a program that is not a graph."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def speedup(self) -> float | None:
        """The median ratio of peer time to TVM time, for the fastest peer."""
        paired_samples = [
            zip(peer.samples, self.samples, strict=True) for peer in self.peers if peer.samples
        ]
        return min(
            (statistics.median(a / b for a, b in pairs) for pairs in paired_samples), default=None
        )
