"""Tests the layout, links, search and charts of reports in Chromium, on edited real results."""

import json
import shlex
from dataclasses import replace

import pytest
from playwright.sync_api import expect
from support import ROOT

from tvmbench.analysis.steps import add_steps
from tvmbench.model.change import Anomaly, CompileChange, Ratio, Verdict
from tvmbench.model.saved import Commit, History, Series
from tvmbench.model.variant import select_variants
from tvmbench.report import exports
from tvmbench.report.html import build_overview, render_html
from tvmbench.storage import result_files

pytestmark = pytest.mark.xdist_group("report")
SOFTMAX, HEAD, POOL = "softmax/softmax[bert_128]", "pool_reshape/resnet18_head", "mine/uneven"
ON_STOCK, ON_TUNED, OFF_STOCK, OFF_TUNED = select_variants(
    fusion=["on", "off"], schedule=["stock", "tuned"], threads=[1]
)
UNEVEN = """
[uneven]
inputs.x = "float32[1, 2, 5, 4]"
graph = "nn.adaptive_avg_pool2d(x, output_size=[2, 2])"
known = [
    { fails = "values", tvm = "<0.27", why = "Uneven windows are summed wrongly." },
    { fails = "compile", target = "cuda", tvm = "==0.25", strict = false, why = "On a GPU too." },
]
"""


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, save_run):
    run_directory = tmp_path_factory.mktemp("navigation")
    (run_directory / "mine.toml").write_text(UNEVEN)
    files = "mine.toml", ROOT / "cases/softmax.toml", ROOT / "cases/pool_reshape.toml"
    selection = "-k", SOFTMAX, "-k", HEAD, "-k", POOL, "--threads", "1", "--threads", "8"
    axes = "--fusion", "on", "--fusion", "off", "--schedule", "stock", "--schedule", "tuned"
    save_run(run_directory / "run.json", *files, *selection, *axes, cwd=run_directory)
    return run_directory


@pytest.fixture(scope="module")
def run(run_directory):
    return result_files.load_results(run_directory / "run.json")


@pytest.fixture(scope="module")
def comparison():
    """Reflect padding, with a larger slowdown, an inconclusive time, a fix and a known failure."""
    saved = result_files.load_results(ROOT / "tests/storage/format1/compare.json")
    first = next(change for change in saved.changes if change.regressions)

    def make_timed_change(case, value, verdict=Verdict.SLOWER, compile_ratio=1.0, **fields):
        time = replace(
            first.measures["time"], verdict=verdict, value=value, low=value / 1.1, high=value * 1.1
        )
        compile_verdict = Verdict.SAME if compile_ratio == 1 else Verdict.SLOWER
        measures = {"time": time, "compile_time": Ratio(compile_verdict, *[compile_ratio] * 3)}
        return replace(first, case=case, measures=measures, **fields)

    no_change = {"regressions": (), "metrics": {}, "explanation": None}
    changes = [
        make_timed_change("a/small", 1.08, variant=ON_STOCK),
        make_timed_change("padding/reflect", 3.6, variant=ON_TUNED),
        make_timed_change("padding/reflect", 3.6, variant=OFF_TUNED, compile_ratio=1.18),
        make_timed_change("a/noisy", 1.0, Verdict.INCONCLUSIVE, variant=ON_STOCK, **no_change),
        replace(first, case="a/fixed", fixed=("values",), measures={}, **no_change),
        replace(first, case="a/broken", newly_failed=("values",), measures={}, **no_change),
    ]
    faster = Ratio(Verdict.FASTER, 0.72, 0.7, 0.74)
    return replace(saved, changes=changes, compile_change=CompileChange(faster, faster))


@pytest.fixture
def open_report(page, tmp_path):
    def open_page(saved, fragment="", width=1280):
        (tmp_path / "it.html").write_text(render_html(saved))
        page.set_viewport_size({"width": width, "height": 800})
        page.goto("about:blank")
        page.goto(f"{(tmp_path / 'it.html').as_uri()}#{fragment}")
        return page

    return open_page


def locate_case_links(page):
    return page.locator("#table tr.case a")


@pytest.mark.parametrize("width", [390, 1280])
def test_comparison_verdict_is_in_first_viewport(open_report, comparison, width):
    page = open_report(comparison, width=width)
    for text in ("2 cases regressed", "Before you upgrade", "1 case fixed", "28% less time"):
        expect(page.locator(".verdict").get_by_text(text)).to_be_in_viewport()
    expect(page.locator("#causes li").first).to_be_in_viewport()
    expect(page.locator(".legend li")).to_have_text(["▲ slower", "◆ inconclusive"])
    assert page.evaluate("document.documentElement.scrollWidth - innerWidth") <= 0


