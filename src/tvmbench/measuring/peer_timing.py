"""Times a variant interleaved with the peer libraries and with the roofline kernels."""

import contextlib
import functools
import importlib.util
import itertools
import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvmbench.analysis.sampler import Sampler, StoppingRule
from tvmbench.checking.case_run import CaseRun
from tvmbench.ipc.fork_server import ForkServer
from tvmbench.ipc.process import WorkerProcess
from tvmbench.ipc.protocols import HasRoofline, RunsPeer, ServesPeers, TimesCalls
from tvmbench.model.capabilities import Capability
from tvmbench.model.errors import SetupError, UsageError
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import Environment, Placement
from tvmbench.model.peer_times import PEERS, Peer, PeerTimes, Roofline
from tvmbench.model.result import Result
from tvmbench.model.variant import Fusion, Schedule, Target, Variant
from tvmbench.reference.perturbation import ToleranceFlags
from tvmbench.reference.validation import count_multiply_adds

type _Row = dict[str, Any]
"""One sample of each process, by name: seconds per call, or the roofline's two throughputs."""

_TVM, _ROOFLINE = "tvm", "roofline"
# Each process has its own timing bias, so every round starts new processes.
_ROUNDS = StoppingRule[list[_Row]](max_attempts=3)
_ROWS_PER_ROUND = StoppingRule[_Row](max_attempts=5, timeout=0.5)
_ROWS_TO_CHOOSE_CONFIG = StoppingRule[_Row](max_attempts=9)
# A configuration whose trial is this many times slower than another's cannot be the fastest.
_MAX_TRIAL_RATIO = 1.6


class Peers(ForkServer[ServesPeers]):
    """The fork server for ONNX Runtime and PyTorch. It always runs in tvmbench's environment."""

    def __init__(self, timeout: float) -> None:
        if missing := [name for name in (*PEERS, "onnx") if not importlib.util.find_spec(name)]:
            raise UsageError(f"--peers needs {', '.join(missing)}: install the extra 'peers'")
        super().__init__(
            Environment(sys.executable), timeout, "torch", "tvmbench.worker.peers.peer_root"
        )

    @functools.cached_property
    def versions(self) -> dict[str, str]:
        try:
            return self._root.call.get_versions()
        except WorkerFailure as failure:
            raise SetupError(f"the peers do not load: {failure}") from None

    def measure_case(self, run: CaseRun, results: Sequence[Result]) -> Iterator[PeerTimes]:
        """Time one variant against the peers on the GPU, and one for each CPU thread count.

        In each group, the variant is `tuned` with fusion on if it was timed, or else the fastest.
        """
        timed = sorted((result for result in results if result.seconds), key=_get_priority)
        on_cpu = [result for result in timed if result.variant.target is not Target.CUDA]
        if on_gpu := [result for result in timed if result not in on_cpu]:
            yield _PeerMeasurement(self, run, on_gpu[0].variant).measure()
        variants = {result.variant.threads: result.variant for result in reversed(on_cpu)}
        with contextlib.ExitStack() as stack:
            roofline = _compile_roofline(run, on_cpu, stack) if on_cpu else None
            for thread_count in sorted(variants):
                yield _PeerMeasurement(self, run, variants[thread_count], roofline).measure()


type _RooflineKernels = tuple[WorkerProcess[HasRoofline], int, int]
"""The process that holds the kernels, and the case's byte count and operation count."""


def _compile_roofline(
    run: CaseRun, results: Sequence[Result], stack: contextlib.ExitStack
) -> _RooflineKernels | None:
    """Compile the roofline kernels. Return None if the case has no graph or no operation count."""
    counts = [result.metrics.get("arithmetic_ops") for result in results]
    if run.case.model or None in counts or run.worker.get_missing_cause(Capability.ROOFLINE):
        return None
    if not (graph := run.oracle.reference_source.graph):
        return None
    tensors = graph.inputs + graph.weights
    bytes_read = sum(int(np.prod(t.shape)) * np.dtype(t.dtype).itemsize for t in tensors)
    bytes_written, operation_count = run.oracle.output_bytes, 0
    if all(tensor.dtype == "float32" for tensor in run.case.inputs):
        # Take the minimum, because Winograd needs fewer operations than direct convolution.
        operation_count = min([2 * count_multiply_adds(graph), *(c or 0 for c in counts)])
    process = run.worker.fork(
        lambda root: root.compile_roofline_kernels(run.settings, bytes_read, bytes_written)
    )
    return stack.enter_context(process), bytes_read + bytes_written, operation_count


