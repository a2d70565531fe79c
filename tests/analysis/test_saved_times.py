"""What two saved runs can say of the runtime, from the times of identical code."""

from dataclasses import replace

import pytest

from tvmbench.analysis.saved_comparison import compare_saved, compute_unpaired_ratio
from tvmbench.model.change import Policy
from tvmbench.model.outcome import get_exit_status
from tvmbench.model.result import CHECKS, Finding, Result, Status, Timing
from tvmbench.model.saved import SavedRun
from tvmbench.model.variant import VARIANTS, Schedule

METRICS = {"code_hash": "a", "code_size": 9, "kernels": 1, "copy_kernels": 0}


def make_run(build_hash, microseconds, cpu="x", metrics=METRICS):
    """Make a run with a time for one thread and for two."""
    results = [
        Result("case", variant, Status.PASS, CHECKS, metrics=metrics, timing=timing)
        for variant, time in zip(VARIANTS, microseconds, strict=False)
        for timing in [Timing(tuple(time * 1e-6 * factor for factor in (1, 1.02, 1.3)), 1)]
    ]
    header = {"tvm": {"build_hash": build_hash}, "machine": {"cpu": cpu, "cores": 2}}
    return SavedRun(header | {"settings": {}}, {"case": "digest"}, results)


def get_status(base, new, **policy):
    changes, _ = compare_saved(base, new, ["case"], VARIANTS, {}, Policy(**policy))
    return get_exit_status(change.outcome for change in changes)


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        pytest.param([100, 50], [110, 55], 0, id="drift"),
        pytest.param([100, 50], [130, 40], 0, id="noise in both directions"),
        pytest.param([100, 50], [200, 100], 3, id="slower runtime"),
        pytest.param([100, 50], [100, 100], 3, id="lost thread pool"),
        pytest.param([100, 50], [20, 100], 3, id="a gain does not excuse a loss"),
        pytest.param([1], [13], 3, id="short program"),
        pytest.param([0.5], [0.8], 0, id="under half a microsecond"),
    ],
)
def test_identical_code_that_slowed_on_another_build_is_undecided(before, after, status):
    assert get_status(make_run("a", before), make_run("b", after)) == status
    assert get_status(make_run("a", before), make_run("a", after)) == 0


def test_times_from_different_machines_verify_no_runtime():
    base, new = make_run("a", [100]), make_run("b", [100], cpu="y")
    assert (get_status(base, new), get_status(base, new, waived=("time",))) == (3, 0)


def test_hash_of_no_code_is_no_evidence():
    run = make_run("a", [100], metrics=METRICS | {"code_size": 0})
    assert get_status(run, run) == get_status(run, run, waived=("time",)) == 3


@pytest.mark.parametrize("gate", ["compile_time", "temp_bytes"])
def test_gate_that_the_files_cannot_answer_is_unverified(gate):
    run = make_run("a", [100])
    assert get_status(run, run, fail_on=(gate,)) == 3


@pytest.mark.parametrize(("findings", "status"), [((), 3), ((Finding("values", "wrong"),), 1)])
def test_differently_tuned_runs_still_compare_checks(findings, status):
    base, new = make_run("a", [100]), make_run("a", [100])
    tuned = replace(base.results[0], variant=replace(VARIANTS[0], schedule=Schedule.TUNED))
    base.results.append(tuned)
    new.results.append(replace(tuned, findings=findings))
    new.header["settings"]["tuning"] = "other records"
    assert get_status(base, new) == status


@pytest.mark.parametrize(
    ("new", "drift", "identical", "verdict"),
    [
        ([2, 2.1], 1, False, "slower"),
        ([2, 2.1], 1.7, False, "inconclusive"),
        ([1.1, 1.2], 1, False, "inconclusive"),
        ([1.1, 1.2], 1, True, "same"),
    ],
)
def test_saved_times_show_only_large_changes(new, drift, identical, verdict):
    assert compute_unpaired_ratio([1, 1.1], new, drift, identical).verdict == verdict
