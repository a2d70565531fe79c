"""The CUDA checks that need no GPU, and how results report the checks that were skipped."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import make_case_toml, run_tvmbench
from support.asv_project import make_project, run_asv

from tvmbench.measuring.timing import SamplingBudget
from tvmbench.model.result import Status
from tvmbench.report import terminal
from tvmbench.worker.inspect.launch_limits import find_exceeded_limits
from tvmbench.worker.inspect.loops import DeviceLaunch

DEPTHWISE = "nn.conv2d(x, w, padding=1, groups=5)", "1, 5, 19, 37"
WEIGHTS = "weights.w = 'float32[5, 1, 3, 3]'"
SINGLE_VARIANT = "--target", "cuda", "--fusion", "on", "--schedule", "tuned", "--threads", "0"


@pytest.fixture
def no_gpu(worker):
    if worker.cuda.gpu:
        pytest.skip("this machine has a GPU")


@pytest.mark.usefixtures("no_gpu")
def test_opencl_checks_values_and_is_never_timed(on_cuda):
    (result,) = on_cuda(make_case_toml(*DEPTHWISE, WEIGHTS), sampling_budget=SamplingBudget())
    assert (result.status, result.timing) == (Status.COMPILED, None)
    assert result.checked == ("compile", "bounds", "values", "copy_kernels")
    assert result.device.startswith("OpenCL on ")
    assert [reason.partition(":")[0] for reason in result.unchecked] == ["run and time"]
    assert result.metrics["registers"] > 0 < result.metrics["shared_bytes"]
    assert {"ld.shared", "fma", "st.global"} <= set(result.metrics["instructions"])


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    ("case_arguments", "fault", "failed_check"),
    [
        ((*DEPTHWISE, WEIGHTS), "Break('no_barriers')", "values"),
        (("nn.relu(x)", "37, 41", ""), "Break('no_guards')", "bounds"),
        (("nn.pad(x, [1, 1, 1, 1])", "37, 41", ""), "Plant('padding_off_by_one')", "values"),
        (("nn.relu(x)", "37, 41", ""), "Plant('reads_where_the_data_says')", "bounds"),
        (("nn.relu(x)", "37, 41", ""), "Break('bad_cuda_text')", "compile"),
    ],
)
def test_cuda_check_detects_injected_fault(on_cuda, case_arguments, fault, failed_check):
    graph, shape, extra = case_arguments
    (result,) = on_cuda(make_case_toml(graph, shape, f'{extra}\npasses = ["{fault}"]'))
    assert result.status is Status.FAIL
    assert failed_check in result.failed


@pytest.mark.long
def test_block_per_element_is_flagged_except_for_long_reductions(on_cuda):
    stock, tuned = on_cuda(
        make_case_toml(f"nn.relu({DEPTHWISE[0]})", DEPTHWISE[1], WEIGHTS), schedule="stock tuned"
    )
    assert stock.metrics["geometry"] == [f"{5 * 19 * 37} blocks of 256"]
    assert (stock.metrics["wasteful_launches"], tuned.metrics["wasteful_launches"]) == (1, 0)
    (summed,) = on_cuda(make_case_toml("sum(x, axis=1)", "256, 8192"), schedule="stock")
    assert summed.metrics["wasteful_launches"] == 0


def test_run_lists_missing_cuda_tools(case_file, tmp_path):
    path = case_file(make_case_toml("nn.softmax(x)", "n, 300", "params = [{ n = 8 }]"))
    saved = "results.json"
    directories = os.environ["PATH"].split(os.pathsep)
    environment = os.environ | {
        "PATH": os.pathsep.join(d for d in directories if not Path(d, "nvcc").exists()),
        "CUDA_HOME": str(tmp_path),
        "OCL_ICD_VENDORS": str(tmp_path),
    }
    process = run_tvmbench(
        "run", path, *SINGLE_VARIANT, "--json", saved, env=environment, cwd=tmp_path
    )
    assert process.returncode == 3, process.stdout + process.stderr
    assert all(remedy in process.stdout for remedy in ("nvcc on PATH", "pocl-opencl-icd", "no GPU"))
    (row,) = json.loads((tmp_path / saved).read_text())["results"]
    assert (row["status"], row["checked"]) == ("unverified", ["compile", "bounds", "copy_kernels"])
    assert "seconds" not in row
    assert "registers" not in row["metrics"]
    assert row["metrics"]["geometry"] == ["2 blocks of 64x4"]
    (report,) = tmp_path.glob("reports/*.html")
    assert f"tvmbench check {path} --target=cuda -k" in report.read_text()


@pytest.mark.parametrize("release", ["0.25.0", "0.26.0"])
@pytest.mark.usefixtures("on_cuda")
@pytest.mark.long
def test_tuned_cuda_cases_have_no_failure_on_older_releases(release):
    cases = "hwnc_int4[small]", "nchw4c[g=3]", "winograd_float16[small]", "softmax/odd[axis=2]"
    process = run_tvmbench(
        "check", *(f"-k{case}" for case in cases), *SINGLE_VARIANT, "--tvm", release
    )
    assert process.returncode == 3, process.stdout
    assert "2 unverified" in process.stdout, "only the tensor-core cases"
    assert ": values:" not in process.stdout


@pytest.mark.usefixtures("no_gpu", "on_cuda")
@pytest.mark.long
def test_pytest_plugin_and_asv_support_cuda_without_gpu(pytester):
    text = make_case_toml("nn.relu(x)", extra="only = { schedule = 'stock', fusion = 'on' }")
    project = make_project(pytester.path, text)
    process = pytester.runpytest_subprocess("cases", "--tvm-target=cuda")
    process.assert_outcomes(passed=1)
    process.stdout.fnmatch_lines(["tvmbench: not checked in 1 of the variants: run and time*"])
    asv_output = run_asv(
        project, "run", "--config", "asv.cuda.json", "--bench", "track_(time|block_threads)"
    )
    (file,) = project.glob(".asv/results-cuda/*/*-tvmbench-*.json")
    stored = json.loads(file.read_text())["results"]
    assert stored["mine.it.track_block_threads"][0][0] == 1024, asv_output
    assert not any(value > 0 for value in stored["mine.it.track_time"][0])


@pytest.mark.long
def test_cuda_update_preserves_cpu_expectations(on_cuda, case_file):
    path = case_file(make_case_toml("nn.softmax(x)", extra="expect = [{ vector_loops = '>=1' }]"))
    assert run_tvmbench("check", path, *SINGLE_VARIANT, "--update").returncode == 0
    assert "{ vector_loops = '>=1' }" in path.read_text()
    assert run_tvmbench("check", path, *SINGLE_VARIANT).returncode == 0


def test_check_fails_when_launch_exceeds_block_limit(on_cuda):
    (result,) = on_cuda(
        make_case_toml("nn.relu(x)", "4096", "passes = [\"Break('too_many_threads')\"]")
    )
    assert result.status is Status.FAIL
    assert result.findings[0].message.endswith("blockDim.x = 2048, over CUDA's limit of 1024")


@pytest.mark.parametrize(
    ("launch", "arch", "expected"),
    [
        (DeviceLaunch({"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535}, 227 * 1024), "sm_90a", []),
        (
            DeviceLaunch({"blockIdx.x": 2**31, "blockIdx.z": 65536}),
            "sm_90",
            ["gridDim.x", "gridDim.z"],
        ),
        (DeviceLaunch({"threadIdx.z": 65}), "sm_90", ["blockDim.z"]),
        (DeviceLaunch({"threadIdx.x": 64, "threadIdx.y": 17}), "sm_90", ["threads in a block"]),
        (DeviceLaunch({}, 65 * 1024), "sm_75", ["bytes of shared memory"]),
        (DeviceLaunch({}, 49 * 1024, 49 * 1024), "sm_90", ["bytes in a static shared array"]),
    ],
)
def test_find_exceeded_limits_names_the_limit(launch, arch, expected):
    messages = (finding.message for finding in find_exceeded_limits(launch, "kernel", arch))
    assert [message.split(": ")[1].split(" = ")[0] for message in messages] == expected


@pytest.mark.usefixtures("on_cuda")
@pytest.mark.long
def test_bundled_grid_limit_and_out_of_bounds_defects_are_known():
    selection = "-k", "grid_too_tall or stray_store", "--target", "cuda"
    assert run_tvmbench("check", *selection, "--tvm", "0.26.0").stdout.endswith(": 2 known\n")
    assert run_tvmbench("check", *selection).stdout.endswith(": 1 known, 1 compiled only\n")


def test_nvcc_uses_tvm_default_flags(on_cuda):
    """TVM passes --use_fast_math, which compiles a sine to one instruction."""
    (result,) = on_cuda(make_case_toml("sin(x)", "4096"), schedule="stock")
    assert "sin" in result.metrics["instructions"]


def test_report_notes_arithmetic_duplicated_by_fusion(on_cuda):
    graph = "multiply(m, tanh(sin(cos(sin(tanh(x))))))"
    results = on_cuda(
        make_case_toml(graph, "512, 1", "inputs.m = 'float32[512, 256]'"),
        fusion="on off",
        schedule="stock",
    )
    (note,) = terminal.list_inefficiencies(results)
    assert "the fused program does 5.89x the arithmetic of the unfused one" in note


STUB_DRIVER_SOURCE = """
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
"""


@pytest.mark.usefixtures("no_gpu", "on_cuda")
def test_check_is_an_error_when_cuda_runtime_fails_to_load(case_file, tmp_path):
    compiler = "cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"
    subprocess.run(compiler, input=STUB_DRIVER_SOURCE, text=True, check=True)
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    process = run_tvmbench(
        "check", case_file(make_case_toml("exp(x)")), *SINGLE_VARIANT, env=variables
    )
    assert process.returncode == 3
    assert "this machine has a GPU, but TVM's CUDA runtime does not load (" in process.stderr


def test_cuda_code_hash_follows_kernel_source(check):
    cases = make_case_toml("exp(x)", name="exp") + make_case_toml("negative(x)", name="negative")
    first, second = (result.metrics for result in check(cases, threads=(0,), target="cuda"))
    assert first["code_hash"] != second["code_hash"]
    assert min(first["code_size"], second["code_size"]) > 0


NO_FMA_PIPELINE = """
import os
from tvm import relax

