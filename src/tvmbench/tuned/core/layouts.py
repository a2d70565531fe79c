"""The memory layouts of an image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from tvm import te


@dataclass(frozen=True)
class Channel:
    """A channel index, as a `group` of `size` channels and an `offset` within that group.

    A layout whose block size equals `size` can then be indexed without a division.
    """

    group: Any
    offset: Any
    size: int

    @property
    def flat_index(self) -> Any:
        return self.group * self.size + self.offset

    def split(self, size: int) -> tuple[Any, Any]:
        return (
            (self.group, self.offset)
            if size == self.size
            else (self.flat_index // size, self.flat_index % size)
        )


@dataclass(frozen=True)
class Layout:
    """An image layout: NCHW, NHWC, NCHWc with `block` channels innermost, or NCP (P = H * W)."""

    kind: str
    block: int = 0

    @classmethod
    def choose_for_channels(cls, channels: int, lanes: int) -> "Layout":
        """Return NCHWc with block `2 * lanes` or `lanes`, or NHWC if neither divides `channels`.

        Two vectors per pixel give the best ratio of multiply-adds to loads in a register tile.
        """
        block = next((size for size in (2 * lanes, lanes) if channels % size == 0), 0)
        return cls("NCHWc", block) if block else NHWC

    @classmethod
    def parse(cls, name: str) -> "Layout":
        return cls("NCHWc", int(name[4:-1])) if name.endswith("c") else cls(name)

    def __str__(self) -> str:
        return f"NCHW{self.block}c" if self.block else self.kind

    def get_shape(self, nchw: Sequence[int]) -> list[int]:
        n, c, h, w = nchw
        if self.block:
            return [n, c // self.block, h, w, self.block]
        return {"NCHW": [n, c, h, w], "NHWC": [n, h, w, c], "NCP": [n, c, h * w]}[self.kind]

    def get_indices(self, n: Any, c: Channel, h: Any, w: Any) -> tuple[Any, ...]:
        if self.block:
            group, offset = c.split(self.block)
            return n, group, h, w, offset
        return {"NCHW": (n, c.flat_index, h, w), "NHWC": (n, h, w, c.flat_index)}[self.kind]

    def compute(self, nchw: Sequence[int], element: Callable[..., Any], name: str) -> te.Tensor:
        """Return a `te.compute` of an image in this layout. `element` takes n, c, h and w."""

        def compute_element(*indices: Any) -> Any:
            if self.block:
                n, group, h, w, offset = indices
                return element(n, Channel(group, offset, self.block), h, w)
            n, c, h, w = (indices[self.kind.index(axis)] for axis in "NCHW")
            return element(n, Channel(c, 0, 1), h, w)

        return te.compute(self.get_shape(nchw), compute_element, name)

    def convert_array(self, array: npt.NDArray[Any], nchw: Sequence[int]) -> npt.NDArray[Any]:
        """Convert `array`, which broadcasts to `nchw`, so that it broadcasts to this layout."""
        array = array.reshape((1,) * (4 - array.ndim) + array.shape)
        n, c, h, w = array.shape
        if self.block:
            block = min(self.block, c)
            return array.reshape(n, c // block, block, h, w).transpose(0, 1, 3, 4, 2)
        if self.kind == "NCP":
            pixels = np.broadcast_to(array, (n, c, *nchw[2:])) if h * w > 1 else array
            return pixels.reshape(n, c, -1)
        return array.transpose(["NCHW".index(axis) for axis in self.kind])


NCHW, NHWC, NCP = Layout("NCHW"), Layout("NHWC"), Layout("NCP")
