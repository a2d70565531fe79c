"""The object that the fork server serves. That process imports TVM but runs no program.

Methods that belong to an optional capability import its modules locally, so that the core still
works if those imports fail.
"""

import gc
import importlib.metadata
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.ma  # used by TVM's time evaluator; imported here so that children inherit it
import tvm
import tvm_ffi

from tvmbench.ipc.protocols import ServesTvm
from tvmbench.model.capabilities import Capability
from tvmbench.model.captured import ModelInputs
from tvmbench.model.case import Case
from tvmbench.model.errors import InvalidCase, format_unknown_name
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import CudaTools, Installation, Rpc, Settings, Signature
from tvmbench.model.tensor_files import load_array
from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.failure_attribution import attribute_failures
from tvmbench.tvm_api.lazy_imports import TENSOR_INTRINSICS
from tvmbench.tvm_api.lookup import find_optional
from tvmbench.worker import exported, self_tests
from tvmbench.worker.build import variant_passes
from tvmbench.worker.build.frontends import load_exported_program
from tvmbench.worker.build.targets import find_settings_error, find_target_error, make_cpu_target
from tvmbench.worker.devices.cuda_tools import find_tools
from tvmbench.worker.program import Compiler

if TYPE_CHECKING:
    from tvmbench.worker.capture.runner import ScriptRunner
    from tvmbench.worker.execute.references import UserReference
    from tvmbench.worker.execute.roofline import RooflineKernels
    from tvmbench.worker.source import SourceModule

# After 0.27, these packages contain the IR and core runtime, and the JIT compiler, respectively.
_CORE_PACKAGES = "tvm_tirx", "tvm_ffi_orcjit"


def _open_session(address: Rpc | None) -> Any:
    from tvmbench.worker.devices.rpc_session import acquire_lease

    return acquire_lease(address).session


def _is_published_release(package: Path) -> bool:
    """Return whether `package` is a final release that was installed from a package index."""
    for distribution in importlib.metadata.distributions(path=[str(package.parent)]):
        if distribution.name.replace("_", "-") == "apache-tvm":
            final = re.fullmatch(r"[\d.]+(\.post\d+)?", distribution.version)
            return bool(final) and distribution.read_text("direct_url.json") is None
    return False


class TvmRoot:
    def describe_installation(self) -> Installation:
        package = Path(tvm.__file__).parent
        commit = getattr(getattr(tvm, "_version", None), "commit_id", None)
        return Installation(
            version=tvm.__version__,
            commit=commit and commit.removeprefix("g"),
            ffi=tvm_ffi.__version__,
            llvm=core.get_llvm_version(),
            cpu=str(core.get_system_cpu()),
            python=platform.python_version(),
            path=str(package),
            libraries=tuple(library._name for library in compat.get_loaded_libraries().values()),
            published=_is_published_release(package),
            ffi_path=str(Path(tvm_ffi.__file__).parent),
            core_paths=tuple(
                sys.modules[n].__path__[0] for n in _CORE_PACKAGES if n in sys.modules
            ),
        )

    def has_llvm(self) -> bool:
        return core.get_global_func("target.build.llvm", allow_missing=True) is not None

    def find_incompatible_numpy(self) -> str | None:
        """Return NumPy's version if TVM's FFI does not convert its integer scalars to `int`."""
        return None if isinstance(tvm_ffi.convert([np.int64(1)])[0], int) else np.__version__

    def probe_serialisation(self) -> None:
        """Serialize an `IndexMap`, which crashes if TVM was built against another FFI version."""
        save_json, index_map = find_optional("ir.save_json"), find_optional("tirx.IndexMap")
        if save_json and index_map:
            with attribute_failures():
                save_json(index_map.from_func(lambda i, j: (j, i)))

    def run_trivial_program(self) -> None:
        """Compile and run one operator, to detect a missing package or an incompatible FFI."""
        with attribute_failures():
            x, builder = core.RelaxVar("x", core.TensorType([4], "float32")), core.BlockBuilder()
            with builder.function("main", [x]):
                builder.emit_func_output(builder.emit(core.operators.exp(x)))
            executable = core.compile_module(builder.get(), "llvm")
            vm = core.VirtualMachine(executable, core.get_cpu())
            vm["main"](core.make_tensor(np.ones(4, np.float32)))

    def import_capability(self, capability: Capability) -> None:
        self_tests.import_capability(capability)
        gc.freeze()

    def test_capability(self, capability: Capability) -> None:
        self_tests.test_capability(capability)

    def check_case(self, case: Case) -> None:
        """Raise `InvalidCase` unless this TVM accepts the case's passes, options and target."""
        options = core.PassContext.list_configs()
        for name, value in case.config.items():
            if name not in options:
                raise InvalidCase(
                    format_unknown_name("option", name, map(str, options)), "config", name
                )
            try:
                core.PassContext(config={name: value})
            except Exception as error:
                raise InvalidCase(f"{name}: {error}", "config", name) from None
        if message := case.target and find_target_error(Settings(case.target)):
            raise InvalidCase(message, "target")
        variant_passes.make_case_passes(case, make_cpu_target(Settings()))

    def check_settings(self, settings: Settings) -> None:
        if message := find_settings_error(settings):
            raise InvalidCase(message)

    def import_intrinsics(self) -> None:
        importlib.import_module(TENSOR_INTRINSICS)
        gc.freeze()

    def count_device_cores(self, address: Rpc) -> int:
        return int(_open_session(address).get_function("runtime.NumThreads")())

    def find_cuda_tools(self, address: Rpc | None) -> CudaTools:
        tools = find_tools(_open_session(address).cuda())
        if address and not tools.gpu:
            reason = f"the device at {address} has no GPU" if tools.nvcc else "nvcc is not on PATH"
            raise WorkerFailure(f"can't run CUDA over RPC: {reason}", by_tvm=False)
        return tools

    def read_signature(self, case: Case) -> tuple[Signature, bool]:
        from tvmbench.worker.build.schedules import ScheduleTracker
        from tvmbench.worker.build.user_module import find_entry_name, get_signature
        from tvmbench.worker.source import build_source_module

        module = build_source_module(case, {}, ScheduleTracker())
        return get_signature(module), isinstance(module[find_entry_name(module)], core.PrimFunc)

    def build_source_module(
        self, case: Case, weights: Mapping[str, str], directory: str
    ) -> "SourceModule":
        from tvmbench.worker.source import SourceModule

        return SourceModule(case, weights, directory)

    def start_script_runner(self, file: str) -> "ScriptRunner":
        from tvmbench.worker.capture.runner import ScriptRunner

        return ScriptRunner(file)

    def read_exported_inputs(self, file: str) -> ModelInputs:
        return exported.describe_inputs(load_exported_program(file))

    def create_subgraph_extractor(
        self, file: str, inputs: Sequence[str]
    ) -> exported.SubgraphExtractor:
        return exported.SubgraphExtractor(
            load_exported_program(file), list(map(load_array, inputs))
        )

    def create_user_reference(self, case: Case) -> "UserReference":
        from tvmbench.worker.execute.references import UserReference

        return UserReference(case)

    create_compiler = Compiler

    def compile_roofline_kernels(
        self, settings: Settings, read: int, written: int
    ) -> "RooflineKernels":
        from tvmbench.worker.execute.roofline import RooflineKernels

        return RooflineKernels(settings, read, written)


# The annotation makes mypy check this class, and the classes it returns, against their protocols.
ROOT: ServesTvm = TvmRoot()
