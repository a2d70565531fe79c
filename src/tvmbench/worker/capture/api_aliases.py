"""Adapts a script to the running TVM version by mapping renamed APIs."""

import importlib
import re
import sys
import types
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir

from tvmbench.model.captured import parse_target_string
from tvmbench.tvm_api import core
from tvmbench.tvm_api.aliases import HAS_SEPARATE_CORE, install_aliases
from tvmbench.tvm_api.namespaces import tirx

_KINDS = "Tensor|Shape|Tuple|Func|Object"
_TO_STRUCT_INFO = {
    rf"\b((?:relax|rx)\.(?:{_KINDS}))Type\b": r"\1StructInfo",
    r"\bout_ty=": "out_sinfo=",
    r"\bty_args=": "sinfo_args=",
}
_TO_TYPES = {
    rf"\b({_KINDS})StructInfo\b": r"\1Type",
    r"\bout_sinfo=": "out_ty=",
    r"\bsinfo_args=": "ty_args=",
    r"\.struct_info\b": ".ty",
    r"\.ret_struct_info\b": ".ret_ty",
    r"\b(?:relax|rx)\.PrimValue\(": "relax.prim_value(",
    r"\bSizeVar\(": "Var(",
    r"\bis_size_var=True": "",
}
_FOR_ALL_VERSIONS = {
    r"\bT\.block\(": "T.sblock(",
    r"\bT\.block_attr\(": "T.sblock_attr(",
    r"\.get_block\(": ".get_sblock(",
    r"""(["'])tir\.(?=[a-z_]+["'])""": r"\1tirx.",
    r"\btvm\.script\.tir\b": "tvm.script.tirx",
    r"(from tvm\.script import .*)\btir as\b": r"\1tirx as",
    r"\.asnumpy\(": ".numpy(",
    # These decorators only restrict the targets that a test runs on.
    r"@tvm(?:_tirx)?\.testing\.(?!fixture)[\w.]*(\(.*\))?$": "",
}
# Before TIR was split into tirx and s_tir, every PrimFunc was schedulable.
_FROM_ONE_TIR = {
    r"@T\.prim_func\((?!\))": "@T.prim_func(s_tir=True, ",
    r"@T\.prim_func(\(\))?$": "@T.prim_func(s_tir=True)",
    r"\bT\.alloc_buffer\(": "T.sblock_alloc_buffer(",
}
_KERNEL_CALL = r"(\bcall_(?:tir|dps_packed)\w*\((?:(?!\bcall_)[\s\S])*?)"
_BLOCK_FUNCTIONS = "sblock|axis|reads|writes|init|where"
# After TVM 0.27, the IR and runtime are in the package `tvm_tirx`, `Buffer` is renamed `Tensor`,
# and blocks are in the `Ts` dialect. The next two tables convert from and to that API.
_TO_ONE_PACKAGE = {
    r"\btvm_tirx\.codegen\.llvm\.": "tvm.target.codegen.llvm_",
    r"\btvm_tirx(\.ir)?\.transform\.pass_instrument\b": "tvm.instrument.pass_instrument",
    r"\btvm_tirx\.(tirx\.)?compile\(": "tvm.tirx.build(",
    r"\btvm_tirx\b": "tvm",
    r"from tvm\.relax import script as": "from tvm.script import relax as",
    r"from tvm\.s_tir import script as": "from tvm.script import tirx as",
    r"@Ts\.(?:function|prim_func)\((?!\))": "@Ts.prim_func(s_tir=True, ",
    r"@Ts\.(?:function|prim_func)(\(\))?$": "@Ts.prim_func(s_tir=True)",
    r"@T\.function\b": "@T.prim_func",
    r"\bT\.Tensor\b": "T.Buffer",
    r"\b(Ts?\.(?:sblock_alloc|alloc|match|decl))_tensor\(": r"\1_buffer(",
    r"\b[TI]\.dynamic\(([^,()]+)\)": r'tvm.tirx.Var(\1, "int64")',
    r"\b[TI]\.dynamic\(": "tvm.tirx.Var(",
    rf"{_KERNEL_CALL}\bty_args=": r"\1out_ty=",
    r"\b(LegalizeOps|get_pipeline|ApplyDefaultSchedule)(\((?:.*?, )??)target=[\w.]+": r"\1\2",
}
_TO_SEPARATE_CORE = {
    r"\btvm\.build\(": "tvm.compile(",
    r"\bimport tvm\.testing$": "import tvm.testing, tvm_tirx.testing",
    r"\btvm\.testing\.(main|assert_allclose)\b": r"tvm_tirx.testing.\1",
    r"@T\.prim_func\((.*)s_tir=True(?:, )?": r"@Ts.function(\1",
    r"@T\.prim_func\b": "@T.function",
    r"\bT\.Buffer\b": "T.Tensor",
    rf"\bT\.({_BLOCK_FUNCTIONS}|sblock_attr)\b": r"Ts.\1",
    r"\bT\.(sblock_alloc|match)_buffer\(": r"Ts.\1_tensor(",
    r"\bT\.(alloc|decl)_buffer\(": r"T.\1_tensor(",
    rf"{_KERNEL_CALL}\bout_ty=(R\.Tensor\((?:[^()]|\([^()]*\))*\))": r"\1ty_args=[\2]",
}
_EXCLUDED_ATTRIBUTES = "__name__", "__spec__", "transform", "analysis", "schedule"
_OLD_TARGET = re.compile(r"""(["'])((?:llvm|cuda)(?: +--?[\w-]+=[^\s"']+)+) *\1""")