def make_pipeline(target):
    os.environ["NVCC_APPEND_FLAGS"] = "--fmad=false"
    return relax.get_default_pipeline(target)
"""


def test_cuda_code_hash_changes_with_ptx_of_same_source(on_cuda, tmp_path):
    (pipeline := tmp_path / "no_fma.py").write_text(NO_FMA_PIPELINE)
    graph = "add(multiply(x, x), x)"
    cases = make_case_toml(graph, name="default") + make_case_toml(
        graph, extra=f"pipeline = '{pipeline}:make_pipeline'", name="no_fma"
    )
    default, no_fma = on_cuda(cases, schedule="stock")
    # A launch's hash covers only its CUDA source.
    assert default.launches[0].code_hash == no_fma.launches[0].code_hash
    assert "fma" in set(default.metrics["instructions"]) - set(no_fma.metrics["instructions"])
    assert default.metrics["code_hash"] != no_fma.metrics["code_hash"]


NVRTC_PROGRAM = """
import importlib.util, os, sys
sys.modules["torch"] = None
import tvm_ffi
from tvmbench.model.messages import CudaTools
from tvmbench.worker.build.nvcc import use_nvcc

name = "tvm_callback_cuda_compile"
tvm_ffi.register_global_func(name, lambda source: bytearray(b"%d" % os.getpid()), override=True)
importlib.util.find_spec = lambda name: True
use_nvcc(CudaTools(gpu="a GPU"), "sm_90")
print(os.getpid(), int(bytes(tvm_ffi.get_global_func(name)("source"))))
"""


def test_nvrtc_runs_in_a_separate_process():
    """NVRTC initializes the CUDA driver, which forked children of that process then cannot use."""
    output = subprocess.check_output([sys.executable, "-c", NVRTC_PROGRAM], text=True)
    compiling_pid, nvrtc_pid = output.split()
    assert compiling_pid != nvrtc_pid