class _PeerMeasurement:
    """The interleaved timing of one variant, each peer and the roofline."""

    def __init__(
        self, server: Peers, run: CaseRun, variant: Variant, kernels: _RooflineKernels | None = None
    ) -> None:
        self._server, self._run, self._variant, self._kernels = server, run, variant, kernels
        self._peers = {name: Peer(PEERS[name], server.versions[name]) for name in PEERS}
        self._seeds = itertools.count()
        if variant.target is Target.CUDA:
            self._exclude("onnxruntime", "it is not tried on a GPU")

    def measure(self) -> PeerTimes:
        rows = list(itertools.chain(*Sampler().collect(self._measure_round, _ROUNDS)))
        peers = [
            peer if peer.reason else replace(peer, samples=tuple(row[name] for row in rows))
            for name, peer in self._peers.items()
        ]
        roofline = None
        if self._kernels:
            _, byte_count, operation_count = self._kernels
            bandwidth, peak = (statistics.median(row[_ROOFLINE][i] for row in rows) for i in (0, 1))
            roofline = Roofline(byte_count, bandwidth, operation_count, peak)
        samples = tuple(row[_TVM] for row in rows)
        return PeerTimes(self._run.case.id, self._variant, samples, peers, roofline)

    def _measure_round(self) -> list[_Row]:
        thread_count = self._variant.threads
        with contextlib.ExitStack() as stack:
            placement = Placement(thread_count, next(self._seeds), 0)
            tvm = stack.enter_context(self._run.builds.start_timer(self._variant, placement)[0])
            tvm.call.warm_up()
            timers: dict[str, Callable[[], Any]] = {_TVM: _make_timer(tvm)}
            if self._kernels:
                process = self._kernels[0].fork(lambda kernels: kernels.create_timer(thread_count))
                timers[_ROOFLINE] = _make_exclusive(
                    stack.enter_context(process), process.call.measure_throughput
                )
            _sample_row(timers)  # a warm-up
            for name, peer in list(self._peers.items()):
                if not peer.reason and (runner := self._start_peer(name)):
                    timers[name] = _make_timer(stack.enter_context(runner))
            return Sampler().collect(lambda: _sample_row(timers), _ROWS_PER_ROUND)

    def _exclude(self, name: str, reason: str) -> None:
        self._peers[name] = replace(self._peers[name], reason=reason)

    def _start_peer(self, name: str) -> WorkerProcess[RunsPeer] | None:
        """Start the peer's fastest configuration, or record why the peer cannot be timed."""
        case = self._run.case
        program = case if case.model or case.is_graph else self._run.oracle.reference_source.graph
        if not program:
            self._exclude(name, "the module is not a graph of operators that the peer supports")
            return None
        files = {tensor.name: str(tensor.file) for tensor in program.weights}
        files |= self._run.oracle.save_tensors(case.tensors)

        def start(config: str | None) -> WorkerProcess[RunsPeer]:
            return self._server.fork(
                lambda root: root.create_runner(name, program, files, self._variant, config)
            )

        try:
            if not self._peers[name].config_name:
                with start(None) as runner:
                    configs = self._list_candidate_configs(name, runner)
                if not configs:
                    return None
                self._peers[name] = replace(
                    self._peers[name], config_name=_choose_fastest(configs, start)
                )
            return start(self._peers[name].config_name)
        except WorkerFailure as failure:
            self._exclude(name, str(failure))
            return None

    def _list_candidate_configs(self, name: str, runner: WorkerProcess[RunsPeer]) -> list[str]:
        """Return the configurations that give correct values and are not clearly slower."""
        trial_seconds: dict[str, float] = {}
        # The threads of one ONNX Runtime session may spin and slow the next session's trial.
        max_ratio = math.inf if name == "onnxruntime" else _MAX_TRIAL_RATIO
        while (seconds := runner.call.get_trial_seconds()) < max_ratio * min(
            trial_seconds.values(), default=math.inf
        ):
            with tempfile.TemporaryDirectory(dir=self._server.scratch_directory) as directory:
                config, outputs = runner.call.save_outputs(directory)
                mismatch = self._run.oracle.compare_outputs(outputs, ToleranceFlags.WINOGRAD)
            if not mismatch:
                trial_seconds[config] = seconds
            if not runner.call.try_next_config():
                if mismatch and not trial_seconds:
                    reason = f"its values are wrong: {mismatch.message}"
                    self._peers[name] = replace(
                        self._peers[name], config_name=config, reason=reason
                    )
                break
        return list(trial_seconds)


def _choose_fastest(configs: Sequence[str], start: Callable[[str], WorkerProcess[RunsPeer]]) -> str:
    """Return the configuration with the lowest median time, relative to the mean of each row."""
    if len(configs) == 1:
        return configs[0]
    with contextlib.ExitStack() as stack:
        timers = {config: _make_timer(stack.enter_context(start(config))) for config in configs}
        rows = Sampler().collect(lambda: _sample_row(timers), _ROWS_TO_CHOOSE_CONFIG)
    logs = np.log([list(row.values()) for row in rows])
    return configs[int(np.argmin(np.median(logs - logs.mean(1, keepdims=True), axis=0)))]


def _sample_row(timers: Mapping[str, Callable[[], Any]]) -> _Row:
    return {name: measure() for name, measure in timers.items()}


def _make_exclusive[T](process: WorkerProcess[Any], measure: Callable[[], T]) -> Callable[[], T]:
    """Pause `process`, so that its idle threads cannot spin, and resume it only for `measure`."""

    def measure_exclusively() -> T:
        process.resume()
        sample = measure()
        process.pause()
        return sample

    process.pause()
    return measure_exclusively


def _make_timer(process: WorkerProcess[TimesCalls]) -> Callable[[], float]:
    return _make_exclusive(process, process.call.time_from_python)


def _get_priority(result: Result) -> tuple[bool, bool, float]:
    is_tuned = result.variant.build[1:] == (Fusion.ON, Schedule.TUNED)
    return not is_tuned, result.variant.threads != 0, result.seconds or 0
