import json

import pytest
from support import make_case_toml, run_tvmbench
from support.history import (
    BUILD,
    SLOW,
    UNBUILDABLE,
    UNCHANGED,
    UNFUSED,
    UNIMPORTABLE,
    WRONG_VALUES,
    make_history,
    run_git,
)

from tvmbench.environments.commits import Commits
from tvmbench.environments.source_builds import CommitUnavailable


@pytest.mark.usefixtures("private_cache")
@pytest.mark.parametrize(
    ("patches", "options", "candidates"),
    [
        ([UNCHANGED, UNCHANGED, WRONG_VALUES, UNBUILDABLE, WRONG_VALUES, WRONG_VALUES], [], [2]),
        ([UNCHANGED, UNFUSED, UNIMPORTABLE, UNFUSED], ["--fail-on", "kernels"], [1]),
        pytest.param(
            [UNCHANGED, UNFUSED, SLOW, SLOW], ["--fail-above", "40"], [2], marks=pytest.mark.alone
        ),
        ([UNCHANGED, UNCHANGED, UNBUILDABLE, WRONG_VALUES], [], [2, 3]),
    ],
)
@pytest.mark.long
def test_bisect_finds_first_bad_commit(tmp_path, case_file, patches, options, candidates):
    commits = make_history(tmp_path / "tvm", patches)
    cases, saved = case_file(make_case_toml("exp(nn.relu(x))", "64, 256")), tmp_path / "out.json"
    repository_options = "--repo", tmp_path / "tvm", "--build", BUILD, "--json", saved
    variant = "--fusion", "on", "--schedule", "stock", "--threads", "1"
    process = run_tvmbench(
        "bisect", commits[0], "HEAD", cases, *repository_options, *variant, *options
    )
    assert process.returncode == (0 if len(candidates) == 1 else 3), process.stdout + process.stderr
    assert json.loads(saved.read_text())["candidates"] == [commits[index] for index in candidates]
    assert ("first bad: " if len(candidates) == 1 else "only a range") in process.stdout


@pytest.mark.long
def test_bisect_finds_first_bad_release(case_file):
    """0.26 cannot compile this, and 0.27 compiles it to two kernels."""
    extra = "params = [{ n = 6 }]\ndynamic = ['n']"
    cases = case_file(make_case_toml("exp(strided_slice(x, [0], [1], [-1], [2]))", "n, 4", extra))
    options = "--fusion", "on", "--schedule", "stock", "--fail-on", "kernels"
    process = run_tvmbench("bisect", "0.25.0.post1", "0.27.0rc0", cases, *options)
    assert process.stdout.endswith(
        "among these 3\n  TVM 0.26.0rc0\n  TVM 0.26.0\n  TVM 0.27.0rc0\n"
    )
    process = run_tvmbench("bisect", "0.25.0", "0.26.0", cases, *options[:4])
    assert process.stdout.endswith("first bad: TVM 0.26.0rc0\n")


@pytest.mark.usefixtures("private_cache")
@pytest.mark.long
def test_bisect_finds_fixing_commit(tmp_path, case_file):
    commits = make_history(tmp_path / "tvm", [WRONG_VALUES, WRONG_VALUES, UNCHANGED, UNCHANGED])
    repository_options = "--repo", tmp_path / "tvm", "--build", BUILD, "--fail-on", "checks"
    variant = "--fusion", "on", "--schedule", "stock", "--threads", "1"
    cases = case_file(make_case_toml("exp(nn.relu(x))"))
    process = run_tvmbench("bisect", commits[0], "HEAD", cases, *repository_options, *variant)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "bisecting: the fix of values" in process.stdout
    assert f"first good: {commits[2][:7]}" in process.stdout


def test_bisect_writes_json_without_a_regression(tmp_path, case_file):
    cases, saved = case_file(make_case_toml("exp(x)")), tmp_path / "out.json"
    saved.write_text('{"candidates": ["from an earlier run"]}')
    options = "--fusion", "on", "--schedule", "stock", "--threads", "1", "--fail-on", "checks"
    process = run_tvmbench("bisect", "0.26.0", "0.27.0.post1", cases, *options, "--json", saved)
    assert (process.returncode, "nothing to bisect" in process.stdout) == (3, True)
    document = json.loads(saved.read_text())
    assert (document["candidates"], document["case"], document["symptom"]) == ([], None, None)


def test_last_backport_is_newest_cherry_picked_commit(tmp_path):
    commits = make_history(repo := tmp_path / "tvm", [UNCHANGED, WRONG_VALUES, UNFUSED])
    run_git(repo, "checkout", "--detach", commits[0])
    run_git(repo, "cherry-pick", "-x", commits[1])
    assert Commits(repo).find_last_backport("HEAD", commits[2]) == commits[1]
    assert Commits(repo).find_last_backport(commits[0], commits[2]) is None


def test_commit_uses_only_wheel_with_its_hash(tmp_path):
    first, second = make_history(tmp_path / "tvm", [UNCHANGED, WRONG_VALUES])
    wheel = tmp_path / f"apache_tvm-0.28.dev3+g{first[:9]}-py3-none-any.whl"
    wheel.touch()
    commits = Commits(tmp_path / "tvm", wheels=tmp_path)
    assert commits.resolve_spec(first, print) == str(wheel)
    with pytest.raises(CommitUnavailable):
        commits.resolve_spec(second, print)
