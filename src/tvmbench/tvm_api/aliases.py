"""Adds aliases to TVM's modules, so that user code written for another TVM version runs."""

import inspect
import sys
import types
from typing import Any

import tvm

from tvmbench.tvm_api import core
from tvmbench.tvm_api.lookup import CORE_PACKAGE, find_optional
from tvmbench.tvm_api.namespaces import RENAMED_NODES, llvm, tirx
from tvmbench.tvm_api.target_scope import get_current_target, use_target

HAS_SEPARATE_CORE = CORE_PACKAGE is not tvm
_MOVED_MODULES = "ir", "tirx", "sym", "target", "script", "transform"
_MOVED_MEMBERS = {
    "": "IRModule cpu cuda get_global_func register_global_func",
    "runtime.": "Tensor tensor empty num_threads Object from_dlpack",
}
_MOVED_STATEMENTS = "For ForKind While SeqStmt Evaluate Bind IntImm FloatImm Var"
_LLVM_FUNCTIONS = "get_system_cpu", "get_system_triple", "get_cpu_features", "version_major"


def _add_alias(path: str, value: Any) -> None:
    """Set `tvm.<path>` to `value`, unless that attribute exists or `value` is None."""
    parent_path, _, name = f"tvm.{path}".rpartition(".")
    if value is not None and (parent := sys.modules.get(parent_path)):
        value = vars(parent).setdefault(name, value)
        if inspect.ismodule(value):
            sys.modules.setdefault(f"tvm.{path}", value)


def _add_target_scope() -> None:
    scopes = []

    def enter_scope(target: Any) -> Any:
        scopes.append(use_target(target))
        scopes[-1].__enter__()
        return target

    core.Target.__enter__ = enter_scope
    core.Target.__exit__ = lambda _, *exception: scopes.pop().__exit__(*exception)
    core.Target.current = staticmethod(lambda allow_none=True: get_current_target())


def _add_released_names() -> None:
    for name in _MOVED_MODULES if HAS_SEPARATE_CORE else ():
        _add_alias(name, module := find_optional(name))
        # Without these entries, `import tvm.script.parser` would run that module a second time.
        for key in [key for key in sys.modules if key.startswith(f"{module.__name__}.")]:
            sys.modules.setdefault(
                f"tvm.{name}{key.removeprefix(module.__name__)}", sys.modules[key]
            )
    for prefix, names in _MOVED_MEMBERS.items():
        for name in names.split():
            _add_alias(prefix + name, find_optional(prefix + name, name))
    _add_alias("arith", find_optional("sym"))
    _add_alias("te.create_prim_func", find_optional("te.create_function"))
    _add_alias("tirx.build", find_optional("tirx.compile"))
    for name in [*RENAMED_NODES, *_MOVED_STATEMENTS.split()]:
        _add_alias(f"tirx.{name}", getattr(tirx, name, None))
    codegen = types.ModuleType("tvm.target.codegen")
    vars(codegen).update({f"llvm_{name}": getattr(llvm, name, None) for name in _LLVM_FUNCTIONS})
    _add_alias("target.codegen", codegen)
    if not hasattr(core.Target, "__enter__"):
        _add_target_scope()


def _add_successor_names() -> None:
    _add_alias("te.create_function", find_optional("te.create_prim_func"))
    _add_alias("tirx.Function", core.PrimFunc)
    _add_alias("sym", find_optional("arith"))
    for name in _MOVED_STATEMENTS.split():
        _add_alias(f"ir.{name}", getattr(tirx, name, None))


def install_aliases() -> None:
    """Add aliases for names from both older and newer TVMs. No existing name is replaced."""
    _add_released_names()
    _add_successor_names()
