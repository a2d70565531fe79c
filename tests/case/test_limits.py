"""Any case file either loads or is rejected with a message, and loading executes none of it."""

import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_case_toml, run_tvmbench

from tvmbench.case.load import load_file, load_table
from tvmbench.checking.suite import validate_cases
from tvmbench.model.errors import InvalidCase, UsageError
from tvmbench.reference.operators import OPERATORS
from tvmbench.reference.validation import validate_case

OVERSIZED_CASES = {
    "repeat": (make_case_toml("repeat(x, 100000000)"), "2 GiB"),
    "tile": (make_case_toml("tile(x, [30000, 30000])"), "2 GiB"),
    "arange": (make_case_toml("arange(0, 10000000000, 1, 'int64')"), "2 GiB"),
    "outer product": (make_case_toml("matmul(x, permute_dims(x))", "100000, 1"), "2 GiB"),
    "split": (make_case_toml("split(x, 1000000000)"), "10,000 sections"),
    "operators": (make_case_toml("y = x\n" + "y = exp(y)\n" * 5001 + "y"), "5,000 operators"),
    "brackets": (make_case_toml("exp(" * 5000 + "x" + ")" * 5000), "limit of 200"),
    "nested by name": (
        make_case_toml("a = 1\n" + "a = [a]\n" * 300 + "reshape(x, a)"),
        "limit of 200",
    ),
    "doubled": (
        make_case_toml("a = 1\n" + "a = [a, a]\n" * 60 + "reshape(x, a)"),
        "1,000,000 items",
    ),
    "unpacked": (make_case_toml("a = [1]\n" + "a = [*a, *a]\n" * 60 + "x"), "1,000,000 items"),
    "symbols": (
        make_case_toml(
            "n = n + n\n" * 60 + "reshape(x, [n])", "n", "params = {n = 3}\ndynamic = 'n'"
        ),
        "1,000,000 items",
    ),
    "rows": (make_case_toml("x", extra=f"params = [{'{},' * 1001}]"), "at most 1000"),
    "file": (make_case_toml("x") + "#" * 2**24, "16 MiB"),
}


@pytest.mark.parametrize("name", OVERSIZED_CASES)
def test_case_over_limit_is_rejected(case_file, name):
    text, cause = OVERSIZED_CASES[name]
    with pytest.raises(UsageError, match=cause):
        validate_cases(load_file(case_file(text)))


def test_case_at_limits_loads(case_file):
    graph = "y = " + "abs(" * 150 + "x" + ")" * 150 + "\n" + "y = abs(y)\n" * 4850 + "y"
    (case,) = load_file(case_file(make_case_toml(graph)))
    validate_case(case)
    assert len(case.graph.steps) == 5000


def test_symlink_out_of_case_directory_is_rejected(tmp_path):
    (directory := tmp_path / "cases").mkdir()
    (directory / "x.npy").symlink_to(tmp_path / "secret.npy")
    (directory / "it.toml").write_text(
        "[it]\ninputs.x = {type='int8[2]', file='x.npy'}\ngraph = 'x'"
    )
    with pytest.raises(UsageError, match="outside the case file's directory"):
        load_file(directory / "it.toml")


def test_non_ascii_names_work_with_ascii_stdout(tmp_path):
    (directory := tmp_path / "Prüfungen 测试").mkdir()
    (directory / "größe.toml").write_text(make_case_toml("exp(x)", name='"头"'), "utf-8")
    variant = "--fusion=on", "--schedule=stock", "--threads=1"
    completed = run_tvmbench(
        "check", directory, *variant, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (completed.returncode, completed.stderr) == (0, "")


TOKENS = "x y n shape 0 1 2 -1 -7 3.5 1e999 nan None True 'int8' 'float32' 'NCHW' '' [] {} () ..."
ATOMS = st.sampled_from(TOKENS.split())
BINARY_OPERATORS = st.sampled_from([*"+-*/%@<", "//", "**"])


def build_compound_expressions(parts):
    argument_lists = st.lists(parts, max_size=4).map(", ".join)
    operators = st.sampled_from([*sorted(OPERATORS), "const", "open", "x.y"])
    return st.one_of(
        st.builds("[{}]".format, argument_lists),
        st.builds("{}(x, {})".format, operators, argument_lists),
        st.builds("{}({})".format, operators, argument_lists),
        st.builds("{}(x, axis={})".format, operators, parts),
        st.builds("({} {} {})".format, parts, BINARY_OPERATORS, parts),
        st.builds("{}[{}]".format, parts, parts),
        st.builds("{}{}".format, st.sampled_from("-*~"), parts),
        st.builds("{{{}: {}}}".format, parts, parts),
    )


EXPRESSIONS = st.recursive(ATOMS, build_compound_expressions, max_leaves=8)


@st.composite
def mutate_text(draw, texts):
    text = draw(texts)
    start = draw(st.integers(0, len(text)))
    noise = draw(st.sampled_from(["", "", "", *"()[]=,\n\t'\\#\0é"]))
    return text[:start] + noise + text[start + draw(st.sampled_from([0, 0, 0, 1])) :]


def load_and_validate(tensor_type, graph):
    body = {"inputs": {"x": tensor_type}, "graph": graph, "params": {"n": 3, "shape": [2, 5]}}
    with contextlib.suppress(InvalidCase):
        validate_case(case := load_table(Path("it.toml"), "it", body))
        assert len(case.compute_digest()) == 16
        assert all(type(size) is int and size >= 0 for size in case.inputs[0].shape)


SEEDED_SETTINGS = settings(
    max_examples=50 * int(os.environ.get("TVMBENCH_TEST_SEEDS", 12)),
    derandomize=True,
    deadline=None,
)


@SEEDED_SETTINGS
@given(mutate_text(EXPRESSIONS | st.builds("y = {}\n{}".format, EXPRESSIONS, EXPRESSIONS)))
def test_random_graph_loads_or_raises_invalid_case(graph):
    load_and_validate("float32[1, 2, 3, 4]", graph)


@SEEDED_SETTINGS
@given(mutate_text(st.builds("{}[{}]".format, st.sampled_from(["int8", "int4", "x"]), EXPRESSIONS)))
def test_random_type_loads_or_raises_invalid_case(tensor_type):
    load_and_validate(tensor_type, "astype(x, 'int32')")
