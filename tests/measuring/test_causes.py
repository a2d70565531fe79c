"""The cause that `compare` reports, and the programs that it times, for one planted slowdown."""

import json
import re
import shlex

import pytest
from support import create_patched_tvm, history, make_case_toml, run_tvmbench, slowdowns

from tvmbench.analysis.runtime_costs import PROBES, is_covered, iter_used_probes
from tvmbench.checking.case_run import CaseRun
from tvmbench.measuring.runtime_probes import get_probe_variant, make_probe_case

INSTALLED = "0.27.0.post1"
ONE_VARIANT = "--fusion", "on", "--schedule", "stock", "--threads", "1"
TINY, LARGE = (
    make_case_toml("abs(x)", name="tiny"),
    make_case_toml("exp(x)", "64, 256", name="large"),
)


@pytest.fixture
def run_compare(tmp_path, case_file):
    def run(new, text, *options, base=INSTALLED):
        new = create_patched_tvm(tmp_path / "new", new) if isinstance(new, str) else new
        saved = tmp_path / "out.json"
        process = run_tvmbench(
            "compare", base, new, case_file(text), "--json", saved, *(options or ONE_VARIANT)
        )
        assert saved.exists(), process.stderr
        return process, json.loads(saved.read_text())

    return run


def filter_causes(saved, kind):
    return [
        cause for cause in saved["causes"] if cause["kind"] == kind and cause["word"] != "faster"
    ]


@pytest.mark.parametrize("probe", PROBES.values(), ids=PROBES)
def test_probe_calls_its_runtime_function(worker, probe):
    with CaseRun(worker, make_probe_case(probe)) as run:
        calls = run.check(get_probe_variant(probe).baseline).runtime_calls
    assert is_covered(calls)
    uses = {used_probe.name: count for used_probe, count in iter_used_probes(calls)}
    assert uses[probe.name] >= (1 if probe.maths else probe.uses)
    assert set(probe.covers) - {"memset", "memcpy"} <= set(calls)


@pytest.mark.alone
def test_fixed_cost_is_one_cause_and_fails_short_programs_too(run_compare):
    unaffected_cases = "".join(make_case_toml("abs(x)", "3, 5", name=f"also{n}") for n in range(7))
    process, saved = run_compare(
        slowdowns.make_slow_builtin_patch("check_tensor_info", 3e-5),
        TINY + unaffected_cases + LARGE,
    )
    (cause,) = filter_causes(saved, "runtime")
    assert cause["summary"].endswith(" ns more per call")
    assert (process.returncode, cause["regression"]) == (1, True)
    failed = [change["case"] for change in saved["changes"] if change["regressions"]]
    assert "mine/large" in failed, "it comes after the sample, so only a probe can have led to it"
    assert "mine/tiny" in failed
    means = re.search(r"Geometric means: run time ([\d.]+)x", process.stdout)
    assert float(means[1]) > 2
    assert process.stdout.count("more per call") == 1


@pytest.mark.alone
@pytest.mark.long
def test_fixed_cost_below_the_limit_passes(run_compare):
    slow_program = make_case_toml("exp(x)", "1024, 1024")
    process, saved = run_compare(
        slowdowns.make_slow_builtin_patch("check_tensor_info", 0), slow_program
    )
    (cause,) = filter_causes(saved, "runtime")
    assert (process.returncode, cause["regression"], cause["word"]) == (0, False, "slower")


@pytest.mark.alone
@pytest.mark.long
@pytest.mark.parametrize(
    ("patch", "named"),
    [
        (slowdowns.make_slow_builtin_patch("alloc_tensor", 3e-5), "more per kernel launch"),
        (slowdowns.make_slow_builtin_patch("alloc_storage", 3e-5), "more per allocation"),
        (slowdowns.make_slow_backend_patch("TVMBackendAllocWorkspace", 3e-5), "more per workspace"),
        (
            slowdowns.make_slow_backend_patch("TVMBackendParallelLaunch", 3e-5),
            "more per parallel launch",
        ),
    ],
    ids=["launch", "allocation", "workspace", "parallel"],
)
def test_slowed_runtime_function_is_reported(run_compare, patch, named):
    threads = "2" if "parallel" in named else "1"
    options = "--fusion", "on", "--schedule", "dlight", "--threads", threads
    process, saved = run_compare(patch, make_case_toml("nn.softmax(x)", "16, 1024"), *options)
    (cause,) = filter_causes(saved, "runtime")
    assert (process.returncode, cause["regression"]) == (1, True)
    assert re.fullmatch(f"TVM's runtime takes [\\d,]+ ns {named}", cause["summary"])


@pytest.mark.alone
@pytest.mark.long
def test_slower_maths_library_is_named(run_compare, tmp_path):
    process, saved = run_compare(slowdowns.create_python_with_slow_expf(tmp_path), LARGE)
    (cause,) = filter_causes(saved, "runtime")
    assert cause["summary"].startswith("the maths library: expf takes ")
    assert (process.returncode, cause["cases"]) == (1, ["mine/large"])


