"""A module without a `reference` is checked against its source, evaluated without TVM."""

import contextlib
import shutil
from pathlib import Path

import pytest
from support import create_patched_tvm

from tvmbench.case.load import load_file
from tvmbench.checking.case_run import CaseRun
from tvmbench.checking.oracle import Oracle
from tvmbench.environments.installs import find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.model.tensor_files import load_array, save_array
from tvmbench.model.variant import select_variants
from tvmbench.reference.perturbation import ToleranceFlags

(STOCK,) = select_variants(fusion=["on"], schedule=["stock"], threads=[1])
# Subtraction becomes addition at every optimisation level.
FAULTY_CODEGEN = """
import tvm

_build = tvm.tirx.build
tvm.tirx.build = lambda module, *args, **kwargs: _build(
    tvm.ir.load_json(tvm.ir.save_json(module).replace('.Sub"', '.Add"')), *args, **kwargs
)
"""


@pytest.fixture
def load_case(case_file, tmp_path):
    shutil.copy(Path(__file__).with_name("source_programs.py"), tmp_path)
    text = "[it]\ninputs.x = 'float32[32, 4]'\nmodule = 'source_programs.py:{}'\n{}"
    return lambda function, extra="": load_file(case_file(text.format(function, extra)))[0]


def check_case(worker, case):
    with CaseRun(worker, case) as run:
        return run.check(STOCK)


def test_fault_at_every_optimisation_level_fails_values(load_case, tmp_path):
    with Worker(
        find_environment(str(create_patched_tvm(tmp_path / "tvm", FAULTY_CODEGEN)))
    ) as worker:
        for function, subject in (("subtract_rows", "function"), ("call_in_branch", "module")):
            (finding,) = check_case(worker, load_case(function)).findings
            assert finding.message == f"128 of 128 elements differ from the source {subject}"


def test_simplifier_defect_of_0_27_fails_values(worker, load_case):
    result = check_case(worker, load_case("halve_reversed_index"))
    (finding,) = (finding for finding in result.findings if finding.check == "values")
    assert finding.message == "64 of 128 elements differ from the source function"


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        ("quantise_tanh", "the source function, interpreted in NumPy"),
        ("call_in_branch", "the source module, interpreted in NumPy"),
    ],
)
def test_correct_build_passes_and_names_reference(worker, load_case, function, reference):
    result = check_case(worker, load_case(function))
    assert (result.status, result.reference) == ("pass", reference), result


def test_legalised_operator_finds_mismatch_but_is_unverified(worker, load_case):
    case = load_case("use_operator_without_numpy_form")
    result = check_case(worker, case)
    assert (result.status, result.unverified) == ("unverified", ("values",))
    assert "nn.cross_entropy_with_logits, so the reference uses TVM's own" in result.unchecked[0]

    faulty_case = load_case("use_operator_without_numpy_form", "passes = 'Scale(\"add\", 1.1)'")
    assert check_case(worker, faulty_case).failed == ("values",)


def test_unoptimised_build_finds_mismatch_but_is_unverified(worker, load_case, tmp_path):
    with contextlib.closing(Oracle(load_case("call_external"), worker)) as oracle:
        reason, inputs = oracle.reference_source.unverified_reason, load_array(oracle.inputs[0])
        finding = oracle.compare_outputs(
            [save_array(tmp_path / "output", inputs)], ToleranceFlags.NONE
        )
    assert reason.endswith("calls the external function cbrtf; give the case a 'reference'")
    assert finding.message.endswith("the source function, compiled without optimisation")
    result = check_case(worker, load_case("call_external"))
    assert (result.status, result.unverified) == ("unverified", ("values",))
    assert result.unchecked == (f"values: {reason}",)


def test_source_with_undefined_result_is_no_reference(worker, load_case):
    with contextlib.closing(Oracle(load_case("overrun_rows"), worker)) as oracle:
        assert oracle.reference_source.reference is None
        assert "index 4 on an axis of x of size 4" in oracle.reference_source.unverified_reason
