"""Builds the descriptions of cases that are stored with results."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tvmbench.model.case import Case, KnownFailure
from tvmbench.model.graph import resolve
from tvmbench.model.saved import Defect, Description
from tvmbench.releases import RELEASES, matches_release


def describe_cases(cases: Iterable[Case]) -> dict[str, Description]:
    return {
        case.id: Description(
            case.about,
            case.source,
            "\n".join(_iter_listing_lines(case)),
            tuple(map(_describe_defect, case.known)),
            bool(case.module),
            case.tags,
        )
        for case in cases
    }


def _iter_listing_lines(case: Case) -> Iterator[str]:
    for name, value in case.params.items():
        if name != "id":
            line = f"{name} = {value!r}"
            yield f"{line}  # dynamic" if name in case.dynamic else line
    for tensor in case.tensors:
        line = f"{tensor.name}: {tensor.declared_dtype}{list(tensor.shape)}"
        yield f"{line}  # constant" if tensor in case.weights else line
    for call in case.passes:
        keywords = (f"{name}={value!r}" for name, value in resolve(call.kwargs, {}).items())
        yield f"# pass: {call.op}({', '.join([*map(repr, resolve(call.args, {})), *keywords])})"
    for name, value in case.config.items():
        yield f"# config: {name} = {value!r}"
    for key in ("context", "attrs", "frontend", "target", "tolerance"):
        for name, value in (getattr(case, key) or {}).items():
            yield f"# {key}: {name} = {value!r}"
    for key in ("reference", "pipeline"):
        if function := getattr(case, key):
            yield f"# {key}: {Path(function).name}"
    yield from ("", case.text)


def _describe_defect(row: KnownFailure) -> Defect:
    where = (f"{axis} {' or '.join(map(str, values))}" for axis, values in row.where.axes.items())
    affected_releases = {
        release.version: matches_release(row.releases, release.version) for release in RELEASES
    }
    return Defect(row.fails, row.why, ", ".join(where), affected_releases)
