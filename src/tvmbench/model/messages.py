"""The arguments and return values of calls to workers. Tensors are paths of .npy files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvmbench.model.case import Case, Tensor
from tvmbench.model.graph import Graph
from tvmbench.model.result import Finding, Grid, Kernel
from tvmbench.model.variant import StringEnum, Variant

DEFAULT_TIMEOUT = 120.0
EXTRAS_DIRECTORY_VARIABLE = "TVMBENCH_EXTRAS_FOLDER"
"""The environment variable that tells a worker where the harness's packages are."""
TVMBENCH_PASS_PREFIX = "tvmbench."
"""The name prefix of the compiler passes that tvmbench defines."""
# GPU timing parameters for both TVM and PyTorch. The flush buffer exceeds every GPU's L2 cache.
GPU_WARM_UP_SECONDS, GPU_SAMPLE_CALLS, GPU_FLUSH_BYTES = 0.2, 15, 2**28
POISON = 0x7B
"""The byte that fills newly allocated memory in a checked run.

Repeated, it forms a very large float. A NaN would be less visible, because `max` may discard it.
"""
UNINITIALIZED_OUTPUT_MESSAGE = (
    "it leaves a part of a result unwritten, or adds to what was there; "
    "a buffer that is updated in place belongs among the inputs"
)
LLVM, BETWEEN_PASSES = "LLVM", "the work between passes"
Signature = list[tuple[str, str, tuple[Any, ...] | None]]
"""Each input's name, dtype and, if they are stated, dimensions."""


class Stage(StringEnum):
    """A compilation stage whose output `tvmbench show` can print."""

    RELAX = "relax"
    REWRITTEN = "rewritten"
    LEGALIZED = "legalized"
    GROUPED = "grouped"
    FUSED = "fused"
    SCHEDULED = "scheduled"
    LOWERED = "lowered"
    TIR = "tir"
    LLVM = "llvm"
    ASM = "asm"
    CUDA = "cuda"


@dataclass(frozen=True)
class Revision:
    """The version and commit, according to git, of a TVM that was built from source."""

    version: str
    commit: str


@dataclass(frozen=True)
class Environment:
    """The Python interpreter and import path that a worker runs with."""

    python: str
    path: tuple[str, ...] = ()
    """The directories that are prepended to `sys.path`."""
    revision: Revision | None = None
    """Overrides `tvm.__version__`, which is often out of date in a source tree."""
    library_directory: str | None = None
    """The directory with the shared libraries of a source build's core package."""


@dataclass(frozen=True)
class Rpc:
    """The address of an RPC server, or with a `key`, of a tracker."""

    host: str
    port: int
    key: str | None
    timeout: int
    """The server ends a session after this many seconds."""

    def __str__(self) -> str:
        address = f"{self.host}:{self.port}"
        return f"{address}/{self.key}" if self.key else address


@dataclass(frozen=True)
class CudaTools:
    """The CUDA tools that were found: nvcc's path, and the name of each device."""

    nvcc: str | None = None
    gpu: str | None = None
    opencl: str | None = None
    arch: str = "sm_90"
    missing_runtime_reason: str | None = None
    """Why this TVM can't use a GPU, whether or not the machine has one."""


@dataclass(frozen=True)
class Settings:
    """The user's options for compiling and running. `pipeline` has the form `module:function`.

    Generated reproducers pass the first three fields by position.
    """

    target: Mapping[str, Any] | None = None
    pipeline: str | None = None
    pipeline_directory: str = "."
    """The directory that contains the module of `pipeline`."""
    tuning: Mapping[str, Mapping[str, str]] | None = None
    """The tuning records: for each case digest, the options that replace `tuned`'s defaults."""
    rpc: Rpc | None = None
    compile_only: bool = False
    """Whether no kernel is to be run, which waives the checks `run` and `values`."""

    def with_case_defaults(self, case: Case) -> "Settings":
        """Return a copy with the target and pipeline of `case`, unless the user overrides them."""
        is_replaced = self.target and (
            not case.target or case.target["kind"] == self.target["kind"]
        )
        target = self.target if is_replaced else case.target
        return replace(self, target=target, pipeline=self.pipeline or case.pipeline)


@dataclass(frozen=True)
class Installation:
    """The TVM that a worker imported."""

    version: str
    commit: str | None
    ffi: str
    llvm: int
    cpu: str
    python: str
    path: str
    libraries: tuple[str, ...]
    published: bool
    ffi_path: str = ""
    core_paths: tuple[str, ...] = ()
    """The packages besides `tvm` and its FFI that programs are compiled and run with."""


@dataclass(frozen=True)
class Progress:
    """An intermediate value, sent before a call returns so that it survives a crash."""

    value: Any


@dataclass(frozen=True)
class BuildRequest:
    """Everything that a worker needs to compile one variant."""

    case: Case
    variant: Variant
    weights: Mapping[str, str]
    """The file of each weight, by name."""
    settings: Settings
    tools: CudaTools | None = None
    """The CUDA tools for a CUDA variant, and None for a CPU variant."""
    has_non_finite_data: bool = False
    """Whether an input or a weight has NaN or infinity."""