def test_exports_include_compile_time_changes(comparison):
    overview = build_overview(comparison)
    assert "compiling takes 28% less time" in exports.render_markdown([overview])
    assert "compile_ratio" in exports.render_csv(overview).partition("\n")[0]


def test_run_shows_family_charts_and_explains_counts(open_report, run):
    page = open_report(run)
    for chart in page.locator("#families .chart").all():
        expect(chart.locator("svg").get_by_text("pool_reshape")).to_be_in_viewport()
    expect(page.locator("#families .chart")).to_have_count(2)
    expect(page.locator(".verdict")).to_contain_text("Times reused from a variant")
    if "skipped" in page.locator(".counts").inner_text():
        expect(page.locator(".verdict")).to_contain_text(
            "with more threads, because this machine has"
        )


def test_card_shows_compile_time_of_its_variant(open_report, comparison):
    page = open_report(comparison, f"case=padding/reflect&show={OFF_TUNED.id}")
    expect(page.locator(".card").first).to_contain_text("compile time: slower, 1.180x")
    expect(page.locator(".card").last).to_contain_text("compile time: same")
    expect(page.locator(".card svg").first).to_contain_text("0.26.0")


def test_back_button_undoes_filter_and_sort(open_report, run):
    page = open_report(run)
    page.get_by_label("Search").press_sequentially("pool")
    page.get_by_label("Family").select_option("mine")
    page.get_by_role("button", name="kernels").click()
    for count in (1, 2, 3):
        page.go_back()
        expect(locate_case_links(page)).to_have_count(count)


def test_url_fragment_filters_table_or_reports_unknown_values(open_report, run):
    expect(locate_case_links(open_report(run, "family=mine", width=390))).to_be_in_viewport()
    page = open_report(run, "case=nope&schedule=other")
    expect(page.get_by_role("alert")).to_have_text(
        'This report has no schedule "other", and no case "nope".'
    )
    expect(page.get_by_role("alert")).to_be_in_viewport()


def test_known_defect_command_selects_release_and_target(run_cli, open_report, run, run_directory):
    page = open_report(run, "family=mine")
    page.get_by_role("link", name="Known defects").click()
    links = page.locator("#defects tr:visible a")
    expect(links).to_have_text([POOL] * 2)
    links.last.click()
    expect(page.locator(".selected .command")).to_contain_text("--tvm 0.25.0 --target cuda")
    page.go_back()
    links.first.click()
    expect(page.locator(".selected")).to_contain_text("It fails values on TVM 0.25.0, 0.26.0")
    _, *arguments = shlex.split(page.locator(".selected .command").inner_text())
    process = run_cli(*arguments, "--fusion", "plain", "--threads", "1", cwd=run_directory)
    assert ("TVM 0.26.0" in process.stdout, "1 known" in process.stdout) == (True, True)


def test_failure_on_both_sides_shows_reason(open_report, run, comparison):
    (result,) = (r for r in run.results if (r.case, r.variant) == (HEAD, ON_STOCK))
    side = replace(comparison.base, results=[result])
    change = replace(comparison.changes[-1], case=HEAD, variant=ON_STOCK, newly_failed=())
    row = open_report(replace(comparison, base=side, new=side, changes=[change])).locator(
        "#table tr.case"
    )
    expect(row).to_contain_text(f"on both sides, fails copy_kernels: {result.findings[0].known}")
    expect(row.locator(".badge")).to_have_text("known")


def test_case_page_reports_that_fusion_has_no_effect(open_report, run):
    page = open_report(run)
    page.locator("tr.case", has_text=SOFTMAX).get_by_role("button").click()
    page.locator(f"#table tr.variant[data-variant={OFF_STOCK.id}] a").click()
    expect(page.locator(".selected [aria-current]")).to_contain_text(f"same program as {ON_STOCK}")
    expect(page.locator(".fusion")).to_contain_text("Fusion makes no difference")
    expect(page.locator("article svg").first).to_contain_text("fusion off, tuned")
    assert page.title().startswith(SOFTMAX)


