"""Static `import` keeps a report's input values, or names the line that it cannot read."""

import re

import pytest
from support import run_tvmbench

from tvmbench.authoring.script_import.static_import import read_report
from tvmbench.model.errors import InvalidCase

FUNCTION = """\
@R.function
def main(x: R.Tensor((3,), "float32")):

    return R.exp(x)
"""
DATA = 'x = np.array([1, -2, 3], "float32")\n'
CALL = 'vm["main"](tvm.runtime.tensor(x))\n'
CODE = FUNCTION + DATA + CALL


def add_line_numbers(template):
    return "".join(template.format(*line) for line in enumerate(CODE.splitlines(True), 8))


@pytest.mark.parametrize(
    "code",
    [
        CODE.replace("-", "\N{EN DASH}"),
        CODE.replace("-", "\N{MINUS SIGN}"),
        re.sub(
            r'"(\w+)"', "\N{LEFT DOUBLE QUOTATION MARK}\\1\N{RIGHT DOUBLE QUOTATION MARK}", CODE
        ),
        *map(add_line_numbers, ["{:6}\t{}", "{}: {}", "{}:{}", "{:3} | {}"]),
        FUNCTION + DATA.replace("x =", "x_np ="),
        FUNCTION + 'x = np.array([1.5, -2.5, 3.5], "int32").astype("float32")\n',
    ],
)
def test_read_report_preserves_input_values(code):
    table = read_report(f"It shouldn\N{RIGHT SINGLE QUOTATION MARK}t differ.\n```\n{code}```").table
    assert table["inputs"]["x"]["values"] == [1, -2, 3]


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("x = np.array([1. -2. 3. 4.])\n" + CALL, 6),
        ("x = [1, -2, 3\n" + CALL, 6),
        (DATA + "x[0] = np.inf)\n" + CALL, 7),
        ('vm["main"](np.array([1 2 3]))\n', 6),
        ("```\nThe input is:\n```\nx = np.array([1 2 3])\n", 9),
        (DATA.replace("x =", "samples ="), 6),
    ],
)
def test_unreadable_values_are_rejected_with_line(code, line):
    with pytest.raises(InvalidCase, match=r"can't read this code|values of samples") as caught:
        read_report(f"```\n{FUNCTION}{code}```")
    assert caught.value.line == line


def test_relay_report_is_rejected_with_reason(tmp_path):
    (file := tmp_path / "bug.md").write_text("It is slow.\n```\nx = relay.var('x')\n```")
    completed = run_tvmbench("import", file, "--run")
    assert completed.returncode == 2
    assert "Relay, which no supported TVM has" in completed.stderr


@pytest.mark.parametrize(
    ("call", "expected_range"),
    [("uniform(-1, size=3)", [-1, 1]), ("uniform(high=4, size=3)", [0, 4]), ("randint(5)", [0, 4])],
)
def test_random_data_with_one_bound_keeps_numpy_default_for_other(call, expected_range):
    table = read_report(f"```\n{FUNCTION}x = np.random.{call}\n{CALL}```").table
    assert table["inputs"]["x"]["range"] == expected_range
