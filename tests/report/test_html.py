"""Tests the HTML site, Markdown and CSV. Pages are loaded offline in Chromium, from file://."""

import csv
import shlex
import shutil
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect
from support import ROOT, create_patched_tvm, history, make_case_toml, run_tvmbench

from tvmbench.model.saved import Description
from tvmbench.report import exports
from tvmbench.report.html import build_overview, render_html
from tvmbench.storage import result_files

pytestmark = pytest.mark.xdist_group("report")
MARKUP = "</template></script><img src=x onerror=alert(1)>'\" `a` | **b** [c](d) @e www.f.org"
FAMILY = "=SUM(1)"
MARKUP_CASE = f"{FAMILY}/{MARKUP}"


@pytest.fixture(scope="module")
def site(tmp_path_factory, run_cli, save_run):
    """A site for a run with a copy kernel, wrong values and a known defect, and a comparison."""
    directory = tmp_path_factory.mktemp("site")
    metadata = f"about = '''{MARKUP}'''\nsource = 'javascript:alert(1)'"
    markup_case = make_case_toml(f"# {MARKUP}\nflatten(nn.softmax(x))", name='"%s"', extra=metadata)
    (directory / f"{FAMILY}.toml").write_text(markup_case % MARKUP.replace('"', '\\"'))
    (directory / "mine.toml").write_text(
        make_case_toml("exp(nn.relu(x))", "64, 1024", name="chain")
        + make_case_toml(
            "nn.softmax(subtract(x, x))", "1, 4096", "only.fusion = 'on'", "float16", "wrong"
        )
        + make_case_toml(
            "flatten(nn.softmax(x))",
            name="old",
            extra="only.fusion = 'on'\n"
            "known = [{ fails = 'copy_kernels', schedule = 'stock', tvm = '>=0.26' }]",
        )
    )
    variants = "--schedule", "stock", "--schedule", "tuned", "--fusion", "on", "--fusion", "off"
    threads = "--threads", "1", "--threads", "2"
    reports = directory / "reports"
    save_run(reports / "run.json", ".", *variants, *threads, cwd=directory, expected_status=1)

    # Sides that are source directories make the suggested command `reduce`.
    comparison = replace(
        result_files.load_results(ROOT / "tests/storage/format1/compare.json"),
        arguments=["base", "new"],
        descriptions={"padding/reflect": Description()},
    )
    result_files.save_results(reports / "upgrade.json", comparison)
    process = run_cli("report", cwd=directory)
    assert process.returncode == 0, process.stderr
    return reports


@pytest.fixture
def run_page(page, site, tmp_path):
    """The run's report, copied out of the site to verify that it is self-contained."""
    page.context.set_offline(True)
    shutil.copy(site / "run.html", tmp_path)
    page.goto((tmp_path / "run.html").as_uri())
    return page


def get_case_ids(page):
    return page.locator("#table tr.case a").all_inner_texts()


def locate_dots(chart):
    return chart.locator(".mark-symbol.role-mark").first.locator("path")


def test_report_shows_verdict_first_and_wrong_values_before_copies(run_page):
    expect(run_page.locator("h1")).to_have_text("Checks failed in 2 cases")
    items = run_page.locator("#problems li")
    expect(items.first).to_be_in_viewport()
    expect(items.first).to_contain_text("values: 4,096 of 4,096 elements differ")
    expect(items.last).to_contain_text("copy_kernels: expected 0, found 1")
    assert run_page.locator("#defects tbody td").all_inner_texts()[:4] == [
        "mine/old",
        "no",
        "known",
        "known",
    ]


@pytest.mark.long
def test_filters_and_sort_order_persist_across_navigation(run_page):
    run_page.get_by_label("Family").select_option("mine")
    run_page.get_by_label("Status").select_option("pass")
    run_page.get_by_label("Schedule").select_option("tuned")
    run_page.get_by_label("Threads").select_option("1")
    for _ in range(2):
        run_page.get_by_role("button", name="time", exact=True).click()
    expected = get_case_ids(run_page)
    assert (sorted(expected), expected[-1]) == (
        ["mine/chain", "mine/old", "mine/wrong"],
        "mine/old",
    )

    run_page.locator("#table a").first.click()
    run_page.reload()
    expect(run_page.locator("article h2")).to_have_text(expected[0])
    run_page.locator("#back").click()
    expect(run_page.locator("#table tr.case a")).to_have_text(expected)
    run_page.get_by_label("Search").fill("OLD")
    assert get_case_ids(run_page) == ["mine/old"]