def rewrite_api_names(code: str) -> str:
    """Return `code` with the API names of the running TVM. Line numbers are preserved."""
    is_before_split = "s_tir=" not in code and re.search(r"\bT\.s?block\(|\btir as T\b", code)
    tables = [
        {} if HAS_SEPARATE_CORE else _TO_ONE_PACKAGE,
        _FOR_ALL_VERSIONS,
        _TO_STRUCT_INFO if core.PrimValue else _TO_TYPES,
        _FROM_ONE_TIR if is_before_split else {},
        _TO_SEPARATE_CORE if HAS_SEPARATE_CORE else {},
    ]
    for old, new in (change for table in tables for change in table.items()):
        code = re.sub(old, new, code, flags=re.MULTILINE)
    return _OLD_TARGET.sub(lambda match: repr(parse_target_string(match[2])), code)


def _install_module(name: str, *sources: Any, **attributes: Any) -> None:
    """Create the module `name` from `sources` and `attributes`, unless it already exists."""
    parent, _, child = name.rpartition(".")
    if not hasattr(sys.modules[parent], child):
        module = sys.modules[name] = types.ModuleType(name)
        for source in sources:
            vars(module).update(
                {k: v for k, v in vars(source).items() if k not in _EXCLUDED_ATTRIBUTES}
            )
        vars(module).update(attributes)
        setattr(sys.modules[parent], child, module)


def install_old_names(code: str) -> None:
    install_aliases()
    _install_module("tvm.tir", s_tir, tvm.tirx)
    _install_module("tvm.tir.transform", s_tir.transform, tirx.transform)
    _install_module("tvm.tir.analysis", s_tir.analysis, tirx.analysis)
    _install_module("tvm.tir.schedule", s_tir.schedule)
    tensors = {"array": tvm.runtime.tensor, "NDArray": tvm.runtime.Tensor, "cpu": tvm.cpu}
    _install_module(
        "tvm.nd", **tensors, empty=tvm.runtime.empty, from_dlpack=tvm.runtime.from_dlpack
    )
    for name in ("dlight", "meta_schedule"):
        if name in code:
            _install_module(f"tvm.{name}", importlib.import_module(f"tvm.s_tir.{name}"))
    if not hasattr(relax.Var, "name_hint"):
        relax.Var.name_hint = property(lambda variable: variable.name)
    if scalar_type := getattr(tvm.ir, "PrimType", None):  # older scripts pass a dtype to NumPy
        scalar_type.__numpy_dtype__ = property(lambda self: np.dtype(str(self.dtype)))
    vars(tvm).setdefault("TVMError", RuntimeError)
    vars(tvm).setdefault("register_func", tvm.register_global_func)
    vars(tvm.ir).setdefault("structural_equal", tvm_ffi.structural_equal)
    vars(tvm.ir).setdefault("structural_hash", tvm_ffi.structural_hash)
