"""Exit status 0 needs evidence for every gate, and saved results compare as live ones do."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from tvmbench.analysis.checks import apply_expectations
from tvmbench.analysis.saved_comparison import compare_saved
from tvmbench.case.load import load_table
from tvmbench.measuring.budget import Budget
from tvmbench.measuring.case_comparison import CaseMeasurement, ComparisonContext, ComparisonPlan
from tvmbench.measuring.identical_code import IdenticalCodePolicy, SamplePlan
from tvmbench.model.change import Policy
from tvmbench.model.errors import Exit
from tvmbench.model.messages import Installation
from tvmbench.model.outcome import get_exit_status
from tvmbench.model.result import EXECUTION_CHECKS, Fault, Finding, Result, Status
from tvmbench.model.saved import SavedRun
from tvmbench.model.variant import VARIANTS
from tvmbench.storage.result_files import load_run, save_results

TVM = Installation("0.26.0", None, "", 0, "", "", "", (), True)
HEADER = {
    "date": "2027-01-01T00:00:00+00:00",
    "tvm": {"version": "0.26.0", "commit": None, "build_hash": "a"},
    "machine": {"cpu": "x", "cores": 2},
    "settings": {},
}


@dataclass(frozen=True)
class Observation:
    """What happened to one variant on one side. `absent` is a check that leaves no record."""

    state: str
    bounds: str
    values: str
    mismatch_count: int
    copy_kernels: int | None
    code_hash: str

    @property
    def is_verified(self):
        has_checks = {self.bounds, self.values} <= {"passed"}
        return self.state == "ran" and has_checks and self.copy_kernels == 0


def make_biased_strategy(first, *others):
    return st.sampled_from([first] * 2 * len(others) + list(others))


observations = st.builds(
    Observation,
    state=make_biased_strategy(
        "ran", "skipped", "error", "compile raised", "compile crashed", "run crashed"
    ),
    bounds=make_biased_strategy("passed", "failed", "unverified", "absent"),
    values=make_biased_strategy("passed", "failed", "unverified", "absent"),
    mismatch_count=st.sampled_from([1, 96]),
    copy_kernels=make_biased_strategy(0, 1, None),
    code_hash=st.sampled_from("ab"),
)


def make_result(case, variant, observation, is_compile_only):
    waived = EXECUTION_CHECKS if is_compile_only else ()
    result = Result(case.id, variant, Status.SKIP, ("compile",), waived=waived)
    if observation.state in ("skipped", "error"):
        status = Status.SKIP if observation.state == "skipped" else Status.ERROR
        return replace(result, status=status, checked=(), reason=observation.state)
    if observation.state != "ran":
        check, manner = observation.state.split()
        finding = Finding(check, manner, kind=Fault.RAISED if manner == "raised" else Fault.CRASH)
        return apply_expectations(
            case, replace(result, checked=("compile", check), findings=(finding,)), TVM
        )
    states = {"bounds": observation.bounds, "values": observation.values}
    if is_compile_only:
        states["values"] = "unverified"
    messages = {"bounds": "reads", "values": f"{observation.mismatch_count} of 96 elements differ"}
    metrics = {"code_hash": observation.code_hash, "copy_kernels": observation.copy_kernels}
    result = replace(
        result,
        checked=("compile", *(name for name in states if states[name] in ("passed", "failed"))),
        findings=tuple(Finding(n, messages[n]) for n in states if states[n] == "failed"),
        unverified=tuple(name for name in states if states[name] == "unverified"),
        metrics={name: value for name, value in metrics.items() if value is not None},
        program=f"{variant.id}-{observation.code_hash}",
    )
    return apply_expectations(case, result, TVM)


def compare_live(case, results, plan):
    """Run the live comparison on finished results. They have no `run` check, so none is timed."""
    context = ComparisonContext(
        plan, Budget(0), IdenticalCodePolicy(None), SamplePlan([case], False), False, False
    )
    run = SimpleNamespace(case=case)
    return CaseMeasurement(context, (run, run)).compare(*results).changes


def compare_through_files(case, results, plan, directory):
    runs = []
    for side in results:
        save_results(directory / "run.json", SavedRun(HEADER, {case.id: "digest"}, side))
        runs.append(load_run(directory / "run.json"))
    return compare_saved(*runs, [case.id], VARIANTS, {}, plan.effective_policy)[0]


def is_acceptable(base, new, is_compile_only):
    """The specification, in terms of the observations: the new side is verified, or is no worse."""
    if is_compile_only:
        base, new = (replace(side, values="passed") for side in (base, new))
    if new.state == "skipped":
        return base.state == "skipped"
    if "error" in (base.state, new.state):
        return False
    if new.is_verified:
        return True
    if base.state == "skipped":
        return False
    if new.state != "ran":
        return base.state == new.state or (base.state, new.state) == (
            "compile crashed",
            "compile raised",
        )
    has_shared_stray_access = base.bounds == new.bounds == "failed"
    is_undefined = base.bounds == "failed" and base.code_hash == new.code_hash
    is_no_worse = {
        "bounds": has_shared_stray_access,
        "values": is_undefined
        or (base.values == "failed" and new.mismatch_count <= base.mismatch_count),
    }
    for name, is_excused in is_no_worse.items():
        state = getattr(new, name)
        is_prevented = state == "absent" and "failed" in (new.bounds, new.values)
        if not (state == "passed" or is_prevented or (state == "failed" and is_excused)):
            return False
    if base.state != "ran":
        return new.copy_kernels is not None
    return None not in (base.copy_kernels, new.copy_kernels) and (
        new.copy_kernels <= base.copy_kernels
    )


@seed(24)
@settings(max_examples=1000, deadline=None, database=None, phases=[Phase.generate])
@given(st.lists(st.tuples(observations, observations), min_size=1, max_size=2), st.booleans())
def test_exit_zero_implies_evidence_and_saved_agrees_with_live(
    tmp_path_factory, pairs, is_compile_only
):
    directory = tmp_path_factory.getbasetemp()
    table = {"inputs": {"x": "float32[96]"}, "graph": "exp(x)"}
    case = load_table(directory / "case.toml", "exp", table)
    results = [
        [make_result(case, VARIANTS[i], item, is_compile_only) for i, item in enumerate(side)]
        for side in zip(*pairs, strict=True)
    ]
    plan = ComparisonPlan(Policy(), measures=(), explain=False)

    live = [change.outcome for change in compare_live(case, results, plan)]
    saved = [change.outcome for change in compare_through_files(case, results, plan, directory)]

    assert saved == live
    if get_exit_status(live) is Exit.OK:
        assert all(is_acceptable(*pair, is_compile_only) for pair in pairs)
    if all(side.is_verified for pair in pairs for side in pair):
        assert get_exit_status(live) is Exit.OK
    if get_exit_status(result.outcome for result in results[1]) is Exit.OK:
        ran = [new for _, new in pairs if new.state != "skipped"]
        checked = [replace(new, values="passed") for new in ran] if is_compile_only else ran
        assert ran
        assert all(new.is_verified for new in checked)