def test_case_page_shows_graph_kernels_charts_and_working_command(run_cli, run_page, site):
    run_page.locator("#table").get_by_text("mine/chain").first.click()
    expect(run_page.locator(".graph")).to_contain_text("x: float32[64, 1024]")
    kernels = [s.locator("li").count() for s in run_page.locator(".sequence").all()]
    assert kernels == [2, 1, 2, 1]
    times, speedups = run_page.locator("article .chart").all()
    expect(locate_dots(times)).to_have_count(8)
    expect(locate_dots(speedups)).to_have_count(4)

    run_page.go_back()
    run_page.locator("#problems a").first.click()
    card = run_page.locator(".card").first
    expect(card).to_contain_text("output[0, 0]: expected 0.000244")
    _, *arguments = shlex.split(card.locator(".command").inner_text().splitlines()[0])
    process = run_cli(*arguments, cwd=site.parent)
    assert (process.returncode, process.stdout.count("FAIL mine/wrong")) == (1, 1)


@pytest.mark.long
def test_report_supports_keyboard_and_narrow_viewport(run_page):
    run_page.set_viewport_size({"width": 360, "height": 700})
    overflow = "document.documentElement.scrollWidth - innerWidth"
    assert run_page.evaluate(overflow) <= 0
    link = run_page.locator("#table").get_by_text("mine/old").first
    link.focus()
    run_page.keyboard.press("Enter")
    expect(run_page.locator("article h2")).to_be_focused()
    expect(run_page.locator(".sequence .copy").first).to_contain_text("copies 60 B unchanged")
    expect(run_page.locator("article .chart svg")).to_have_count(2)
    assert run_page.evaluate(overflow) <= 0
    run_page.keyboard.press("Shift+Tab")
    run_page.keyboard.press("Enter")
    expect(link).to_be_focused()


@pytest.mark.long
def test_change_card_shows_samples_metrics_and_diffs(page, site, faulty_tvm, tmp_path):
    unfused = create_patched_tvm(tmp_path, history.UNFUSED)
    options = "mine.toml", "-k", "chain", "--fusion", "on", "--schedule", "stock", "--threads", "1"
    outputs = "--json", tmp_path / "it.json", "--html", tmp_path / "it.html"
    gate = "--fail-on", "kernels", "--changed-only", "--no-compile-cost"
    process = run_tvmbench(
        "compare", faulty_tvm, unfused, *options, *outputs, *gate, cwd=site.parent
    )
    assert process.returncode == 1, process.stderr
    page.context.set_offline(True)
    page.goto((tmp_path / "it.html").as_uri())
    expect(page.locator("h1")).to_have_text("1 case regressed (1 cause)")
    expect(page.locator("#causes li p").first).to_contain_text("kernels 1 -> 2")
    page.locator("#causes a").first.click()
    card = page.locator(".card")
    expect(card.locator("tbody tr").first).to_have_text("kernels12")
    (change,) = result_files.load_results(tmp_path / "it.json").changes
    expect(locate_dots(card)).to_have_count(2 * len(change.measures["time"].pairs))
    for diff in card.locator(".diff").all():
        expect(diff.locator("pre")).to_be_hidden()
        diff.locator("summary").click()
        expect(diff.locator("del, ins").first).to_be_visible()
    expect(card.locator(".diff")).to_have_count(2)


def test_comparison_shows_coverage_and_deduplicated_causes(page, site):
    page.goto((site / "upgrade.html").as_uri())
    assert (
        "Machine code is identical in 0 of 1 program (1 case)"
        in page.locator(".verdict").inner_text()
    )
    (cause,) = page.locator("#causes li:has(.regression)").all()
    cause.locator("summary").click()
    assert cause.locator("pre.command").inner_text().startswith("tvmbench reduce ")


def test_html_escapes_case_text(run_page):
    run_page.locator("#problems a").last.click()
    expect(run_page.locator("article h2")).to_have_text(MARKUP_CASE)
    expect(run_page.locator("article > p").first).to_have_text(f"{MARKUP} javascript:alert(1)")
    expect(run_page.locator(".graph")).to_contain_text(MARKUP)
    expect(run_page.locator("img, article > p a")).to_have_count(0)


@pytest.mark.long
def test_html_escapes_compiler_output(page, site, tmp_path):
    saved = result_files.load_results(site / "upgrade.json")
    (change,) = saved.changes
    explanation = replace(
        change.explanation, first_pass=MARKUP, ir_diff=(f"-{MARKUP}", f"+{MARKUP}!")
    )
    change = replace(change, evidence=(f"compile: {MARKUP}",), explanation=explanation)
    (tmp_path / "it.html").write_text(render_html(replace(saved, changes=[change])))
    page.goto((tmp_path / "it.html").as_uri())
    page.locator("#causes a").first.click()
    expect(page.locator("del").first).to_have_text(f"-{MARKUP}")
    expect(page.locator("ins mark").first).to_have_text("!")
    expect(page.locator("img")).to_have_count(0)


