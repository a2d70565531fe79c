"""Cases whose program, reference or pipeline is a Python function."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import make_case_toml, run_tvmbench

from tvmbench.case.load import load_file
from tvmbench.measuring.timing import SamplingBudget
from tvmbench.model.errors import UsageError

PRODUCT = """
[it]
params = [{ n = 10, tile = 4 }]
inputs = { a = "float32[n, 12]", b = "float32[12, 9]" }
"""
RELAX = """
[it]
params = [{ n = 3 }]
inputs.x = "float32[n, 5]"
module = "kernels.py:build_biased_exp"
"""


@pytest.fixture(autouse=True)
def kernels_file(tmp_path):
    return Path(shutil.copy(Path(__file__).with_name("kernels.py"), tmp_path))


@pytest.mark.parametrize("dynamic", ["", "dynamic = 'n'"])
def test_scheduled_kernel_is_compared_with_unscheduled_function(check, dynamic):
    text = f"{PRODUCT}module = 'kernels.py:build_matmul'\n{dynamic}"
    results = check(text, "on plain", "stock dlight tuned", threads=(1, 2))
    assert {(r.status, r.metrics["parallel_loops"]) for r in results} == {("pass", 1)}
    assert results[0].reference == "the unscheduled function, interpreted in NumPy"


@pytest.mark.parametrize("name", ["build_float16_matmul", "build_float16_matmul_on_schedule_copy"])
def test_schedule_that_changes_results_fails_values(check, name):
    (result,) = check(f"{PRODUCT}module = 'kernels.py:{name}'")
    assert result.findings[0].message.endswith(
        "of 90 elements differ from the unscheduled function"
    )


@pytest.mark.parametrize(
    ("name", "failed"), [("compute_matmul", ()), ("compute_scaled_matmul", ("values",))]
)
def test_reference_function_replaces_source_reference(check, name, failed):
    (result,) = check(
        f"{PRODUCT}module = 'kernels.py:build_matmul'\nreference = 'kernels.py:{name}'"
    )
    assert ("values" in result.checked, result.failed) == (True, failed)


def test_in_place_argument_is_checked_and_timed(check):
    text = """
    [it]
    params = [{ alpha = 2.5 }]
    inputs.x = "float32[8]"
    module = "kernels.py:build_in_place_scale"
    reference = "kernels.py:compute_in_place_scale"
    """
    (result,) = check(text, sampling_budget=SamplingBudget())
    assert (result.status, result.seconds > 0) == ("pass", True)


def test_reading_uninitialised_output_is_error(check):
    (result,) = check(
        "[it]\ninputs.x = 'float32[8]'\nmodule = 'kernels.py:build_accumulating_kernel'"
    )
    assert (result.status, "belongs among the inputs" in result.reason) == ("error", True)


def test_module_with_call_tir_inplace_is_interpreted(check):
    text = """
    [it]
    inputs = { rows = "float32[6, 4]", row = "float32[4]" }
    module = "kernels.py:build_cache_update"
    """
    results = check(text, "on off", "stock tuned")
    assert {result.status for result in results} == {"pass"}
    assert results[0].reference == "the source module, interpreted in NumPy"


def test_compiler_fault_fails_module_without_reference(check):
    correct, faulty = (
        check(RELAX + extra)[0] for extra in ("dynamic = 'n'", "passes = 'Scale(\"exp\", 1.01)'")
    )
    assert (correct.status, correct.reference) == ("pass", "tvmbench's NumPy operators")
    assert faulty.failed == ("values",)


def test_control_flow_and_shape_arguments_are_interpreted(check):
    text = """
    [it]
    params = [{ shape = [2, 3] }]
    inputs = { x = "float32[4]", flag = "bool[]" }
    module = "kernels.py:build_branches"
    """
    (result,) = check(text)
    assert result.status == "pass", result
    assert result.reference == "the source module, interpreted in NumPy"


@pytest.mark.parametrize(
    ("text", "missing_name"),
    [
        (RELAX.replace("build_biased_exp", "build_with_missing_api"), "no_such_package"),
        (RELAX + "pipeline = 'kernels.py:apply_missing_pipeline'", "no_such_pipeline"),
    ],
)
def test_module_using_missing_api_is_unverified(check, text, missing_name):
    (result,) = check(text)
    assert result.status == "unverified", result
    assert missing_name in " ".join(result.missing_capabilities.values())


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (RELAX.replace("n, 5", "n, 6"), "x is float32[3, 6], but the module's x is float32[3, 5]"),
        (
            "[it]\nparams = [{ m = 8, alpha = 1.0 }]\ndynamic = 'm'\ninputs.x = 'float32[m]'\n"
            "module = 'kernels.py:build_in_place_scale'",
            "'m' is dynamic, but the module fixes it",
        ),
    ],
)
def test_module_with_mismatched_inputs_is_error(check, text, reason):
    (result,) = check(text)
    assert (result.status, reason in result.reason) == ("error", True), result.reason


def test_case_pipeline_replaces_default_pipeline(check):
    text = make_case_toml("exp(negative(x))", extra="pipeline = 'kernels.py:lower_without_fusion'")
    (result,) = check(text, "on off plain", "stock tuned")
    assert (result.status, result.metrics["kernels"]) == ("pass", 2)


def test_compare_applies_new_pipeline_to_one_side(case_file, tmp_path):
    file = case_file(make_case_toml("exp(negative(x))"))
    options = (
        "--new-pipeline",
        "kernels.py:lower_without_fusion",
        "--no-time",
        "--fail-on",
        "kernels",
    )
    completed_process = run_tvmbench(
        "compare", "0.27.0.post1", "0.27.0.post1", file, *options, "--json", "r.json", cwd=tmp_path
    )
    change = json.loads((tmp_path / "r.json").read_text())["changes"][0]
    assert (completed_process.returncode, change["metrics"]["kernels"]) == (1, [1, 2])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("module = 'kernels.py:build_matmlu'", "did you mean 'build_matmul'"),
        ("module = '../kernels.py:build_matmul'", "outside the case file's directory"),
        ("module = 'kernels:build_matmul'", "must have the form"),
        ("module = 'kernels.py:build_matmul'\ngraph = 'exp(a)'", "give only one of"),
        ("graph = 'exp(a)'\nfrontend.opset = 9", "requires 'model'"),
        (
            "graph = 'exp(a)'\npipeline = 'kernels.py:build_matmul'\nonly.fusion = 'off'",
            "can only be 'on'",
        ),
    ],
)
def test_invalid_key_is_rejected_with_its_line(case_file, keys, message):
    with pytest.raises(UsageError, match=rf"mine.toml:\d+: .*{message}"):
        load_file(case_file(PRODUCT + keys))


def test_list_does_not_execute_case_code(case_file, kernels_file, tmp_path):
    kernels_file.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef build(): ...")
    keys = (f"{key} = 'kernels.py:build'\n" for key in ("module", "reference", "pipeline"))
    completed_process = run_tvmbench("list", case_file(PRODUCT + "".join(keys)))
    assert ("mine/it" in completed_process.stdout, (tmp_path / "ran").exists()) == (True, False)


def test_digest_changes_with_referenced_files(case_file, kernels_file):
    kernels_file.write_text("def build(): return open('records/tuned.json')")
    (records := kernels_file.with_name("records")).mkdir()
    file, digests = case_file(f"{PRODUCT}module = 'kernels.py:build'"), set()
    for text in ("1", "2", "2"):
        (records / "tuned.json").write_text(text)
        digests.add(load_file(file)[0].compute_digest())
    assert len(digests) == 2


@pytest.mark.long
def test_pipeline_applies_metaschedule_records(check, tmp_path):
    (tmp_path / "records").mkdir()
    command = sys.executable, "-c", "import kernels; kernels.write_records()"
    subprocess.run(command, cwd=tmp_path, check=True)
    (result,) = check(
        make_case_toml("exp(x)", "64, 32", "pipeline = 'kernels.py:lower_with_records'")
    )
    assert (result.status, result.metrics["parallel_loops"]) == ("pass", 1)
