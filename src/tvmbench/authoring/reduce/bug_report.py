"""Formats a bug report with the headings of TVM's issue template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tvmbench.authoring.case_serializer import format_program, list_operators
from tvmbench.model.case import Case
from tvmbench.model.change import Change
from tvmbench.model.result import Result
from tvmbench.report import comparison_text, formatting

# GitHub rejects an issue of more than 65,536 characters.
_MAX_SCRIPT_LENGTH = 40_000


def _format_code_block(lines: Sequence[str], language: str = "text") -> str:
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _format_version(header: Mapping[str, Any]) -> str:
    tvm = header["tvm"]
    return (
        f"- TVM {tvm['version']}, commit {tvm['commit'] or 'unknown'}, "
        f"apache-tvm-ffi {tvm['ffi']}, LLVM {tvm['llvm']}, Python {tvm['python']}"
    )


def format_bug_report(
    summary: str,
    case: Case,
    result: Result,
    change: Change | None,
    headers: Sequence[Mapping[str, Any]],
    script: str,
) -> str:
    """Return the report in Markdown. `headers` describe the base, if any, then the failing TVM."""
    *base, new = headers
    names = formatting.format_truncated_list(list(dict.fromkeys(list_operators(case))))
    expected = "This graph compiles and runs, and gives NumPy's values without unnecessary copies:"
    actual = [line for item in result.findings for line in (item.message, *item.evidence)]
    if base:
        expected = f"This graph does as well as on TVM {base[0]['tvm']['version']}:"
    if change:
        actual = list(comparison_text.list_details(change))
    tensors = [f"{item.name}: {item.declared_dtype}{list(item.shape)}" for item in case.tensors]
    target = new["settings"]["target"] or case.target or f"llvm for {new['tvm']['cpu']}"
    parts = [
        f"# [Bug] `{names}` on TVM {new['tvm']['version']}: `{summary.replace('`', "'")}`",
        "### Expected behavior",
        expected,
        _format_code_block([*tensors, *format_program(case)]),
        "### Actual behavior",
        f"With {result.variant}:",
        _format_code_block(actual),
        "### Environment",
        "\n".join(
            [
                *map(_format_version, headers),
                f"- {formatting.format_machine(new['machine'])}",
                f"- Target: `{target}`",
            ]
        ),
        "### Steps to reproduce",
        "Run this script with each of the two versions." if base else "Run this script.",
        _format_code_block(script.splitlines(), "python")
        if len(script) < _MAX_SCRIPT_LENGTH
        else "It is attached.",
    ]
    if case.module and any(tensor.file for tensor in case.tensors):
        parts.append("The data that it loads is attached.")
    if case.model:
        parts.append("The model and the data that it loads are attached.")
    return "\n\n".join(parts) + "\n"