@dataclass(frozen=True)
class GraphForm:
    """A module's entry function, converted to a `Graph` and its tensors."""

    graph: Graph
    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    sizes: Mapping[str, int]
    """The value of each symbolic size."""
    attrs: Mapping[str, Any]

    def apply_to_case(self, case: Case) -> Case:
        """Return a copy of `case` with this graph instead of its module or model."""
        parts = {name: getattr(self, name) for name in ("graph", "inputs", "weights", "attrs")}
        cleared_fields: dict[str, Any] = {"module": None, "model": None, "frontend": {}}
        return replace(case, dynamic=self.sizes, **parts, **cleared_fields)


@dataclass(frozen=True)
class CompileCost:
    """The CPU time and the memory used by a compilation, or by one of its phases."""

    stages: Mapping[str, float]
    """CPU seconds by pass name, plus the entries `LLVM` and `BETWEEN_PASSES`."""
    memory: int
    """The peak increase in the process's memory, in bytes."""

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())

    @classmethod
    def combine(cls, costs: Sequence["CompileCost"]) -> "CompileCost":
        """Return the cost of consecutive phases: the sum of the times, and the peak memory."""
        names = dict.fromkeys(name for cost in costs for name in cost.stages)
        stages = {name: sum(cost.stages.get(name, 0) for cost in costs) for name in names}
        return cls(stages, max(cost.memory for cost in costs))


@dataclass(frozen=True)
class Lowered:
    """The summary of a variant after the Relax passes, before code generation."""

    fingerprint: str
    """A hash that is equal for modules which will compile to the same program."""
    rewrites: tuple[str, ...]
    cost: CompileCost
    choices: Mapping[str, Sequence[str]]
    """The options of each decision that `tuned` made, its default first."""


@dataclass(frozen=True)
class Linked:
    """The summary of a variant after code generation."""

    parallel: bool
    """Whether the machine code uses the thread pool."""
    cost: CompileCost
    unsupported_reason: str | None
    """Why the host can't run the code, if it was compiled for another processor."""


@dataclass(frozen=True)
class Placement:
    """The threads, processor, memory layout and device with which a program is timed."""

    threads: int
    seed: int
    """The random seed for the addresses of the program's tensors."""
    processor: int | None = None
    """The index, among the usable processors, of the one that the calling thread is pinned to."""
    pages: str | None = None
    """The path of an in-memory file whose pages both programs of a paired timing use."""
    shares_buffers: bool = True
    """Whether `pages` also holds the buffers that a call writes, besides inputs and weights."""
    device: str | None = None
    """The preferred device, which is used if it is still available."""


@dataclass(frozen=True)
class InterleavingPlan:
    """One process's parameters for alternating its timing samples with those of another process."""

    count: int
    calls: int | None
    """The timed calls per sample, after a warm-up call. None means one call without a warm-up."""
    inbox: str
    """The named pipe on which this process waits before each sample."""
    outbox: str
    partner_pid: int
    """The id of the other process."""
    runs_first: bool


@dataclass(frozen=True)
class KernelSubset:
    """A subset of a program's kernel launches, saved so that it can be timed separately."""

    launches: tuple[tuple[str, tuple[str | int | float, ...]], ...]
    """Each kernel's name and arguments. A tensor is the path of its file."""
    share: float
    """The fraction of the program's time that these launches took."""


def compute_calls_per_sample(seconds_per_call: float, sample_seconds: float = 0.002) -> int:
    return max(round(sample_seconds / max(seconds_per_call, 1e-8)), 1)


@dataclass(frozen=True)
class Memory:
    """The address and type of a tensor, as the virtual machine passed it."""

    address: int
    shape: tuple[int, ...]
    dtype: str
    size: int
    read_only: bool = False
    """Whether the tensor is an input or a weight."""


@dataclass(frozen=True)
class Launch:
    """One call of a kernel, with its arguments."""

    name: str
    arguments: tuple[Memory | int | float, ...]


@dataclass(frozen=True)
class DataFlow:
    """The arguments that one kernel launch reads, writes and copies."""

    reads: tuple[Memory, ...] = ()
    writes: tuple[Memory, ...] = ()
    copied: tuple[Memory, ...] = ()
    """The source of each written tensor, if each is an exact copy of an argument."""
    bytes_written: int = 0
    moves_data: bool = False
    """Whether the kernel is known to store only values that it has loaded."""
    grids: tuple[Grid, ...] = ()
    call_counts: Mapping[str, int] = field(default_factory=dict)
    """The number of calls to each runtime function that a kernel may call in a loop."""


@dataclass(frozen=True)
class Trace:
    """The memory addresses, outputs and faults of one completed call of a program."""

    arguments: tuple[Memory, ...]
    allocated: tuple[Memory, ...]
    results: tuple[Memory, ...]
    outputs: tuple[str, ...]
    """The files of the outputs. Empty if the kernels did not run."""
    overruns: tuple[Finding, ...]
    """Writes outside a kernel's arguments, or into an input or a weight."""
    unrepeatable: Finding | None = None
    """A finding if a second run of a kernel, or of the program, gave different results."""
    builtin_calls: tuple[str, ...] = ()
    """The names of the virtual machine's builtin functions that the program called."""
    skip_reason: str | None = None
    """Why OpenCL did not run the kernels as compiled. `outputs` are from untensorized kernels."""


@dataclass(frozen=True)
class Analysis:
    """The metrics and the kernel launches of one call of a program."""

    metrics: Mapping[str, Any]
    launches: tuple[Kernel, ...]
    runtime_calls: Mapping[str, int]
