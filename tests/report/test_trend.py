"""Tests the trend of several saved runs, which are edited copies of one real run."""

import json
import shlex

import pytest
from playwright.sync_api import expect
from support import make_case_toml

pytestmark = pytest.mark.xdist_group("report")


def test_trend_has_step_only_where_build_changed(run_cli, page, save_run, case_file, tmp_path):
    variant = "--fusion", "on", "--schedule", "stock", "--threads", "1"
    cases, first = case_file(make_case_toml("exp(x)")), tmp_path / "first.json"
    save_run(first, cases, *variant, cwd=tmp_path)
    (directory := tmp_path / "nights").mkdir()
    # Run 2 is slow because of machine load, with the same build. Run 4 has a slower build.
    for day, (build, factor) in enumerate([("a", 1), ("a", 9), ("a", 1), ("b", 9)], 1):
        run = json.loads(first.read_text())
        run["date"], run["tvm"]["build_hash"] = f"2027-01-0{day}T03:00:00+00:00", build
        (row,) = run["results"]
        row["samples"] = [sample * factor for sample in row["samples"]]
        (directory / f"{9 - day}.json").write_text(json.dumps(run))
    assert run_cli("report", directory, "--out", tmp_path / "site").returncode == 0

    page.goto((tmp_path / "site/trend.html").as_uri())
    expect(page.locator("h1")).to_have_text("1 case may have slowed down")
    page.locator("#problems li a").first.click()
    expect(page.locator(".steps li")).to_have_count(1)
    expect(page.locator(".steps li")).to_contain_text("(9x) at 2027-01-04 03:00")
    expect(page.locator("article figure svg").first).to_contain_text("2027-01-02")
    _, *arguments = shlex.split(page.locator(".card .command").inner_text())
    assert arguments[:3] == ["compare", str(directory / "6.json"), str(directory / "5.json")]
    assert "1 variant compared" in run_cli(*arguments).stdout
