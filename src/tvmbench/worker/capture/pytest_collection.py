"""Finds the tests in a script, and the arguments that pytest would call them with."""

import functools
import inspect
import itertools
import unittest
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

_MAX_PARAMETER_SETS = 8


def is_test_class(name: str, value: Any) -> bool:
    if not inspect.isclass(value) or value.__module__ != "__main__":
        return False
    return name.startswith("Test") or issubclass(value, unittest.TestCase)


def collect_tests(
    namespace: Mapping[str, Any], called_names: Collection[str]
) -> Iterator[functools.partial[Any]]:
    """Yield the calls of the tests that the script has not called, functions before methods."""
    variables, called_by_script = list(namespace.items()), set(called_names)
    for name, value in variables:
        if _is_test(name, value) and name not in called_names:
            for arguments in _list_arguments(value, namespace):
                yield functools.partial(value, **arguments)
    for owner in (value for name, value in variables if is_test_class(name, value)):
        for name in dir(owner):
            if _is_test(name, method := getattr(owner, name)) and name not in called_by_script:
                for arguments in _list_arguments(
                    method, namespace, getattr(owner, "pytestmark", ())
                ):
                    yield functools.partial(_call_method, owner, name, **arguments)


def _is_test(name: str, value: Any) -> bool:
    return name.startswith("test") and inspect.isfunction(value)


def _call_method(owner: type, name: str, /, **arguments: Any) -> None:
    instance = owner(name) if issubclass(owner, unittest.TestCase) else owner()
    method = getattr(instance, name)
    for setup_name in ("setup_class", "setUpClass", "setup_method", "setUp"):
        if setup := getattr(instance, setup_name, None):
            setup(*[method][: len(inspect.signature(setup).parameters)])
    method(**arguments)


def _list_arguments(
    test: Callable[..., Any], namespace: Mapping[str, Any], class_marks: Sequence[Any] = ()
) -> Iterator[dict[str, Any]]:
    """Yield the keyword arguments for each call of `test`. Unknown fixtures are mocks."""
    fixtures = {"tmp_path": Path.cwd(), "tmpdir": Path.cwd(), **namespace}
    parameters = (name for name in inspect.signature(test).parameters if name != "self")
    fixed = {name: fixtures.get(name, mock.MagicMock()) for name in parameters}
    tables = []
    for mark in (*getattr(test, "pytestmark", ()), *class_marks):
        if mark.name == "parametrize":
            arguments = dict(zip(("argnames", "argvalues"), mark.args, strict=False)) | mark.kwargs
            keys, rows = arguments["argnames"], arguments["argvalues"]
            keys = keys.replace(",", " ").split() if isinstance(keys, str) else keys
            rows = (x.values if hasattr(x, "marks") else x if keys[1:] else [x] for x in rows)
            tables.append([dict(zip(keys, row, strict=True)) for row in rows])
    for choice in itertools.islice(itertools.product(*tables), _MAX_PARAMETER_SETS):
        yield fixed | {key: value for row in choice for key, value in row.items()}
