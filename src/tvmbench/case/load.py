"""Loads `Case` objects from TOML files."""

import contextlib
import importlib.util
import json
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tvmbench.case import programs, rows
from tvmbench.case.expressions import parse_graph, parse_passes
from tvmbench.case.locate import format_path, locate_error, read_text
from tvmbench.case.schema import CaseTable, validate_table
from tvmbench.case.tensors import check_packed, parse_tensor
from tvmbench.model.case import Case, Tensor, is_case_file_name
from tvmbench.model.errors import InvalidCase, UsageError, format_unknown_name
from tvmbench.model.graph import Call, Graph, Ref, Symbol
from tvmbench.model.result import METRICS
from tvmbench.model.variant import AXES

MAX_FILE_BYTES = 2**24
RESERVED_NAMES = {*AXES, *METRICS, "id"}
"""The names that a size in `params` must not have."""


def bundled_cases() -> Path:
    """Return the `cases/` directory: in the package of a wheel, or at the root of a checkout."""
    package = Path(__file__).parents[1]
    return package / "cases" if (package / "cases").is_dir() else package.parents[1] / "cases"


def load_cases(paths: Sequence[Path] = ()) -> list[Case]:
    """Load the cases in the files and directories `paths`, or the bundled cases if it is empty."""
    files = {
        file.resolve(): file
        for path in paths or [bundled_cases()]
        for file in _list_case_files(path.expanduser())
    }
    cases: dict[str, Case] = {}
    for file in files.values():
        for case in load_file(file):
            if (first := cases.setdefault(case.id, case)) is not case:
                clash = f"{format_path(first.file)} has a case {case.id!r} too; rename one"
                raise locate_error(InvalidCase(clash), file, case.table)
    return list(cases.values())


def _is_case_file(file: Path, directory: Path) -> bool:
    """Return whether `file` has a case file's name and no hidden parent below `directory`."""
    hidden = any(part.startswith(".") for part in file.relative_to(directory).parts)
    return is_case_file_name(file) and not hidden


def _list_case_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(file for file in path.rglob("*") if _is_case_file(file, path)):
        return files
    raise UsageError(f"{path}: this directory has no .toml case files")


def load_file(file: Path) -> list[Case]:
    name = format_path(file)
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(
                f"{name}: over the limit of {MAX_FILE_BYTES >> 20} MiB; put data in a .npy file"
            )
        document = tomllib.loads(read_text(file))
    except OSError as error:
        raise UsageError(f"{name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}:{line}: this is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        line_match = re.search(r"at line (\d+)", str(error))
        line = int(line_match[1]) if line_match else len(read_text(file).splitlines())
        text = "".join(read_text(file).split("\n")[line - 1 : line])
        # Name a non-ASCII quote or space, which is hard to tell from its ASCII counterpart.
        character_names = (
            unicodedata.name(c, "").lower() for c in text if not (c.isascii() or c.isalnum())
        )
        quoted_line = f"{text.strip()[:60]!r}" + "".join(
            f", which has a {c}" for c in list(character_names)[:1]
        )
        raise UsageError(f"{name}:{line}: not valid TOML: {error} in {quoted_line}") from None
    if not document:
        raise UsageError(f"{name}:1: this file has no cases")
    return [
        case for table, body in document.items() for case in _iter_table_cases(file, table, body)
    ]


def load_table(file: Path, name: str, body: Mapping[str, Any]) -> Case:
    """Load the first case of the table `body` as if it were in `file`. Raises `InvalidCase`."""
    return _build_case(file, name, name, validate_table(body), 0)


def _iter_table_cases(file: Path, table_name: str, body: Any) -> Iterator[Case]:
    name = table_name
    try:
        table = validate_table(body)
        names = set()
        for index, params in enumerate(table.params):
            name = table_name + _format_id_suffix(params)
            if name in names:
                raise InvalidCase("two rows of 'params' have the same id", "params", index)
            names.add(name)
            yield _build_case(file, table_name, name, table, index)
    except InvalidCase as error:
        raise locate_error(error, file, table_name, name) from None


def _format_id_suffix(params: Mapping[str, Any]) -> str:
    def format_value(value: Any) -> str:
        compact = json.dumps(value, separators=(",", ":"), default=str)
        return value if isinstance(value, str) else compact

    if "id" in params:
        return f"[{format_value(params['id'])}]"
    return f"[{','.join(f'{k}={format_value(v)}' for k, v in params.items())}]" if params else ""


@contextlib.contextmanager
def _extend_error_keys(*keys: str | int) -> Iterator[None]:
    """Prepend `keys` to the key path of an `InvalidCase` that is raised inside the context."""
    try:
        yield
    except InvalidCase as error:
        raise InvalidCase(str(error), *keys, *error.keys, line=error.line) from None
    except ZeroDivisionError:
        raise InvalidCase("division by zero", *keys) from None


def _convert_lists_to_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_lists_to_tuples(item) for key, item in value.items()}
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def _get_dynamic_sizes(names: Iterable[str], params: Mapping[str, Any]) -> dict[str, int]:
    for name in names:
        if name not in params:
            raise InvalidCase(format_unknown_name("name in 'params'", name, params), "dynamic")
        if type(params[name]) is not int:
            raise InvalidCase(
                f"{name!r} must be an integer to be dynamic, got {params[name]!r}", "dynamic"
            )
    return {name: params[name] for name in names}


