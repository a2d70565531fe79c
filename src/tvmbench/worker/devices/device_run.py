"""Runs and times an exported program on a GPU or a remote device, through a TVM RPC session."""

import contextlib
import functools
import statistics
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvmbench.ipc.server import convert_to_failure
from tvmbench.machine.gpu_timer import GpuTimer
from tvmbench.model.failures import RESOURCE_EXHAUSTION, DeviceLost, Hang
from tvmbench.model.messages import (
    GPU_FLUSH_BYTES,
    GPU_SAMPLE_CALLS,
    GPU_WARM_UP_SECONDS,
    POISON,
    Placement,
    Rpc,
)
from tvmbench.model.variant import Target
from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.runtime import ANY_CORES_MODE, flatten_outputs, load_tensor, save_outputs
from tvmbench.worker.devices.rpc_session import acquire_lease

_CPU_WARM_UP_SECONDS = 0.01


class DeviceRun:
    """A program that is loaded on a device, ready to be run and timed."""

    def __init__(
        self,
        executable: Any,
        target: Target,
        rpc_config: Rpc | None,
        placement: Placement,
        inputs: Sequence[str],
    ) -> None:
        self._on_gpu, self._inputs = target is Target.CUDA, inputs
        threads, preferred_device = placement.threads, placement.device
        with tempfile.TemporaryDirectory() as directory:
            # The device links this archive of object files, so no cross-compiler is needed.
            executable.export_library(library := str(Path(directory, "program.tar")))
            self._session, self._server = session, _ = acquire_lease(
                rpc_config, preferred_device and preferred_device.rpartition(" ")[2]
            )
            with self._translate_errors(by_tvm=False):
                self._device = session.cuda() if self._on_gpu else session.cpu()
                if not self._on_gpu:
                    session.get_function("runtime.config_threadpool")(ANY_CORES_MODE, threads)
                    if (started := session.get_function("runtime.NumThreads")()) != threads:
                        raise RuntimeError(f"requested {threads} threads, but {started} started")
                session.upload(library)
                self._vm = core.VirtualMachine(session.load_module("program.tar"), self._device)
                self._set_inputs()
                gpu = self._device.device_name if self._on_gpu else None
        self._name = " at ".join(filter(None, [gpu, self._server]))

    def get_name(self) -> str:
        return self._name

    @contextlib.contextmanager
    def _translate_errors(self, by_tvm: bool = True) -> Generator[None]:
        try:
            yield
        except Exception as error:
            if "RPCSessionTimeoutError" in f"{type(error).__name__} {error}":
                raise Hang.from_timeout("before its session expired") from None
            if self._server and not self._is_server_alive():
                raise DeviceLost(f"the server at {self._server} died", by_tvm=False) from None
            raise convert_to_failure(
                error, by_tvm and not RESOURCE_EXHAUSTION.search(str(error))
            ) from None

    def _is_server_alive(self) -> bool:
        with contextlib.suppress(Exception):
            return bool(self._session.get_function("runtime.NumThreads"))
        return False

    def _set_inputs(self) -> None:
        self._vm.set_input("main", *(load_tensor(path, self._device) for path in self._inputs))

    def run(self, is_allocated: Sequence[bool], directory: str) -> tuple[tuple[str, ...], ...]:
        """Call the program three times, and return the output files of the first and last calls.

        `is_allocated` marks the outputs that a call allocates. After each call they are filled with
        `POISON`, to expose unwritten elements. The VM holds a call's results until the next call
        ends, so the third call reuses the first call's buffers.
        """
        with self._translate_errors():
            first, _, last = (self._call_and_poison(is_allocated) for _ in range(3))
        return tuple(
            save_outputs(arrays, tempfile.mkdtemp(dir=directory)) for arrays in (first, last)
        )

    def _call_and_poison(self, is_allocated: Sequence[bool]) -> list[Any]:
        """Return one call's outputs as arrays, and poison the allocated outputs on the device."""
        self._vm.invoke_stateful("main")
        self._device.sync()
        results = list(flatten_outputs(self._vm.get_outputs("main")))
        arrays = [result.numpy() for result in results]
        for result, array, should_poison in zip(results, arrays, is_allocated, strict=True):
            if should_poison:
                poison = np.empty_like(array)
                poison.reshape(-1).view(np.uint8).fill(POISON)
                result.copyfrom(poison)
        return arrays

    def _measure_seconds(self, **options: int) -> list[float]:
        with self._translate_errors():
            evaluator = compat.make_time_evaluator(
                self._vm.module, "invoke_stateful", self._device, **options
            )
            return list(evaluator("main").results)

    def warm_up(self) -> float:
        """Run until a GPU's clock has ramped up, and return the approximate seconds per call."""
        seconds = GPU_WARM_UP_SECONDS if self._on_gpu else _CPU_WARM_UP_SECONDS
        return self._measure_seconds(number=1, min_repeat_ms=int(seconds * 1000))[0]

    @functools.cached_property
    def _gpu_timer(self) -> GpuTimer:
        return GpuTimer()

    def sample(self, number: int, repeat: int) -> tuple[float, ...]:
        """Return `repeat` samples of the seconds per call, each from up to `number` calls.

        On a GPU each call starts with a cold cache, as in a whole model. Over RPC only TVM's
        time evaluator is available, so the times include the host's launch latency.
        """
        if not self._on_gpu:
            return tuple(self._measure_seconds(number=number, repeat=repeat))
        calls = min(number, GPU_SAMPLE_CALLS)
        if not self._server:
            invoke = functools.partial(self._vm.module["invoke_stateful"], "main")
            with self._translate_errors():
                return tuple(self._gpu_timer.measure_median(invoke, calls) for _ in range(repeat))
        cold = {"number": 1, "repeat": calls, "cache_flush_bytes": GPU_FLUSH_BYTES}
        return tuple(statistics.median(self._measure_seconds(**cold)) for _ in range(repeat))

    def time_from_python(self) -> float:
        return self.sample(GPU_SAMPLE_CALLS, 1)[0]
