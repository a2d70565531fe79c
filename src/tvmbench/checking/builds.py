"""The worker processes that hold one case's compiled variants."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvmbench.checking.devices import load_on_device
from tvmbench.checking.oracle import Oracle
from tvmbench.environments.tvm_worker import Worker
from tvmbench.ipc.once import Once
from tvmbench.ipc.process import WorkerProcess
from tvmbench.ipc.protocols import (
    Compiles,
    Links,
    Runnable,
    Times,
    TimesInterleaved,
    TimesOnDevice,
    TimesOnHost,
)
from tvmbench.model.case import Case
from tvmbench.model.failures import SlowImport
from tvmbench.model.messages import (
    BuildRequest,
    CompileCost,
    KernelSubset,
    Linked,
    Lowered,
    Placement,
    Settings,
)
from tvmbench.model.variant import Target, Variant
from tvmbench.reference.non_finite import has_non_finite_data


@dataclass(frozen=True)
class Build:
    """A compiled variant: the process that holds it, and summaries of its compilation."""

    program: WorkerProcess[Runnable]
    lowered: Lowered
    linked: Linked
    inputs: Sequence[str]
    """The paths of the .npy files that contain the program's arguments."""

    @property
    def cost(self) -> CompileCost:
        return CompileCost.combine([self.lowered.cost, self.linked.cost])

    def get_thread_count(self, threads: int) -> int:
        """Return `threads`, or 1 if the program has no parallel loop."""
        return threads if self.linked.parallel else 1


class Builds:
    """Compiles each distinct program once, for all the variants that lower to it. Thread-safe."""

    def __init__(self, worker: Worker, case: Case, oracle: Oracle, settings: Settings) -> None:
        self._worker, self._case, self._oracle, self._settings = worker, case, oracle, settings
        self._once, self._processes = Once(), contextlib.ExitStack()
        self._last_device: str | None = None

    def close(self) -> None:
        self._processes.close()
        self._once = Once()

    def start_compiler(self, variant: Variant, restarted: bool = False) -> WorkerProcess[Compiles]:
        """Fork a compiler process for `variant`, bypassing the cache. The caller must close it.

        If `restarted`, it is forked from `Worker.replica`, a second process of the same TVM.
        """
        weights = self._oracle.save_tensors(self._case.weights)
        tools = self._worker.cuda if variant.target is Target.CUDA else None
        is_non_finite = self._once("non-finite", lambda: has_non_finite_data(self._case))
        request = BuildRequest(self._case, variant, weights, self._settings, tools, is_non_finite)
        worker = self._worker.replica if restarted else self._worker
        if self._case.is_graph:
            return worker.fork(lambda root: root.create_compiler(request))
        return self._oracle.sources.get_process(worker).fork(
            lambda source: source.create_compiler(request)
        )

    def get_build(self, variant: Variant) -> Build:
        return self._once(("build", variant.build_key), lambda: self._build(variant))

    def relink_program(self, variant: Variant, restarted: bool) -> WorkerProcess[Runnable]:
        """Link `variant` at new addresses, in a fork of `Worker.replica` if `restarted`."""

        def build_unlinked() -> WorkerProcess[Links]:
            process = self._lower(variant, restarted=restarted)
            process.call.build()
            process.extend_timeout(self.get_build(variant).program.extra_timeout)
            return process

        source = self._once(("unlinked", variant.build_key, restarted), build_unlinked)
        return self._processes.enter_context(
            source.fork(lambda server: server.link_at_new_address())
        )

    def measure_cost(self, variant: Variant, processor: int, restarted: bool) -> CompileCost:
        """Recompile `variant` on `processor`, and call it once to measure its memory."""
        with self.start_compiler(variant, restarted) as compiler:
            compiler.extend_timeout(self.get_build(variant).program.extra_timeout)
            return compiler.call.measure_build_cost(processor, self.get_build(variant).inputs)

    def measure_warm_cost(self, variant: Variant, processor: int, restarted: bool) -> CompileCost:
        """Recompile `variant` on `processor`, and time each pass."""
        with self.start_compiler(variant, restarted) as compiler:
            return compiler.call.measure_warm_cost(processor)

    def start_host_timer(
        self, variant: Variant, placement: Placement, program: WorkerProcess[Runnable] | None = None
    ) -> WorkerProcess[TimesOnHost]:
        """Fork a process that times `variant`, or its relinked `program`, on this machine."""
        default_program, placement = self._prepare_timing(variant, placement)
        return (program or default_program).fork(
            lambda server: server.start_timer(self.get_build(variant).inputs, placement)
        )

    def start_subset_timer(
        self,
        variant: Variant,
        placement: Placement,
        program: WorkerProcess[Runnable] | None,
        kernel_subset: KernelSubset,
    ) -> WorkerProcess[TimesInterleaved]:
        """Fork a process like `start_host_timer` does, to time only `kernel_subset`."""
        default_program, placement = self._prepare_timing(variant, placement)
        return (program or default_program).fork(
            lambda server: server.start_subset_timer(kernel_subset, placement)
        )

    def start_device_timer(
        self, variant: Variant, placement: Placement
    ) -> tuple[WorkerProcess[TimesOnDevice], str]:
        """Fork a process that times `variant` on a device. Return it and the device's name.

        The devices of an RPC tracker can differ, so the previous device is requested again unless
        `placement` names one.
        """
        requested_placement = replace(placement, device=placement.device or self._last_device)
        program, requested_placement = self._prepare_timing(variant, requested_placement)
        timer = load_on_device(program, self.get_build(variant).inputs, requested_placement)
        self._last_device = name = timer.call.get_name()
        return timer, name

    def start_timer(
        self, variant: Variant, placement: Placement
    ) -> tuple[WorkerProcess[Times], str | None]:
        """Fork a host or device timer for `variant`. Return it and the device's name, if any."""
        if self._worker.has_device(variant.target):
            return self.start_device_timer(variant, placement)
        return self.start_host_timer(variant, placement), None

    def _prepare_timing(
        self, variant: Variant, placement: Placement
    ) -> tuple[WorkerProcess[Runnable], Placement]:
        build = self.get_build(variant)
        return build.program, replace(placement, threads=build.get_thread_count(placement.threads))

    def _lower(
        self, variant: Variant, allow_slow_imports: bool = True, restarted: bool = False
    ) -> WorkerProcess[Links]:
        compiler = self._processes.enter_context(self.start_compiler(variant, restarted))
        return compiler.replace_served_object(lambda server: server.lower(allow_slow_imports))

    def _build(self, variant: Variant) -> Build:
        try:
            process = self._lower(variant, allow_slow_imports=False)
        except SlowImport:
            if self._case.is_graph:
                self._worker.import_intrinsics()
            else:
                self._oracle.sources.get_process(self._worker).call.import_intrinsics()
            process = self._lower(variant)
        lowered, linked_here = process.call.get_summary(), False

        def link() -> tuple[WorkerProcess[Runnable], Linked]:
            nonlocal linked_here
            linked_here = True
            program = process.replace_served_object(lambda server: server.link())
            return program, program.call.get_summary()

        program, linked = self._once(("link", lowered.fingerprint), link)
        if not linked_here:
            process.close()
        inputs = self._oracle.inputs
        if not self._case.is_graph:
            inputs += self._oracle.sources.get_process(self._worker).call.list_parameters()
        return Build(program, lowered, linked, inputs)
