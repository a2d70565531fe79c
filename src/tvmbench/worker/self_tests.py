"""A self-test for each capability, which raises if a known program gives an unexpected result."""

import functools
import importlib
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvmbench.model.capabilities import Capability
from tvmbench.model.case import Case, RowFilter, Tensor
from tvmbench.model.failures import MissingApi
from tvmbench.model.graph import Call, Graph, Ref
from tvmbench.model.messages import BuildRequest, CudaTools, Launch, Memory, Settings, Stage, Trace
from tvmbench.model.tensor_files import save_array
from tvmbench.model.variant import Fusion, Schedule, Target, Variant
from tvmbench.tvm_api import core
from tvmbench.tvm_api.lazy_imports import import_with_fallback
from tvmbench.worker.build.pass_instrument import create_stage_recorder
from tvmbench.worker.build.relax_module import build_graph_module
from tvmbench.worker.program import Compiler, Program

_LENGTH = 64
_INPUT = Tensor("x", "float32", (2, _LENGTH), (2, _LENGTH))
_STEPS = {"y": Call("nn.softmax", (Ref("x"),), {}), "z": Call("negative", (Ref("y"),), {})}
_CASE = Case(
    id="self_test",
    file=__file__,
    table="self_test",
    about="",
    source="",
    tags=(),
    text="",
    params={},
    inputs=(_INPUT,),
    weights=(),
    graph=Graph(_STEPS, Ref("z")),
    dynamic={},
    passes=(),
    config={},
    only=RowFilter({}),
    expect=(),
    known=(),
    fail_on=None,
    fail_above=None,
)
_STOCK_VARIANT = Variant(Target.CPU, Fusion.ON, Schedule.STOCK, 1)


def _require(condition: object, description: str) -> None:
    if not condition:
        raise MissingApi(f"on a known program, {description}", by_tvm=False)


def _make_compiler(variant: Variant, tools: CudaTools | None = None) -> Compiler:
    return Compiler(BuildRequest(_CASE, variant, {}, Settings(), tools))


def _compile_variant(variant: Variant, tools: CudaTools | None = None) -> Program:
    return _make_compiler(variant, tools).lower(allow_slow_imports=True).link()


def _flatten_stencil(offset: int) -> tuple[Any, Launch]:
    """Return a scheduled stencil kernel after buffer flattening, and a `Launch` of that kernel.

    The kernel pads its input into a temporary. With `offset` 2 it reads the temporary's last
    element, and with `offset` 3 it reads out of bounds.
    """
    from tvm import te

    from tvmbench.tvm_api.tir_building import PARALLEL, VECTORIZED, create_function, set_loop_kinds

    x = te.placeholder([_LENGTH], name="x")
    padded = te.compute(
        [_LENGTH + 2], lambda i: te.if_then_else(te.all(i >= 1, i <= _LENGTH), x[i - 1], 0.0), "pad"
    )
    shape = _LENGTH // 4, 4
    y = te.compute(
        shape, lambda row, lane: padded[4 * row + lane] + padded[4 * row + lane + offset]
    )
    # Avoid `Schedule`: a bug in its primitives must fail a check, not disable this capability.
    function = set_loop_kinds(create_function([x, y]), {"row": PARALLEL, "lane": VECTORIZED})
    stages: dict[Stage, Any] = {}
    instrument = create_stage_recorder(stages.__setitem__, lambda *_: None, lambda _: None)
    with core.PassContext(instruments=[instrument]):
        core.compile_module(core.IRModule({"main": function}), "llvm")
    _require(Stage.TIR in stages, "no known buffer-flattening pass was run")
    arguments = (Memory(0, dims, "float32", 4 * _LENGTH) for dims in ((_LENGTH,), shape))
    return stages[Stage.TIR]["main"], Launch("main", tuple(arguments))


def _test_index_analysis() -> None:
    from tvmbench.worker.inspect.metrics import LoopAnalyzer

    messages = []
    for function, launch in map(_flatten_stencil, (2, 3)):
        findings = LoopAnalyzer({"main": function}).find_violations([launch], threads=2)
        messages.append("; ".join(finding.message for finding in findings))
    _require(not messages[0], f"index analysis reports a false positive: {messages[0]}")
    _require(
        f"reads element {_LENGTH + 2} " in messages[1],
        "index analysis misses an out-of-bounds read",
    )


def _test_loop_metrics() -> None:
    from tvmbench.worker.inspect.assembly import Assembly
    from tvmbench.worker.inspect.launch_metrics import LaunchAnalyzer
    from tvmbench.worker.inspect.metrics import LoopAnalyzer

    function, launch = _flatten_stencil(2)
    analyzer, trace = LaunchAnalyzer({}, Assembly(""), {}), Trace((), (), (), (), ())
    metrics = LoopAnalyzer({"main": function}).analyze([launch], trace, analyzer).metrics
    expected_metrics = {
        "bytes_read": 4 * _LENGTH,
        "bytes_written": 4 * _LENGTH,
        "temp_bytes": 4 * (_LENGTH + 2),
        "arithmetic_ops": _LENGTH,
        "parallel_loops": 1,
        "vector_loops": 1,
    }
    for name, expected in expected_metrics.items():
        _require(metrics[name] == expected, f"{name} is {metrics[name]} and not {expected}")


