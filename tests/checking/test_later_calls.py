"""Faults that don't affect the outputs of the first call."""

import pytest
from support import make_case_toml

from tvmbench.machine.description import count_cores
from tvmbench.model.result import Status

two_cores = pytest.mark.skipif(count_cores() < 2, reason="needs two cores")


def make_faulty_case(fault, graph="nn.relu(x)"):
    return make_case_toml(graph, "64", f"passes = [\"Plant('{fault}')\"]")


@pytest.mark.parametrize("fault", ["overwrites_its_operand", "extern_overwrites_its_operand"])
def test_overwriting_input_fails(check, fault):
    (result,) = check(make_faulty_case(fault))
    assert result.status is Status.FAIL
    assert result.findings[0].message.startswith("planted overwrites its argument 1, which is an")


def test_overwriting_weight_fails(check):
    extra = "weights.w = 'float32[64]'\npasses = ['AddIntoWeight()']"
    (result,) = check(make_case_toml("add(x, w)", "64", extra))
    assert result.status is Status.FAIL
    assert "overwrites its argument 2, which is an input or a weight" in result.findings[0].message


def test_overwriting_intermediate_tensor_passes(check):
    (result,) = check(make_faulty_case("overwrites_its_operand", "nn.relu(exp(x))"), fusion="off")
    assert result.status is Status.PASS


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong_from_its_second_run", "64 of 64 elements differ"),
        ("wrong_in_its_first_run_only", "planted gives other values when it runs again"),
        ("wrong_from_its_third_run", "a later call gives other values than the first"),
    ],
)
def test_nondeterministic_program_fails_values(check, fault, message):
    (result,) = check(make_faulty_case(fault))
    assert result.failed == ("values",)
    assert result.findings[0].message.startswith(message)


@two_cores
@pytest.mark.parametrize("size", [4, 4_000_000])
def test_index_analysis_detects_write_write_race(check, size):
    text = f"""
    [s]
    inputs.x = {{ type = "float32[{size}]", range = [1, 1] }}
    graph = "sum(x, keepdims=True)"
    passes = ["Plant('racy_sum')"]
    """
    single_threaded, multi_threaded = check(text, threads=(1, 2))
    assert (single_threaded.status, multi_threaded.status) == (Status.PASS, Status.FAIL)
    assert multi_threaded.findings[0].message.startswith("planted has a race")
    assert "writes element 0, which iteration 1 also uses" in multi_threaded.findings[0].evidence[0]


@two_cores
def test_index_analysis_detects_read_write_race(check):
    (result,) = check(make_faulty_case("reads_its_neighbours_result"), threads=(2,))
    assert result.findings[0].message.startswith("planted has a race")


def test_slow_program_is_called_again(check):
    graph = "nn.relu(matmul(x, x))"
    (result,) = check(
        make_case_toml(graph, "600, 600", "passes = [\"Plant('wrong_from_its_third_run')\"]")
    )
    assert result.findings[0].message.startswith("a later call gives other values than the first")


def test_out_of_bounds_read_does_not_hide_write_in_same_kernel(check):
    (result,) = check(make_faulty_case("reads_then_writes_past_the_end"))
    bounds = result.findings[0]
    assert bounds.message.startswith("planted reads element 64")
    assert any(line.startswith("also: planted writes element 64") for line in bounds.evidence)
