"""Injects faults into compiled programs, and asserts that each fails the expected check."""

import pytest
from support import make_case_toml

from tvmbench.measuring.timing import SamplingBudget
from tvmbench.model.result import Role, Status


def make_faulty_case(fault, graph="nn.relu(x)", shape="5, 5", value_range="[1, 2]"):
    return f"""
[{fault}]
inputs.x = {{ type = "float32[{shape}]", range = {value_range} }}
graph = "{graph}"
passes = ["Plant('{fault}')"]
"""


HEALTHY = '[healthy]\ninputs.x = "float32[3]"\ngraph = "exp(x)"\n'


@pytest.fixture
def short_timeout(worker, monkeypatch):
    monkeypatch.setattr(worker, "timeout", 5)


@pytest.mark.parametrize("shape", ["5, 7", "700, 900"])
def test_finding_names_single_mismatched_element(check, shape):
    (result,) = check(make_faulty_case("one_wrong_element", "exp(nn.relu(x))", shape))
    assert (result.status, result.failed) == (Status.FAIL, ("values",))
    assert result.findings[0].message.startswith("1 of ")
    assert result.findings[0].evidence[0].startswith("output[1, 2]: expected")


def test_swapped_axes_fail_values(check):
    (result,) = check(make_faulty_case("swapped_axes"))
    assert result.findings[0].message == "20 of 25 elements differ from NumPy"


def test_off_by_one_padding_fails_values(check):
    (result,) = check(make_faulty_case("padding_off_by_one", "nn.pad(x, [1, 1, 1, 1])"))
    assert result.failed == ("values",)


@pytest.mark.parametrize("shape", ["5, 7", "700, 900"])
def test_unwritten_output_fails_even_if_zeros_are_expected(check, shape):
    (result,) = check(make_faulty_case("never_written", shape=shape, value_range="[-2, -1]"))
    assert result.failed == ("values",)
    assert any(line.endswith("never written") for line in result.findings[0].evidence)


def test_copy_kernel_is_detected_regardless_of_name(check):
    (result,) = check(make_faulty_case("innocent_copy"))
    assert result.failed == ("copy_kernels",)
    assert (result.launches[-1].name, result.launches[-1].role) == ("fused_conv2d", Role.COPY)


def test_out_of_bounds_read_reports_loop_indices(check):
    (result,) = check(make_faulty_case("reads_past_the_end"))
    assert "bounds" in result.failed
    assert "reads element 25 of x, which has 25" in result.findings[0].message
    assert result.findings[0].evidence == ("at i=4, j=4",)


def test_data_dependent_out_of_bounds_read_hits_guard_page(check):
    (result,) = check(make_faulty_case("reads_where_the_data_says"))
    assert result.findings[0].check == "bounds"
    assert "guard page" in result.findings[0].message


@pytest.mark.parametrize("shape", ["5, 5", "4, 16"])
def test_out_of_bounds_write_by_external_call_fails_bounds(check, shape):
    (result,) = check(
        make_faulty_case("extern_writes_past_the_end", shape=shape, value_range="[-2, -1]")
    )
    assert result.failed == ("bounds",)
    assert result.metrics["intrinsics"] == ["memset"]


@pytest.mark.parametrize(
    ("fault", "failed", "message"),
    [
        ("segfault", "run", "in planted: crashed with SIGSEGV"),
        ("endless_loop", "run", "in planted: did not finish in 5 s"),
        ("compiler_raises", "compile", "planted in the compiler"),
        ("compiler_crashes", "compile", "crashed with SIGSEGV"),
        ("compiler_hangs", "compile", "did not finish in 5 s"),
    ],
)
@pytest.mark.usefixtures("short_timeout")
def test_crash_or_hang_fails_only_its_variant(check, fault, failed, message):
    broken, healthy = check(make_faulty_case(fault) + HEALTHY)
    assert (broken.status, broken.failed) == (Status.FAIL, (failed,))
    assert message in broken.findings[0].message
    assert ("raise --timeout" in "".join(broken.findings[0].evidence)) == ("finish" in message)
    assert "values" not in broken.checked
    assert healthy.status is Status.PASS


def test_traceback_paths_are_relative_to_tvm(check):
    (result,) = check(make_faulty_case("compiler_raises"))
    assert result.findings[0].evidence[-1].startswith("at tvm/")


def test_only_programs_with_correct_values_are_timed(check):
    incorrect, inefficient = check(
        make_faulty_case("swapped_axes") + make_faulty_case("innocent_copy"),
        sampling_budget=SamplingBudget(),
    )
    assert incorrect.timing is None
    assert inefficient.seconds > 0


def test_undecidable_values_do_not_hide_bounds_finding(check):
    big = "const(1e9, 'float32')"
    (result,) = check(
        make_faulty_case("reads_past_the_end", f"subtract(add(tanh(nn.relu(x)), {big}), {big})")
    )
    assert (result.status, result.failed[0]) == (Status.FAIL, "bounds")


@pytest.mark.long
def test_timeout_scales_with_operation_count(check, worker, monkeypatch):
    """The unscheduled matmul runs for several times the 2 s timeout."""
    monkeypatch.setattr(worker, "timeout", 2)
    text = make_case_toml("matmul(x, w)", "24, 4096", "inputs.w = 'float32[4096, 4096]'")
    assert check(text)[0].status is Status.PASS
