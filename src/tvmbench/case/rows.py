"""Parses `only`, `expect` and `known`, whose rows can filter on variant axes and `params`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from tvmbench.case.schema import CaseTable, KnownTable
from tvmbench.model.case import Expectation, KnownFailure, RowFilter
from tvmbench.model.change import FAIL_ON_CHOICES
from tvmbench.model.errors import InvalidCase, format_unknown_name
from tvmbench.model.result import CHECKS, METRICS
from tvmbench.model.variant import AXES, VARIANTS

Row = Mapping[str, Any]
_BOUND = re.compile(r"\s*(<=|>=|==|<|>)?\s*(\d[\d_]*)\s*")


def _matches_params(row: Row, params: Row) -> bool:
    """Return whether the keys of `row` other than variant axes match `params`.

    A list in `row` matches a parameter that equals the list or one of its elements.
    """
    return all(
        key in params
        and (params[key] == value or (isinstance(value, list) and params[key] in value))
        for key, value in row.items()
        if key not in AXES
    )


def parse_row_filter(row: Row, *keys: str | int) -> RowFilter:
    """Validate the variant axes in `row` and return their filter. `keys` is the row's key path."""
    axes = {}
    for axis in filter(row.__contains__, AXES):
        axes[axis] = tuple(row[axis]) if isinstance(row[axis], list) else (row[axis],)
        for value in axes[axis]:
            if value not in AXES[axis] or isinstance(value, bool):
                choices = ", ".join(map(repr, AXES[axis]))
                raise InvalidCase(f"{axis} is one of {choices}, not {value!r}", *keys, axis)
    where = RowFilter(axes)
    if not any(map(where.matches, VARIANTS)):
        raise InvalidCase("no variant has this combination of values", *keys)
    return where


def _check_keys(row: Row, allowed: Iterable[str], *keys: str | int) -> None:
    for key in row:
        if key not in allowed:
            raise InvalidCase(format_unknown_name("key", key, allowed), *keys, key)


def parse_only(table: CaseTable) -> RowFilter:
    _check_keys(table.only, AXES, "only")
    only = parse_row_filter(table.only, "only").axes
    implied: dict[str, tuple[str, ...]] = {}
    if table.pipeline:  # a custom pipeline replaces the default fusion and schedule
        implied |= {"fusion": ("on",), "schedule": ("stock",)}
    if table.target and table.target.get("kind") == "cuda":
        implied["target"] = ("cuda",)
    for axis, (value,) in implied.items():
        if value not in only.get(axis, [value]):
            key = "target" if axis == "target" else "pipeline"
            raise InvalidCase(f"with this {key!r}, {axis} can only be {value!r}", "only")
    return RowFilter({**only, **implied})


def parse_fail_on(table: CaseTable) -> tuple[str, ...] | None:
    for name in table.fail_on or ():
        if name not in FAIL_ON_CHOICES:
            raise InvalidCase(
                format_unknown_name("kind of regression", name, FAIL_ON_CHOICES), "fail_on"
            )
    return None if table.fail_on is None else tuple(table.fail_on)


def _parse_scope(
    table: CaseTable, row: Row, extra_keys: Iterable[str], *keys: str | int
) -> RowFilter:
    """Return the filter of `row`. Raise `InvalidCase` if it matches no case or no variant."""
    _check_keys(row, {*AXES, *extra_keys, *(name for p in table.params for name in p)}, *keys)
    if not any(_matches_params(row, params) for params in table.params):
        raise InvalidCase("this row matches no row of 'params'", *keys)
    where, only = parse_row_filter(row, *keys), parse_only(table)
    if not any(where.matches(variant) and only.matches(variant) for variant in VARIANTS):
        message = f"{keys[0]}[{keys[1]}] matches no variant allowed by only = {dict(only.axes)}"
        raise InvalidCase(message, *keys)
    return where


def _parse_condition(metric: str, value: Any, *keys: str | int) -> tuple[str, Any]:
    kind = METRICS[metric]
    if type(value) is kind:
        return "==", value
    if kind is int and isinstance(value, str) and (bound := _BOUND.fullmatch(value)):
        return bound[1] or "==", int(bound[2].replace("_", ""))
    if kind is list and isinstance(value, str):
        return ("lacks", value[4:].strip()) if value.startswith("not ") else ("has", value)
    forms = {int: 'an integer or a bound such as "<=2"', list: "a name or a list", str: "text"}
    raise InvalidCase(f"{metric} takes {forms[kind]}, not {value!r}", *keys, metric)


def parse_expect(table: CaseTable, params: Row) -> Iterator[Expectation]:
    for index, row in enumerate(table.expect):
        scope = {key: value for key, value in row.items() if key not in METRICS}
        where = _parse_scope(table, scope, METRICS, "expect", index)
        if len(scope) == len(row):
            raise InvalidCase("this row names no metric", "expect", index)
        for metric in filter(METRICS.__contains__, row):
            relation, value = _parse_condition(metric, row[metric], "expect", index)
            if _matches_params(scope, params):
                yield Expectation(metric, relation, value, where, tuple(sorted(scope)), index)


def _parse_release_range(text: str, *keys: str | int) -> str:
    text = re.sub(r"\.post\d+", "", text.strip())
    try:
        return str(SpecifierSet(f"=={text}" if text[:1].isdigit() else text))
    except InvalidSpecifier:
        example = '">=0.25,<0.27"'
        raise InvalidCase(f"{text!r} is not a version range like {example}", *keys) from None


def _check_seen(check: str, value: Any, row: KnownTable, *keys: str | int) -> None:
    if check not in row.fails:
        raise InvalidCase(f"{check!r} is not a check or a metric in 'fails'", *keys)
    if check in METRICS:
        if type(value) is not METRICS[check]:
            raise InvalidCase(f"{value!r} is not a value of {check}", *keys)
        return
    texts = value if isinstance(value, list) else [value]
    if not (texts and all(isinstance(text, str) and text.strip() for text in texts)):
        raise InvalidCase(
            f"{check} takes a substring of the failure's message, or a list of substrings", *keys
        )


def parse_known(table: CaseTable, params: Row) -> Iterator[KnownFailure]:
    for index, row in enumerate(table.known):
        keys = "known", index
        scope = row.model_extra or {}
        where = _parse_scope(table, scope, KnownTable.model_fields, *keys)
        for check in row.fails:
            if check not in (*CHECKS, *METRICS):
                raise InvalidCase(
                    format_unknown_name("check", check, (*CHECKS, *METRICS)), *keys, "fails"
                )
        for check, value in row.seen.items():
            _check_seen(check, value, row, *keys, "seen")
        releases = tuple(_parse_release_range(text, *keys, "tvm") for text in row.tvm)
        if _matches_params(scope, params):
            yield KnownFailure(
                index, tuple(row.fails), row.seen, releases, row.why, row.strict, where
            )
