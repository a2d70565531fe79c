from dataclasses import replace

from support import make_case_toml

from tvmbench.analysis.pass_times import find_candidate_passes, find_outliers
from tvmbench.case.load import load_file
from tvmbench.checking.case_run import CaseRun
from tvmbench.model.variant import select_variants


def test_only_passes_of_tvm_are_reported_as_slower(worker, case_file):
    (case,) = load_file(case_file(make_case_toml("flatten(nn.softmax(x))")))
    (variant,) = select_variants(target=["cpu"], fusion=["on"], schedule=["tuned"], threads=[1])
    with CaseRun(worker, case) as run:
        base = run.builds.get_build(variant).cost
    new = replace(base, stages=dict.fromkeys(base.stages, 100 * base.seconds))
    own_passes = {"tvmbench.reshape_view", "tvmbench.ScheduleKernels", "tvmbench.fold_weights"}
    assert own_passes < set(base.stages)

    outlying_passes = [
        name for name, *_ in find_outliers([(base, base), (base, base), (base, new)])
    ]
    for reported in (find_candidate_passes([(base, new)]), outlying_passes):
        assert "FuseTIR" in reported
        assert not [name for name in reported if name.startswith("tvmbench")]
