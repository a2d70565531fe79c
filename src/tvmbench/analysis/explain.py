"""Attributes a change to a kernel and to a compiler pass."""

import difflib
from collections import Counter
from collections.abc import Sequence

from tvmbench.model.change import KernelChange
from tvmbench.model.result import Kernel

Passes = Sequence[tuple[str, str]]
"""Each pass's name, with the canonical text of the module after it."""


def compute_diff(base: Sequence[str], new: Sequence[str]) -> tuple[str, ...]:
    """Return a unified diff without its two file header lines."""
    return tuple(difflib.unified_diff(base, new, lineterm="", n=2))[2:]


def find_first_difference(base: Passes, new: Passes) -> tuple[str | None, tuple[str, ...]]:
    """Return the pass from which the modules differ through to the end, and its IR diff.

    Only passes that both sides run are compared. A pass that only one side runs is named together
    with the next common pass, since either may have caused the difference.
    """
    names = [[name for name, _ in side] for side in (base, new)]
    blocks = difflib.SequenceMatcher(None, names[0], names[1], autojunk=False).get_matching_blocks()
    common = [(block.a + k, block.b + k) for block in blocks for k in range(block.size)]
    equal_indices = [index for index, (a, b) in enumerate(common) if base[a][1] == new[b][1]]
    first = equal_indices[-1] + 1 if equal_indices else 0
    if first == len(common):
        return None, ()
    (a, b), (last_a, last_b) = common[first], common[first - 1] if first else (-1, -1)
    unmatched = [*names[0][last_a + 1 : a], *names[1][last_b + 1 : b]]
    name = " or ".join(dict.fromkeys([*unmatched, names[1][b]]))
    return name, compute_diff(base[a][1].splitlines(), new[b][1].splitlines())


def compare_kernels(
    base: Sequence[tuple[Kernel, float | None]], new: Sequence[tuple[Kernel, float | None]]
) -> tuple[KernelChange, ...]:
    """Match the two sides' timed kernel launches by their operators, largest time change first."""
    keys = [[kernel.operators for kernel, _ in side] for side in (base, new)]
    changes = []
    for tag, a0, a1, b0, b1 in difflib.SequenceMatcher(
        None, keys[0], keys[1], autojunk=False
    ).get_opcodes():
        if tag == "equal":
            for (old, before), (kernel, after) in zip(base[a0:a1], new[b0:b1], strict=True):
                changed = old.code_hash != kernel.code_hash
                changes.append(KernelChange(kernel.name, before, after, changed))
        else:
            changes += [KernelChange(k.name, seconds, None, True) for k, seconds in base[a0:a1]]
            changes += [KernelChange(k.name, None, seconds, True) for k, seconds in new[b0:b1]]

    def get_priority(change: KernelChange) -> tuple[float, bool]:
        return abs((change.new_seconds or 0) - (change.base_seconds or 0)), change.code_changed

    return tuple(sorted(changes, key=get_priority, reverse=True))


def find_changed_launches(side: Sequence[Kernel], other: Sequence[Kernel]) -> list[int]:
    """Return the indices in `side` of launches whose code and shapes have no match in `other`."""
    remaining = Counter((kernel.code_hash, kernel.reads, kernel.writes) for kernel in other)
    indices = []
    for index, kernel in enumerate(side):
        remaining[key := (kernel.code_hash, kernel.reads, kernel.writes)] -= 1
        if remaining[key] < 0:
            indices.append(index)
    return indices
