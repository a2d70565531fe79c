"""Validates the keys that name a model, a target or a Python function, without running any code."""

import ast
from pathlib import Path
from typing import Any

from tvmbench.case.schema import CaseTable
from tvmbench.case.tensors import resolve_inside_directory
from tvmbench.model.errors import InvalidCase, format_unknown_name

MODEL_SUFFIXES = ".onnx", ".pt2"
TARGET_KINDS = "llvm", "cuda"


def check_combination(table: CaseTable) -> None:
    program_keys = [key for key in ("graph", "model", "module") if getattr(table, key)]
    if len(program_keys) > 1:
        raise InvalidCase(
            f"give only one of {' and '.join(map(repr, program_keys))}", program_keys[-1]
        )
    if table.model and table.weights:
        raise InvalidCase(
            "'weights' is not allowed with 'model', which contains its weights", "model"
        )
    for key, owner in (("frontend", "model"), ("attrs", "graph")):
        if getattr(table, key) and program_keys != [owner]:
            raise InvalidCase(f"{key!r} requires {owner!r}", key)


def resolve_model(directory: Path, name: str | None) -> str | None:
    if name is None:
        return None
    file = resolve_inside_directory(directory, name, "model")
    if not (file.is_file() and file.suffix.lower() in MODEL_SUFFIXES):
        raise InvalidCase(f"{name!r} is not an .onnx or a .pt2 file", "model")
    return str(file)


def parse_target(options: dict[str, Any] | None) -> dict[str, Any] | None:
    if options is None:
        return None
    if (kind := options.get("kind", "llvm")) not in TARGET_KINDS:
        raise InvalidCase(format_unknown_name("kind of target", str(kind), TARGET_KINDS), "target")
    return {"kind": kind, **options}


def resolve_reference(directory: Path, text: str | None) -> str | None:
    """Validate `text` as `FILE:FUNCTION` or an .npz file, and return it with an absolute path."""
    if text is None or not text.endswith(".npz"):
        return resolve_function(directory, text, "reference")
    if not (file := resolve_inside_directory(directory, text, "reference")).is_file():
        raise InvalidCase(f"the 'reference' file {text!r} does not exist", "reference")
    return str(file)


def resolve_function(directory: Path, text: str | None, key: str) -> str | None:
    """Validate `text` as `FILE:FUNCTION`, and return it with an absolute path."""
    if text is None:
        return None
    file_name, _, function_name = text.rpartition(":")
    if not (file_name.endswith(".py") and function_name.isidentifier()):
        raise InvalidCase(f"{key!r} must have the form 'kernels.py:build', got {text!r}", key)
    file = resolve_inside_directory(directory, file_name, key)
    try:
        defined = _collect_bound_names(ast.parse(file.read_bytes()))
    except OSError as error:
        raise InvalidCase(f"can't read {file_name}: {error.strerror}", key) from None
    except SyntaxError as error:
        raise InvalidCase(f"{file_name}:{error.lineno}: {error.msg}", key) from None
    if not {function_name, "*"} & defined:
        raise InvalidCase(
            f"{file_name}: {format_unknown_name('function', function_name, defined)}", key
        )
    return f"{file}:{function_name}"


def _collect_bound_names(node: ast.AST) -> set[str]:
    """Return the names that `node` may bind, excluding those local to a function or a class."""
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
            return {name}
        case ast.alias(name, renamed):
            return {renamed or name}
    return {name for child in ast.iter_child_nodes(node) for name in _collect_bound_names(child)}
