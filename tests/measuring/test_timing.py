from support import make_case_toml

from tvmbench.measuring.timing import SamplingBudget


def test_fast_program_gets_min_samples_beyond_default_process_count(check):
    (result,) = check(make_case_toml("exp(x)"), sampling_budget=SamplingBudget(min_samples=20))
    assert len(result.timing.samples) == 21
