"""Runs one compiled program, checks `bounds`, `run` and `values`, and collects its metrics."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass

from tvmbench.checking.builds import Build
from tvmbench.checking.devices import load_on_device, retry_on_device_loss
from tvmbench.checking.oracle import Oracle
from tvmbench.environments.tvm_worker import Worker
from tvmbench.ipc.process import WorkerProcess
from tvmbench.ipc.protocols import Traces
from tvmbench.model.capabilities import Capability
from tvmbench.model.failures import Crash, Hang, IllegalInstruction, MissingApi, WorkerFailure
from tvmbench.model.messages import Analysis, Launch, Placement, Trace
from tvmbench.model.result import Fault, Finding
from tvmbench.model.variant import Target, Variant
from tvmbench.reference.perturbation import ToleranceFlags
from tvmbench.reference.tolerance import Undecidable, Unverified

# In seconds. Unscheduled loops take up to 2 ns per operation, and each kernel runs several times.
_TIMEOUT_PER_OPERATION = 30e-9
_NO_GPU = "run and time: no GPU was used; that needs one that TVM can see, and nvcc"
_COMPILE_ONLY = "run, values and time: --compile-only waives them"
_NO_NVCC = "the CUDA text, registers and instructions: put the CUDA toolkit's nvcc on PATH"
_NO_OPENCL = "without a GPU that needs the extra 'opencl' and PoCL (on Debian, pocl-opencl-icd)"


@dataclass(frozen=True)
class ExecutionResult:
    """The checks and metrics of one program, shared by all variants that compile to it."""

    checked: tuple[str, ...]
    findings: tuple[Finding, ...]
    analysis: Analysis | None
    device: str | None
    unchecked: tuple[str, ...]
    unverified: tuple[str, ...]
    missing_capabilities: Mapping[str, str]
    reference: str | None


def make_finding(check: str, failure: WorkerFailure, prefix: str = "") -> Finding:
    """Convert `failure` to a finding of `check`. Re-raise it if TVM did not cause it."""
    if not failure.by_tvm:
        raise failure
    return Finding(check, f"{prefix}{failure}", failure.evidence, kind=failure.kind)


class CheckedExecution:
    """Checks one build. Call `run` only once, because its steps accumulate state."""

    def __init__(
        self,
        worker: Worker,
        variant: Variant,
        build: Build,
        oracle: Oracle,
        has_custom_target: bool,
        missing_capabilities: Mapping[str, str],
    ) -> None:
        self._worker, self._variant, self._build, self._oracle = worker, variant, build, oracle
        self._target, self._program = variant.target, build.program
        self._threads = build.get_thread_count(variant.threads)
        self._has_custom_target = has_custom_target
        self._missing = dict(missing_capabilities)
        self._launches: list[Launch] = []
        self._operation_count = 0
        self._is_verified: dict[str, bool] = {}
        self._findings: list[Finding] = []
        self._unchecked: list[str] = []
        self._harness_errors: list[Exception] = []
        self._device: str | None = None
        self._reference: str | None = None

    def run(self) -> ExecutionResult:
        scratch, analysis = self._worker.scratch_directory, None
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as directory:
            try:
                trace, guard_findings = self._trace_with_guard_pages(directory)
            except WorkerFailure as failure:
                self._record_run_failure(failure)
                return self._make_result(None)
            self._check_bounds(trace, guard_findings)
            self._unchecked += self._describe_limitations()
            if calls := self._collect_outputs(trace, directory):
                self._check_values(trace, calls)
            with self._defer_harness_errors():
                analysis = self._analyze(trace)
        if self._harness_errors and not self._findings:
            raise self._harness_errors[0]
        return self._make_result(analysis)

    def _make_result(self, analysis: Analysis | None) -> ExecutionResult:
        # A failed check counts as verified, even if a pass would have been unverified.
        failed = dict.fromkeys((finding.check for finding in self._findings), True)
        is_verified = self._is_verified | failed
        errors = (f"after an error of tvmbench: {error}" for error in self._harness_errors)
        return ExecutionResult(
            checked=tuple(check for check in is_verified if is_verified[check]),
            findings=tuple(self._findings),
            analysis=analysis,
            device=self._device,
            unchecked=(*self._unchecked, *errors),
            unverified=tuple(check for check in is_verified if not is_verified[check]),
            missing_capabilities=self._missing,
            reference=self._reference,
        )

    def _trace_with_guard_pages(self, directory: str) -> tuple[Trace, list[Finding]]:
        """Trace one call. A crash that occurs only with guard pages is a `bounds` finding."""
        try:
            return self._trace(directory, guarded=True), []
        except Crash as crash:
            if not self._launches and self._target is Target.CUDA:
                message = f"the emulation of a GPU {crash}"
                raise WorkerFailure(message, crash.evidence, by_tvm=False) from None
            faulting_kernel = self._launches[-1].name if self._launches else "the program"
            finding = Finding("bounds", f"{faulting_kernel} hits a guard page beside an argument")
            return self._trace(directory, guarded=False), [finding]

    def _trace(self, directory: str, guarded: bool) -> Trace:
        self._launches, self._operation_count = [], 0
        run = self._program.fork(lambda server: server.start_checked_run(self._threads, guarded))
        with run:
            record_launch = functools.partial(self._record_launch, run)
            return run.call_with_progress(record_launch).run(self._build.inputs, directory)

    def _record_launch(self, run: WorkerProcess[Traces], launch: Launch) -> None:
        """Record `launch`, and extend the timeout of all runs by its operation count."""
        self._launches.append(launch)
        count = functools.partial(self._program.call.count_operations, launch)
        self._operation_count += self._use_capability(Capability.LOOP_METRICS, count) or 0
        for process in (run, self._program):
            process.extend_timeout(self._operation_count * _TIMEOUT_PER_OPERATION)

    def _record_run_failure(self, failure: WorkerFailure) -> None:
        """Record `failure` as a `run` finding, or raise if it is not attributable to TVM."""
        if isinstance(failure, IllegalInstruction) and self._has_custom_target:
            message = "this processor lacks instructions that the target allows"
            raise WorkerFailure(message, by_tvm=False) from None
        if isinstance(failure, Hang) and (cause := self._missing.get(Capability.LOOP_METRICS)):
            message = f"it {failure}, and its timeout could not be scaled to its work: {cause}"
            raise MissingApi(message, by_tvm=False) from None
        prefix = f"in {self._launches[-1].name}: " if self._launches else ""
        self._findings += [*self._find_violations(), make_finding("run", failure, prefix)]

    def _find_violations(self) -> list[Finding]:
        """Run the index analysis on the launches. If it is unavailable, `bounds` is unverified.

        Guard pages alone miss an out-of-bounds access to a temporary, or one within a page.
        """
        find = functools.partial(self._program.call.find_violations, self._launches, self._threads)
        violations = self._use_capability(Capability.INDEX_ANALYSIS, find)
        if violations is None:
            self._is_verified["bounds"] = False
        return violations or []

    def _check_bounds(self, trace: Trace, guard_findings: list[Finding]) -> None:
        # The index analysis and the guard pages usually find the same access. Prefer the analysis.
        if violations := self._find_violations():
            evidence = (f"also: {overrun.message}" for overrun in trace.overruns[:1])
            violations[0] = violations[0].add_evidence(evidence)
        self._findings += violations or [*trace.overruns, *guard_findings]
        self._is_verified.setdefault("bounds", True)

    def _describe_limitations(self) -> list[str]:
        """Return a message for each tool or option that prevents a check on this machine."""
        tools = self._worker.cuda if self._target is Target.CUDA else None
        nvcc_messages = [_NO_NVCC] if tools and not tools.nvcc else []
        if self._worker.settings.compile_only:
            return [_COMPILE_ONLY, *nvcc_messages]
        if reason := self._build.linked.unsupported_reason:
            return [f"run, values and time: {reason}; --rpc can run it"]
        if not tools or tools.gpu:
            return []
        return ["; ".join(filter(None, [_NO_GPU, tools.missing_runtime_reason])), *nvcc_messages]

    def _collect_outputs(self, trace: Trace, directory: str) -> Sequence[Sequence[str]]:
        """Return the output files of each call to check: the traced call, or those on a device."""
        if trace.outputs:
            if self._target is Target.CPU:
                self._is_verified["run"] = True
            else:
                self._device = f"OpenCL on {self._worker.cuda.opencl}"
            return [trace.outputs]
        if not self._worker.has_device(self._target):
            self._is_verified["values"] = False
            if self._target is Target.CUDA and not self._worker.settings.compile_only:
                self._unchecked.append(f"values: {trace.skip_reason or _NO_OPENCL}")
        # An out-of-bounds access could crash the device.
        elif not any(finding.check == "bounds" for finding in self._findings):
            self._is_verified["run"] = True
            try:
                return retry_on_device_loss(lambda: self._run_on_device(trace, directory))
            except WorkerFailure as failure:
                self._findings.append(make_finding("run", failure))
        return []

    def _run_on_device(self, trace: Trace, directory: str) -> tuple[tuple[str, ...], ...]:
        allocated = {memory.address for memory in trace.allocated}
        is_allocated = [result.address in allocated for result in trace.results]
        placement = Placement(self._threads, seed=0)
        with load_on_device(self._program, self._build.inputs, placement) as device:
            self._device = device.call.get_name()
            return device.call.run(is_allocated, directory)

    def _check_values(self, trace: Trace, calls: Sequence[Sequence[str]]) -> None:
        """Compare the output files of `calls` with the reference.

        A mismatch is always a finding. Agreement verifies `values` only if the compiled kernels
        themselves ran, and the reference is independent of TVM.
        """
        mismatch: Finding | None = None
        reason: str | None = None
        with self._defer_harness_errors():
            try:
                if not (mismatch := self._find_mismatch(calls)):
                    reason = trace.skip_reason or self._oracle.reference_source.unverified_reason
            except Unverified as error:
                reason = str(error)
        # An out-of-bounds read makes outputs nondeterministic. Don't report that as another defect.
        if finding := mismatch or (None if self._findings else trace.unrepeatable):
            self._findings.append(finding)
        self._is_verified["values"] = not (self._harness_errors or reason)
        if reason:
            self._unchecked.append(f"values: {reason}")
        elif not self._harness_errors:
            self._reference = self._oracle.reference_source.detail

    def _find_mismatch(self, calls: Sequence[Sequence[str]]) -> Finding | None:
        flags, built_by = ToleranceFlags.NONE, (self._worker, self._variant)
        if "winograd" in self._build.lowered.rewrites:
            flags |= ToleranceFlags.WINOGRAD
        if self._target is Target.CUDA and self._worker.cuda.gpu:
            flags |= ToleranceFlags.FAST_MATH
        findings = (self._oracle.compare_outputs(outputs, flags, built_by) for outputs in calls)
        return next(filter(None, findings), None)

    def _analyze(self, trace: Trace) -> Analysis:
        """Compute the metrics from the kernels' loops, or else only those that need no IR."""
        program, flows = self._program, None
        analyze_loops = functools.partial(program.call.analyze_loops, self._launches, trace)
        if analysis := self._use_capability(Capability.LOOP_METRICS, analyze_loops):
            return analysis
        if self._target is Target.CPU and trace.outputs:
            with (
                contextlib.suppress(WorkerFailure),  # leaves `copy_kernels` unverified
                program.fork(lambda server: server.start_copy_detector(self._threads)) as detector,
            ):
                flows = detector.call.trace_data_flows(self._build.inputs)
        return program.call.analyze_launches(self._launches, trace, flows)

    def _use_capability[T](self, capability: Capability, call: Callable[[], T]) -> T | None:
        """Return `call()`, or None if `capability` is missing. A failure marks it as missing."""
        if capability not in self._missing:
            try:
                return call()
            except WorkerFailure as failure:
                if failure.kind is not Fault.RAISED:  # the program's process has terminated
                    self._harness_errors.append(WorkerFailure(f"analysis: {failure}", by_tvm=False))
                self._missing[str(capability)] = failure.message
        return None

    @contextlib.contextmanager
    def _defer_harness_errors(self) -> Generator[None]:
        """Record an error of tvmbench without raising, so that it can't hide other findings."""
        try:
            yield
        except WorkerFailure as failure:
            message = f"analysis: {failure}"
            self._harness_errors.append(WorkerFailure(message, failure.evidence, by_tvm=False))
        except Undecidable as error:
            self._harness_errors.append(error)