def _build_case(file: Path, table_name: str, name: str, table: CaseTable, row: int) -> Case:
    params = table.params[row]
    for key in params.keys() & {*AXES, *METRICS}:
        raise InvalidCase(f"{key!r} is a variant axis or a metric; rename it", "params", row)
    sizes = _get_dynamic_sizes(table.dynamic, params)
    values = _convert_lists_to_tuples(params) | {size: Symbol(size) for size in sizes}
    names = dict(values)

    tensors: dict[str, list[Tensor]] = {"inputs": [], "weights": []}
    for group, members in tensors.items():
        for tensor_name, tensor_table in getattr(table, group).items():
            with _extend_error_keys(group, tensor_name):
                if tensor_name in names:
                    raise InvalidCase(f"the name {tensor_name!r} is already taken")
                tensor = parse_tensor(tensor_name, tensor_table, values, sizes, file.parent)
                if group == "weights" and tensor.dims != tensor.shape:
                    raise InvalidCase("a weight is a constant, so its shape can't be dynamic")
            members.append(tensor)
            names[tensor_name] = Ref(tensor_name)
    for size in sizes:
        is_a_dimension = any(Symbol(size) in tensor.dims for tensor in tensors["inputs"])
        if not (is_a_dimension or table.module or table.model):
            raise InvalidCase(
                f"{size!r} must equal a dimension of an input to be dynamic", "dynamic"
            )

    programs.check_combination(table)
    graph, directory = Graph({}, ()), file.parent
    if not (table.model or table.module):
        with _extend_error_keys("graph"):
            graph = parse_graph(table.graph, names)
            check_packed(graph, [*tensors["inputs"], *tensors["weights"]])
    passes: list[Call] = []
    for index, text in enumerate(table.passes):
        with _extend_error_keys("passes", index):
            passes.extend(parse_passes(text, _convert_lists_to_tuples(params)))
    return Case(
        id=f"{file.stem}/{name}",
        file=str(file.resolve()),
        table=table_name,
        about=table.about,
        source=table.source,
        tags=tuple(table.tags),
        text=table.graph.strip() or _format_graph_placeholder(table),
        params=params,
        inputs=tuple(tensors["inputs"]),
        weights=tuple(tensors["weights"]),
        graph=graph,
        dynamic=sizes,
        passes=tuple(passes),
        config=dict(_flatten_config(table.config)),
        only=rows.parse_only(table),
        expect=tuple(rows.parse_expect(table, params)),
        known=tuple(rows.parse_known(table, params)),
        fail_on=rows.parse_fail_on(table),
        fail_above=table.fail_above,
        model=programs.resolve_model(directory, table.model),
        frontend=table.frontend,
        module=programs.resolve_function(directory, table.module, "module"),
        reference=programs.resolve_reference(directory, table.reference),
        pipeline=programs.resolve_function(directory, table.pipeline, "pipeline"),
        target=programs.parse_target(table.target),
        context=table.context.model_dump(exclude_none=True),
        attrs=table.attrs,
        tolerance=table.tolerance.model_dump() if table.tolerance else {},
    )


def _format_graph_placeholder(table: CaseTable) -> str:
    return f"# model: {table.model}" if table.model else f"# module: {table.module}"


def _flatten_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted option names and their values. TOML parses an unquoted dotted key as nesting."""
    for key, value in config.items():
        if isinstance(value, dict) and "." not in key:
            yield from _flatten_config(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def is_bundled(case: Case) -> bool:
    return Path(case.file).resolve().is_relative_to(bundled_cases().resolve())


def find_missing_extra(case: Case) -> str | None:
    """Return the optional package that a bundled `case` is tagged with, if it is not installed."""
    packages = (tag for tag in case.tags if tag in ("onnx", "torch") and is_bundled(case))
    return next((name for name in packages if not importlib.util.find_spec(name)), None)