def test_note_is_shown_first_with_its_paired_ratio(open_report, run):
    ratio = Ratio(Verdict.SLOWER, 1.25, 1.2, 1.3)
    note = Anomaly(SOFTMAX, ON_TUNED, ON_STOCK, "tuned is slower than no schedule", ratio)
    page = open_report(replace(run, anomalies=[note]))
    page.locator("#notes summary").click()
    page.locator("#notes a").click()
    expect(page.locator(".selected li")).to_contain_text("1.250x")
    expect(page.locator(".selected [data-label='vs stock']")).to_have_text("0.8x")


def test_chart_supports_keyboard_and_dark_mode(open_report, run):
    page = open_report(run, f"case={SOFTMAX}", width=390)
    page.emulate_media(color_scheme="dark")
    figure = page.locator("article figure").first
    expect(figure.locator("svg")).to_be_visible()
    figure.locator(".chart").press("ArrowRight")
    assert figure.locator("output").inner_text().split(": ")[1].split()[1] in ("us", "ms")
    entries = figure.locator(".legend li")
    assert len(set(entries.all_inner_texts())) == entries.count()
    assert entries.first.evaluate("entry => getComputedStyle(entry).color") == "rgb(227, 230, 234)"


@pytest.mark.parametrize("width", [390, 1280, 1920])
def test_table_fits_viewport_sorts_by_magnitude_and_has_sticky_header(
    open_report, comparison, width
):
    extra_changes = [replace(comparison.changes[3], case=f"b/{n}") for n in range(60)]
    page = open_report(
        replace(comparison, changes=[*comparison.changes, *extra_changes]), "at=cases", width
    )
    assert locate_case_links(page).all_inner_texts()[:2] == ["padding/reflect", "a/small"]
    for cell in page.locator("#table tr.case").first.locator("td:visible").all():
        expect(cell).to_be_in_viewport(ratio=0.99)
    locate_case_links(page).last.scroll_into_view_if_needed()
    expect(page.get_by_role("button", name="time ratio")).to_be_in_viewport()


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("ResNet-18", [HEAD]),
        ("pooling", [HEAD, POOL]),
        ("softmax bert", [SOFTMAX]),
        ("real soft", [SOFTMAX]),
    ],
)
def test_search_matches_ids_descriptions_and_tags(open_report, run, query, expected):
    page = open_report(run)
    page.get_by_label("Search").fill(query)
    assert set(locate_case_links(page).all_inner_texts()) == set(expected)


def test_history_shows_mean_ratios_and_per_variant_steps(open_report):
    (on_cuda,) = select_variants(target=["cuda"], fusion=["on"], schedule=["stock"])

    def make_step_series(variant, quantity, before, after):
        return Series("a/case", variant, quantity, [before] * 20 + [after] * 10)

    series = [
        make_step_series(ON_STOCK, "time", 1e-3, 4e-3),
        make_step_series(on_cuda, "time", 1e-3, 2e-3),
        make_step_series(ON_STOCK, "compile_time", 1.0, 0.5),
        make_step_series(ON_STOCK, "kernels", 1, 2),
    ]
    commits = [Commit(f"c{n}", None, date=f"2026-12-{n + 1:02}") for n in range(30)]
    page = open_report(
        History(
            "TVM", {"machine": "one"}, commits, add_steps(series), {}, ["tvmbench", "bisect"], {}
        )
    )
    expect(page.locator(".figures li")).to_contain_text(["2.83x", "0.5x"])
    expect(page.locator("#overview .chart svg").first.get_by_text("2026-12-09")).to_be_in_viewport()
    expect(page.locator("#problems li")).to_contain_text("time 2x to 4x, by variant, at c20")
    page.locator("#problems a").click()
    expect(page.locator(".card").first).to_contain_text("time 1 ms -> 4 ms (4x)")
    counts = page.locator("figure", has_text="kernels").locator(".role-axis-label").last
    expect(counts.locator("text")).to_have_text(["0", "1", "2"])


def test_report_builds_one_trend_per_machine(run_cli, page, run_directory, tmp_path):
    for number in range(6):
        saved = json.loads((run_directory / "run.json").read_text())
        saved["date"], saved["machine"]["cpu"] = f"2027-01-0{number + 1}T03:00:00", "AB"[number % 2]
        (tmp_path / f"{number}.json").write_text(json.dumps(saved))
    assert run_cli("report", tmp_path, "--out", tmp_path / "site").returncode == 0
    page.goto((tmp_path / "site/index.html").as_uri())
    subjects = page.locator(".verdict b", has_text="History").all_inner_texts()
    assert sorted(subject[-4:] for subject in subjects) == ["on A", "on B"]
