"""Every TVM name that the core measurement needs.

The core builds a graph, compiles it with TVM's default pipelines, checks its values, counts its
launches and copy kernels, hashes its machine code and times it. A TVM that lacks a required name
is unusable. Every other TVM name is needed only by an optional `Capability`.
"""

import tvm

from tvmbench.tvm_api.lookup import find_optional, find_required

VERSION: str = tvm.__version__

# Building a graph.
operators = find_required("relax.op")
BlockBuilder = find_required("relax.BlockBuilder")
RelaxFunction = find_required("relax.Function")
RelaxVar = find_required("relax.Var")
RelaxTuple = find_required("relax.Tuple")
ShapeExpr = find_required("relax.ShapeExpr")
# Where TensorStructInfo exists, TensorType is an unrelated class.
TensorType = find_required("relax.TensorStructInfo", "relax.TensorType")
Constant = find_required("ir.GenericConst", "relax.Constant")
PrimValue = find_optional("relax.PrimValue")
ScalarType = find_required("ir.PrimExpr" if PrimValue else "ir.PrimType")
ScalarVar = find_required("tirx.Var")
make_scalar = find_required("tirx.const")
make_min = find_required("tirx.min")
make_max = find_required("tirx.max")

# Compiling a module.
IRModule = find_required("IRModule")
PrimFunc = find_required("tirx.PrimFunc", "tirx.Function")
Target = find_required("target.Target")
PassContext = find_required("transform.PassContext")
pass_instrument = find_required("instrument.pass_instrument", "transform.pass_instrument")
get_pipeline = find_required("relax.get_pipeline")
get_default_pipeline = find_required("relax.get_default_pipeline")
compile_module = find_required("compile")
structural_hash = find_required("structural_hash")
LLVM_TEMPLATES = "target.codegen.llvm_{}", "codegen.llvm_{}", "codegen.llvm.{}"
get_system_cpu = find_required(*(path.format("get_system_cpu") for path in LLVM_TEMPLATES))
get_llvm_version = find_required(*(path.format("version_major") for path in LLVM_TEMPLATES))

# Running and timing a program.
VirtualMachine = find_required("relax.VirtualMachine")
get_cpu = find_required("cpu")
make_tensor = find_required("runtime.tensor")
from_dlpack = find_required("runtime.from_dlpack", "from_dlpack")
get_global_func = find_required("get_global_func")
time_evaluator = find_optional("runtime.time_evaluator")
"""None in the versions in which `time_evaluator` is a method of runtime modules."""
