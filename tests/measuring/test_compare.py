"""Compares two real TVMs. Planted slowdowns far exceed the noise; studies/ measures small ones."""

import json

import pytest
from support import create_patched_tvm, history, make_case_toml, run_tvmbench, slowdowns

CASE = make_case_toml("exp(nn.relu(x))", "64, 256") + make_case_toml("abs(x)", name="bystander")
ONE_VARIANT = "--fusion", "on", "--schedule", "stock", "--threads", "1"


@pytest.fixture
def run_compare(tmp_path, case_file):
    def run(patch, *options, text=CASE):
        new, saved = create_patched_tvm(tmp_path / "new", patch), tmp_path / "out.json"
        process = run_tvmbench(
            "compare", "0.27.0.post1", new, case_file(text), *ONE_VARIANT, "--json", saved, *options
        )
        assert saved.exists(), process.stderr
        return process, *json.loads(saved.read_text())["changes"]

    return run


@pytest.mark.alone
def test_slowdown_is_traced_to_its_kernel_and_pass(run_compare):
    process, change, unaffected = run_compare(history.SLOW, "--changed-only")
    assert process.returncode == 1
    assert (change["timing"], change["regressions"]) == ("slower", ["time"])
    assert change["measures"]["time"]["low"] < change["ratio"] < change["measures"]["time"]["high"]
    assert change["measures"].keys() == {"time", "compile_time", "memory"}
    assert "kernel fused_relu_tir_exp: " in process.stdout
    assert "the IR first differs after LegalizeOps" in process.stdout
    assert [line for line in change["explanation"]["ir_diff"] if line[0] == "+" and "sin(" in line]
    assert any("sinf" in line for line in change["explanation"]["assembly_diff"])
    assert (unaffected["timing"], unaffected["metrics"]) == (None, {})


@pytest.mark.alone
def test_case_sets_its_own_limit(run_compare):
    text = make_case_toml("exp(nn.relu(x))", "64, 256", "fail_above = 100000")
    process, change = run_compare(history.SLOW, text=text)
    assert (process.returncode, change["timing"], change["regressions"]) == (0, "slower", [])


@pytest.mark.alone
@pytest.mark.long
def test_unexplained_slowdown_of_identical_code_is_attributed_to_runtime(run_compare):
    patch = slowdowns.make_slow_builtin_patch("alloc_tensor", "1e-3 * (a[2][0] == 64)")
    process, change = run_compare(patch, text=make_case_toml("exp(x)", "64, 256"))
    assert (change["timing"], change["metrics"], process.returncode) == ("slower", {}, 1)
    assert "cause is TVM's runtime [mine/it]" in process.stdout


def test_new_failure_is_regression_despite_known_row(run_compare):
    text = make_case_toml("nn.relu(x)", extra="known = [{ fails = 'values' }]")
    process, change = run_compare(history.WRONG_VALUES, text=text)
    assert (process.returncode, change["broke"], change["timing"]) == (1, ["values"], None)
    assert "elements differ from NumPy" in process.stdout


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--fail-on", "checks,kernels"], 1)])
@pytest.mark.long
def test_regrouped_kernels(run_compare, options, status):
    process, change, _ = run_compare(history.UNFUSED, "--no-time", *options)
    assert (process.returncode, change["metrics"]["kernels"], change["ratio"]) == (
        status,
        [1, 2],
        None,
    )
    assert "[relu, tir_exp] -> [relu][tir_exp]" in process.stdout


@pytest.mark.long
def test_ir_diff_ignores_syntax_differences_between_releases(case_file):
    same = case_file(make_case_toml("nn.softmax(x)", "16, 64"))
    process = run_tvmbench("compare", "0.25.0", "0.27.0.post1", same, "--no-time", *ONE_VARIANT)
    assert process.stdout.endswith("1 variant compared: 0 regressed\n")
    process = run_tvmbench(
        "compare", "0.26.0", "0.27.0.post1", "-k", "padding/reflect", "--no-time", *ONE_VARIANT
    )
    assert "kernel reflect_pad: machine code changed" in process.stdout
    assert "first differs after LegalizeOps" in process.stdout
    assert sum(line.strip()[:2] in ("+ ", "- ") for line in process.stdout.splitlines()) == 2


