"""Files that released versions of tvmbench wrote still open, with all their data.

Each directory in `releases/` is named for the commit that wrote its files, from `cases/`. 82b9ad7
had no `paired.jsonl` and no `import --run`. `tests/asv/` tests that stored histories continue.
"""

import json
import shutil
from pathlib import Path

import pytest
from pydantic import TypeAdapter
from support import run_tvmbench

from tvmbench.case.load import load_cases
from tvmbench.measuring.case_comparison import CaseComparison
from tvmbench.measuring.suite_run import CaseResults
from tvmbench.model.change import Cause
from tvmbench.storage.paired_log import FILE_NAME, PairedLog
from tvmbench.storage.result_files import load_results, load_run, save_results, strip_local_paths

RELEASES = Path(__file__).with_name("releases")


@pytest.fixture(params=["82b9ad7", "fe55c80"])
def release(request):
    return RELEASES / request.param


def assert_contains(actual, expected, path=""):
    """Assert that the JSON values are equal, except that objects in `actual` may have more keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    else:
        assert actual == expected, path


@pytest.mark.parametrize("name", ["run.json", "comparison.json"])
def test_result_file_loads_without_loss(release, tmp_path, name):
    # 82b9ad7 stored TVM's local paths, which are now omitted on purpose.
    expected = json.loads((release / name).read_text(), object_hook=strip_local_paths)
    causes = TypeAdapter(list[Cause]).validate_python(expected.get("causes", []))
    save_results(tmp_path / name, load_results(release / name), causes)
    assert_contains(json.loads((tmp_path / name).read_text()), expected)


@pytest.mark.parametrize(
    ("name", "outcome_type"),
    [("run_journal.jsonl", CaseResults), ("comparison_journal.jsonl", CaseComparison)],
)
def test_journal_entry_loads_without_loss(release, name, outcome_type):
    adapter, line = TypeAdapter(tuple[str, outcome_type]), (release / name).read_text()
    rewritten = adapter.dump_json(adapter.validate_json(line), by_alias=True)
    assert_contains(json.loads(rewritten), json.loads(line))


def test_case_keeps_its_digest(release):
    digests = {case.id: case.compute_digest() for case in load_cases([RELEASES / "cases"])}
    assert digests == load_run(release / "run.json").digests


def test_paired_log_loads_every_record():
    file = RELEASES / "fe55c80" / FILE_NAME
    log = PairedLog(file.parent)
    for record in map(json.loads, file.read_text().split("\n")[1:]):
        if "processor" in record:
            (loaded,) = log.list_anchors(record["series"], record["processor"])
        else:
            loaded = log.get_point(record["series"], record["program"])
        assert_contains(TypeAdapter(type(loaded)).dump_python(loaded, by_alias=True), record)


def test_imported_python_case_passes(tmp_path):
    directory = shutil.copytree(RELEASES / "fe55c80/imported", tmp_path / "imported")
    variant = "--fusion=on", "--schedule=stock", "--threads=1"
    process = run_tvmbench("check", directory, *variant)
    assert (process.returncode, "1 passed" in process.stdout) == (0, True), process.stdout
