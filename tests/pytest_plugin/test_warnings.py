from support import make_case_toml

ONLY = "only = { fusion = 'on', schedule = 'stock', threads = 1 }"


def test_timing_emits_no_warning(pytester, monkeypatch):
    """The second case is an error during setup, before the benchmark fixture is called."""
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it turns pytest-benchmark off
    pytester.makepyfile(network="def build():\n    raise ValueError('invalid module')")
    failing = f"[failing]\ninputs.x = 'float32[4]'\nmodule = 'network.py:build'\n{ONLY}"
    pytester.makefile(".toml", cases=make_case_toml("exp(x)", extra=ONLY) + failing)
    run = pytester.runpytest_subprocess("cases.toml", "--tvm-time", "-W", "error")
    run.assert_outcomes(passed=1, errors=1)
    run.stdout.fnmatch_lines(["*invalid module*"])
    run.stdout.no_fnmatch_line("*Warning*")
