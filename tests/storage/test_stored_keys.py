"""The keys and enum values of stored files do not change.

The files in `golden/` give a value to every stored field. If a test fails after a field was
renamed, give the field `metadata={"alias": OLD_NAME}`. Edit a golden file only to add a key.
"""

import dataclasses
import json
from pathlib import Path

import pytest
from pydantic import TypeAdapter
from support import make_case_toml

from tvmbench.case.load import load_file
from tvmbench.measuring.case_comparison import CaseComparison
from tvmbench.measuring.suite_run import CaseResults
from tvmbench.model.change import Cause, CauseKind, Verdict
from tvmbench.model.errors import UsageError
from tvmbench.model.messages import Installation
from tvmbench.model.outcome import Outcome
from tvmbench.model.result import METRICS, Fault, Role, Status
from tvmbench.model.variant import Fusion, Schedule, Target
from tvmbench.storage.journal import Journal
from tvmbench.storage.paired_log import FILE_NAME, Anchor, PairedLog, Point
from tvmbench.storage.result_files import load_results, save_results, strip_local_paths

GOLDEN = Path(__file__).with_name("golden")
ENUM_VALUES = {
    CauseKind: {"check", "error", "metric", "kernel", "runtime", "compile_time", "memory"},
    Fault: {"raised", "crash", "hang", "wrong type", "nondeterministic"},
    Fusion: {"on", "off", "plain"},
    Outcome: {"passed", "failed", "unverified"},
    Role: {"compute", "copy", "layout", "handover"},
    Schedule: {"stock", "dlight", "tuned"},
    Status: {"pass", "fail", "known", "compiled", "unverified", "skip", "error"},
    Target: {"cpu", "cuda"},
    Verdict: {"slower", "faster", "same", "inconclusive"},
}


def read_json_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines() if line]


@pytest.mark.parametrize("name", ["run.json", "comparison.json"])
def test_result_file_round_trips(tmp_path, name):
    expected = json.loads((GOLDEN / name).read_text())
    causes = TypeAdapter(list[Cause]).validate_python(expected.get("causes", []))
    save_results(tmp_path / name, load_results(GOLDEN / name), causes)
    assert json.loads((tmp_path / name).read_text()) == expected


@pytest.mark.usefixtures("private_cache")
@pytest.mark.parametrize(
    ("name", "outcome_type"),
    [("run_journal.jsonl", CaseResults), ("comparison_journal.jsonl", CaseComparison)],
)
def test_journal_entry_round_trips(tmp_path, case_file, name, outcome_type):
    ((_, expected),) = read_json_lines(GOLDEN / name)
    outcome = TypeAdapter(outcome_type).validate_python(expected)
    cases = load_file(case_file(make_case_toml("x")))

    def run_and_interrupt(outcomes):
        with pytest.raises(KeyboardInterrupt), Journal(outcome_type, print) as journal:  # noqa: PT012
            actual = list(journal.iter_outcomes("key", cases, lambda _: iter(outcomes), bool))
            raise KeyboardInterrupt
        return actual

    run_and_interrupt([outcome])
    (file,) = tmp_path.glob("cache/unfinished/*.jsonl")
    assert [entry for _, entry in read_json_lines(file)] == [expected]
    assert run_and_interrupt([]) == [outcome], "the stored outcome is not recomputed"


def test_paired_log_round_trips(tmp_path):
    anchor, point = expected = read_json_lines(GOLDEN / "paired.jsonl")
    golden_log, new_log = PairedLog(GOLDEN), PairedLog(tmp_path)
    records = [
        *golden_log.list_anchors(anchor["series"], anchor["processor"]),
        golden_log.get_point(point["series"], point["program"]),
    ]
    assert list(map(type, records)) == [Anchor, Point]
    for record in records:
        new_log.add(record)
    assert read_json_lines(tmp_path / FILE_NAME) == expected


@pytest.mark.parametrize("enum", ENUM_VALUES)
def test_enum_values_are_stable(enum):
    assert {member.value for member in enum} == ENUM_VALUES[enum]


def test_metric_names_are_stable():
    assert list(METRICS) == json.loads((GOLDEN / "metrics.json").read_text())


def test_installation_fields_are_stable():
    """They are the keys of `tvm`, together with `build_hash`."""
    fields = {field.name: None for field in dataclasses.fields(Installation)}
    expected = json.loads((GOLDEN / "run.json").read_text())["tvm"]
    assert {*strip_local_paths(fields), "build_hash"} == expected.keys()


def test_invalid_value_is_reported_with_its_key_path(tmp_path):
    document = json.loads((GOLDEN / "run.json").read_text())
    document["results"][0]["status"] = "green"
    (tmp_path / "run.json").write_text(json.dumps(document))
    with pytest.raises(UsageError, match=r"results\.0\.status: Input should be 'pass'"):
        load_results(tmp_path / "run.json")