@pytest.mark.alone
@pytest.mark.long
def test_identical_programs_are_sampled_without_time_all(run_compare, tmp_path):
    text = "".join(make_case_toml("abs(x)", f"64, {200 + n}", name=f"it{n}") for n in range(8))
    process, saved = run_compare(history.UNCHANGED, text)
    assert (process.returncode, sum(bool(change["timing"]) for change in saved["changes"])) == (
        0,
        6,
    )
    assert "Machine code is identical in 8 of 8 programs (8 cases)" in process.stdout
    _, saved = run_compare(tmp_path / "new", text, *ONE_VARIANT, "--time-all")
    assert all(change["timing"] for change in saved["changes"])


def test_one_kernel_change_is_one_cause_in_every_case_and_variant(run_compare):
    graphs = {"fused": "exp(nn.relu(x))", "other": "add(nn.relu(x), x)", "bystander": "abs(x)"}
    text = "".join(make_case_toml(graph, name=name) for name, graph in graphs.items())
    process, saved = run_compare(
        history.WRONG_VALUES, text, "--no-time", "--schedule", "stock", "--threads", "1"
    )
    (cause,) = saved["causes"]
    assert (cause["kind"], cause["regression"]) == ("check", True)
    assert sorted(cause["cases"]) == ["mine/fused", "mine/other"]
    assert cause["summary"].startswith("broke in relu: values: ")
    assert cause["summary"].endswith("the IR first differs after LegalizeOps")
    assert (len(saved["changes"]), process.stdout.count("broke: values")) == (9, 1)
    assert shlex.split(cause["command"])[:2] == ["tvmbench", "reduce"]


@pytest.mark.alone
def test_exhausted_budget_is_unverified(run_compare):
    text = make_case_toml("nn.relu(x)", "64, 256")
    process, saved = run_compare(history.SLOW, text, *ONE_VARIANT, "--budget", "0")
    assert (process.returncode, [cause["word"] for cause in saved["causes"]]) == (3, ["undecided"])
    assert saved["changes"][0]["measures"]["time"]["pairs"] == []


def test_unmeasured_gated_compile_time_is_unverified(run_compare):
    process, saved = run_compare(
        history.UNCHANGED, TINY, *ONE_VARIANT, "--fail-on", "compile_time", "--budget", "0"
    )
    assert (process.returncode, [cause["word"] for cause in saved["causes"]]) == (3, ["undecided"])


@pytest.mark.alone
@pytest.mark.long
def test_in_a_slow_program_only_the_changed_kernel_is_timed(run_compare):
    text = make_case_toml("nn.relu(matmul(matmul(x, x), x))", "512, 512")
    unfused = "--fusion", "off", "--schedule", "stock", "--threads", "1"
    _, saved = run_compare(history.SLOW, text, *unfused, "--changed-only")
    time = saved["changes"][0]["measures"]["time"]
    assert 1 < time["low"] < time["high"] < 1.2, "the kernel is many times slower, the program not"


@pytest.mark.alone
@pytest.mark.long
def test_pass_that_takes_a_tenth_longer_is_named(run_compare, tmp_path):
    base = create_patched_tvm(tmp_path / "base", slowdowns.make_slow_pass_patch("FuseTIR", "0"))
    patch = slowdowns.make_slow_pass_patch("FuseTIR", "seconds / 10")
    process, saved = run_compare(patch, make_case_toml("exp(nn.softmax(tanh(x)))"), base=base)
    (cause,) = filter_causes(saved, "compile_time")
    assert cause["summary"].startswith("in compiling, FuseTIR takes 1.")
    assert (process.returncode, cause["regression"]) == (0, False)


@pytest.mark.alone
@pytest.mark.long
def test_pass_that_turns_quadratic_is_caught_by_the_larger_case(tmp_path):
    extra = "4e-5 * sum(len(block.bindings) for block in module['main'].body.blocks) ** 2"
    new = create_patched_tvm(
        tmp_path / "new", slowdowns.make_slow_pass_patch("FoldConstant", extra)
    )
    saved = tmp_path / "out.json"
    run_tvmbench("compare", INSTALLED, new, "-k", "compile_time/chain", "--json", saved)
    cause = filter_causes(json.loads(saved.read_text()), "compile_time")[0]
    assert "FoldConstant takes" in cause["summary"]
    assert cause["cases"] == ["compile_time/chain_96"]


@pytest.mark.alone
@pytest.mark.long
def test_unexplained_slowdown_has_earlier_cases_compared_again(run_compare):
    """Of twelve cases, every second is sampled, and the only slowed sample is the last."""
    shapes = ["32, 256"] * 10 + ["64, 256", "32, 256"]
    text = "".join(make_case_toml("exp(x)", shape, name=f"c{n}") for n, shape in enumerate(shapes))
    patch = slowdowns.make_slow_builtin_patch("alloc_tensor", "1e-3 * (a[2][0] == 64)")
    _, saved = run_compare(patch, text, "--fusion", "on", "--threads", "1")
    assert all(change["timing"] for change in saved["changes"])