def test_markdown_escapes_case_text(page, site):
    page.set_content(MarkdownIt().enable("table").render((site / "summary.md").read_text()))
    headlines = ["1 case regressed (1 cause)", "Checks failed in 2 cases"]
    assert sorted(page.locator("h3").all_inner_texts()) == headlines
    assert MARKUP_CASE in page.locator("td").all_inner_texts()
    expect(page.locator("img, a, strong")).to_have_count(0)


def test_markdown_fits_comment_size_limit(site):
    overview = build_overview(result_files.load_results(site / "run.json"))
    items = [replace(overview.problems[0], summary="<" * 300)] * 5000
    text = exports.render_markdown([replace(overview, problems=items, notes=items)] * 50)
    assert len(text) < 65536
    assert "4985 more in the report" in text


def test_csv_has_numeric_times_and_escapes_formulas(site):
    with (site / "run.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    results = [
        r for r in result_files.load_results(site / "run.json").results if r.status != "skip"
    ]
    assert [row["case"] for row in rows] == [r.case.replace("=", "'=", 1) for r in results]
    assert [float(row["seconds"] or 0) for row in rows] == [r.seconds or 0 for r in results]


@pytest.mark.long
def test_index_links_to_all_reports(page, site):
    page.goto((site / "index.html").as_uri())
    page.get_by_text("mine/wrong").first.click()
    expect(page.locator("article h2")).to_have_text("mine/wrong")
    page.get_by_text("All reports").click()
    expect(page.locator("section")).to_have_count(2)


@pytest.mark.long
def test_table_paginates_5000_variants(page, site, tmp_path):
    run = result_files.load_results(site / "run.json")
    chain = [result for result in run.results if result.case == "mine/chain"]
    results = [replace(r, case=f"many/n{n}") for n in range(5000 // len(chain)) for r in chain]
    (tmp_path / "many.html").write_text(render_html(replace(run, results=results, anomalies=())))
    page.goto((tmp_path / "many.html").as_uri())
    count = len({result.case for result in results})
    expect(page.locator("#count")).to_have_text(f"Showing 40 of {count} matching cases.")
    page.get_by_label("Search").fill("n62")
    expect(page.locator("#table tbody tr")).to_have_count(6)
    page.get_by_label("Search").fill("")
    page.get_by_role("button", name="Show all").click()
    expect(page.locator("#table tbody tr")).to_have_count(count)
    expect(page.locator("#table tr.case a").nth(40)).to_be_focused()


def test_report_renders_format_1_results(run_cli, page, tmp_path):
    process = run_cli("report", ROOT / "tests/storage/format1", "--out", tmp_path)
    assert process.returncode == 0, process.stderr
    page.goto((tmp_path / "run.html").as_uri() + "#case=pool_reshape/resnet18_head")
    expect(page.locator(".copy")).to_have_count(1)
    expect(page.locator("article .chart svg")).to_have_count(1)
    page.goto((tmp_path / "compare.html").as_uri() + "#case=padding/reflect")
    expect(page.locator(".cause")).to_contain_text("LegalizeOps")
    expect(page.locator("article .chart svg")).to_have_count(1)


@pytest.mark.parametrize("name", ["index.html", "summary.md", "run.html", "run.csv"])
@pytest.mark.long
def test_report_does_not_overwrite_foreign_files(run_cli, site, tmp_path, name):
    (tmp_path / name).write_text("mine")
    process = run_cli("report", site / "run.json", "--out", tmp_path)
    assert (process.returncode, (tmp_path / name).read_text()) == (2, "mine")


@pytest.mark.long
def test_report_disambiguates_duplicate_names(run_cli, site, tmp_path):
    shutil.copy(site / "run.json", tmp_path / "index.json")
    files = site / "run.json", site / "run.json", tmp_path / "index.json"
    assert run_cli("report", *files, "--out", tmp_path).returncode == 0
    pages = {file.stem for file in tmp_path.glob("*.html")}
    assert pages == {"index", "index-2", "run", "run-2"}


@pytest.mark.parametrize("text", [None, "", "[]", '{"format": 1}', '{"format": 1, "results": 3}'])
@pytest.mark.long
def test_report_rejects_missing_or_invalid_results(run_cli, tmp_path, text):
    if text is not None:
        (tmp_path / "reports").mkdir()
        (tmp_path / "reports/bad.json").write_text(text)
    process = run_cli("report", cwd=tmp_path)
    assert process.returncode == 2
    assert ("no saved results" if text is None else "bad.json: not the --json") in process.stderr
