"""Paired timing in histories whose commits repeat each kernel's work a known number of times."""

import json
import shutil

import pytest
from support import history, make_case_toml, slowdowns
from support.asv_project import (
    ONE_VARIANT,
    make_project,
    read_stored_values,
    run_asv,
    update_configuration,
)

from tvmbench.storage.paired_log import FILE_NAME, PairedLog, Point

CASE = make_case_toml("nn.relu(multiply(x, x))", "64, 64", ONE_VARIANT)
TIME = "--bench", "it.track_time"
CANNOT_COMPILE = (
    "import tvm\ndef _fail(*a, **k): raise RuntimeError('no')\ntvm.tirx.build = _fail\n"
)

pytestmark = [pytest.mark.usefixtures("private_cache"), pytest.mark.alone]


class Project:
    def __init__(self, directory, patches, cases=CASE):
        self.directory = make_project(directory, cases)
        self.commits = history.make_history(directory / "tvm", patches)
        self.set_build_command(history.BUILD)
        self.results = directory / ".asv/results-clone"

    def set_build_command(self, build):
        file = self.directory / "asv.clone.json"
        self.options = update_configuration(file, repo="tvm", tvmbench={"build": build})

    def run_asv(self, *arguments, expected_status=0):
        return run_asv(self.directory, *arguments, *self.options, expected_status=expected_status)

    def measure(self, *indices, options=TIME):
        file = self.directory / "order"
        file.write_text("\n".join(self.commits[index] for index in indices))
        return self.run_asv("run", f"HASHFILE:{file}", *options)

    def get_result_file(self, index):
        return next(self.results.glob(f"*/{self.commits[index][:8]}-*"))

    def get_value(self, index, quantity="time"):
        values = read_stored_values(self.get_result_file(index), f"mine.it.track_{quantity}")
        return values["cpu on stock 1"]

    @property
    def log(self):
        return next(self.results.glob(f"*/{FILE_NAME}"))

    def list_regressions(self):
        """Return the index of the commit of each step on ASV's regressions page."""
        self.run_asv("publish")
        site = self.directory / "reports/asv-clone"
        hashes = json.loads((site / "index.json").read_text())["revision_to_hash"]
        rows = json.loads((site / "regressions.json").read_text())["regressions"]
        return [self.commits.index(hashes[str(jump[1])]) for row in rows for jump in row[-1]]


def test_small_step_is_located_and_other_commits_are_flat_in_any_order(tmp_path):
    before, after = history.make_repeat_patch(100), history.make_repeat_patch(106)
    project = Project(tmp_path, [before, before + "# edited", after])
    output = project.measure(2, 0, 1)
    times = list(map(project.get_value, range(3)))
    assert times[0] == times[1] < times[2]
    assert times[2] / times[1] == pytest.approx(1.06, abs=0.02)
    assert project.log.read_text().count('"pairs"') == 2, "identical programs are timed once"

    assert len(output.splitlines()) < 40
    assert "n/a" not in output
    (step,) = [line for line in output.splitlines() if line.startswith("  slower")]
    assert f"at {project.commits[2][:10]}" in step
    assert project.list_regressions() == [2]
    table = project.run_asv("compare", *project.commits[1:3])
    assert [line[:3] for line in table.splitlines() if "track_time" in line] == ["| +"]
    assert project.commits[2][:8] in project.run_asv("find", "HEAD", TIME[1]).splitlines()[-1]


@pytest.mark.long
def test_unpaired_history_continues_without_a_step_in_another_checkout(tmp_path):
    (tmp_path / "old").mkdir()
    project = Project(
        tmp_path / "old",
        [
            history.make_repeat_patch(100),
            history.make_repeat_patch(100) + "# edited",
            history.make_repeat_patch(110),
        ],
    )
    project.measure(0)
    project.log.unlink()  # format 1 has no paired log
    unpaired_time = project.get_value(0)
    project.get_result_file(0).write_text(
        project.get_result_file(0).read_text().replace(repr(unpaired_time), repr(3 * unpaired_time))
    )

    project.directory = shutil.move(project.directory, tmp_path / "new")
    project.results = project.directory / ".asv/results-clone"
    project.set_build_command(history.BUILD)
    project.measure(1, 2)
    assert project.get_value(1) == project.get_value(0) == 3 * unpaired_time
    assert project.get_value(2) / project.get_value(1) == pytest.approx(1.1, abs=0.03)
    assert project.list_regressions() == [2]