@pytest.mark.long
def test_saved_results(case_file, tmp_path):
    cases, base, new = case_file(CASE), tmp_path / "base.json", tmp_path / "new.json"
    run_tvmbench("run", cases, *ONE_VARIANT, "--json", base, cwd=tmp_path)
    process = run_tvmbench("compare", base, base)
    assert (process.returncode, "the same build" in process.stdout) == (0, True)

    wrong = create_patched_tvm(tmp_path / "wrong", history.WRONG_VALUES)
    run_tvmbench("check", cases, *ONE_VARIANT, "--json", new, "--tvm", wrong)
    process = run_tvmbench("compare", base, new)
    assert (process.returncode, "broke: values" in process.stdout) == (1, True)
    assert "failed and now pass: values" in run_tvmbench("compare", new, base).stdout

    document = json.loads(base.read_text())
    document["machine"]["cpu"], document["cases"]["mine/it"] = "another", "edited"
    new.write_text(json.dumps(document))
    process = run_tvmbench("compare", base, new)
    assert "the machines differ" in process.stdout
    assert "so not compared: mine/it\n" in process.stdout
    new.write_text("[1, 2]")
    assert run_tvmbench("compare", base, new).returncode == 2


@pytest.mark.long
def test_production_settings_are_used_and_recorded(case_file, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tvm import relax\n"
        "def unfused(target): return relax.get_pipeline('default_build')\n"
        "def optimise(mod): return relax.get_pipeline('zero')(mod)\n"
    )

    def check(*options):
        arguments = case_file(CASE), "-k", "mine/it", *ONE_VARIANT, "--json", "out.json", *options
        process = run_tvmbench("check", *arguments, cwd=tmp_path)
        document = json.loads((tmp_path / "out.json").read_text())
        return process, document["settings"], document["results"][0]["metrics"]

    _, settings, metrics = check("--pipeline", "mine:unfused")
    assert (settings["pipeline"], metrics["kernels"]) == ("mine:unfused", 2)
    _, _, native = check("--pipeline", "mine:optimise")
    _, settings, generic = check("--target-config", '{"opt-level": 0}')
    assert (settings["target"], native["kernels"]) == ({"kind": "llvm", "opt-level": 0}, 1)
    assert native["code_hash"] != generic["code_hash"]
    for option, cause in [
        ("--pipeline=mine:absent", "absent"),
        ('--target-config={"mcpu": "x"}', "x"),
    ]:
        process, *_ = check(option)
        assert (process.returncode, cause in process.stderr) == (2, True)


@pytest.mark.alone
def test_schedule_slower_than_stock_gets_note(tmp_path):
    patch = """
from tvm import s_tir
from tvm.s_tir import dlight
def slow(self, function, target, tunable):
    schedule = s_tir.Schedule(function)
    rows, columns = schedule.get_loops(schedule.get_sblock("compute"))
    schedule.reorder(columns, rows)
    return schedule
dlight.cpu.GEMV.apply = slow
"""
    (tmp_path / "it.toml").write_text(make_case_toml("abs(x)", "1024, 1024"))
    tvm = create_patched_tvm(tmp_path / "tvm", patch)
    process = run_tvmbench(
        "run", "it.toml", "--tvm", tvm, "--fusion", "on", "--threads", "1", cwd=tmp_path
    )
    assert "NOTE it/it: dlight is slower than no schedule" in process.stdout


def test_pipeline_error_on_both_sides_is_unverified(case_file, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def broken(mod): raise RuntimeError('error in user pipeline')"
    )
    sides = "0.27.0.post1", "0.27.0.post1"
    process = run_tvmbench(
        "compare", *sides, case_file(CASE), "--pipeline", "mine:broken", cwd=tmp_path
    )
    assert (process.returncode, "error in user pipeline" in process.stdout) == (3, True)


@pytest.mark.alone
def test_compile_time_is_measured_per_build(run_compare):
    patch = """
from tvm.s_tir import dlight
dlight.cpu.GEMV.apply = lambda *_: sum(range(2 * 10**7)) and None
"""
    options = "--schedule", "dlight", "--fail-on", "compile_time", "--fail-above", "100"
    _, stock, dlight = run_compare(patch, *options, text=make_case_toml("abs(x)"))
    assert (stock["regressions"], dlight["regressions"]) == ([], ["compile_time"])
    assert dlight["same_as"]["schedule"] == "stock"


@pytest.mark.alone
def test_failed_explanation_keeps_the_slowdown(run_compare):
    process, change, _ = run_compare(
        history.SLOW + "\nimport tvm\ntvm.relax.Function.script = None"
    )
    assert (process.returncode, change["timing"], change["error"]) == (1, "slower", False)
    assert "IR diffs is not available" in change["explanation"]["ir_diff_error"]