def _test_ir_diffs() -> None:
    canonical_ir = _make_compiler(_STOCK_VARIANT).trace_passes()[-1][1]
    _require(
        re.search(r"for .*:\n(.*\n)*.*\] = .*exp", canonical_ir), "the canonical IR has no loops"
    )


def _test_pass_lists() -> None:
    program = _compile_variant(replace(_STOCK_VARIANT, fusion=Fusion.OFF))
    _require(program.get_kernel_code("softmax"), "fusion off gives no separate 'softmax' kernel")


def _test_tuned() -> None:
    lowered = _make_compiler(replace(_STOCK_VARIANT, schedule=Schedule.TUNED)).lower(True)
    _require(lowered.get_summary().rewrites, "no rewrite applies")
    lowered.link()


def _test_modules() -> None:
    from tvmbench.worker.build.schedules import ScheduleTracker
    from tvmbench.worker.build.user_module import as_program
    from tvmbench.worker.execute.references import ModuleReference

    with ScheduleTracker().track(), tempfile.TemporaryDirectory() as directory:
        module = as_program(build_graph_module(_CASE, {}), _CASE, {})
        form = ModuleReference(
            module, _CASE.inputs, [], directory, was_scheduled=False
        ).read_graph()
    _require(form is not None, "a module of two operators can't be converted to a graph")


def _convert_model(suffix: str, save_model: Callable[[str], object]) -> None:
    from tvmbench.worker.build.frontends import convert_model

    with tempfile.TemporaryDirectory() as directory:
        save_model(file := f"{directory}/model{suffix}")
        _require("main" in convert_model(_CASE, file), "the frontend creates no function 'main'")


def _test_onnx_frontend() -> None:
    onnx = import_with_fallback("onnx")
    signature = f"(float{list(_INPUT.shape)} x) => (float{list(_INPUT.shape)} y)"
    text = f'<ir_version: 8, opset_import: ["": 17]> graph {signature} {{ y = Relu(x) }}'
    _convert_model(".onnx", functools.partial(onnx.save, onnx.parser.parse_model(text)))


def _test_torch_frontend() -> None:
    torch = import_with_fallback("torch")
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(_INPUT.shape),))
    _convert_model(".pt2", functools.partial(torch.export.save, program))


def _test_script_import() -> None:
    from tvmbench.worker.capture.describing import capture_script

    code = """
@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((4,), "float32")):
        return R.exp(x)

tvm.compile(Module, "llvm")
"""
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "script.py")).write_text(code)
        result = capture_script(str(file), ())
    _require(len(result.programs) == 1, f"no program is captured: {'; '.join(result.faults)}")


def _test_roofline() -> None:
    from tvmbench.worker.execute.roofline import RooflineKernels

    RooflineKernels(Settings(), 2**12, 2**12)


def _test_cuda() -> None:
    variant = Variant(Target.CUDA, Fusion.PLAIN, Schedule.STOCK, 0)
    program = _compile_variant(variant, CudaTools())
    program.get_summary()
    with tempfile.TemporaryDirectory() as directory:
        data = save_array(Path(directory, "x"), np.ones(_INPUT.shape, np.float32))
        program.start_checked_run(1, guarded=False).run([data], directory)


def _test_tensor_cores() -> None:
    from tvmbench.tuned.core.gpu import require_wmma

    require_wmma()


def _test_rpc() -> None:
    from tvmbench.worker.devices.rpc_session import acquire_lease

    _require(
        acquire_lease(None).session.get_function("runtime.NumThreads")(),
        "an RPC session reports 0 threads",
    )


class _SelfTest(NamedTuple):
    run: Callable[[], object]
    modules: tuple[str, ...]
    """The capability's modules, relative to `tvmbench`."""


_SELF_TESTS: Mapping[Capability, _SelfTest] = {
    Capability.INDEX_ANALYSIS: _SelfTest(_test_index_analysis, ("worker.inspect.metrics",)),
    Capability.LOOP_METRICS: _SelfTest(_test_loop_metrics, ("worker.inspect.metrics",)),
    Capability.IR_DIFFS: _SelfTest(_test_ir_diffs, ("worker.inspect.canonical_ir",)),
    Capability.PASS_LISTS: _SelfTest(_test_pass_lists, ()),
    Capability.DLIGHT: _SelfTest(
        lambda: _compile_variant(replace(_STOCK_VARIANT, schedule=Schedule.DLIGHT)), ()
    ),
    Capability.TUNED: _SelfTest(_test_tuned, ("tuned",)),
    Capability.MODULES: _SelfTest(_test_modules, ("worker.source",)),
    Capability.ONNX_FRONTEND: _SelfTest(_test_onnx_frontend, ()),
    Capability.TORCH_FRONTEND: _SelfTest(_test_torch_frontend, ()),
    Capability.SCRIPT_IMPORT: _SelfTest(_test_script_import, ()),
    Capability.ROOFLINE: _SelfTest(_test_roofline, ("worker.execute.roofline",)),
    Capability.CUDA: _SelfTest(_test_cuda, ("worker.build.nvcc", "worker.devices.host_emulation")),
    Capability.TENSOR_CORES: _SelfTest(_test_tensor_cores, ("tuned",)),
    Capability.RPC: _SelfTest(_test_rpc, ("worker.devices.device_run",)),
}


def import_capability(capability: Capability) -> None:
    for name in _SELF_TESTS[capability].modules:
        importlib.import_module(f"tvmbench.{name}")


def test_capability(capability: Capability) -> None:
    _SELF_TESTS[capability].run()
