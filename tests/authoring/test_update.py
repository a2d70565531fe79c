import tomllib

import pytest
from support import make_case_toml, run_tvmbench


def run_update(file, *options, status=0):
    completed_process = run_tvmbench("check", file, "--update", "--threads", "1", *options)
    assert completed_process.returncode == status, (
        completed_process.stdout + completed_process.stderr
    )
    before = file.read_bytes()
    assert run_tvmbench("check", file, "--update", "--threads", "1", *options).returncode == status
    assert file.read_bytes() == before
    return tomllib.loads(before.decode("utf-8-sig"))["it"]


def test_update_preserves_comments_and_encoding(tmp_path):
    rows = "# why\nexpect = [\n  { fusion = 'on', kernels = 5 },  # fused\n"
    rows += "  { fusion = 'off', kernels = '<=1' },\n]"
    text = "\ufeff# top\n" + make_case_toml("exp(abs(x))", extra=rows)
    (file := tmp_path / "mine.toml").write_text(text, "utf-8", newline="\r\n")
    run_update(file)
    expected = text.replace("= 5", "= 1").replace("'<=1'", '"<=2"').replace("\n", "\r\n")
    assert file.read_bytes().decode() == expected


@pytest.mark.long
def test_update_adds_filtered_rows_where_builds_differ(case_file):
    extra = "params = [{ n = 1 }, { n = 4 }]\nexpect = { kernels = 1, bytes_written = 12 }"
    table = run_update(case_file(make_case_toml("flatten(nn.softmax(exp(x)))", "n, 3", extra)))
    assert {"fusion": ["on", "off", "plain"], "schedule": "stock", "copy_kernels": 1} in table[
        "expect"
    ]


def test_update_preserves_row_of_unchecked_variants(case_file):
    file = case_file(make_case_toml("exp(abs(x))", extra="expect = [{ kernels = 2 }]"))
    table = run_update(file, "--fusion", "on", "--schedule", "stock")
    assert table["expect"] == [{"kernels": 2}, {"fusion": "on", "schedule": "stock", "kernels": 1}]


@pytest.mark.parametrize(
    ("releases", "remaining"), [(">=0.25", [">=0.25,<0.27.0"]), (">=0.27", [])]
)
@pytest.mark.long
def test_update_excludes_release_from_fixed_known_row(case_file, releases, remaining):
    known = f"[[it.known]]\nfails = 'values'  # once\ntvm = '{releases}'"
    table = run_update(case_file(make_case_toml("exp(x)", extra=known)))
    assert [row["tvm"] for row in table.get("known", [])] == remaining


@pytest.mark.long
def test_update_splits_partly_fixed_known_row(case_file):
    known = (
        "known = [{ fails = ['copy_kernels', 'run'], seen = { copy_kernels = 3 }, why = 'So.' }]"
    )
    old, *new = run_update(case_file(make_case_toml("flatten(nn.softmax(x))", extra=known)))[
        "known"
    ]
    assert old["tvm"] == "<0.27.0"
    assert {(row["schedule"], *row["fails"], row["seen"]["copy_kernels"]) for row in new} == {
        (schedule, "copy_kernels", 1) for schedule in ("stock", "dlight")
    }


@pytest.mark.long
def test_update_never_records_values_failure_as_known(case_file):
    file = case_file(make_case_toml("mean(x, 1)", dtype="int32"))
    assert "known" not in run_update(file, "--schedule", "stock", status=1)


@pytest.mark.long
def test_update_handles_thread_filter_and_preserves_file_mode(case_file):
    rows = "expect = [{ threads = 2, kernels = 7 }]\nknown = [{ fails = 'run', threads = 2 }]"
    (file := case_file(make_case_toml("exp(x)", extra=rows))).chmod(0o600)
    table = run_update(file, "--threads", "2")
    assert (table["expect"][0]["kernels"], table["known"][0]["tvm"]) == (1, "<0.27.0")
    assert file.stat().st_mode & 0o777 == 0o600
