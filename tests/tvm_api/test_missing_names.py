"""Values are still checked and timed when TVM names outside the core are missing."""

import copy

import pytest
from support import make_case_toml
from support.tvm_names import list_capability_names, list_core_names, make_hiding_tvm

from tvmbench.case.load import load_file
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.installs import find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.ipc.once import Once
from tvmbench.measuring.timing import SamplingBudget, Timings
from tvmbench.model.errors import Exit
from tvmbench.model.outcome import get_exit_status
from tvmbench.model.result import Status
from tvmbench.model.variant import select_variants

NAMES = list_capability_names()
# Each test costs about a second, so one test hides several names that are far apart in `NAMES`.
GROUP_COUNT = 32
NAME_GROUPS = [" ".join(NAMES[start::GROUP_COUNT]) for start in range(GROUP_COUNT)]
CASES = make_case_toml("nn.softmax(x)", name="passing") + make_case_toml(
    "negative(x)", name="failing"
)
(STOCK,) = select_variants(fusion=["on"], schedule=["stock"], threads=[1])


@pytest.fixture(scope="module")
def pristine_worker(tmp_path_factory):
    tvm, names_file = make_hiding_tvm(tmp_path_factory.mktemp("hiding"))
    with Worker(find_environment(str(tvm))) as worker:
        assert worker.installation
        yield worker, names_file


@pytest.fixture
def worker_without(pristine_worker, names):
    """A worker without the space-separated `names`. It is forked, since TVM starts slowly."""
    pristine, names_file = pristine_worker
    names_file.write_text(names)
    worker = copy.copy(pristine)
    with pristine._root.copy() as worker._root:
        worker._once = Once()
        yield worker


def test_name_lists_cover_the_source():
    assert {"BufferStore", "Schedule", "llvm_get_intrinsic_name", "compute"} <= set(NAMES)
    assert len([name for name in list_core_names() if not name.startswith("llvm_")]) < 60


@pytest.mark.parametrize("names", NAME_GROUPS)
def test_core_measures_without_names(worker_without, case_file, names):
    passing_case, failing_case = load_file(case_file(CASES))
    with CaseRun(worker_without, passing_case) as run:
        result = Timings().time_result(run, run.check(STOCK), SamplingBudget(1, 0))
    assert result.status in (Status.PASS, Status.UNVERIFIED), result
    assert "values" in result.checked
    assert (result.metrics["kernels"], result.metrics["copy_kernels"]) == (1, 0)
    assert result.seconds > 0
    with CaseRun(worker_without, failing_case) as run:
        result = run.check(STOCK)
    assert (result.failed, get_exit_status([result.outcome])) == (("values",), Exit.FAILED)


@pytest.mark.long
@pytest.mark.parametrize("names", NAMES)
def test_missing_name_is_not_reported_as_tvm_defect(worker_without, case_file, names):
    graph = "nn.softmax(nn.conv2d(x, w))"
    (case,) = load_file(
        case_file(make_case_toml(graph, "1, 8, 4, 4", "weights.w='float32[16,8,1,1]'"))
    )
    with CaseRun(worker_without, case) as run:
        for variant in select_variants(fusion=["off"], threads=[1]):
            result = run.check(variant)
            assert result.status in (Status.PASS, Status.UNVERIFIED), result
            assert result.status is Status.PASS or result.missing_capabilities
