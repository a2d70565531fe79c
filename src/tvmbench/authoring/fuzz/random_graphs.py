"""Generates seeded random graphs by rejection sampling: the reference must accept each step."""

import contextlib
import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvmbench.case.load import load_table
from tvmbench.model.case import Case
from tvmbench.model.errors import InvalidCase
from tvmbench.reference.case_data import make_case_data
from tvmbench.reference.evaluate import evaluate

_SIZES = (1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 32)
_DTYPES = ("float32",) * 8 + ("float16", "float64", "int32", "int64", "int8", "uint8")
_MAX_ELEMENTS = 40_000
# Above this magnitude, correct programs overflow float16 intermediates, and sin loses precision.
_MAX_MAGNITUDE = 200
_UNARY = """abs negative exp tanh sigmoid erf sin cos atan square floor ceil round sign nn.relu
    nn.relu6 nn.gelu nn.gelu_tanh nn.silu nn.leakyrelu nn.softplus bitwise_not flatten squeeze"""
_BINARY = "add subtract multiply maximum minimum add multiply bitwise_xor bitwise_and"
_KNOWN_DEFECTS = {"uint8": r"\b(negative|sign)\(", "float16": r"\batan\("}


class _StepGenerator:
    """Generates one candidate line of a graph. An empty string means that there is no candidate."""

    def __init__(
        self, rng: random.Random, table: dict[str, Any], shapes: dict[str, Any], dtype: str
    ) -> None:
        self.rng, self.dtype = rng, dtype
        self.table = {key: dict(table[key]) for key in ("inputs", "weights")}
        self.x, self.y = rng.choice(list(shapes)[-2:]), rng.choice(list(shapes))
        self.shape = list(shapes[self.x])
        self.rank = len(self.shape)
        self.axis = rng.randrange(-self.rank, self.rank) if self.rank else 0

    def choose_name(self, names: str) -> str:
        return self.rng.choice(names.split())

    def sample_integers(self, count: int, low: int, high: int) -> list[int]:
        return [self.rng.randint(low, high) for _ in range(count)]

    def declare_tensor(self, shape: Sequence[int], bounds: Any = None, dtype: str = "") -> str:
        group = self.table[self.rng.choice(["weights", "weights", "inputs"])]
        name = f"t{sum(map(len, self.table.values()))}"
        group[name] = {"type": f"{dtype or self.dtype}{list(shape)}"} | (
            {"range": bounds} if bounds else {}
        )
        return name

    def generate_elementwise(self) -> str:
        x, y, trailing_shape = self.x, self.y, self.shape[self.axis :]
        choose, declare = self.choose_name, self.declare_tensor
        options: list[Callable[[], str]] = [
            *[lambda: f"{choose(_UNARY)}({x})"] * 4,
            *[lambda: f"{choose(_BINARY)}({x}, {y})"] * 2,
            *[lambda: f"{choose(_BINARY)}({x}, {declare(trailing_shape)})"] * 2,
            lambda: f"divide({x}, {declare(trailing_shape, bounds=[1, 4])})",
            lambda: f"{choose('sqrt rsqrt log')}(add(abs({x}), const(1, {self.dtype!r})))",
            lambda: f"where({choose('greater less_equal')}({x}, {y}), {x}, negative({y}))",
            lambda: f"clip({x}, 0, {self.rng.randint(1, 6)})",
            lambda: f"astype(astype({x}, {self.rng.choice(_DTYPES)!r}), {self.dtype!r})",
        ]
        return self.rng.choice(options)()

    def generate_axis_operator(self) -> str:
        x, axis, size = self.x, self.axis, self.shape[self.axis]
        choose, declare = self.choose_name, self.declare_tensor
        axes = self.rng.choice([axis, None, self.rng.sample(range(self.rank), min(self.rank, 2))])
        reductions = "sum max min" + (" mean variance" if self.dtype.startswith("float") else "")
        options: list[Callable[[], str]] = [
            *[lambda: f"{choose(reductions)}({x}, {axes}, {self.rng.random() < 0.6})"] * 3,
            *[lambda: f"nn.{choose('softmax log_softmax')}({x}, {axis})"] * 2,
            *[lambda: f"matmul({x}, {declare([self.shape[-1], self.rng.choice(_SIZES)])})"] * 2,
            lambda: f"matmul({x}, permute_dims({self.y}))",
            lambda: f"astype({choose('argmax argmin')}({x}, {axis}, True), {self.dtype!r})",
            lambda: f"cumsum({x}, {axis})",
            lambda: f"take({x}, {declare([3], [0, size - 1], 'int64')}, {axis})",
        ]
        if self.dtype == "float32":
            options += [
                lambda: f"nn.layer_norm({x}, {declare([size])}, {declare([size])}, {axis})",
                self.generate_rms_norm,
                lambda: f"sort({x}, {axis})",
            ]
        return self.rng.choice(options)()

    def generate_rms_norm(self) -> str:
        """Generate an RMS norm, except on a 1-D tensor, for which TVM cannot compile it."""
        line = f"nn.rms_norm({self.x}, {self.declare_tensor(self.shape[-1:])})"
        return line if self.rank > 1 else ""

    def generate_data_movement(self) -> str:
        x, axis, order = self.x, self.axis, self.rng.sample(range(self.rank), self.rank)
        shapes = [-1, self.shape[-1]], [self.shape[0], -1], [self.shape[index] for index in order]
        widths = [self.rng.choice([0, 0, 1]) for _ in range(2 * self.rank)]
        randint = self.rng.randint
        options = [
            f"permute_dims({x}, {order})",
            f"reshape({x}, {self.rng.choice(shapes)})",
            f"nn.pad({x}, {widths}, {self.choose_name('constant constant replicate')!r})",
            f"concat([{x}, {self.y}], {axis})",
            f"strided_slice({x}, [{axis}], [{randint(0, 1)}], [9], [{randint(1, 2)}])",
            f"split({x}, [1], {axis})[{self.rng.randrange(2)}]" if self.shape[axis] > 1 else "",
            f"{self.choose_name('expand_dims flip')}({x}, {axis})",
            f"broadcast_to({x}, {[2, *self.shape]})",
            f"repeat({x}, 2, {axis})",
            f"{self.choose_name('tril triu')}({x})",
        ]
        return self.rng.choice(options)

    def generate_window_operator(self) -> str:
        x, rank, channels = self.x, self.rank - 2, self.shape[1]
        window = self.rng.choice([[1] * rank, [3] * rank, self.sample_integers(rank, 1, 4)])
        strides = self.rng.choice([1, 1, self.sample_integers(rank, 1, 2)])
        attrs = f"{strides}, {[self.rng.randrange(size) for size in window]}"  # strides, padding
        out_channels, flag = self.rng.choice(_SIZES), self.rng.random() < 0.3

        def declare(*sizes: int) -> str:
            return self.declare_tensor([*sizes, *window])

        options: list[Callable[[], str]] = [
            *[lambda: f"nn.conv{rank}d({x}, {declare(out_channels, channels)}, {attrs})"] * 3,
            lambda: f"nn.conv{rank}d({x}, {declare(channels, 1)}, {attrs}, groups={channels})",
            lambda: f"nn.max_pool{rank}d({x}, {window}, {attrs}, ceil_mode={flag})",
        ]
        if self.dtype.startswith("float"):
            options += [
                lambda: f"nn.avg_pool{rank}d({x}, {window}, {attrs}, count_include_pad={flag})",
                lambda: f"nn.adaptive_avg_pool{rank}d({x}, 1)",
                lambda: f"nn.conv{rank}d_transpose({x}, {declare(channels, 3)}, {attrs})",
            ]
        return self.rng.choice(options)()

    def generate_line(self) -> str:
        kinds = [self.generate_elementwise] * 3
        if self.rank > 0:
            kinds += [self.generate_axis_operator, self.generate_data_movement] * 2
        if 3 <= self.rank <= 5:
            kinds += [self.generate_window_operator] * 3
        return self.rng.choice(kinds)()


