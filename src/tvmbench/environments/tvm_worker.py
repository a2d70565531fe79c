"""Starts the process that imports a TVM, and diagnoses an unusable TVM."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from packaging.version import Version

from tvmbench.ipc.fork_server import ForkServer
from tvmbench.ipc.once import Once
from tvmbench.ipc.protocols import ServesTvm
from tvmbench.machine.description import count_cores, describe_machine
from tvmbench.model.capabilities import TVM_PATHS, Capability
from tvmbench.model.errors import SetupError, UsageError
from tvmbench.model.failures import RejectedScheduleStep, WorkerFailure
from tvmbench.model.messages import DEFAULT_TIMEOUT, CudaTools, Environment, Installation, Settings
from tvmbench.model.variant import Target, Variant
from tvmbench.releases import NUMPY, RELEASES, get_compatible_ffi
from tvmbench.storage import tuning_records

_CODE_SUFFIXES = ".py", ".so", ".dylib", ".dll", ".pyd"
_FFI_MISMATCH = re.compile(r"type[ _](index|key)|undefined symbol", re.IGNORECASE)
_MISSING_DEPENDENCY = re.compile(
    r"ImportError|ModuleNotFoundError|pip install|orcjit|cannot open shared object"
    r"|Cannot find library|Library not loaded"
)
_COMPILER_LIBRARIES = re.compile(r"tvm_(tirx_)?compiler|llvm_backend")


class Worker(ForkServer[ServesTvm]):
    """The fork server for one TVM. TVM loads in the background; `installation` waits for it."""

    def __init__(
        self,
        environment: Environment,
        timeout: float = DEFAULT_TIMEOUT,
        settings: Settings | None = None,
    ) -> None:
        super().__init__(environment, timeout, "tvm", "tvmbench.worker.root")
        self.settings, self._once = settings or Settings(), Once()
        self._replicas, self._has_intrinsics = contextlib.ExitStack(), False

    def close(self) -> None:
        self._replicas.close()
        super().close()

    @property
    def replica(self) -> Worker:
        """A second worker for the same TVM, in a separately started process.

        Library addresses are randomised once per process, and can bias all of its timings.
        """
        start_worker = functools.partial(Worker, self._environment, self.timeout, self.settings)
        replica = self._once("replica", lambda: self._replicas.enter_context(start_worker()))
        if self._has_intrinsics:
            replica.import_intrinsics()
        return replica

    @functools.cached_property
    def installation(self) -> Installation:
        python = self._environment.python
        location = next(iter(self._environment.path), python)
        try:
            if not self._root.call.has_llvm():
                raise SetupError(
                    f"The TVM for {location} was built without LLVM, so it can't compile for a "
                    "processor. Build it with USE_LLVM set, or after 0.27 with TVM_TIRX_USE_LLVM."
                )
            installation = self._root.call.describe_installation()
        except WorkerFailure as failure:
            cause = _describe_tvm_failure(failure)
            pairs = ", ".join(f"{release.version} with {release.ffi}" for release in RELEASES)
            raise SetupError(
                f"TVM does not load in {python}:\n  {cause}\n"
                f"It needs the apache-tvm-ffi that it was built with ({pairs}), "
                "and after 0.27 also apache-tvm-tirx."
            ) from None
        if revision := self._environment.revision:
            installation = replace(installation, version=revision.version, commit=revision.commit)
        self._check_usable(installation)
        if numpy := self._root.call.find_incompatible_numpy():
            raise SetupError(
                f"TVM {installation.version} does not work with NumPy {numpy}: apache-tvm-ffi "
                f"{installation.ffi} converts NumPy integers to tensors.\n"
                f"Install '{NUMPY}' for {python}."
            )
        return installation

    def _check_usable(self, tvm: Installation) -> None:
        """Raise `SetupError` if `tvm` lacks a dependency or has an incompatible FFI."""
        # A development version does not determine the required FFI version.
        expected_ffi = (
            None if Version(tvm.version).is_devrelease else get_compatible_ffi(tvm.version)
        )
        is_known_mismatch = expected_ffi not in (None, tvm.ffi)
        if cause := self._run_probe(lambda root: root.probe_serialisation()):
            symptom = f"saving an IndexMap failed: {cause}"
        else:
            cause = self.get_core_failure()
            if cause and _MISSING_DEPENDENCY.search(cause):
                raise SetupError(
                    f"TVM {tvm.version} can't run any program in {self._environment.python}, "
                    f"because a package or a library is missing:\n  {cause}"
                )
            if not (cause and (is_known_mismatch or _FFI_MISMATCH.search(cause))):
                return  # a defect in the compiler is reported by the checks
            symptom = f"compiling failed: {cause}"
        required_package = "the apache-tvm-ffi that it was built with"
        if is_known_mismatch:
            required_package = f"apache-tvm-ffi=={expected_ffi}"
        raise SetupError(
            f"TVM {tvm.version} does not work with apache-tvm-ffi {tvm.ffi}: {symptom}\n"
            f"Install {required_package} for {self._environment.python}."
        )

    def get_core_failure(self) -> str | None:
        """Return why this TVM can't compile and run a trivial program, or None if it can."""
        return self._once("core", lambda: self._run_probe(lambda root: root.run_trivial_program()))

    def _run_probe(self, probe: Callable[[ServesTvm], None]) -> str | None:
        try:
            self.call_in_child(probe)
        except WorkerFailure as failure:
            return _describe_tvm_failure(failure)
        return None

    def get_missing_cause(self, capability: Capability) -> str | None:
        """Return why this TVM lacks `capability`, or None if it has it."""
        failure = self.get_self_test_failure(capability)
        # A rejected schedule step may be a TVM defect, so it is not a missing capability.
        if (
            not failure
            or isinstance(failure, RejectedScheduleStep)
            or (failure.by_tvm and capability in TVM_PATHS)
        ):
            return None
        return failure.message

    def get_self_test_failure(self, capability: Capability) -> WorkerFailure | None:
        def run_self_test() -> WorkerFailure | None:
            try:
                self._root.call.import_capability(capability)  # later forks inherit its modules
                with self._root.copy(max(self.timeout, DEFAULT_TIMEOUT)) as child:
                    child.call.test_capability(capability)
            except WorkerFailure as failure:
                return failure
            return None

        return self._once(capability, run_self_test)

    def require_capability(self, capability: Capability) -> None:
        """Raise `SetupError` if this TVM lacks `capability`."""
        if cause := self.get_missing_cause(capability):
            version = self.installation.version
            raise SetupError(f"{capability} is not available with TVM {version}: {cause}")

    @property
    def _compiler_packages(self) -> list[Path]:
        """The packages whose Python files, except `runtime/`, are used only for compilation."""
        tvm = self.installation
        return [Path(tvm.path), *(Path(path) for path in tvm.core_paths if path.endswith("tirx"))]

    @property
    def files(self) -> list[Path]:
        """The libraries and Python files of TVM, of its core package, its FFI and its JIT."""
        tvm, compilers = self.installation, self._compiler_packages
        other_packages = [
            path for path in map(Path, [tvm.ffi_path, *tvm.core_paths]) if path not in compilers
        ]
        return [
            *map(Path, sorted(tvm.libraries)),
            *(file for package in compilers for file in sorted(package.rglob("*.py"))),
            *(
                file
                for package in other_packages
                for file in sorted(package.rglob("*"))
                if file.suffix in _CODE_SUFFIXES
            ),
        ]

    @functools.cached_property
    def build_hash(self) -> str:
        return _hash_files(self.files)

    @functools.cached_property
    def runtime_hash(self) -> str:
        """A hash of the files that a compiled program needs at run time, without the compiler."""
        packages = self._compiler_packages

        def is_compiler_file(file: Path) -> bool:
            for package in packages:
                if file.suffix == ".py" and file.is_relative_to(package):
                    return not file.is_relative_to(package / "runtime")
            return bool(_COMPILER_LIBRARIES.search(file.name))

        return _hash_files(file for file in self.files if not is_compiler_file(file))

    def _query_device[T](self, query: Callable[[ServesTvm], T]) -> T:
        try:
            return self.call_in_child(query)
        except WorkerFailure as failure:
            raise SetupError(str(failure)) from None

    @property
    def cores(self) -> int:
        """The core count of the machine that runs the programs."""
        if not (rpc := self.settings.rpc):
            return self._once("cores", count_cores)
        self.require_capability(Capability.RPC)
        return self._once(
            "cores", lambda: self._query_device(lambda root: root.count_device_cores(rpc))
        )

    @property
    def cuda(self) -> CudaTools:
        rpc = self.settings.rpc
        return self._once(
            "cuda", lambda: self._query_device(lambda root: root.find_cuda_tools(rpc))
        )

    def make_header(self) -> dict[str, Any]:
        """Return the header of a saved result: its date, TVM, machine and settings."""
        settings: dict[str, Any] = {
            "target": self.settings.target,
            "pipeline": self.settings.pipeline,
        }
        if self.settings.tuning is not None:
            settings["tuning"] = tuning_records.compute_digest(self.settings.tuning)
        if self.settings.rpc:
            settings["rpc"] = str(self.settings.rpc)
        return {
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "tvm": asdict(self.installation) | {"build_hash": self.build_hash},
            "machine": describe_machine(),
            "settings": settings,
        }

    def get_tuning_file(self, target: Target) -> Path:
        gpu = self.cuda.gpu if target is Target.CUDA else None
        return tuning_records.get_records_path(self.settings, target, gpu)

    def use_tuning_records(self, variants: Sequence[Variant]) -> None:
        """Load the records of `tvmbench tune` for the target of `variants` into `settings`."""
        target, *other_targets = {variant.target for variant in variants}
        if other_targets:
            raise UsageError("--tuning requires one --target: tuning records are per target")
        self.settings = replace(
            self.settings, tuning=tuning_records.load_records(self.get_tuning_file(target))
        )

    def import_intrinsics(self) -> None:
        """Import TVM's tensor intrinsics in the root process, so that later forks inherit them."""
        self._once("intrinsics", self._root.call.import_intrinsics)
        self._has_intrinsics = True

    def has_device(self, target: Target) -> bool:
        """Return whether programs for `target` run on a GPU or over RPC."""
        if self.settings.compile_only:
            return False
        return bool(self.cuda.gpu if target is Target.CUDA else self.settings.rpc)


def _hash_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _describe_tvm_failure(failure: WorkerFailure) -> str:
    """Return the cause of `failure`, or raise `SetupError` if it occurred in tvmbench's code."""
    if not failure.by_tvm:
        lines = [f"tvmbench is incompatible with this TVM, whose API may have changed: {failure}"]
        raise SetupError("\n  ".join([*lines, *failure.evidence])) from None
    return "\n  ".join([failure.message, *failure.evidence[-2:]])
