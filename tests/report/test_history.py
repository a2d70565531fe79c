"""Tests the history report and ASV's site, end to end from `asv run`."""

import functools
import http.server
import shlex
import threading

import pytest
from playwright.sync_api import expect
from support import history, make_case_toml, run_tvmbench
from support.asv_project import make_project, run_asv, update_configuration

pytestmark = [pytest.mark.xdist_group("history"), pytest.mark.long]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Three commits of TVM, of which the last gives wrong values."""
    directory = make_project(tmp_path_factory.mktemp("history"), make_case_toml("exp(nn.relu(x))"))
    commits = history.make_history(
        directory / "tvm", [history.UNCHANGED] * 2 + [history.WRONG_VALUES]
    )
    config_options = update_configuration(
        directory / "asv.clone.json", repo="tvm", tvmbench={"build": history.BUILD}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVMBENCH_CACHE", str(directory / "cache"))
        run_asv(directory, "run", "ALL", *config_options, expected_status=2)
        process = run_tvmbench("report", cwd=directory)
        assert process.returncode == 0, process.stderr
        yield directory, commits


def test_step_links_to_commit_and_confirmation_command(page, project):
    directory, commits = project
    page.context.set_offline(True)
    page.goto((directory / "reports/history-clone.html").as_uri())
    expect(page.locator("h1")).to_have_text("1 case regressed")
    item = page.locator("#problems li").first
    expect(item).to_contain_text(f"failed_checks 0 -> 1 at {commits[2][:10]}")
    item.locator("a").click()
    card = page.locator(".card").first
    url = f"https://github.com/apache/tvm/commit/{commits[2]}"
    expect(card.locator(".steps a").first).to_have_attribute("href", url)
    chart = card.locator("figure", has_text="failed_checks")
    expect(chart.locator(".mark-rule.role-mark line")).to_have_count(1)
    _, *arguments = shlex.split(card.locator(".command").inner_text())
    process = run_tvmbench(*arguments, cwd=directory)
    assert f"first bad: {commits[2][:7]}" in process.stdout, process.stderr


def test_asv_site_draws_graphs_without_cdn(page, project):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=project[0])
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/reports/history-clone.html")
        page.get_by_role("link", name="ASV's site").click()
        has_pixels = (
            "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(v => v)"
        )
        tile = page.locator(".benchmark-plot canvas.flot-base").first
        expect(tile).to_be_visible()
        assert tile.evaluate(has_pixels)
        page.get_by_text("Benchmark list").click()
        page.locator("#summarylist-body a", has_text="track_kernels").first.click()
        canvas = page.locator("#main-graph canvas.flot-base")
        expect(canvas).to_be_visible()
        assert canvas.evaluate(has_pixels)
        page.get_by_text("Regressions").first.click()
        expect(page.locator("#regressions-body table").first).to_be_attached()
        page.get_by_role("link", name="All reports").click()
        expect(page.locator("h1")).to_have_text("tvmbench reports")
        server.shutdown()


def test_report_does_not_delete_foreign_directory(project, tmp_path):
    (tmp_path / "asv-clone").mkdir()
    (tmp_path / "asv-clone/notes.txt").write_text("mine")
    process = run_tvmbench("report", "--out", tmp_path, cwd=project[0])
    assert (process.returncode, (tmp_path / "asv-clone/notes.txt").read_text()) == (2, "mine")
