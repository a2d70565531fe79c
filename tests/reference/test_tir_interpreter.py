"""The TIR interpreter on functions that a real TVM has parsed, against results in plain NumPy."""

import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

from tvmbench.environments.installs import find_environment
from tvmbench.reference.tir.errors import (
    NotEvaluable,
    UndefinedBehavior,
    UnwrittenResult,
    WorkLimitExceeded,
)
from tvmbench.reference.tir.interpreter import WORK_LIMIT, Interpreter, UninitialisedTensor

# TVM imports PyTorch if it can, which triples the time.
RUN_WITHOUT_TORCH = (
    "import runpy, sys; sys.modules['torch'] = None; del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)
RNG = np.random.default_rng(0)
INTEGERS = np.array([0, -1, 7, -7, *RNG.integers(-1000, 1000, 60)], np.int32)
DIVISORS = RNG.choice(np.array([-7, -2, -1, 3, 8], np.int32), 64)
MATRIX, BYTES = INTEGERS.reshape(8, 8), INTEGERS.astype(np.int8)
FLOATS = np.arange(-32, 32, dtype=np.float32) / 4
QUOTIENTS = np.trunc(INTEGERS / DIVISORS).astype(np.int32)
UNSIGNED = [int(x) % 2**32 for x in INTEGERS]
RESULTS = {
    "divide": (
        [INTEGERS, DIVISORS],
        [INTEGERS // DIVISORS, INTEGERS % DIVISORS, QUOTIENTS, INTEGERS - QUOTIENTS * DIVISORS],
    ),
    "wrap_around": (
        [BYTES],
        [
            [(int(x) ** 2 + 128) % 256 - 128 for x in BYTES],
            [int(x) % 2**16 for x in BYTES],
            [(int(x) * 123456789 + 2**31) % 2**32 - 2**31 for x in BYTES],
        ],
    ),
    "count_bits": (
        [INTEGERS],
        [
            [x.bit_count() for x in UNSIGNED],
            [32 - x.bit_length() for x in UNSIGNED],
            (INTEGERS >> 3) ^ ~(INTEGERS << 29),
            INTEGERS >> (np.arange(64) % 32),
        ],
    ),
    "round_floats": (
        [FLOATS],
        [
            np.rint(FLOATS),
            np.trunc(FLOATS),
            np.rint((FLOATS + 100) * 2) / 2,
            2048 + np.where(FLOATS < 0, np.rint(FLOATS), np.rint(FLOATS / 2) * 2),
            np.abs(FLOATS),
        ],
    ),
    "shift_lazily": ([INTEGERS[::-1]], [1000 // x if x else -1 for x in [*INTEGERS[-2::-1], 0]]),
    "scan_rows": ([MATRIX], MATRIX.cumsum(axis=1)),
    "count_values": (
        [INTEGERS],
        [np.bincount(INTEGERS % 5), [np.flatnonzero(x == INTEGERS % 5)[-1] for x in range(5)]],
    ),
    "count_digits": ([INTEGERS], [len(str(abs(x))) if x else 0 for x in INTEGERS]),
    "find_positive": ([MATRIX], [[*np.flatnonzero(row > 0), -1][0] for row in MATRIX]),
    "find_maximum": ([MATRIX], MATRIX.argmax(axis=1)),
    "sum_triangle": ([MATRIX], np.triu(MATRIX).sum(axis=1)),
    "sum_tiles": ([MATRIX], MATRIX.sum(axis=1) + 7),
    "restart_sum": ([MATRIX], MATRIX[:, 5:].sum(axis=1)),
    "sum_halves": ([np.ones(4096, np.float16)], 2048),  # in float16, 2048 + 1 is 2048
    "transpose_tiles": ([MATRIX], MATRIX.T),
    "permute_vectors": ([MATRIX], [[row[6], row[0], i, row[2]] for i, row in enumerate(MATRIX)]),
}


@pytest.fixture(
    scope="module",
    params=[None, *(pytest.param(v, marks=pytest.mark.long) for v in ("0.25.0", "0.26.0"))],
)
def functions(request, tmp_path_factory):
    output_file = tmp_path_factory.mktemp("tir") / "functions.pickle"
    python = find_environment(request.param).python
    command = [
        python,
        "-c",
        RUN_WITHOUT_TORCH,
        Path(__file__).with_name("tir_programs.py"),
        output_file,
    ]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(ROOT / "src")})
    return pickle.loads(output_file.read_bytes())


def interpret_function(function, inputs, output_shape, work_limit=WORK_LIMIT):
    output = UninitialisedTensor(output_shape, function.parameters[-1].dtype)
    return Interpreter(function).call([*inputs, output], work_limit=work_limit)[len(inputs)]


@pytest.mark.parametrize("name", RESULTS)
def test_interpreter_computes_exact_result(functions, name):
    inputs, expected = RESULTS[name]
    actual = interpret_function(functions[name], inputs, np.shape(expected))
    np.testing.assert_array_equal(actual, expected)


def test_iteration_reads_stores_of_previous_iterations(functions):
    (actual,) = Interpreter(functions["reverse_in_place"]).call([INTEGERS]).values()
    np.testing.assert_array_equal(actual, [*INTEGERS[:31:-1], *INTEGERS[32:]])


@pytest.mark.parametrize(
    ("name", "inputs", "output_shape", "error", "message"),
    [
        ("shift_eagerly", [INTEGERS], (64,), UndefinedBehavior, "index 64 on an axis of a "),
        ("overrun_row", [MATRIX], (7, 8), UndefinedBehavior, "index 8 on an axis of a "),
        ("divide", [DIVISORS, INTEGERS], (4, 64), UndefinedBehavior, "by zero"),
        ("round_floats", [FLOATS * 1e9], (5, 64), UndefinedBehavior, "outside the range of int32"),
        ("read_temporary", [INTEGERS], (64,), UndefinedBehavior, "reads an element of t "),
        ("skip_element", [INTEGERS], (64,), UnwrittenResult, "every element of y"),
        ("call_external", [FLOATS], (64,), NotEvaluable, "external function cbrtf"),
    ],
)
def test_interpreter_rejects_function(functions, name, inputs, output_shape, error, message):
    with pytest.raises(error, match=message):
        interpret_function(functions[name], inputs, output_shape)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("multiply", (1024, 1024, 1024)), ("multiply_with_accumulator", (512, 64, 512))],
)
def test_matrix_product_is_vectorised(functions, name, sizes):
    a, b = RNG.random(sizes[:2], np.float32), RNG.random(sizes[1:], np.float32)
    actual = interpret_function(functions[name], [a, b], sizes[::2], WORK_LIMIT / 50)
    np.testing.assert_allclose(actual, a @ b, rtol=1e-5)


def test_convolution_is_vectorised(functions):
    image, weight = RNG.random((1, 64, 56, 56), np.float32), RNG.random((64, 64, 3, 3), np.float32)
    padded = np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    expected = np.einsum("nchwij,ocij->nohw", windows, weight, optimize=True)
    inputs = [image, weight]
    actual = interpret_function(functions["convolve"], inputs, image.shape, WORK_LIMIT / 50)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_long_serial_loop_is_rejected_from_its_first_iterations(functions):
    interpreter = Interpreter(functions["smooth_serially"])
    with pytest.raises(WorkLimitExceeded):
        interpreter.call([np.zeros(50_000_000, np.int8)])
    assert interpreter.work < WORK_LIMIT / 20
