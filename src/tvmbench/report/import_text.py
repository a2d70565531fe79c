"""Formats the output of `import`. A `table` is the TOML table of one imported case."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tvmbench.report.formatting import format_count

_Table = Mapping[str, Any]


def describe_settings(table: _Table) -> Iterator[str]:
    """Yield an indented line for each pass, symbolic dimension and setting of `table`."""
    yield from (f"  applies the pass {call}" for call in table.get("passes", ()))
    for symbol in table.get("dynamic", ()):
        sizes = " and ".join(dict.fromkeys(str(row[symbol]) for row in table["params"]))
        yield f"  {symbol} is symbolic, and is {sizes} at run time"
    keys = "pipeline", "target", "config", "context", "attrs", "frontend"
    yield from (f"  {key}: {table[key]}" for key in keys if table.get(key))
    if inputs_with_data := [
        name
        for name, tensor in table["inputs"].items()
        if type(tensor) is dict and tensor.keys() & {"values", "file"}
    ]:
        yield f"  has the report's values for {', '.join(inputs_with_data)}"


def describe_captured_cases(
    tables: Mapping[str, _Table], reference_sources: Mapping[str, str], errors: Sequence[str]
) -> Iterator[str]:
    """Describe the cases that `--run` captured, and the `errors` of programs not imported."""
    for name, table in tables.items():
        yield f"{name}: a {next(key for key in ('graph', 'model', 'module') if key in table)}"
        yield from describe_settings(table)
        if source := reference_sources.get(name):
            yield f"  has the expected values of {source}"
    yield from (f"not imported: {error}" for error in errors)


def describe_reproduction(
    version: str, script_failure: str | None, case_failure: str | None, unchecked_reason: str | None
) -> Iterator[str]:
    """Say whether the script fails on TVM `version`, and whether an imported case fails too."""
    if unchecked_reason:
        yield f"whether the script fails is not checked, because {unchecked_reason}"
    if script_failure:
        yield f"the script fails on TVM {version}: {script_failure}"
        yield (
            f"reproduced: {case_failure}"
            if case_failure
            else "NOT REPRODUCED: no imported case fails compile, bounds, run or values there. "
            "Compare an output directly with its expected values in the script, "
            "or give the case a 'reference'"
        )


def describe_model(
    file: Path, table: _Table, layer_count: int, uncovered_operators: Mapping[str, int]
) -> Iterator[str]:
    """Describe the model that was written to `file`, and the operators that no layer case has."""
    yield f"wrote {file}: the model, and {format_count(layer_count, 'distinct layer')}"
    for name, tensor in table["inputs"].items():
        yield f"  input {name}: {tensor if isinstance(tensor, str) else tensor['type']}"
    yield from describe_settings(table)
    for name, count in uncovered_operators.items():
        yield f"  only in the full model, because no case covers it: {name} ({count})"
