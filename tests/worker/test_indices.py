"""Index analysis, compared with a brute-force enumeration of random loop nests."""

import itertools
import random

import pytest

from tvmbench.worker.inspect import indices
from tvmbench.worker.inspect.indices import Nest, Node, Variable, make_constant


def make_random_index(rng, variables, depth):
    if depth == 0:
        return Node("var", (), rng.choice(variables))
    kind = rng.choice(["Add", "Sub", "Mul", "FloorDiv", "FloorMod", "Min"])
    left, right = (make_random_index(rng, variables, depth - 1) for _ in range(2))
    has_constant = kind.startswith("Floor") or rng.random() < 0.3
    return Node(kind, (left, make_constant(rng.choice([-3, 2, 5])) if has_constant else right))


@pytest.mark.parametrize("chunk_size", [1, 7, 2**20])
def test_counts_extrema_and_bounds_match_enumeration(monkeypatch, chunk_size):
    monkeypatch.setattr(indices, "_CHUNK_SIZE", chunk_size)
    rng = random.Random(chunk_size)
    for _ in range(60):
        variables = tuple(Variable(name, rng.choice([0, 1, 3, 3, 4, 4, 5])) for name in "ijk")
        index, guarded_index = (make_random_index(rng, variables, depth) for depth in (3, 1))
        guard = Node("LT", (guarded_index, make_constant(rng.randrange(4))))
        nest = Nest(variables, (guard,))
        coordinates = itertools.product(*(range(variable.extent) for variable in variables))
        points = (dict(zip(variables, values, strict=True)) for values in coordinates)
        expected = [index.evaluate(point) for point in points if guard.evaluate(point)]

        assert indices.count_executions(nest) == len(expected)
        extrema = indices.find_extrema(index, nest)
        if not expected:
            assert extrema is None
            continue
        assert [extremum.value for extremum in extrema] == [min(expected), max(expected)]
        for extremum in extrema:
            assert guard.evaluate(extremum.point)
            assert index.evaluate(extremum.point) == extremum.value
        low, high = indices.estimate_bounds(index)
        assert low <= min(expected) <= max(expected) <= high