@pytest.mark.long
def test_unbuildable_anchor_is_replaced_by_nearest_commit(tmp_path):
    patches = [history.make_repeat_patch(n) for n in (100, 120, 132)]
    project = Project(tmp_path, [CANNOT_COMPILE, patches[0] + "# lost", *patches[1:]])
    project.run_asv("run", f"{project.commits[0]}^!", *TIME, expected_status=2)
    project.measure(1, 2)
    project.set_build_command(f"! grep -q lost patch.py && {history.BUILD}")
    project.measure(3)
    assert project.get_value(3) / project.get_value(2) == pytest.approx(1.1, abs=0.03)
    assert json.loads(project.log.read_text().splitlines()[-1])["anchor"] == project.commits[2]


@pytest.mark.long
def test_next_run_fills_gap(tmp_path):
    project = Project(tmp_path, [history.make_repeat_patch(100), history.make_repeat_patch(110)])
    project.measure(0, 1)
    last_point = json.loads(project.log.read_text().splitlines()[-1])
    PairedLog(project.log.parent).add(Point(**last_point | {"seconds": None, "pairs": ()}))
    output = project.run_asv("run", "NEW", *TIME)
    assert f"For apache-tvm commit {project.commits[1][:8]}" in output
    assert project.commits[0][:8] not in output
    assert not PairedLog(project.log.parent).gaps


@pytest.mark.long
def test_commit_is_retimed_after_its_results_are_deleted(tmp_path):
    project = Project(tmp_path, [history.make_repeat_patch(100), history.make_repeat_patch(120)])
    project.measure(0, 1)
    project.measure(1)
    record_count = project.log.read_text().count('"series"')
    project.get_result_file(1).unlink()
    project.measure(1)
    assert (record_count, project.log.read_text().count('"series"')) == (3, 4)


@pytest.mark.long
def test_commit_with_same_build_inputs_reuses_results(tmp_path):
    project = Project(tmp_path, [history.UNCHANGED] * 2)
    project.measure(0, 1, options=())
    for name in ("time", "compile_time", "kernels"):
        assert project.get_value(0, name) == project.get_value(1, name) > 0


@pytest.mark.long
def test_changed_runtime_is_timed_only_if_a_probe_changes(tmp_path):
    names = "a", "b", "c", "d", "it"  # the first four are always timed, to validate the probes
    cases = "".join(make_case_toml("abs(x)", "512, 512", ONE_VARIANT, name=name) for name in names)
    slow_runtime = slowdowns.make_slow_builtin_patch("alloc_storage", 1e-4)
    project = Project(tmp_path, [history.UNCHANGED, "# another", slow_runtime], cases)
    project.set_build_command(f"{history.BUILD} --own-runtime")
    project.measure(0, 1, 2, options=("--bench", "track_time"))
    assert project.get_value(0) == project.get_value(1) < project.get_value(2) / 1.2
    points = map(json.loads, project.log.read_text().split("\n")[1:])
    case_points = [
        point for point in points if "it.track" in point["series"] and "program" in point
    ]
    assert [point["anchor"] for point in case_points] == [None, None, project.commits[0]]


@pytest.mark.long
def test_paired_compile_time_is_flat_until_a_step(tmp_path):
    patches = [
        slowdowns.make_slow_pass_patch("FuseTIR", seconds) for seconds in ("0", "0.0", "0.02")
    ]
    project = Project(tmp_path, patches, CASE + "tags = ['compile_time']")
    project.measure(2, 0, 1, options=("--bench", "it.track_compile_time"))
    times = [project.get_value(index, "compile_time") for index in range(3)]
    assert times[0] == times[1] < times[2]
    assert project.list_regressions() == [2]
