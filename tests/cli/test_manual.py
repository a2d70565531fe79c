"""Tests the manual's examples. Slow commands are only parsed, and must select a case."""

import re
import shlex
import subprocess
import sys

import pytest
import typer
from support import ROOT, run_tvmbench

from tvmbench.case.load import load_cases, load_file
from tvmbench.case.select import select_cases
from tvmbench.checking.suite import validate_cases
from tvmbench.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# TVM imports PyTorch if it is installed, which takes longer than the examples themselves.
RUN_WITHOUT_TORCH = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv[1])"


def extract_code_blocks(page, language=r"\w+"):
    return re.findall(rf"^```({language})\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.long
def test_tutorial_commands_print_documented_output(tmp_path):
    output = ""
    for language, text in extract_code_blocks(ROOT / "docs/start.md"):
        if language == "toml":
            (tmp_path / "cases/mine.toml").write_text(text)
        elif language == "text":
            assert text in output
        for line in text.splitlines() if language == "sh" else ():
            process = run_tvmbench(*shlex.split(line, comments=True)[1:], cwd=tmp_path)
            output = process.stdout
            assert process.returncode == ("exits with 1" in line), line + output + process.stderr
    assert "mine/head" in (tmp_path / "head.html").read_text()


def test_documented_commands_have_valid_options_and_cases():
    commands, bundled = typer.main.get_command(app).commands, load_cases()
    scripts = (text for page in PAGES for _, text in extract_code_blocks(page, "sh"))
    lines = [line for text in scripts for line in re.findall(r"\btvmbench ([^&\n]*)", text)]
    assert len(lines) > 20
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert {argument for argument in arguments if argument.startswith("-")} <= options, (
            arguments
        )
        if "-k" in arguments and not re.search(r"cases|\.toml", " ".join(arguments)):
            select_cases(bundled, [arguments[arguments.index("-k") + 1]])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_has_valid_examples_and_links(page, case_file):
    if program := "".join(text for _, text in extract_code_blocks(page, "python")):
        script = case_file(program, "kernels.py")
        subprocess.run([sys.executable, "-c", RUN_WITHOUT_TORCH, script], check=True)
    for _, text in extract_code_blocks(page, "toml"):
        validate_cases(load_file(case_file(text)))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
