"""The parts of tvmbench that need more of TVM's API than the core measurement does."""

from tvmbench.model.case import Case
from tvmbench.model.variant import Fusion, Schedule, StringEnum, Target, Variant


class Capability(StringEnum):
    INDEX_ANALYSIS = "index analysis"
    LOOP_METRICS = "loop metrics"
    IR_DIFFS = "IR diffs"
    PASS_LISTS = "pass lists"
    DLIGHT = "dlight"
    TUNED = "tuned"
    MODULES = "Python cases"
    ONNX_FRONTEND = "ONNX frontend"
    TORCH_FRONTEND = "PyTorch frontend"
    SCRIPT_IMPORT = "script import"
    ROOFLINE = "roofline"
    CUDA = "CUDA"
    TENSOR_CORES = "tensor cores"
    RPC = "RPC"


PURPOSES = {
    Capability.INDEX_ANALYSIS: "out-of-bounds indices, data races and launch limits",
    Capability.LOOP_METRICS: "memory traffic, arithmetic and loop counts",
    Capability.IR_DIFFS: "the pass at which two TVMs first differ",
    Capability.PASS_LISTS: "--fusion off",
    Capability.DLIGHT: "--schedule dlight",
    Capability.TUNED: "--schedule tuned, and tune",
    Capability.MODULES: "cases with a module or a model",
    Capability.ONNX_FRONTEND: ".onnx models",
    Capability.TORCH_FRONTEND: ".pt2 models",
    Capability.SCRIPT_IMPORT: "import --run",
    Capability.ROOFLINE: "the hardware limit that --peers shows",
    Capability.CUDA: "--target cuda",
    Capability.TENSOR_CORES: "tuned's tensor core rewrites",
    Capability.RPC: "--rpc",
}

TVM_PATHS = {
    Capability.PASS_LISTS,
    Capability.DLIGHT,
    Capability.MODULES,
    Capability.ONNX_FRONTEND,
    Capability.TORCH_FRONTEND,
    Capability.CUDA,
}
"""The capabilities whose self-test exercises only TVM's compiler, and no code of tvmbench's.

If TVM fails such a self-test, the capability stays enabled, so that cases report the TVM defect.
"""


def list_required_capabilities(case: Case, variant: Variant) -> list[Capability]:
    """Return the capabilities without which `variant` of `case` can't be compiled."""
    model = str(case.model).lower()
    is_required = {
        Capability.MODULES: not case.is_graph,
        Capability.ONNX_FRONTEND: model.endswith(".onnx"),
        Capability.TORCH_FRONTEND: model.endswith(".pt2"),
        Capability.CUDA: variant.target is Target.CUDA,
        Capability.PASS_LISTS: variant.fusion is Fusion.OFF,
        Capability.DLIGHT: variant.schedule is Schedule.DLIGHT,
        Capability.TUNED: variant.schedule is Schedule.TUNED,
    }
    return [capability for capability, required in is_required.items() if required]
