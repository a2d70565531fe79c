"""Lists the TVM names that tvmbench uses, and makes a TVM that lacks some of them."""

import ast
import re
from pathlib import Path

from support import ROOT, create_patched_tvm

_PACKAGE = ROOT / "src/tvmbench"
_SOURCE_MODULES = re.compile(r"tvm(\..*)?|tvmbench\.tvm_api\.namespaces")
_SUBMODULES = "transform", "analysis", "frontend", "pipeline", "expr_functor", "nn", "runtime", "ir"
# The core also reads these names, outside `core.py`, to locate TVM's files and version.
_INSTALLATION_NAMES = {"base", "_LOADED_LIBS", "_LIB", "_LIB_RUNTIME", "_version"}


def list_core_names():
    text = (_PACKAGE / "tvm_api/core.py").read_text()
    names = set(re.findall(r"\w+", " ".join(re.findall(r'"([\w.{}]+)"', text))))
    return names | {f"llvm_{name}" for name in names} | _INSTALLATION_NAMES


def _iter_tvm_names(tree):
    roots = {"tvm"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and _SOURCE_MODULES.fullmatch(node.module or ""):
            roots |= {alias.asname or alias.name for alias in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, *middle, name = ast.unparse(node).split(".")
            if root in roots and set(middle) <= set(_SUBMODULES):
                yield f"llvm_{name}" if root == "llvm" else name
        elif isinstance(node, ast.Call) and re.match(r"find_(req|opt)", ast.unparse(node.func)):
            paths = (arg.value for arg in node.args if isinstance(arg, ast.Constant))
            yield from (path.rpartition(".")[2] for path in paths)


def list_capability_names():
    """Return the last part of each dotted name that only code outside the core uses."""
    trees = (ast.parse(file.read_text()) for file in _PACKAGE.rglob("*.py"))
    names = {name for tree in trees for name in _iter_tvm_names(tree) if not name.startswith("__")}
    return sorted(names - list_core_names())


def make_hiding_tvm(directory, names=()):
    """Return a TVM without `names`, and the file that lists them, which may be rewritten."""
    directory.mkdir(exist_ok=True)
    (names_file := directory / "names.txt").write_text(" ".join(names))
    patch = Path(__file__).with_name("hidden_names.py").read_text()
    return create_patched_tvm(directory, f"NAMES_FILE = {str(names_file)!r}\n{patch}"), names_file
