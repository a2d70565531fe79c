"""`import` on pasted reports, with the static and the dynamic importer."""

import contextlib
import functools
import tomllib

import numpy as np
import pytest
from authoring.reports import ALL_RELEASES, REPORTS
from support import run_tvmbench

from tvmbench.authoring import case_serializer
from tvmbench.authoring.script_import.dynamic_import import Importer
from tvmbench.authoring.script_import.issue_code_extraction import extract_code
from tvmbench.authoring.script_import.static_import import read_report
from tvmbench.case.load import load_file, load_table
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.installs import find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.model.errors import InvalidCase
from tvmbench.model.variant import select_variants

STATIC_REPORTS = [name for name, report in REPORTS.items() if not report.needs_run]
SLOW = "target", "torch_script"
FUSED = select_variants(fusion=["on"], schedule=["stock"], threads=[1])


def import_dynamically(worker, text, directory):
    """Import in this process, and return the importer and its tables."""
    importer = Importer(worker, extract_code(text).restore_decorators(), directory, "bug.toml")
    return importer, importer.import_cases()


@pytest.fixture(scope="module")
def import_report(worker, tmp_path_factory):
    """A function that imports one of `REPORTS` dynamically, and caches the result."""
    directory = tmp_path_factory.mktemp("reports")
    return functools.cache(lambda name: import_dynamically(worker, REPORTS[name].text, directory))


def assert_expected_result(worker, report, case):
    with CaseRun(worker, case) as run:
        result = run.check(*case.filter_variants(FUSED))
    is_affected = report.failed_check and worker.installation.version in report.releases
    assert result.status != "error", result.reason
    assert result.failed == ((report.failed_check,) if is_affected else ())
    assert report.kernels in (None, result.metrics.get("kernels"))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n in SLOW)) for n in REPORTS]
)
def test_dynamic_import_reproduces_report(worker, import_report, name):
    importer, imported = import_report(name)
    (table,) = imported.tables.values()
    assert REPORTS[name].form in table
    assert REPORTS[name].case_fragment in case_serializer.format_toml(imported.tables)
    case = load_table(
        importer.directory / "bug.toml", "main", case_serializer.normalize_table(table)
    )
    assert_expected_result(worker, REPORTS[name], case)


@pytest.mark.parametrize("name", STATIC_REPORTS)
def test_static_import_matches_dynamic_import(worker, import_report, name, tmp_path):
    table = case_serializer.normalize_table(read_report(REPORTS[name].text).table)
    importer, imported = import_report(name)
    static_case = load_table(tmp_path / "bug.toml", "main", table)
    dynamic_case = load_table(
        tmp_path / "bug.toml", "main", case_serializer.normalize_table(imported.tables["main"])
    )
    for key in ("inputs", "passes", "config", "target", "attrs"):
        assert getattr(static_case, key) == getattr(dynamic_case, key)
    with CaseRun(worker, static_case) as run:
        built = run.oracle.sources.get_process(worker).call.compute_fingerprint()
    assert built == importer.capture.programs[0].fingerprint


@pytest.mark.long
def test_imported_cases_reproduce_reports_on_older_releases(tmp_path):
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Worker(find_environment(item))) for item in ALL_RELEASES[:2]]
        for name, report in REPORTS.items():
            (file := tmp_path / f"{name}.md").write_text(report.text)
            completed_process = run_tvmbench("import", file, *["--run"] * report.needs_run)
            assert completed_process.returncode == 0, completed_process.stderr
            assert ("running the code" in completed_process.stderr) == report.needs_run
            for worker in workers:
                assert_expected_result(worker, report, *load_file(file.with_suffix(".toml")))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "for item in range(2):\n    Module = relax.transform.FuseTIR()(Module)",
            "whether FuseTIR",
        ),
        ("mod = relax.transform.BindParams('main', weights)(Module)", "arguments of BindParams"),
        ("mod = make_pass()(Module)", "what make_pass"),
        ("passes = [relax.transform.ToMixedPrecision()]", "where ToMixedPrecision"),
        ("tvm.compile(Module, 'metal')", "metal"),
        ("vm['main'](tvm.nd.array(np.load('x.npy')))", "the values of x"),
        ("def run(a):\n    vm['main'](a)\nrun(np.array([np.nan]))", "the values of x"),
        ("for item in ['cuda']:\n    tvm.compile(Module, item)", "the target"),
        ("x = np.zeros((2, 3))\nx[1] = np.nan\nvm['main'](x)", "the values of x"),
        ("x = np.ones((2, 3))\nx *= 1e30\nvm['main'](x)", "the values of x"),
        ("x = np.ones((2, 3))\nx.fill(7)\nvm['main'](x)", "the values of x"),
        ("x = tvm.nd.array(x)\nvm['main'](x)", "the values of x"),
        ("vm['main'](np.ones((2, 3)))\nvm['main'](np.zeros((2, 3)))", "which of its calls"),
        ("mod = own_pass(Module)\ntvm.compile(mod, 'llvm')", "what own_pass does"),
        ("tvm.compile(Module.with_attr('a', 1), 'llvm')", "what Module.with_attr does"),
        (
            "with PassContext(3):\n    tvm.compile(Module)\nwith PassContext(0):\n    pass",
            "which of its PassContexts",
        ),
        (
            "with PassContext(3):\n    tvm.compile(Module)\ntvm.compile(Module)",
            "which of its PassContexts",
        ),
        (
            "a = relax.transform.Normalize()(Module)\nb = relax.transform.LambdaLift()(Module)",
            "several programs",
        ),
        (
            "mod = relax.get_default_pipeline(target)(Module)\nrelax.transform.Normalize()(mod)",
            "cannot express the lowering",
        ),
    ],
)
def test_static_import_rejects_ambiguous_code(code, message):
    text = REPORTS["shapes"].text.replace("return y\n", f"return y\n{code}\n")
    with pytest.raises(InvalidCase, match=f"{message}.*import --run"):
        read_report(text)