def generate_case(seed: int, max_operators: int) -> Case:
    """Generate a case of up to `max_operators` lines that avoids known defects and NaN."""
    rng = random.Random(seed)
    dtype, shape = rng.choice(_DTYPES), rng.choices(_SIZES, k=rng.choice([1, 2, 3, 4, 4, 4]))
    while np.prod(shape) > _MAX_ELEMENTS / 4:
        shape[shape.index(max(shape))] //= 2
    table: dict[str, Any] = {"inputs": {"x": f"{dtype}{shape}"}, "weights": {}}
    shapes, lines, line_count = (
        {"x": shape},
        list[str](),
        rng.randint(min(2, max_operators), max_operators),
    )

    def load_case(tensors: dict[str, Any], *extra_lines: str) -> Case:
        body = {
            **tensors,
            "graph": "\n".join([*lines, *extra_lines]),
            "expect": {"copy_kernels": ">=0"},
        }
        return load_table(Path("fuzz.toml"), f"seed{seed}", body)

    while len(lines) < line_count:
        step = _StepGenerator(rng, table, shapes, dtype)
        with contextlib.suppress(InvalidCase):
            line = step.generate_line()
            has_known_defect = re.search(_KNOWN_DEFECTS.get(dtype, "^$"), line)
            case = load_case(step.table, line) if line and not has_known_defect else None
            if case and (result := _get_valid_result_shape(case, dtype)) is not None:
                table, shapes[f"v{len(lines)}"] = step.table, list(result)
                lines.append(f"v{len(lines)} = {line}")
    return load_case(table, ", ".join(list(shapes)[1:][-rng.choice([1, 1, 1, 2]) :]))


def _get_valid_result_shape(case: Case, dtype: str) -> tuple[int, ...] | None:
    (result,) = evaluate(case, make_case_data(case))
    if result.dtype != dtype or not 0 < result.size <= _MAX_ELEMENTS:
        return None
    return (
        result.shape if result.dtype.kind != "f" or np.abs(result).max() < _MAX_MAGNITUDE else None
    )
