"""Exposes TVM's modules under their 0.27 names, even where a later version moved their members.

A name is resolved on first use, so a missing name disables only the capability that uses it.
`relax`, `s_tir`, `te` and `topi` have not moved, and are imported from `tvm`.
"""

from typing import Any

from tvmbench.tvm_api.core import LLVM_TEMPLATES
from tvmbench.tvm_api.lookup import Namespace

RENAMED_NODES = {
    "PrimFunc": "Function",
    "BufferType": "TensorType",
    "BufferLoad": "TensorLoad",
    "BufferStore": "TensorStore",
    "BufferRegion": "TensorRegion",
    "IfThenElse": "If",
}
"""Maps the old name of each renamed TIR class to its new name."""

tirx: Any = Namespace(
    "tirx.{}", "s_tir.{}", "ir.{}", "ir.prim.{}", build="compile", **RENAMED_NODES
)
ir: Any = Namespace("ir.{}", "{}", BaseExpr="Expr")
arith: Any = Namespace("sym.{}", "arith.{}", "tirx.analysis.{}")
llvm: Any = Namespace(*LLVM_TEMPLATES)