def make_report(code):
    return REPORTS["shapes"].text.replace("y\n\n", f"y\n{code}")


def test_dynamic_import_translates_constants_and_symbolic_sizes(worker, tmp_path):
    code = """
x = relax.Var("x.1", relax.TensorType([tvm.tirx.Var("n", "int64"), 300], "float32"))
bias, builder = relax.const(np.arange(300, dtype="float32")), relax.BlockBuilder()
with builder.function("main", [x]):
    y = (x + bias) * bias - relax.const(np.array([2], "float32"))
    builder.emit_func_output(relax.op.maximum(y, relax.const(-np.inf, "float32")))
vm = relax.VirtualMachine(tvm.compile(builder.get(), "llvm"), dev)
vm["main"](tvm.runtime.tensor(np.ones((2, 300), "float32")))
"""
    importer, imported = import_dynamically(worker, code, tmp_path)
    table = imported.tables["main"]
    bias, offset = table["weights"].values()
    assert (table["params"], offset["values"]) == ([{"n": 2}], [2])
    assert "const(-inf, 'float32')" in table["graph"]
    np.testing.assert_array_equal(np.load(importer.directory / bias["file"]), np.arange(300))


def test_static_import_tracks_reassigned_variables():
    code = """
target = "cuda"
target = tvm.target.Target(target)
x = np.full((2, 3), 5)
x = tvm.nd.array(x)
vm = relax.VirtualMachine(tvm.compile(Module, target), dev)
vm["main"](x)
x = np.zeros((2, 3))
"""
    table = read_report(make_report(code)).table
    assert (table["target"], table["inputs"]["x"]["range"]) == ({"kind": "cuda"}, [5, 5])


@pytest.mark.parametrize(
    "vm_definition", ["", "vm = relax.VirtualMachine(tvm.compile(Module), dev)"]
)
def test_dynamic_import_writes_case_per_distinct_call(worker, tmp_path, vm_definition):
    code = f"{vm_definition}\nfor item in (1, 2, 1): vm['main'](np.full((1, 3), item, 'float32'))"
    _, imported = import_dynamically(worker, make_report(code), tmp_path)
    assert [set(table["inputs"]["x"]["values"]) for table in imported.tables.values()] == [{1}, {2}]


def test_dynamic_import_reports_error_after_first_call(worker, tmp_path):
    code = """
relax.VirtualMachine(tvm.compile(Module), dev)["main"](np.ones((1, 3), "float32"))
tvm.compile(relax.transform.NoSuchPass()(Module))
"""
    _, imported = import_dynamically(worker, make_report(code), tmp_path)
    assert ["NoSuchPass" in fault for fault in imported.faults] == [True]


def test_dynamic_import_copies_imported_modules(worker, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/__init__.py").touch()
    (tmp_path / "lib/passes.py").write_text("import os, depth")
    (tmp_path / "depth.py").touch()
    code = """
from lib import passes
tvm.compile(tvm.transform.module_pass(lambda mod, _: mod, opt_level=0)(Module))
"""
    text = extract_code(make_report(code)).restore_decorators()
    imported = Importer(worker, text, tmp_path, "[Bug] 1.toml").import_cases()
    assert {file.name for file in imported.files} == {
        *("[Bug] 1_code.py", "[Bug] 1_functions.py", "__init__.py", "passes.py", "depth.py")
    }


def test_dynamic_import_rejects_script_if_module_statement_fails(worker, tmp_path):
    code = "mod = relax.transform.NoSuchPass()(Module)\ntvm.compile(Module, 'llvm')"
    _, imported = import_dynamically(worker, make_report(code), tmp_path)
    assert (imported.tables, "NoSuchPass" in imported.faults[0]) == ({}, True)


def test_dynamic_import_captures_crashing_pass(worker, tmp_path):
    code = """
@tvm.transform.module_pass(opt_level=0)
def crash(mod, _):
    __import__("os").abort()
tvm.compile(crash(Module), {"kind": "llvm", "mcpu": "x86-64"})
"""
    _, imported = import_dynamically(worker, make_report(code), tmp_path)
    assert imported.tables["main"]["target"]["mcpu"] == "x86-64"


def test_dynamic_import_uses_temporary_directory_and_timeout(tmp_path):
    (file := tmp_path / "bug.py").write_text("open('left.txt', 'w')\nwhile True: pass")
    completed_process = run_tvmbench("import", file, "--run", "--timeout", "2", cwd=tmp_path)
    assert (completed_process.returncode, "did not finish in 2 s" in completed_process.stderr) == (
        2,
        True,
    )
    assert [item.name for item in tmp_path.iterdir()] == ["bug.py"]


@pytest.mark.long
def test_dynamic_import_falls_back_to_older_release(tmp_path):
    code = "from tvm.relax import Id\nmod = Module.with_attr('name', Id.__name__)\ntvm.compile(mod)"
    (file := tmp_path / "bug.md").write_text(make_report(code))
    completed_process = run_tvmbench("import", file, "--run")
    assert "by running it on TVM 0.25.0" in completed_process.stdout, completed_process.stderr
    assert "main" in tomllib.loads(file.with_suffix(".toml").read_text())
